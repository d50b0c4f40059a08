"""A reducer's state over all updates so far, in one of the engine's collectors."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine.collectors import Collector, Held, Listed, Merged
from ..engine.sink import Sink
from ..functors.columns.field import Field
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes
from ..planning.groups import Census
from ..planning.inputs import Feed
from ..reducers.base import Reducer, Slot
from ..results.rules import attributes_of
from .recycler import Recycler
from .regions import Regions, can_be_cut, common_pieces, cut
from .scan_steps import merge_by_step, stand_ins

if TYPE_CHECKING:
    import xarray

# With tm.Steps each train keeps a state. An hour of 36,000 trains then takes up to 9.4 GB a group.
# A scan of profiles with 1,000 bins fits.
MOST_BYTES_FOR_STEPS = 256 << 10


def check_reducers(reducers: Mapping[Any, Reducer]) -> None:
    """Refuse the reducers that cannot grow, before any file is there."""
    named = isinstance(reducers, Mapping) and reducers
    if not named or not all(isinstance(each, Reducer) for each in reducers.values()):
        raise TypeError("The reducers must be a dict, such as {'total': tm.Sum('data')}.")
    for name, reducer in reducers.items():
        if isinstance(reducer, Sink):
            raise ValueError(
                f"{name!r} is a {type(reducer).__name__}, whose file cannot grow. Follow the run "
                "with tm.Collect, and write the frames with tm.reduce once it has ended."
            )
        slots: Mapping[str, Slot] = {}
        with contextlib.suppress(Exception):  # It may need the real field, and is then asked again.
            slots = reducer.state(Field((), np.dtype(np.float64), framed=True))
        _check_slots(name, reducer, slots)


def _check_slots(name: Hashable, reducer: Reducer, slots: Mapping[str, Slot]) -> None:
    if not reducer.per_row and any(slot.kept for slot in slots.values()):
        raise ValueError(
            f"{name!r} is a {type(reducer).__name__}, which needs all rows at once and so cannot "
            "follow a run. Use tm.MeanStd, or tm.Histogram, whose counts give a median to within "
            "one bin, or call tm.reduce once the run has ended."
        )


def check_feed(feed: Feed) -> None:
    """Refuse what shows only once the fields are known."""
    _check_slots(feed.name, feed.reducer, feed.slots)
    if stand_ins(feed.reducer.by) and feed.group_bytes > MOST_BYTES_FOR_STEPS:
        raise ValueError(
            f"{feed.name!r} is grouped by tm.Steps, for which a follower keeps a state for each "
            f"train. That would take {format_bytes(feed.group_bytes)}, and the limit is "
            f"{format_bytes(MOST_BYTES_FOR_STEPS)}. Group by tm.Bins, or by the motor's target."
        )


def in_words(feed: Feed, given: Reducer) -> str:
    """All that must be the same in two updates for their states to merge."""
    field = feed.field
    slots = [(name, slot.shape, np.dtype(slot.dtype).str) for name, slot in feed.slots.items()]
    labels = [(each.name, each.column.field.dtype.kind) for each in feed.labels]
    reducer = re.sub(r"0x[0-9a-f]+", "", repr(given))  # Addresses differ between processes.
    return repr((reducer, field.shape, field.modules, field.framed, sorted(slots), labels))


def without_regions(reducer: Reducer) -> Reducer:
    """A copy that gets whole rows."""
    whole_rows = copy.copy(reducer)
    whole_rows.pixelwise = False
    return whole_rows


class Total:
    """Takes in the collectors of one reducer, update after update.

    Parameters
    ----------
    census
        That of any update. It tells the reducer and its fields.
    spare
        The memory that the state may take.
    """

    def __init__(self, census: Census, spare: float) -> None:
        self._spare = spare
        self._census = dataclasses.replace(census, grows=True)
        self._collector: Merged | None = None
        self._results = Recycler()
        self._readings: dict[str, list[Array]] = {}
        for name in stand_ins(census.feed.reducer.by):
            self._readings[name] = []

    def _new_collector(self, regions: Regions, census: Census) -> Merged:
        kind = Listed if census.feed.reducer.per_row else Merged
        return kind(census, regions, self._spare)

    @property
    def nbytes(self) -> int:
        """The state, and the results: those kept for their memory, or one about as large."""
        state = 0 if self._collector is None else self._collector.unsaved_bytes({})[0]
        return state + max(state, self._results.nbytes)

    def can_take(self, regions: Regions) -> bool:
        """Whether the states of these regions can be merged with those so far."""
        if self._collector is None or list(regions) == list(self._collector.regions):
            return True
        return can_be_cut(self._census.feed)

    def add(self, update: Collector) -> None:
        assert isinstance(update, Merged | Held)
        self._add_levels(update.census.levels)
        for name, grouping in stand_ins(update.census.feed.reducer.by).items():
            self._readings[name].append(grouping.readings)
        self._cut_to_fit(update.regions)
        self._take_in(update)

    def pass_over(self, trains: int) -> None:
        """Note trains that have no data."""
        for readings in self._readings.values():
            readings.append(np.full(trains, np.nan))

    def _add_levels(self, levels: tuple[Array, ...] | None) -> None:
        """A stored label has its place in the result even if ``where=`` leaves it no row."""
        known, united = self._census.levels, None
        # They are unknown in an update whose filters have run with the reducers.
        if known is not None and levels is not None:
            united = tuple(np.union1d(*pair) for pair in zip(known, levels, strict=True))
        self._census = dataclasses.replace(self._census, levels=united)

    def _cut_to_fit(self, regions: Regions) -> None:
        old = self._collector
        if old is None:
            self._collector = self._new_collector(regions, self._census)
            return
        pieces = common_pieces(old.regions, regions, self._census.feed.values.field.shape)
        if len(pieces) > len(old.regions):
            self._collector = self._new_collector(pieces, self._census)
            self._take_in(old)

    def _take_in(self, other: Merged | Held) -> None:
        assert self._collector is not None
        for number, keys, arrays, _ in other.parts():
            assert arrays is not None
            region, pieces = other.regions[number], self._collector.regions
            for piece, own in cut(self._census.feed, arrays, region, pieces):
                self._collector.state(piece).merge(keys, own)

    def dataset(self, ids: Array, reducer: Reducer) -> xarray.Dataset:
        """The result over the trains `ids`. `reducer` is the one that the user gave."""
        assert self._collector is not None
        feed = dataclasses.replace(self._census.feed, ids=ids)
        census = dataclasses.replace(self._census, feed=feed)
        census.__dict__["blank"] = self._census.blank  # Making it again would rehearse the reducer.
        if self._readings:
            shown = self._by_step(census)
        else:
            shown = self._new_collector(self._collector.regions, census)
            shown.states = self._collector.states
        # A loop holds on to one result while the next is made, so two take turns.
        self._results.most_bytes = min(2 * shown.census.output_bytes, self._spare / 4)
        shown.allocate = self._results
        dataset = shown.dataset(final=False)
        if feed.reducer.per_row:  # Its rows are views of the state, which users must not reach.
            dataset = dataset.copy(deep=True)
        for name, grouping in stand_ins(feed.reducer.by).items():
            if name in dataset.dims:  # By this, `tm.combine` tells the same step in two results.
                readings = np.concatenate(self._readings[name])
                one_run = np.zeros(len(ids), np.int64)
                dataset[name].attrs["tolerance"] = grouping.steps._tolerance(readings, ids, one_run)
        described = copy.copy(feed.reducer)
        described.by = reducer.by
        own = {**attributes_of(described), "groups": ", ".join(each.name for each in feed.labels)}
        dataset.attrs = {**own, **dataset.attrs}
        return dataset

    def _by_step(self, census: Census) -> Merged:
        assert self._collector is not None
        feed = census.feed
        groupings = stand_ins(feed.reducer.by)
        steps = {
            axis: groupings[each.name].steps.find(
                np.concatenate(self._readings[each.name]), feed.ids
            )
            for axis, each in enumerate(feed.labels)
            if each.name in groupings
        }
        if census.levels is not None:
            levels = list(census.levels)
            for axis, of_trains in steps.items():
                found = of_trains[levels[axis].astype(np.int64)]
                levels[axis] = np.unique(found[~np.isnan(found)])
            census = dataclasses.replace(census, levels=tuple(levels))
        shown = self._new_collector(self._collector.regions, census)
        for region, state in self._collector.states.items():
            merge_by_step(state, steps, shown.state(region))
        return shown

    def to_plain(self) -> dict[str, Any]:
        """Lists, dicts, numbers, text and arrays alone. The keys are part of a file format."""
        assert self._collector is not None
        regions = [
            region and [[axis.start, axis.stop] for axis in region if isinstance(axis, range)]
            for region in self._collector.regions
        ]
        states = self._collector.states.items()
        return {
            "regions": regions,
            "states": [[n, state.keys, state.grouped(), state.kept()] for n, state in states],
            "levels": self._census.levels,
            "readings": {name: np.concatenate(each) for name, each in self._readings.items()},
        }

    def restore(self, plain: Mapping[str, Any]) -> None:
        self._add_levels(plain["levels"])
        self._readings = {name: [readings] for name, readings in plain["readings"].items()}
        regions = [region and tuple(range(*axis) for axis in region) for region in plain["regions"]]
        self._collector = self._new_collector(regions, self._census)
        for number, keys, grouped, kept in plain["states"]:
            state = self._collector.state(number)
            state.restore(keys, grouped)
            if kept:
                state.keep(kept)
