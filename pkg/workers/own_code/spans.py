"""Working out which places a subscript means for each train, to tell whether two trains meet."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...functors.runtime.arrays import Array
from .values import Value

# A length that only the data tells stands for each of these in turn.
_LENGTHS = (1, 100_003)
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}


class _Span(NamedTuple):
    """The least and the greatest value of an expression, in each train or in all."""

    low: Array
    high: Array


class Trains(NamedTuple):
    """A job's train IDs, and the frames of each train if that is known."""

    ids: Array
    frames: Array | None


def trains_meet(keys: Sequence[Value], trains: Trains) -> bool | None:
    """Whether two trains may mean the same place by these subscripts. None if it is unknown."""

    def spans(length: Array | int) -> list[_Span]:
        return [_Formulas(trains.ids, length).span(key) for key in keys]

    try:
        if not any(_overlap(spans(length), len(trains.ids)) for length in _LENGTHS):
            return False
        if trains.frames is None:
            return True
        # If each train's frames fill the room up to the next train's, the length is theirs.
        exact = spans(trains.frames)
        is_gapless = all(
            np.array_equal(np.ravel(each.low)[1:], np.ravel(each.high)[:-1] + 1) for each in exact
        )
        return not is_gapless or _overlap(exact, len(trains.ids))
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError):
        return None


def _overlap(spans: Sequence[_Span], trains: int) -> bool:
    low = np.concatenate([np.broadcast_to(span.low, trains) for span in spans])
    high = np.concatenate([np.broadcast_to(span.high, trains) for span in spans])
    order = np.argsort(low, kind="stable")
    order = order[(low <= high)[order]]
    # Where two trains overlap, some span begins before one of another train has ended.
    begins_early = low[order][1:] <= np.maximum.accumulate(high[order])[:-1]
    return bool((begins_early & (np.diff(order % trains) != 0)).any())


class _Formulas(NamedTuple):
    """Evaluates a `Value.formula` for all trains at once. It raises if it cannot."""

    ids: Array
    length: Array | int

    def span(self, value: Value) -> _Span:
        if isinstance(value.known, int | np.integer):
            return _exactly(value.known)
        name, *given = value.formula or ("",)
        if name == "index":
            return _exactly(np.arange(len(self.ids)))
        if name == "id":
            return _exactly(self.ids)
        if name == "len":
            return self._length(given[0], 0)
        if name == "item":
            return self._item(*given)
        if name == "in" and given[0].formula[0] in ("range", "arange"):
            return self.span(given[0])
        if name in ("range", "arange", "slice"):
            return self._range(*given)
        return self._operation(name, *map(self.span, given))

    def _length(self, of: Value, axis: int) -> _Span:
        if isinstance(of.known, np.ndarray):
            return _exactly(of.known.shape[axis])
        return _exactly(len(of.known) if isinstance(of.known, list | tuple) else self.length)

    def _item(self, container: Value, key: Value) -> _Span:
        if container.formula[:1] == ("shape",):
            return self._length(container.formula[1], int(self.span(key).low))
        (low, high), table = self.span(key), container.known
        if not np.array_equal(low, high):
            raise ValueError
        if isinstance(table, list | tuple) and all(isinstance(each, slice) for each in table):
            starts, stops = _exactly([(table[at].start, table[at].stop) for at in low]).low.T
            return _Span(starts, stops - 1)
        if isinstance(table, dict):
            return _exactly([table[each] for each in np.atleast_1d(low).tolist()])
        if not isinstance(table, np.ndarray | list | tuple | range) or np.ndim(table) != 1:
            raise TypeError
        return _exactly(np.asarray(table)[low])

    def _range(self, *bounds: Value) -> _Span:
        """Any step only leaves places out, unless it runs backwards."""
        start = _exactly(0) if len(bounds) == 1 else self.span(bounds[0])
        stop = self.span(bounds[min(len(bounds), 2) - 1])
        steps = [self.span(step) for step in bounds[2:] if step.known is not None]
        if any((each.low < 0).any() for each in (start, stop, *steps)):
            raise ValueError
        return _Span(start.low, stop.high - 1)

    def _operation(self, symbol: str, left: _Span, right: _Span) -> _Span:
        if symbol == "//" and (right.low <= 0).any():
            raise ValueError
        corners = np.broadcast_arrays(*(_OPERATORS[symbol](a, b) for a in left for b in right))
        return _Span(np.minimum.reduce(corners), np.maximum.reduce(corners))


def _exactly(numbers: Any) -> _Span:
    array = np.asarray(numbers)
    if array.dtype.kind not in "iu":
        raise TypeError
    return _Span(array.astype(np.int64), array.astype(np.int64))
