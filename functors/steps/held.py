"""The memory that a worker holds to run users' functions and steps, for ``memory=`` to count."""

from __future__ import annotations

from collections.abc import Iterable

from ..columns.column import Column, walk
from .apply import held_by_kernels, most_rows
from .frame_call import FrameCall
from .pixel_paths import TRIAL_BYTES_FOR_A_PIXEL
from .regions import is_built_in

# `RowTrials` holds single rows and pairs of them, their results, and what compares those.
_ROWS_IN_A_TRIAL = 12


def users_calls(columns: Iterable[Column]) -> list[FrameCall]:
    """The calls of users' code on blocks of rows that these columns rest on."""
    calls = [column for column in walk(columns) if isinstance(column, FrameCall)]
    return [call for call in calls if not is_built_in(type(call.cutting.function))]


def made_of_a_row(call: FrameCall) -> int:
    """The bytes of a row's outputs, which stay until its block is done."""
    return sum(field.nbytes for field in (call.outputs or {}).values())


def held_in_probe(call: FrameCall) -> int:
    """The bytes with which a function is first run. After a kernel, it gets a whole train."""
    calls = [column for column in walk([call]) if isinstance(column, FrameCall)]
    row = sum(each.field.nbytes + made_of_a_row(each) for each in calls) + call.field.nbytes
    rows = most_rows(call) if call.counts is None else 1
    return held_by_kernels([call]) + rows * row + held_for_trials(users_calls([call]))


def held_for_trials(calls: Iterable[FrameCall]) -> int:
    """The bytes with which a worker tries these functions, one at a time, on whole frames."""
    waiting = largest = 0
    for call in calls:
        row = sum(column.field.nbytes for column in call.named.values())
        if call.is_plain_function:
            waiting += row  # It is kept until an unlike row comes.
            largest = max(largest, _ROWS_IN_A_TRIAL * max(row, made_of_a_row(call)))
        if call.cutting.images is not None:
            largest = max(largest, TRIAL_BYTES_FOR_A_PIXEL * call.field.size)
    return waiting + largest
