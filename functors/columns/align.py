"""Lining up the rows of one field with those of another."""

from __future__ import annotations

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array, blank, starts
from .column import Column, Selection
from .program import Buffer, Program


def check_rows(counts: Array, others: Array, ids: Array, names: tuple[object, object]) -> None:
    """Refuse two fields with frames whose numbers differ in a train where both have some."""
    wrong = ((counts != others) & (counts > 0) & (others > 0)).nonzero()[0]
    if len(wrong):
        at = wrong[0]
        raise DataError(
            f"Train {ids[at]} has {counts[at]} rows of {names[0]!r} but {others[at]} of "
            f"{names[1]!r}, so they cannot be paired. Select the same frames from both."
        )


def check_pair(lead: Column, other: Column, ids: Array, names: tuple[object, object]) -> None:
    """Refuse a pair of columns that `beside` would refuse, if that can be told without reading."""
    if other.field.framed and lead.counts is not None and other.counts is not None:
        check_rows(lead.counts, other.counts, ids, names)


def beside(
    selection: Selection, counts: Array, other: Column, ids: Array, names: tuple[object, object]
) -> Array:
    """One row of `other` for each row of a field that has these `counts`.

    A train's single value serves all its rows. Where `other` has nothing, the rows are blank.
    """
    array, others = selection.get(other)
    if counts.tobytes() == others.tobytes():  # Far quicker than ==, for the few rows of a block.
        return array
    if other.field.framed:
        check_rows(counts, others, ids[selection.index], names)
        found = array[(counts > 0).repeat(others)]
    else:
        found = array[starts(others)[others > 0].repeat(counts[others > 0])]
    there = (others > 0).repeat(counts)
    if there.all():
        return found
    result = blank((len(there), *array.shape[1:]), array.dtype)
    result[there] = found
    return result


def buffer_beside(
    program: Program, selection: Selection, other: Column, ids: Array, names: tuple[object, object]
) -> Buffer:
    """`beside` in a program: a row of `other` for each single row, blank where it has none."""
    if other.has_rows(selection):
        return other.buffer_in(program, selection)

    def lined_up(rows: Selection) -> Array:
        return beside(rows, np.ones(len(rows), np.int64), other, ids, names)

    if other.traits.slight:
        return program.look_up(lined_up(selection))
    return selection.read_plainly(program, lined_up)
