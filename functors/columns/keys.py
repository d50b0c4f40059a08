"""Finding frames by a number within their train: a place or a pulse ID.

All work goes a block of trains at a time, so it is linear in the frames, and nothing is ever sized
by the value of a number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array, absent
from .bundle import BLOCK_ROWS, cut
from .column import Column, Selection, walk

T = TypeVar("T")

NO_KEY = np.iinfo(np.int64).min
_SHOWN = 6
# A file of a few bytes can claim any number of frames, and each one that is looked at takes memory.
MOST_FRAMES = 1_000_000_000
MOST_FRAMES_OF_A_TRAIN = 10_000_000


class Keys(NamedTuple):
    """A number for each row of some trains, or `NO_KEY`. `train` counts those trains from 0."""

    train: Array
    values: Array

    @classmethod
    def read(cls, column: Column, selection: Selection) -> Keys:
        values, counts = selection.get(column)
        return cls(np.arange(len(counts)).repeat(counts), as_keys(values))

    def only(self, rows: Array) -> Keys:
        return Keys(self.train[rows], self.values[rows])


def as_keys(values: Array) -> Array:
    """Places or pulse IDs as int64. The largest unsigned ones wrap round, and stay distinct."""
    values = values.reshape(len(values))
    plain, lacking = np.asarray(values), absent(values)
    if lacking is not None:
        plain = np.where(lacking, np.zeros((), plain.dtype), plain)
    if plain.dtype.kind not in "iu" and len(plain):
        whole = (
            plain.dtype.kind == "f" and ((plain == np.floor(plain)) & (abs(plain) < 2**53)).all()
        )
        if not whole:
            raise DataError(f"Pulse IDs and places must be whole numbers, not {plain[:_SHOWN]}.")
    keys = plain.astype(np.int64, copy=False)
    return keys if lacking is None else np.where(lacking, NO_KEY, keys)


def masked_keys(values: Array) -> Array:
    """`as_keys` as the values of a column, which are masked where absent."""
    keys = as_keys(values)
    lacking = keys == NO_KEY
    return np.ma.MaskedArray(keys, lacking) if lacking.any() else keys


def find(wanted: Keys, listed: Keys) -> Array:
    """For each wanted row, the first listed row of its train that has its number, or -1."""
    found = np.full(len(wanted.values), -1)
    if not len(wanted.values) or not len(listed.values):
        return found
    wanted_codes, listed_codes = _codes([wanted, listed])
    order = np.argsort(listed_codes, kind="stable")
    ordered = listed_codes[order]
    at = np.minimum(ordered.searchsorted(wanted_codes), len(ordered) - 1)
    there = (ordered[at] == wanted_codes) & (wanted.values != NO_KEY)
    found[there] = order[at[there]]
    return found


def repeats(keys: Keys) -> Array:
    """Whether an earlier row of its train has a row's number."""
    first = find(keys, keys)
    result: Array = (first >= 0) & (first != np.arange(len(first)))
    return result


def _codes(lists: Sequence[Keys]) -> list[Array]:
    """One number for each pair of a train and a key, the same in all the lists."""
    low = min(int(keys.values.min()) for keys in lists)
    width = max(int(keys.values.max()) for keys in lists) - low + 1
    trains = max(int(keys.train.max()) for keys in lists) + 1
    if width * trains < 2**62:
        return [keys.train * width + (keys.values - low) for keys in lists]
    distinct = np.unique(np.concatenate([keys.values for keys in lists]))
    return [keys.train * len(distinct) + distinct.searchsorted(keys.values) for keys in lists]


def read_ahead(
    columns: Sequence[Column], rows: Array, read: Callable[[Selection], T]
) -> Iterator[tuple[Array, T | DataError]]:
    """Runs of trains in order, each with what `read` makes of it.

    `rows` tells the size of each train. A train whose `columns` cannot be read comes alone, with
    its error, since only the call knows whether to skip it.
    """
    _check_frames(rows)
    for column in walk(columns):
        column.prepare()
    todo = [np.arange(block.start, block.stop) for block in reversed(cut(rows, BLOCK_ROWS))]
    while todo:
        index = todo.pop()
        selection = Selection(index)
        try:
            for column in columns:
                selection.get(column)
        except DataError as error:
            if len(index) == 1:
                yield index, error
            else:
                todo += reversed(np.array_split(index, 2))
        else:
            yield index, read(selection)


def _check_frames(rows: Array) -> None:
    most, total = int(rows.max(initial=0)), int(rows.sum(dtype=float))
    if most > MOST_FRAMES_OF_A_TRAIN or total > MOST_FRAMES:
        raise DataError(
            f"The source has {total:,} frames, and up to {most:,} in a train. Frames can be chosen "
            f"and paired up to {MOST_FRAMES:,} in all and {MOST_FRAMES_OF_A_TRAIN:,} in a train. "
            "Take fewer trains at a time, or check rows_per_train= and the file's index."
        )


def keys_ahead(columns: Sequence[Column]) -> Iterator[tuple[Array, list[Keys]]]:
    """`read_ahead` for checks: the keys of the trains that can be read, if no step has to run."""
    counts = [column.counts for column in columns if column.counts is not None]
    if len(counts) < len(columns) or any(column.traits.computes for column in columns):
        return

    def read(selection: Selection) -> list[Keys]:
        return [Keys.read(column, selection) for column in columns]

    for index, found in read_ahead(columns, np.maximum.reduce(counts), read):
        if not isinstance(found, DataError):
            yield index, found


def shown(keys: Keys, train: int) -> str:
    """The first numbers of a train, for a message."""
    values = keys.values[(keys.train == train) & (keys.values != NO_KEY)].tolist()
    more = f", ... ({len(values)} in all)" if len(values) > _SHOWN else ""
    return ", ".join(map(str, values[:_SHOWN])) + more
