"""Train IDs: exact 64-bit integers, or strings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array

MOST_TRAINS = 100_000_000
_MOST_SIGNED = np.iinfo(np.int64).max


def as_ids(values: Any, what: str = "Train IDs") -> Array:
    """A new array of IDs. Floats pass only while they are certain to be exact."""
    ids = np.array(values)
    if (ids.dtype.kind in "fO" and not isinstance(values, np.ndarray)) or ids.dtype.kind == "O":
        ids = _from_objects(np.array(values, object), ids)
    if ids.ndim == 2 and ids.shape[1] == 1:
        ids = ids[:, 0]
    if ids.ndim != 1:
        raise DataError(f"{what} must be one-dimensional, not of shape {ids.shape}.")
    if ids.dtype.kind in "SUT":
        return np.char.decode(ids) if ids.dtype.kind == "S" else np.array(ids.tolist(), str)
    if ids.dtype.kind == "u" and ids.dtype.itemsize == 8:
        return ids.astype(np.uint64)
    if ids.dtype.kind in "iu" or not ids.size:
        return ids.astype(np.int64)
    if ids.dtype.kind == "f":
        exact = (ids == np.floor(ids)) & (np.abs(ids) < 2.0 ** (np.finfo(ids.dtype).nmant + 1))
        if exact.all():
            return ids.astype(np.int64)
        raise DataError(f"{what} must be exact integers, but one is {ids.dtype} {ids[~exact][0]}.")
    raise DataError(f"{what} must be integers or strings, not {ids.dtype}.")


def _from_objects(objects: Array, otherwise: Array) -> Array:
    items = objects.ravel().tolist()
    if items and all(isinstance(item, int | np.integer) for item in items):
        items = [int(item) for item in items]
        if min(items) >= -_MOST_SIGNED and max(items) <= _MOST_SIGNED:
            return np.array(items, np.int64).reshape(objects.shape)
        if min(items) >= 0 and max(items) < 2**64:
            return np.array(items, np.uint64).reshape(objects.shape)
    if items and all(isinstance(item, str | bytes) for item in items):
        return np.array(items).reshape(objects.shape)
    return otherwise


def are_positions(ids: Array) -> bool:
    """Whether IDs count from 0, as those of a collection that was given none."""
    return ids.dtype.kind in "iu" and np.array_equal(ids, np.arange(len(ids)))


def comparable(lists: Sequence[Array]) -> list[Array]:
    """Lists of IDs in one type. NumPy would compare int64 with uint64 as rounded floats."""
    kinds = {ids.dtype.kind for ids in lists if len(ids)}
    if "U" in kinds:
        if len(kinds) > 1:
            raise DataError("Some train IDs are strings and some are numbers. Use one kind.")
        return [ids.astype(str) for ids in lists]
    if "u" in kinds and not any((ids < 0).any() for ids in lists if len(ids)):
        return [ids.astype(np.uint64) for ids in lists]
    if any((ids > _MOST_SIGNED).any() for ids in lists if len(ids)):
        raise DataError("Train IDs span more than 64 bits: some are negative and some above 2**63.")
    return [ids.astype(np.int64) for ids in lists]


def look_up(wanted: Array, ids: Array, what: str) -> Array:
    """The position of each wanted ID in `ids`, or -1. `what` names `ids` if it repeats one."""
    wanted, ids = comparable([wanted, ids])
    order = np.argsort(ids, kind="stable")
    ordered = ids[order]
    twice = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(twice):
        raise DataError(
            f"{what} has duplicate train IDs, such as {twice[0]}, so its trains cannot be found "
            "by ID. If these are frames of one train, open it with rows_per_train='auto'."
        )
    if not len(ids):
        return np.full(len(wanted), -1)
    at = np.minimum(ordered.searchsorted(wanted), len(ids) - 1)
    return np.where(ordered[at] == wanted, order[at], -1)


def trains_of_rows(
    rows: int, train_ids: Any, rows_per_train: Any, what: str
) -> tuple[Array, Array | None]:
    """Divide `rows` into trains. Gives their IDs, and their counts unless each is a bare row.

    `rows_per_train` is a number, one count for each train, or ``"auto"`` for runs of equal IDs.
    IDs may be given for each train or for each row.
    """
    ids = None if train_ids is None else as_ids(train_ids, f"The train IDs of {what}")
    counts: Array | None = None
    if isinstance(rows_per_train, str):
        if rows_per_train != "auto" or ids is None or len(ids) != rows:
            raise ValueError("rows_per_train='auto' needs a train ID for each row.")
        first = np.r_[True, ids[1:] != ids[:-1]][:rows].nonzero()[0]
        return ids[first], np.diff(first, append=rows)
    if rows_per_train is not None:
        counts = _counts(rows, np.asarray(rows_per_train), what)
    trains = rows if counts is None else len(counts)
    _check_trains(trains, what)
    if ids is None:
        return np.arange(trains), counts
    if counts is not None and len(ids) == rows != trains and counts.all():
        per_row, ids = ids, ids[counts.cumsum() - 1]
        if (per_row != ids.repeat(counts)).any():
            raise DataError(
                f"The train IDs of {what} change inside a train of rows_per_train rows."
            )
    if len(ids) != trains:
        raise DataError(f"{what} has {trains} trains but {len(ids)} train IDs.")
    return ids, counts


def _check_trains(count: int, what: str) -> None:
    """A file of a few bytes can claim any number of rows, and each train takes memory."""
    if count > MOST_TRAINS:
        raise DataError(
            f"{what} would have {count:,} trains, over the limit of {MOST_TRAINS:,}. Put several "
            "rows in each train with rows_per_train=."
        )


def _counts(rows: int, given: Array, what: str) -> Array:
    if (given.size and given.dtype.kind not in "iu") or given.ndim > 1 or (given < 0).any():
        raise ValueError("rows_per_train must be a positive integer, a list of counts or 'auto'.")
    if given.ndim == 1:
        total = sum(given.tolist())  # NumPy's sum of wild counts could wrap round.
        if total != rows:
            raise DataError(f"{what} has {rows} rows, but rows_per_train adds up to {total}.")
        return given.astype(np.int64)
    if given == 0:
        raise ValueError("rows_per_train must be at least 1.")
    if rows % int(given):
        raise DataError(f"{what} has {rows} rows, which is no multiple of rows_per_train={given}.")
    _check_trains(rows // int(given), what)
    return np.full(rows // int(given), given, np.int64)
