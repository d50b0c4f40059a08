"""The compiled loops of `Correct`.

They are bound by the bytes that pass through the caches, not by their arithmetic. So frames go in
groups of up to four of one cell, which share each load of a constant, and a group takes three
passes:

1. Correct every pixel as if it were in the first gain stage, as nearly all are.
2. Mark the pixels that are in another stage in any frame of the group.
3. Correct the marked pixels again: one by one where they are scattered, and in vectors where they
   crowd a strip. Only this pass reads the later stages' constants.

A lone frame takes the first two passes in one loop.

An argument that is None takes its branches out of the compiled code.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import trainmap as tm

from ..constants.layout import STAGES
from ..pixels import Array
from .gain_tables import ConstantTable, GainTables

UNKNOWN_CELL = -1

_GROUP = 4
_MARKS_IN_WORD = 8
_WORDS_IN_STRIP = 64
_STRIP = _WORDS_IN_STRIP * _MARKS_IN_WORD
# With marks in this many of its words, a strip is quicker in vectors than pixel by pixel.
_CROWD = _WORDS_IN_STRIP // 4
# So many pixels go through all the frames, so that their constants stay in the cache.
_BAND = 16 * _STRIP
_NAN = np.float32(np.nan)


class Decoding(NamedTuple):
    """The bits of a word that are its value, and the value that 0 stands for."""

    value_bits: np.uint32
    zero: np.float32


class Coding(NamedTuple):
    """The bits of a word that tell its stage, and what they are in each. -1 is for no stage."""

    code_bits: np.uint32
    codes: tuple[int, ...]


class GainRules(NamedTuple):
    """How raw words become photons.

    Attributes
    ----------
    like
        An empty array of the type that the arithmetic is done in.
    bad_bits
        The bits of the constants' mask that count.
    has_constants
        For each stage, and in a last place for any other, whether there are constants for it.
    """

    decoding: Decoding | None
    coding: Coding | None
    like: Array
    bad_bits: np.uint32
    has_constants: NDArray[np.bool_]


class CellLookup(NamedTuple):
    """The rising cell IDs of the tables, and the place of each. Both are empty if one serves all.

    The IDs are floats, so that those of the data compare rightly whatever their type.
    """

    ids: NDArray[np.float64]
    places: NDArray[np.int64]


@tm.jit
def _plane(table: ConstantTable, stage: int, cell: int) -> Array:
    """The constants of one stage and cell, from their first pixel on."""
    return table.values[stage * table.stage_step + cell * table.cell_step :]


@tm.jit
def _value(word: int, decoding: Decoding | None, like: Array) -> float:
    if decoding is None:
        return like.dtype.type(word)  # type: ignore[no-any-return]
    value = np.float32(np.int32(np.uint32(word) & decoding.value_bits))
    return value if value != 0 else decoding.zero  # type: ignore[return-value]


@tm.jit
def _usable_offset(offset: np.float32, gain: np.float32, bad: int) -> np.float32:
    """The offset, or NaN for a bad pixel, which then carries through the arithmetic."""
    is_finite = gain - gain == 0  # This takes fewer instructions than any plainer test.
    is_good = (np.uint32(bad) == 0) & (gain != 0) & is_finite
    return offset if is_good else _NAN


@tm.jit
def _stage_code(coding: Coding, stage: int) -> np.uint32:
    """The code of a stage, or that of the first if it has none."""
    return np.uint32(coding.codes[stage if coding.codes[stage] >= 0 else 0])


@tm.jit
def _four(
    frames: Array, module: int, plane: int, first: int, stop: int, band: slice
) -> tuple[Array, ...]:
    """A band of one plane of each of a group's frames. A short group repeats its last frame."""
    last = stop - 1
    return (
        frames[first, module, plane, band],
        frames[min(first + 1, last), module, plane, band],
        frames[min(first + 2, last), module, plane, band],
        frames[last, module, plane, band],
    )


@tm.jit
def _correct_in_one_stage(
    words: tuple[Array, ...],
    frames: int,
    stage: int,
    cell: int,
    tables: GainTables,
    rules: GainRules,
    out: tuple[Array, ...],
) -> None:
    """The first pass, for a group of so many frames."""
    offsets = _plane(tables.offset, stage, cell)
    gains = _plane(tables.gain, stage, cell)
    masks = _plane(tables.mask, stage, cell)
    decoding, like, bad_bits = rules.decoding, rules.like, rules.bad_bits
    if frames == _GROUP:
        a, b, c, d = words
        to_a, to_b, to_c, to_d = out
        for p in range(len(a)):
            gain = gains[p]
            offset = _usable_offset(offsets[p], gain, masks[p] & bad_bits)
            to_a[p] = (_value(a[p], decoding, like) - offset) / gain
            to_b[p] = (_value(b[p], decoding, like) - offset) / gain
            to_c[p] = (_value(c[p], decoding, like) - offset) / gain
            to_d[p] = (_value(d[p], decoding, like) - offset) / gain
        return
    for frame in range(frames):
        own, to = words[frame], out[frame]
        for p in range(len(own)):
            gain = gains[p]
            offset = _usable_offset(offsets[p], gain, masks[p] & bad_bits)
            to[p] = (_value(own[p], decoding, like) - offset) / gain


@tm.jit
def _mark(
    told: tuple[Array, ...],
    cell: int,
    thresholds: ConstantTable | None,
    coding: Coding | None,
    marks: NDArray[np.uint8],
) -> None:
    """The second pass. `told` has the levels or the codes of a group's frames."""
    a, b, c, d = told
    if thresholds is not None:
        lower, upper = _plane(thresholds, 0, cell), _plane(thresholds, 1, cell)
        for p in range(len(a)):
            highest = np.float32(max(a[p], b[p], c[p], d[p]))
            marks[p] = (highest > lower[p]) | (not lower[p] <= upper[p])
    if coding is not None:
        first, code_bits = np.uint32(coding.codes[0]), coding.code_bits
        for p in range(len(a)):
            differs = (np.uint32(a[p]) ^ first) | (np.uint32(b[p]) ^ first)
            differs |= (np.uint32(c[p]) ^ first) | (np.uint32(d[p]) ^ first)
            marks[p] = np.uint32(differs & code_bits) != 0


@tm.jit
def _correct_and_mark(
    words: Array,
    told: Array,
    cell: int,
    tables: GainTables,
    thresholds: ConstantTable | None,
    rules: GainRules,
    coding: Coding | None,
    marks: NDArray[np.uint8],
    out: Array,
) -> None:
    """The first two passes in one, for a frame that shares its constants with no other."""
    offsets, gains = _plane(tables.offset, 0, cell), _plane(tables.gain, 0, cell)
    masks = _plane(tables.mask, 0, cell)
    if thresholds is not None:
        lower, upper = _plane(thresholds, 0, cell), _plane(thresholds, 1, cell)
    decoding, like, bad_bits = rules.decoding, rules.like, rules.bad_bits
    for p in range(len(words)):
        gain = gains[p]
        offset = _usable_offset(offsets[p], gain, masks[p] & bad_bits)
        out[p] = (_value(words[p], decoding, like) - offset) / gain
        if thresholds is not None:
            marks[p] = (np.float32(told[p]) > lower[p]) | (not lower[p] <= upper[p])
        if coding is not None:
            code = np.uint32(np.uint32(told[p]) & coding.code_bits)
            marks[p] = code != np.uint32(coding.codes[0])


@tm.jit
def _list_marked(
    marks: NDArray[np.uint8], listed: NDArray[np.uint32], starts: NDArray[np.uint32]
) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """The scattered marked pixels, and the first pixels of crowded strips. Both are views."""
    words = marks.view(np.uint64)  # Words of 8 marks that are all 0 are skipped.
    # Every place is written, and kept only if it counts. A branch would often be mispredicted.
    marked_words = np.empty(len(words) + 1, np.uint32)
    count, crowded = np.uint64(0), 0
    for strip in range(len(words) // _WORDS_IN_STRIP):
        own = range(np.uint64(strip * _WORDS_IN_STRIP), np.uint64((strip + 1) * _WORDS_IN_STRIP))
        with_marks = 0
        for word in own:
            with_marks += words[word] != 0
        if with_marks >= _CROWD:
            starts[crowded] = strip * _STRIP
            crowded += 1
        elif with_marks:
            for word in own:
                marked_words[count] = word
                count += np.uint64(words[word] != 0)
    found = np.uint64(0)
    for word in marked_words[:count]:
        for k in range(_MARKS_IN_WORD):
            p = np.uint32(word * _MARKS_IN_WORD + k)
            listed[found] = p
            found += np.uint64(marks[p])
    return listed[:found], starts[:crowded]


@tm.jit
def _correct_marked(
    words: Array,
    told: Array,
    cell: int,
    marked: NDArray[np.uint32],
    tables: GainTables,
    thresholds: ConstantTable | None,
    rules: GainRules,
    coding: Coding | None,
    out: Array,
) -> int:
    """The third pass, for one frame. It gives the change in the pixels without constants."""
    offsets, offset_step = _plane(tables.offset, 0, cell), tables.offset.stage_step
    gains, gain_step = _plane(tables.gain, 0, cell), tables.gain.stage_step
    masks, mask_step = _plane(tables.mask, 0, cell), tables.mask.stage_step
    if thresholds is not None:
        lower, upper = _plane(thresholds, 0, cell), _plane(thresholds, 1, cell)
    decoding, like, has_constants = rules.decoding, rules.like, rules.has_constants
    lacking = 0
    for p in marked:
        stage, is_told = STAGES, True
        if thresholds is not None:
            level = np.float32(told[p])
            stage = int(level > lower[p]) + int(level > upper[p])
            is_told = lower[p] <= upper[p]
        if coding is not None:
            code = np.int64(np.uint32(told[p]) & coding.code_bits)
            for candidate in range(STAGES):
                stage = candidate if code == coding.codes[candidate] else stage
        is_known = has_constants[np.uint64(stage)]
        lacking += not is_known

        # Unsigned places spare the test for a negative index.
        stage = stage if is_known else 0
        gain = gains[np.uint64(stage * gain_step + p)]
        mask = masks[np.uint64(stage * mask_step + p)] & rules.bad_bits
        offset = _usable_offset(offsets[np.uint64(stage * offset_step + p)], gain, mask)
        value = (_value(words[p], decoding, like) - offset) / gain
        out[p] = value if is_known & is_told else _NAN
    if not has_constants[0]:  # They were counted with all of their frame.
        lacking -= len(marked)
    return lacking


@tm.jit
def _correct_crowded(
    words: Array,
    told: Array,
    cell: int,
    starts: NDArray[np.uint32],
    tables: GainTables,
    thresholds: ConstantTable | None,
    rules: GainRules,
    coding: Coding | None,
    out: Array,
) -> int:
    """As `_correct_marked`, in vectors, for the whole strips that begin at `starts`.

    The later stages take turns, as the planes of all at once would evict each other from the cache.
    """
    if thresholds is not None:
        lower, upper = _plane(thresholds, 0, cell), _plane(thresholds, 1, cell)
    decoding, like, bad_bits = rules.decoding, rules.like, rules.bad_bits
    has_first = rules.has_constants[0]
    lacking = 0
    for stage in range(1, STAGES):
        is_known, is_second = rules.has_constants[stage], stage == 1
        place = stage if is_known else 0
        offsets, gains = _plane(tables.offset, place, cell), _plane(tables.gain, place, cell)
        masks = _plane(tables.mask, place, cell)
        if coding is not None:
            first, own = _stage_code(coding, 0), _stage_code(coding, stage)
            other = _stage_code(coding, 2 if is_second else 1)
        for start in starts:
            in_stage = in_none = np.int32(0)
            # Unsigned places and counts of 32 bits keep the vectors wide.
            for p in range(np.uint64(start), np.uint64(min(start + _STRIP, len(words)))):
                is_in_stage, is_told = False, True
                if thresholds is not None:
                    level = np.float32(told[p])
                    over_lower, over_upper = level > lower[p], level > upper[p]
                    is_in_stage = over_lower != over_upper if is_second else over_lower & over_upper
                    is_told = lower[p] <= upper[p]
                if coding is not None:
                    code = np.uint32(np.uint32(told[p]) & coding.code_bits)
                    is_in_stage = (code == own) & (code != first)
                    is_told = (code == first) | (code == own) | (code == other)
                    in_none = np.int32(in_none + (not is_told))
                in_stage = np.int32(in_stage + is_in_stage)

                gain, before = gains[p], out[p]
                offset = _usable_offset(offsets[p], gain, masks[p] & bad_bits)
                value = (_value(words[p], decoding, like) - offset) / gain
                value = value if is_known else _NAN
                value = value if is_in_stage else before
                out[p] = value if is_told else _NAN
            if has_first and not is_known:
                lacking += int(in_stage)
            if is_known and not has_first:  # They were counted with all of their frame.
                lacking -= int(in_stage)
            if has_first and is_second:  # Every turn finds the same pixels in no stage.
                lacking += int(in_none)
    return lacking


@tm.jit
def _cell_place(cell_id: float, lookup: CellLookup) -> int:
    if not len(lookup.ids):
        return 0
    low, high = 0, len(lookup.ids) - 1
    while low < high:
        middle = (low + high) // 2
        if lookup.ids[middle] < cell_id:
            low = middle + 1
        else:
            high = middle
    return int(lookup.places[low]) if lookup.ids[low] == cell_id else UNKNOWN_CELL


@tm.jit
def correct_module(
    raw: Array,
    told: Array,
    module: int,
    cell_ids: NDArray[np.float64],
    stages: NDArray[np.int64],
    lookup: CellLookup,
    tables: GainTables,
    rules: GainRules,
    out: NDArray[np.float32],
) -> int:
    """Correct one module. It gives the pixels in a stage without constants, or `UNKNOWN_CELL`.

    Parameters
    ----------
    raw, told, out
        The words, what tells their stages, and the photons, as (frame, module, plane, pixel).
    cell_ids, stages
        Each frame's cell, and the stage of those of its pixels that tell no other.
    """
    lacking = 0
    for start in range(0, raw.shape[-1], _BAND):
        offset, gain = _from_pixel(tables.offset, start), _from_pixel(tables.gain, start)
        mask, thresholds = _from_pixel(tables.mask, start), _from_pixel(tables.thresholds, start)
        own, band = (
            GainTables(offset, gain, mask, thresholds),
            slice(start, min(start + _BAND, raw.shape[-1])),
        )
        found = _correct_band(raw, told, module, cell_ids, stages, lookup, own, rules, out, band)
        if found == UNKNOWN_CELL:
            return UNKNOWN_CELL
        lacking += found
    return lacking


@tm.jit
def _from_pixel(table: ConstantTable | None, pixel: int) -> ConstantTable | None:
    if table is None:
        return None
    return ConstantTable(table.values[pixel:], table.stage_step, table.cell_step)


@tm.jit
def _correct_band(
    raw: Array,
    told: Array,
    module: int,
    cell_ids: NDArray[np.float64],
    stages: NDArray[np.int64],
    lookup: CellLookup,
    tables: GainTables,
    rules: GainRules,
    out: NDArray[np.float32],
    band: slice,
) -> int:
    """`correct_module` for a band of the pixels, at whose start the tables begin."""
    first, last, pixels = 0, len(raw), band.stop - band.start
    thresholds, coding = tables.thresholds, rules.coding
    strips = -(-pixels // _STRIP)
    marks = np.zeros(strips * _STRIP, np.uint8)
    starts = np.empty(strips, np.uint32)
    listed = np.empty(len(marks) + 1, np.uint32)
    lacking = 0
    while first < last:
        cell = _cell_place(cell_ids[first], lookup)
        if cell == UNKNOWN_CELL:
            return UNKNOWN_CELL
        stage = stages[first]
        stop = first + 1
        while stop < min(first + _GROUP, last):
            if cell_ids[stop] != cell_ids[first] or stages[stop] != stage:
                break
            stop += 1
        frames = stop - first
        words, levels = (
            _four(raw, module, 0, first, stop, band),
            _four(told, module, -1, first, stop, band),
        )
        to = _four(out, module, 0, first, stop, band)
        first = stop

        is_known = 0 <= stage < STAGES and rules.has_constants[stage]
        if frames == 1 and stage == 0 and is_known:
            _correct_and_mark(
                words[0], levels[0], cell, tables, thresholds, rules, coding, marks, to[0]
            )
        else:
            if is_known:
                _correct_in_one_stage(words, frames, stage, cell, tables, rules, to)
            else:
                for frame in range(frames):
                    to[frame].fill(_NAN)
                lacking += frames * pixels
            _mark(levels, cell, thresholds, coding, marks)
        if thresholds is None and coding is None:
            continue

        marked, crowded = _list_marked(marks, listed, starts)
        for frame in range(frames if len(crowded) or len(marked) else 0):
            word, level, row = words[frame], levels[frame], to[frame]
            lacking += _correct_crowded(
                word, level, cell, crowded, tables, thresholds, rules, coding, row
            )
            lacking += _correct_marked(
                word, level, cell, marked, tables, thresholds, rules, coding, row
            )
    return lacking
