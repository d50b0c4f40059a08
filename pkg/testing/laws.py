"""Checking a reducer against the laws that the engine relies on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.call import Call
from ..engine.intake import Intake
from ..functors.columns.column import Selection
from ..functors.columns.field import as_index
from ..functors.runtime.arrays import Array
from ..functors.runtime.public import suggests_options
from ..functors.sources.adapters import trains
from ..planning.inputs import Feed
from ..reducers.base import Arrays, Batch, Reducer
from ..reducers.state import Key, State
from ..workers.options import Options

_LAWS = {
    "repetition": "the same rows gave other bits. Keep all that changes in the state, not on self",
    "batches": "the rows gave another result train by train than all at once. update must add "
    "to what the state holds, for each row's own group",
    "identity": "merging with an empty state changed the result. Each Slot's fill must stand "
    "for no rows, and merge must add the other state to the first, in place",
    "splitting": "two merged parts differ from the whole. merge must bring all of the other "
    "state into the first, in place",
    "associativity": "(a + b) + c differs from a + (b + c). merge must leave a state that can be "
    "merged again",
    "order": "the trains gave another result in reverse. Break ties by batch.index and "
    "batch.frame, or set ordered = True",
    "pixelwise": "a region, or other batches, gave other bits than whole rows at once. Treat each "
    "pixel on its own and add rows one by one, or set pixelwise = False",
}


@suggests_options()
def check_reducer(reducer: Reducer, source: Any, *, rtol: float = 1e-9) -> None:
    """Raise an ``AssertionError`` that names the law, if a reducer breaks one on this source.

    The laws are repetition, batches, identity, splitting, associativity, order (unless it is
    `Reducer.ordered`) and the promise of `Reducer.pixelwise`. Nor may it change its input.

    Parameters
    ----------
    source
        A small source, read all at once, with rows in at least three trains.
    rtol
        How far floats may differ where only rounding should, relative to an output's largest.

    Examples
    --------
    >>> tm.testing.check_reducer(tm.MeanStd(), np.arange(12.0).reshape(6, 2))
    >>> class Forgetful(tm.Sum):
    ...     def merge(self, state, other):
    ...         pass
    >>> tm.testing.check_reducer(Forgetful(), np.arange(6))
    Traceback (most recent call last):
    AssertionError: Forgetful(field='data') breaks the law of identity: ...
    """
    with Call(Options(backend="serial")) as call:
        feed = Feed.of("reducer", reducer, call.bind(trains(source)))
        index = np.arange(len(feed.ids))
        index = index[Selection(index).get(feed.values).counts > 0]
        if len(index) < 3:
            raise ValueError(f"check_reducer needs rows in 3 trains or more, not {len(index)}.")
        guarded: Any = _Guarded(feed.reducer)
        trial = _Trial(dataclasses.replace(feed, reducer=guarded), index, rtol)
        if not guarded.rows_seen:
            raise ValueError("check_reducer needs rows that by=, where= and weights= leave in.")
        trial.check_merging()
        if feed.reducer.pixelwise:
            trial.check_pixels()


class _Guarded:
    """Stands in for a reducer, which gets a copy of the rows and must leave that as it is."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self.rows_seen = 0

    def update(self, state: Arrays, batch: Batch) -> Mapping[str, Array] | None:
        values = batch.values.copy()
        self.rows_seen += len(values)
        kept = self._reducer.update(state, dataclasses.replace(batch, values=values))
        if values.tobytes() != batch.values.tobytes():
            raise AssertionError(f"{self!r} changes batch.values, which other reducers share.")
        return kept

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def __repr__(self) -> str:
        return repr(self._reducer)


class _Trial:
    def __init__(self, feed: Feed, index: Array, rtol: float) -> None:
        self.feed, self.index, self.rtol = feed, index, rtol
        whole = self.state([index])
        self.keys: list[Key] = whole.keys
        self.expected = self.outputs(whole)

    def state(self, batches: Sequence[Array], feed: Feed | None = None) -> State:
        feed = feed or self.feed
        state = feed.new_state()
        for batch in batches:
            Intake(feed, state).take(Selection(batch))
        return state

    def outputs(self, state: State) -> Arrays:
        """Finished outputs, in an order that does not depend on how the state came about."""
        order = state.places(self.keys)
        outputs = state.finish()
        if self.feed.reducer.per_row:
            outputs["group"] = np.argsort(order)[outputs["group"]]
            order = np.lexsort((outputs["frame"], outputs["index"]))
        return {name: array[order] for name, array in outputs.items()}

    def check_merging(self) -> None:
        def part(index: Array) -> State:
            return self.state([index])

        def merged(state: State, later: State) -> State:
            state.merge(*later.snapshot())
            return state

        def empty() -> State:
            state = self.state([])
            state.places(self.keys)
            return state

        index, rtol = self.index, self.rtol
        self.compare("repetition", part(index), 0)
        self.compare("batches", self.state(list(index[:, None])), rtol)
        self.compare("identity", merged(part(index), empty()), rtol)
        self.compare("identity", merged(empty(), part(index)), rtol)
        for cut in (1, len(index) // 2, len(index) - 1):
            self.compare("splitting", merged(part(index[:cut]), part(index[cut:])), rtol)
        a, b, c = np.array_split(index, 3)
        self.compare("associativity", merged(merged(part(a), part(b)), part(c)), rtol)
        self.compare("associativity", merged(part(a), merged(part(b), part(c))), rtol)
        if not self.feed.reducer.ordered:
            self.compare("order", self.state(list(index[::-1, None])), rtol)

    def check_pixels(self) -> None:
        shape = self.feed.values.field.shape
        for name, array in self.expected.items():
            if array.ndim <= len(shape) or array.shape[array.ndim - len(shape) :] != shape:
                raise AssertionError(
                    f"{self.feed.reducer!r} is pixelwise, so its output {name!r} must end in the "
                    f"field's shape {shape}, but each group has {array.shape[1:]}."
                )
        self.compare("pixelwise", self.state(list(self.index[:, None])), 0)
        for region in (
            tuple(range(min(n, 1)) for n in shape),
            tuple(range(n // 2, n) for n in shape),
        ):
            state = self.state([self.index], self.feed.narrow(region))
            self.compare("pixelwise", state, 0, as_index(region))

    def compare(self, law: str, state: State, rtol: float, region: tuple[Any, ...] = ()) -> None:
        found = self.outputs(state)
        for name, expected in self.expected.items():
            if difference := difference_of(found[name], expected[(..., *region)], rtol):
                raise AssertionError(
                    f"{self.feed.reducer!r} breaks the law of {law}: {_LAWS[law]}. "
                    f"Its output {name!r} {difference}."
                )


def difference_of(found: Array, expected: Array, rtol: float) -> str | None:
    """Words for the first place where two arrays differ, or None if there is none."""
    if found.shape != expected.shape:
        return f"has shape {found.shape} instead of {expected.shape}"
    a, b = np.asarray(found), np.asarray(expected)
    if b.dtype.kind in "fc":
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        same = np.isclose(a, b, rtol=0, atol=rtol * scale, equal_nan=True)
    else:
        same = (a == b) | ((a != a) & (b != b))
    hidden = np.ma.getmaskarray(expected)
    wrong = np.argwhere((np.ma.getmaskarray(found) != hidden) | ~(same | hidden))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return f"is {found[at]} instead of {expected[at]} at {at}"
