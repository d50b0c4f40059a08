"""How a worker is to go through a share: its regions in turn, its windows and its blocks."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ..functors.columns.bundle import BLOCK_ROWS, train_bytes
from ..functors.columns.column import Column, sharing_regions, walk
from ..functors.columns.events import held_bytes
from ..functors.columns.field import Region, whole
from ..functors.columns.traits import SLIGHT_BYTES
from ..functors.runtime.arrays import Array
from ..functors.steps.apply import KernelCall
from ..functors.steps.frame_call import FrameCall, Output
from ..functors.steps.regions import is_built_in
from ..functors.steps.step import Step
from .cuts import Box, cut_box, pixels
from .plan import Lane, Pass
from .work import FREE, Work, same

# With more rows in a block than this, the Python between blocks no longer matters.
_FEW_ROWS = 512
# Values up to this size are gathered for a window, if they are also much smaller than a frame.
_SMALL_ROW = 32 << 10
_WINDOW_BYTES = 512 << 20
# The system is asked to fetch a window of scattered reads ahead, so that has to be smaller.
_HINTED_WINDOW_BYTES = 128 << 20
_LARGEST_GROUPED_ROW = 10 << 20
_MOST_WINDOW_ROWS = 1 << 14
# The caller keeps up with a node's workers if they read this many bytes for each that it adds up.
_READ_PER_SENT_SUM = 256


def laid_out(work: Work, draft: Pass, region_sets: int) -> Pass:
    """The pass with its lanes, and with its rows cut into about this many sets of regions."""
    groups = _with_the_same_rows(work)
    apart = region_sets > 1 and region_sets == modules_apart(work)
    by_module = _module_turns(work) if len(groups) == 1 and (apart or region_sets == 1) else None
    if by_module is not None:
        regions, part, times = by_module, 1 / _modules(work), 1.0
        bounds = tuple(range(region_sets + 1)) if apart else (0, len(regions))
    elif work.cuttable:
        sets = work.regions(region_sets)
        pieces = [_pieces(work, sets, box) for box in sets]
        boxes = [box for each in pieces for box in each]
        regions = (None,) if len(boxes) == 1 else tuple(boxes)
        bounds = tuple(np.cumsum([0, *map(len, pieces)]).tolist())
        times = work.times_read(sets)
        part = min(max(map(pixels, boxes)) / work.frame.size * times, 1.0)
    else:
        regions, bounds, part, times = (None,), (0, 1), 1.0, 1.0
    chunks = work.chunks
    decoded = chunks.layer // min(len(bounds) - 1, chunks.across)
    cut = dataclasses.replace(
        draft, regions=regions, region_bounds=bounds, times_read=times, decoded_bytes=decoded
    )
    lanes = [_lane(work.only(group), cut, part, by_module is not None) for group in groups]
    return dataclasses.replace(cut, lanes=tuple(lanes))


def keeps_order(work: Work, within: Pass) -> bool:
    """Whether every reducer that needs its trains whole and in order gets them so.

    Rows that go group by group are put back in order for the gathered reducers.
    """
    if within.code is None:
        return True
    needy = in_need_of_order(work, within.code)
    has_whole_trains = within.group_runs == 1 and not within.modules_apart
    return not needy or (has_whole_trains and set(needy) <= set(within.gathered))


def in_need_of_order(work: Work, code: Array) -> list[int]:
    return [number for number, census in work.censuses.items() if census.needs_other_order(code)]


def trains_to_gather(work: Work) -> int:
    """How many whole trains have room in a window."""
    rows = min(_MOST_WINDOW_ROWS, work.tuning.gathered_bytes // _row_bytes(work, _gathered(work)))
    return max(rows // int(work.rows.max(initial=1)), 1)


def modules_apart(work: Work) -> int:
    """The number of modules if the caller can add up their sums, and otherwise 1.

    The caller must not run a user's code, which may hang or crash, and should do little.
    """
    small = work.only(_gathered(work))
    if work.ordered or len(_module_turns(work) or ()) < 2:
        return 1
    if not all(is_built_in(type(feed.reducer)) for feed in small.feeds):
        return 1
    computed = [column for column in small.columns if not column.traits.slight]
    return work.modules if all(_is_plain_sum(column, work) for column in computed) else 1


def _is_plain_sum(column: Column, work: Work) -> bool:
    if not isinstance(column, Output) or not column.call.adds_up:
        return False
    call, step = column.call, type(column.call.cutting.function)
    is_ours = is_built_in(step) or getattr(step, "after_adding", None) is Step.after_adding
    has_all_rows = same(call.counts, work.counts) and call.field.modules == work.frame.modules
    most_bytes = max(SLIGHT_BYTES, work.stored_row_bytes // _READ_PER_SENT_SUM)
    return is_ours and has_all_rows and column.field.nbytes <= most_bytes


def _with_the_same_rows(work: Work) -> list[list[int]]:
    """Reducers with the same rows go together, and all do if any needs whole trains."""
    if any(feed.counts is None for feed in work.feeds):
        return [list(work.censuses)]
    groups: list[list[int]] = []
    for number, census in work.censuses.items():
        for group in groups:
            if same(census.feed.counts, work.censuses[group[0]].feed.counts):
                group.append(number)
                break
        else:
            groups.append([number])
    return groups


def _pieces(work: Work, sets: list[Box], box: Box) -> list[Box]:
    """A share's region in pieces whose states fit the cache, if those cost nothing."""
    size = pixels(box) * work.frame.dtype.itemsize
    count = size // work.tuning.piece_bytes
    if count < 2 or not _sets_up_ahead(work):
        return [box]
    modules = len(box[0]) if work.frame.modules is not None else 1
    for tried in (count, min(count, modules)):
        pieces = cut_box(box, tried, work.chunks.grain, work.seams)
        if len(pieces) > 1 and work.times_read(pieces * len(sets)) <= FREE:
            return pieces
    return [box]


def _sets_up_ahead(work: Work) -> bool:
    """Whether a share's rows can be looked up many blocks at a time."""
    # Rows that are written out must not pile up, and only whole trains show which are dropped.
    large = work.only(work.censuses.keys() - _gathered(work))
    return work.counts is not None and not work.drops and not large.ordered


def _small_bytes(work: Work) -> int:
    return min(_SMALL_ROW, max(column.traits.largest_row for column in work.columns) // 8)


def _gathered(work: Work) -> list[int]:
    """The reducers of values that are small beside the frames."""
    small = _small_bytes(work)
    return [
        number
        for number, census in work.censuses.items()
        if all(column.field.nbytes <= small for column in census.feed.columns)
    ]


def _row_bytes(work: Work, gathered: list[int]) -> int:
    return max(sum(column.field.nbytes for column in work.only(gathered).columns), 1)


def _module_turns(work: Work) -> tuple[Region | None, ...] | None:
    """The regions, if the whole chain can run on one module after another. Otherwise None."""
    gathered = _gathered(work)
    sums = _sums_behind(work.only(gathered).columns, _small_bytes(work))
    if not sums or not _sets_up_ahead(work) or not all(map(_splits_freely, sums)):
        return None
    others = work.only(number for number in work.censuses if number not in gathered)
    if not others.censuses:
        return (None,)
    # A where= that comes from the sums is a barrier: the frames must wait for all modules.
    if any(column.traits.computes for feed in others.feeds for _, column in feed.choosers):
        return None
    if _modules(work) == 1:
        return (None,)
    if not others.cuttable or others.modules != _modules(work):
        return None
    regions = others.regions(others.modules)
    return tuple(regions) if others.times_read(regions) <= FREE else None


def _sums_behind(columns: list[Column], small: int) -> list[FrameCall] | None:
    """The steps that add up, if these columns reach frames through nothing else."""
    sums: list[FrameCall] = []
    todo, seen = list(columns), set(columns)
    while todo:
        column = todo.pop()
        if isinstance(column, FrameCall) and column.adds_up:
            sums.append(column)
        elif column.field.nbytes > small:
            return None
        elif column.traits.largest_row > small:
            todo += [each for each in column.inputs if each not in seen]
            seen.update(column.inputs)
    return sums


def _splits_freely(call: FrameCall) -> bool:
    """Whether the steps before this one let it have a module without the rest of the frame."""
    modules = call.cutting.modules(whole(call.field.shape))
    with sharing_regions():  # A mask that several steps use is read once.
        first = call.within(modules[0])
    one, every = (int(train_bytes([each], len(call.ids)).sum()) for each in (first, call))
    return one * len(modules) <= FREE * every


def _modules(work: Work) -> int:
    sums = _sums_behind(work.only(_gathered(work)).columns, _small_bytes(work)) or []
    return max([1, *(len(call.field.modules or [0]) for call in sums)])


def _lane(work: Work, within: Pass, part: float, by_module: bool) -> Lane:
    """`part` is how much of a row's bytes is worked on at once."""
    tuning, counts, costs = work.tuning, work.counts, _costs(work)
    rows = 1 if counts is None else max(int(counts.sum()), 1)
    row_bytes = max(int(costs.sum()) / rows * part, 1)
    block_rows = min(max(round(tuning.block_bytes / row_bytes), 1), BLOCK_ROWS)
    if block_rows > 2:
        block_rows = 4 * round(block_rows / 4)  # Sums take four rows at a time.
    block_bytes = int(tuning.block_bytes / part)
    by_cell = within.code is not None and work.sweep is not None
    if block_rows < 4 and by_cell and row_bytes <= _LARGEST_GROUPED_ROW:
        # Frames of one group share each load of its constants, which outweighs a larger block.
        block_rows, block_bytes = 4, int(4 * row_bytes / part)
    lane = Lane(
        feeds=tuple(work.censuses),
        counts=counts,
        costs=costs,
        block_rows=block_rows,
        block_bytes=block_bytes,
        wanted=work.wanted,
    )
    if not _sets_up_ahead(work) or (block_rows > _FEW_ROWS and len(within.regions) == 1):
        return lane
    gathered = _gathered(work) if by_module or len(within.regions) == 1 else []
    # Sums are kept beside the outputs that are made of them, so each value counts several times.
    window = min(_MOST_WINDOW_ROWS, tuning.gathered_bytes // (4 * _row_bytes(work, gathered)))
    if within.code is None:
        size = _WINDOW_BYTES
        if len(within.regions) > 1 and not by_module:
            size = _HINTED_WINDOW_BYTES * within.region_sets // len(within.regions)
        window = min(window, int(size / row_bytes))
    elif in_need_of_order(work, within.code):
        # No window may end within a train, and even ones hold less than twice the planned trains.
        window = 2 * within.window_trains * int(work.rows.max(initial=1))
    return dataclasses.replace(
        lane,
        window_blocks=max(math.ceil(window / block_rows), 2),
        gathered=tuple(gathered),
        modules=_modules(work) if by_module else 0,
    )


def _costs(work: Work) -> Array:
    """The bytes of each train. What a step makes of a block has to fit in the cache beside it."""
    sizes = {
        census.feed.values: census.rows * census.feed.values.field.nbytes
        for census in work.censuses.values()
    }
    computed = sum(size for column, size in sizes.items() if column.traits.computes)
    made = [each for each in walk(work.columns) if isinstance(each, Output)]
    if made:  # Frames on their way to a small value count too.
        computed = np.maximum(computed, work.rows * max(each.field.nbytes for each in made))
    read = np.maximum(held_bytes(work.columns, work.trains), _given_to_kernels(work))
    costs: Array = np.maximum.reduce([read + computed, *sizes.values()])
    return costs


def _given_to_kernels(work: Work) -> Array:
    """The bytes of each train that kernels get. Steps may have made them larger than as stored."""
    kernels = [each for each in walk(work.columns) if isinstance(each, KernelCall)]
    sizes = np.zeros(work.trains, np.int64)
    for column in {column for kernel in kernels for column in kernel.inputs}:
        if (rows := column.most_rows()) is None:
            continue
        if len(rows) != work.trains:  # Trains were chosen after the kernel.
            rows = (work.rows > 0) * rows.max(initial=0)
        sizes += rows * column.row_memory
    return sizes
