"""A reducer's state: arrays over the groups seen so far, and the rows that it keeps."""

from __future__ import annotations

import contextlib
import math
import mmap
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..functors.runtime.arrays import Array, is_masked
from ..functors.runtime.buffers import scratch
from ..functors.runtime.machine import format_bytes
from ..functors.steps.regions import is_built_in
from .base import Arrays, Batch, Reducer, Slot

Key = tuple[Any, ...]  # One label for each group dimension.
PLACE_SLOTS = dict.fromkeys(("group", "index", "frame"), Slot((), np.int64, kept=True))
_FINISHED_AT_ONCE = 8 << 20
_MOST_SLACK = 4 << 20
_WORTH_MAPPING = 256 << 10


class _Growing:
    """An array that grows along its first axis. A `lazy` one takes memory only where written."""

    def __init__(self, slot: Slot, capacity: int, lazy: bool = False) -> None:
        self._lazy = lazy
        shape = (capacity, *slot.shape)
        self._data = _zero_pages(shape, slot.dtype) if lazy else _warm(shape, slot.dtype)
        self._mask: Array | None = None
        self._used = 0

    @property
    def array(self) -> Array:
        data = self._data[: self._used]
        return data if self._mask is None else np.ma.MaskedArray(data, self._mask[: self._used])

    def extend(self, count: int, values: Any) -> None:
        start, stop = self._used, self._used + count
        if stop > len(self._data):
            shape = (max(stop, 2 * start), *self._data.shape[1:])
            allocate = _zero_pages if self._lazy else np.empty
            old, self._data = self._data, allocate(shape, self._data.dtype)
            self._data[:start] = old[:start]
            if self._mask is not None:
                old, self._mask = self._mask, np.zeros(shape, bool)
                self._mask[:start] = old[:start]
        are_zeros = type(values) is int and values == 0 and self._data.dtype.kind in "biuf"
        if not are_zeros:
            self._data[start:stop] = values
        elif not self._lazy:
            self._data[start:stop].view(np.uint8).fill(0)  # Only bytes are filled at full speed.
        if is_masked(values):
            if self._mask is None:
                self._mask = np.zeros(self._data.shape, bool)
            self._mask[start:stop] = np.ma.getmaskarray(values)
        self._used = stop

    def replace(self, values: Array) -> None:
        """Take these for all the rows. If they fill the room, their own memory serves from now."""
        if values.shape == self._data.shape and values.flags.carray:
            self._data = values
        else:
            self.array[...] = values


def _warm(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    array = scratch(shape, dtype)
    # A state lives long, so the reads would need another buffer for a much larger one.
    if np.asarray(array.base).nbytes > array.nbytes + _MOST_SLACK:
        return np.empty_like(array)
    return array


def _zero_pages(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """``np.zeros`` may fill used memory instead, which forked workers make the system copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _WORTH_MAPPING or np.dtype(dtype).hasobject:
        return np.zeros(shape, dtype)
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"There is no room for a state of {format_bytes(size)}.") from error
    with contextlib.suppress(OSError, AttributeError):  # It is only advice.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


class State:
    """Room for `groups` groups and `rows` kept rows, which grows up to `limit` bytes.

    A share's state takes warm buffers. One that `collects` the states of shares takes new pages,
    and none for a slot that stays 0.
    """

    def __init__(
        self,
        reducer: Reducer,
        slots: Mapping[str, Slot],
        groups: int,
        rows: int,
        limit: float,
        collects: bool = False,
    ) -> None:
        self._reducer = reducer
        self._limit = limit
        self._keeps = any(slot.kept for slot in slots.values())
        self._slots = {**slots, **PLACE_SLOTS} if self._keeps else slots
        lazy = collects and not reducer.per_row  # Such a result may be a view of the state.
        self._grouped = {n: _Growing(s, groups, lazy) for n, s in slots.items() if not s.kept}
        self._kept = {n: _Growing(s, rows) for n, s in self._slots.items() if s.kept}
        self._places: dict[Key, int] = {}
        self._arrays: Arrays = {name: array.array for name, array in self._grouped.items()}
        self._rows = 0
        self._group_bytes = sum(slots[name].nbytes for name in self._grouped)
        self._row_bytes = sum(self._slots[name].nbytes for name in self._kept)

    @property
    def keys(self) -> list[Key]:
        return list(self._places)

    def places(self, keys: Sequence[Key]) -> Array:
        """The place of each group along the first axis. New groups are made empty."""
        places = self._places
        known = len(places)
        found = np.array([places.setdefault(key, len(places)) for key in keys], np.int64)
        if len(places) > known:
            self._check_size()
            for name, array in self._grouped.items():
                array.extend(len(places) - known, self._slots[name].fill)
                self._arrays[name] = array.array
        return found

    def update(self, batch: Batch) -> None:
        arrays = dict(self._arrays)
        kept = self._reducer.update(arrays, batch)
        if any(map(operator.is_not, arrays.values(), self._arrays.values())):
            self._write_back(arrays, self._arrays)
        if self._keeps:
            places = {"group": batch.group, "index": batch.index, "frame": batch.frame}
            self.keep({**(kept or {}), **places})

    def snapshot(self) -> tuple[list[Key], Arrays]:
        """The state as plain data: each group's labels, and views of the arrays by name."""
        return self.keys, {**self._arrays, **self.kept()}

    def grouped(self) -> Arrays:
        """Views of the arrays that run over the groups."""
        return dict(self._arrays)

    def kept(self, start: int = 0) -> Arrays:
        """Views of the kept rows from `start` on. Rows never change once they are kept."""
        return {name: kept.array[start:] for name, kept in self._kept.items()}

    def restore(self, keys: Sequence[Key], grouped: Arrays) -> None:
        """Take the groups of another state bit for bit, which `merge` does not promise."""
        self.places(keys)
        for name, array in self._arrays.items():
            array[...] = grouped[name]

    def adopt(self, keys: Sequence[Key], arrays: Arrays) -> None:
        """`merge` the first snapshot, whose arrays nobody else will use. That spares a copy."""
        # A user's `merge` may do more than nothing to an empty state.
        if self._keeps or not keys or not is_built_in(type(self._reducer)):
            return self.merge(keys, arrays)
        self.places(keys)
        arrays = self._with_zeros(arrays, len(keys))
        for name in self._grouped.keys() & arrays.keys():
            self._grouped[name].replace(arrays[name])
            self._arrays[name] = self._grouped[name].array

    def merge(self, keys: Sequence[Key], arrays: Arrays) -> None:
        """Add a snapshot of later rows. Groups that are new here take its values as they are.

        A slot that the snapshot lacks is all 0.
        """
        arrays = self._with_zeros(arrays, len(keys))
        known = len(self._places)
        places = self.places(keys)
        own = {name: array for name, array in self._arrays.items() if name in arrays}
        if self._grouped and len(places):
            new = places >= known
            if new.any():
                source, target = _index(new.nonzero()[0]), _index(places[new])
                for name, array in own.items():
                    array[target] = arrays[name][source]
            if not new.all():
                source, target = _index((~new).nonzero()[0]), _index(places[~new])
                mine = {name: array[target] for name, array in own.items()}
                merged = dict(mine)
                self._reducer.merge(merged, {name: arrays[name][source] for name in mine})
                self._write_back(merged, mine)
                if not isinstance(target, slice):
                    for name, array in own.items():
                        array[target] = mine[name]
        if self._keeps:
            self.keep({**arrays, "group": places[arrays["group"]]})

    def _with_zeros(self, arrays: Arrays, groups: int) -> Arrays:
        """A snapshot with the slots that it lacks, except for those that need not be touched."""
        # A user's subclass may expect every slot.
        only_added = self._reducer._only_added if is_built_in(type(self._reducer)) else ()
        return arrays | {
            name: np.zeros((groups, *array.shape[1:]), array.dtype)
            for name, array in self._arrays.items()
            if name not in arrays and name not in only_added
        }

    def finish(self) -> Arrays:
        return self._finished(self.snapshot()[1], len(self._places))

    def finish_into(self, place: int, outputs: Arrays) -> bool:
        """Finish one group straight into its `outputs`, and tell whether the reducer could."""
        arrays = {name: array[place : place + 1] for name, array in self._arrays.items()}
        return self._reducer._finish_into(arrays, outputs)

    def finish_in_parts(self) -> Iterator[tuple[list[Key], Arrays]]:
        """The outputs of a few groups at a time, so that they need little memory, which is warm."""
        keys = self.keys
        at_once = max(_FINISHED_AT_ONCE // max(self._group_bytes, 1), 1)
        # A user's reducer may compare its groups as it finishes them.
        each_alone = self._reducer.pixelwise and is_built_in(type(self._reducer))
        if self._keeps or not each_alone or len(keys) <= at_once:
            yield keys, self.finish()
            return
        for start in range(0, len(keys), at_once):
            part = slice(start, start + at_once)
            arrays = {name: array[part] for name, array in self._arrays.items()}
            yield keys[part], self._finished(arrays, len(keys[part]))

    def _finished(self, arrays: Arrays, groups: int) -> Arrays:
        with np.errstate(divide="ignore", invalid="ignore"):
            outputs = self._reducer.finish(arrays, groups)
        outputs = {name: np.asanyarray(array) for name, array in outputs.items()}
        for name, array in outputs.items():
            if not self._reducer.per_row and array.shape[:1] != (groups,):
                raise ValueError(
                    f"{self._reducer!r} finished {groups} groups, but its output "
                    f"{name!r} has shape {array.shape}. The first axis must run over the groups."
                )
        return outputs

    def _write_back(self, changed: Arrays, arrays: Arrays) -> None:
        """Honour ``state[name] = ...``, which would otherwise be lost without a word."""
        for name, array in arrays.items():
            if changed[name] is not array:
                np.copyto(array, changed[name])

    def keep(self, rows: Mapping[str, Array]) -> None:
        """Append rows, whose ``group`` is a place in this state."""
        count = len(rows["group"])
        self._rows += count
        self._check_size()
        for name, kept in self._kept.items():
            if name not in rows or len(rows[name]) != count:
                raise ValueError(f"{self._reducer!r} must return one row of {name!r} for each row.")
            kept.extend(count, rows[name])

    def _check_size(self) -> None:
        size = len(self._places) * self._group_bytes + self._rows * self._row_bytes
        if size > self._limit:
            raise MemoryError(
                f"{self._reducer!r} has grown to {len(self._places):,} groups and {self._rows:,} "
                f"kept rows, or {format_bytes(size)}, and memory= leaves it "
                f"{format_bytes(self._limit)}. Group by tm.Bins, narrow the rows with roi(), "
                "stream them with tm.Write, or raise memory=."
            )


def _index(places: Array) -> slice | Array:
    """A slice where one will do, since that gives views rather than copies."""
    if len(places) == 1 or (places[1:] - places[:-1] == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return places


def group_keys(labels: Sequence[Array]) -> tuple[list[Key], Array | None]:
    """The groups of some rows, and which of them each row is in; None for one each."""
    if len(labels[0]) <= 128 or any(part.dtype.hasobject for part in labels):
        return list(zip(*(part.tolist() for part in labels), strict=True)), None
    code = np.zeros(len(labels[0]), np.int64)
    for part in labels:
        levels, inverse = np.unique(part, return_inverse=True)
        _, first, code = np.unique(code * len(levels) + inverse, True, True)
    return list(zip(*(part[first].tolist() for part in labels), strict=True)), code
