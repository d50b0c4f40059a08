"""Refusing a plain function in `apply_frames` whose result for a row depends on other rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..columns.field import Name
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.workspace import current
from .arguments import summary
from .outputs import Results

Block = Mapping[Name, Array]

# A worker tries the function at its blocks number 0, 8, 64, ... of those that have unlike rows.
_SPACING = 8
# A difference counts only if it comes back so often, which a random one does not.
_REPEATS = 12
# Of the largest value. A solver that stops when all rows have converged differs by less.
_TOLERANCE = 1e-6
_PLACE_TOLERANCE = 1e-2


class UnfitFunctionError(DataError):
    """The fault is the function's, so no train is skipped for it."""


class RowTrials:
    """One worker's trials of one function.

    A row is given to the function beside a copy of itself, and beside an unlike row. Its place
    and the block's size are the same both times, so BLAS and SIMD round it in the same way.
    """

    def __init__(self) -> None:
        self._row: Block | None = None
        self._blocks = 0
        self._next_trial = 0

    def see(self, block: Block, function: Callable[[Block], Results], given: object) -> None:
        """Take note of a block, and at times try the `function`, which calls the `given` one."""
        if self._blocks < self._next_trial:
            self._blocks += 1
            return
        if self._row is None:  # It is kept, since a block of large frames has only one.
            self._row = _row_of(block, 0)
        unlike = _unlike(block, self._row)
        if not len(unlike):
            return
        one, other = _row_of(block, unlike[0]), _row_of(block, unlike[-1])
        if not len(_unlike(one, other)):
            one = self._row
        with muted():
            mixes = _mixes(function, one, other) or _goes_by_place(function, one)
        if mixes:
            raise UnfitFunctionError(
                f"What {summary(given)} returns for one row depends on the other rows in its "
                "block, their number or its place, as after mean(axis=0), or max() without an "
                "axis. apply_frames() cuts blocks anywhere, so the result would be arbitrary. Use "
                "apply() to work on whole trains, or name the axes of one row, as in "
                "rows.max(axis=(1, 2))."
            )
        self._row = None
        self._blocks += 1
        self._next_trial = self._blocks * _SPACING


class Trials(dict[object, RowTrials]):
    """This thread's trials, by function."""


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Keep the trials out of the log and the report, since their rows run again."""
    scope = current.scope
    if scope is None:
        yield
        return
    was_muted, tallies = getattr(scope, "muted", False), scope.tallies.copy()
    vars(scope)["muted"] = True
    try:
        yield
    finally:
        vars(scope)["muted"], scope.tallies = was_muted, tallies


def _row_of(block: Block, row: int) -> Block:
    return {name: rows[row : row + 1].copy() for name, rows in block.items()}


def _unlike(block: Block, row: Block) -> Array:
    """The numbers of the rows that differ from this one."""
    differs = [~_equal(np.asarray(block[name]), np.asarray(row[name])) for name in block]
    by_row = [each.reshape(len(each), -1).any(axis=1) for each in differs if each.size]
    return np.flatnonzero(np.any(by_row, axis=0))


def _equal(these: Array, those: Array) -> Array:
    if these.dtype.hasobject:  # Such values may not even be comparable.
        return np.ones(these.shape, bool)
    equal: Array = (these == those) | ((these != these) & (those != those))
    return equal


def _mixes(function: Callable[[Block], Results], one: Block, other: Block) -> bool:
    def run(first: Block, second: Block) -> Results:
        pair = {name: _joined(first[name], second[name]) for name in first}
        return {name: rows.copy() for name, rows in function(pair).items()}

    try:
        together = run(one, other)
        for place, row in enumerate((one, other)):
            alone = run(row, row)
            for name in together:
                if not _agree(together[name][place], alone[name][place]) and all(
                    _agree(run(one, other)[name], together[name])
                    and _agree(run(row, row)[name], alone[name])
                    for _ in range(_REPEATS)
                ):
                    return True
    except Exception:  # If a row is at fault, the real work will say so.
        return False
    return False


def _goes_by_place(function: Callable[[Block], Results], row: Block) -> bool:
    """Whether a row gives something quite else as the second of two than it does alone."""

    def run() -> Results:
        alone = function({name: rows.copy() for name, rows in row.items()})
        first = {name: rows.copy() for name, rows in alone.items()}
        twice = function({name: _joined(rows, rows) for name, rows in row.items()})
        return {name: _joined(first[name], rows[1:]) for name, rows in twice.items()}

    try:
        for name, rows in run().items():
            if _differ_widely(*np.split(rows, 2)) and all(
                _agree(run()[name], rows) for _ in range(_REPEATS)
            ):
                return True
    except Exception:
        return False
    return False


def _differ_widely(these: Array, those: Array) -> bool:
    """SIMD may round the two places in other ways, which tips a few values over a threshold."""
    these, those = np.ma.filled(these, 0), np.ma.filled(those, 0)
    if these.dtype.kind in "fc":
        return not _agree(these, those, _PLACE_TOLERANCE)
    is_set = (these != 0) | (those != 0)
    return bool(4 * np.count_nonzero(~_equal(these, those)) > np.count_nonzero(is_set))


def _joined(first: Array, second: Array) -> Array:
    if isinstance(first, np.ma.MaskedArray) or isinstance(second, np.ma.MaskedArray):
        joined: Array = np.ma.concatenate([first, second])  # type: ignore[no-untyped-call]
        return joined
    return np.concatenate([first, second])


def _agree(these: Array, those: Array, tolerance: float = _TOLERANCE) -> bool:
    these, those = np.ma.filled(these, 0), np.ma.filled(those, 0)
    if these.dtype.kind not in "fc":
        return bool(_equal(these, those).all())
    largest = np.abs(these[np.isfinite(these)]).max(initial=0)
    return bool(np.allclose(these, those, rtol=0, atol=tolerance * largest, equal_nan=True))
