"""Refusing a selection that leaves nothing, whose result would look like a measurement of 0."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..functors.columns.ancestry import roots
from ..functors.columns.bundle import BLOCK_ROWS, Bundle
from ..functors.columns.column import Selection
from ..functors.columns.events import is_event
from ..functors.columns.program import blocks_of
from ..functors.columns.source import Source
from ..functors.errors import DataError
from ..planning.groups import Census
from ..planning.inputs import Feed, is_true
from ..reducers.sums import Count, Sum
from .sink import Sink

if TYPE_CHECKING:
    import xarray

_HOW_TO_CHOOSE = "[...] and frames() take positions from 0, and by_id() and pulses() take IDs."


def refuse_no_trains(source: Source) -> None:
    if not len(source) and _began_with_data(source):
        raise DataError(f"{source._label} leaves no train. {_HOW_TO_CHOOSE}")


def refuse_empty_selection(source: Source, censuses: Sequence[Census]) -> None:
    """Before the work. A list of rows may be empty, and so may some of the groups."""
    feeds = [census.feed for census in censuses]
    if all(feed.reducer.per_row or isinstance(feed.reducer, Sink) for feed in feeds):
        return
    refuse_no_trains(source)
    if not any(census.rows.any() for census in censuses) and _began_with_data(source):
        raise DataError(f"{source._label} leaves no frame of any train. {_HOW_TO_CHOOSE}")
    for feed in feeds:
        if feed.values.field.crops and not feed.values.field.size:
            raise DataError(f"{source._label} leaves no pixel. Is the roi() within the frame?")
    # A list or a count of no rows is a true answer.
    others = [each for each in feeds if not isinstance(each.reducer, Sink | Count)]
    others = [each for each in others if not each.reducer.per_row]
    if others and len(source) and all(map(_is_never_true, feeds)):
        raise DataError(
            f"where={others[0].reducer.where!r} is true for no row, so {others[0].name!r} has "
            "nothing to reduce."
        )


def _began_with_data(source: Source) -> bool:
    return any(root._present.any() for root in roots(source))


def _is_never_true(feed: Feed) -> bool:
    """Whether a stored ``where=`` leaves out every row. One that a step computes is not asked."""
    if feed.where is None or not feed.where.traits.slight:
        return False
    trains = np.arange(len(feed.ids))
    try:
        blocks = (Selection(trains[block]) for block in blocks_of(len(trains), BLOCK_ROWS >> 8))
        return not any(is_true(block.get(feed.where).array).any() for block in blocks)
    except DataError:  # Left to the train that it belongs to, which the caller may skip.
        return False


def refuse_sum_of_nothing(
    feeds: Sequence[Feed], bundle: Bundle, datasets: Mapping[Hashable, xarray.Dataset]
) -> None:
    """After the work, where a step has chosen the rows, and no other result would be lost."""
    sums = [feed for feed in feeds if _is_chosen_sum(feed, bundle)]
    if sums and all("count" in d and not d["count"].values.any() for d in datasets.values()):
        raise DataError(
            f"Your where= or your steps leave no value for {sums[0].name!r}, so it has no sum. "
            "If that may happen, use tm.MeanStd, which then gives NaN."
        )


def _is_chosen_sum(feed: Feed, bundle: Bundle) -> bool:
    is_chosen = feed.reducer.where is not None or bundle.dropped is not None
    if not is_chosen or not isinstance(feed.reducer, Sum):
        return False
    # Frames without events have rightly a sum of 0.
    return not is_event(bundle, bundle.resolve(feed.reducer.field))
