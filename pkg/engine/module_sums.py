"""Sums over modules, such as lit pixels, where each module has a share of its own.

A share gives back its module's part of each row's sums. The caller adds the parts in the modules'
order, as one worker would have done, and hands the totals to the reducers of small values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..functors.columns.column import Column, Selection, Values, sharing_regions
from ..functors.columns.field import whole
from ..functors.columns.objects import conform
from ..functors.columns.program import Program
from ..functors.runtime.arrays import Array
from ..functors.steps.frame_call import FrameCall, Output
from ..functors.steps.outputs import ModuleTotals
from ..planning.inputs import Feed
from .pipeline import Pipeline


class WindowSums(NamedTuple):
    """One module's part in a window of rows.

    Attributes
    ----------
    sums
        What each step returned for the rows.
    stored
        The reducers' other columns, so that the caller reads no file. The first module has them.
    """

    trains: Array
    rows: Array | None
    sums: list[object]
    stored: list[Values]


def _columns(feeds: Sequence[Feed]) -> tuple[list[Column], list[Output], list[FrameCall]]:
    """The stored columns, the sums, and the steps that make those."""
    columns = list(dict.fromkeys(column for feed in feeds for column in feed.columns))
    stored = [column for column in columns if column.traits.slight]
    outputs = [column for column in columns if isinstance(column, Output)]
    return stored, outputs, list(dict.fromkeys(output.call for output in outputs))


def steps_of_module(feeds: Sequence[Feed], module: int) -> list[FrameCall]:
    """The steps that make the feeds' sums, each on this module alone."""
    with sharing_regions():
        return [
            call.within(call.cutting.modules(whole(call.field.shape))[module])
            for call in _columns(feeds)[2]
        ]


def sum_one_module(
    pipeline: Pipeline, feeds: Sequence[Feed], module: int, window: Selection
) -> WindowSums:
    """Take a window through the pipeline's only turn, and make its sums for the gathered feeds."""
    window, blocks = pipeline.in_blocks(window)
    stored, program = _columns(feeds)[0], Program()

    def emit(own: FrameCall) -> ModuleTotals:
        totals = ModuleTotals(len(window))
        own.advise(window)
        sums = own.emit_function(program, window)
        program.add(lambda block: totals.add(0, block, sums.rows))
        return totals

    with sharing_regions():
        totals = [emit(own) for own in steps_of_module(feeds, module)]
        pipeline.run_turn(program, window, blocks, 0)
    sums = [each.of(slice(None)) for each in totals]
    values = [window.get(column) for column in stored if module == 0]
    return WindowSums(window.index, window.row, sums, values)


def added_up(feeds: Sequence[Feed], modules: Sequence[WindowSums]) -> Selection:
    """The window, which has the values of all the feeds' columns."""
    window = Selection(modules[0].trains, modules[0].rows)
    stored, outputs, calls = _columns(feeds)
    for column, values in zip(stored, modules[0].stored, strict=True):
        window.put(column, values)
    all_rows, results = slice(0, len(window)), {}
    for number, call in enumerate(calls):
        totals = ModuleTotals(len(window))
        for module, part in enumerate(modules):
            totals.add(module, all_rows, part.sums[number])
        results[call] = call.finished(call.cutting.after_adding(totals.of(all_rows)), len(window))
    for output in outputs:
        rows = conform(results[output.call][output.key], output.field, f"Field {output.key!r}")
        window.put(output, Values(rows, np.ones(len(window), np.int64)))
    return window
