"""Virtual datasets, read from their sources. HDF5 would give fill values for a missing one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch
from ..runtime.open_files import most_files
from ..runtime.slabs import Box
from .files import open_for_writing
from .layout import DatasetLayout, check_unchanged
from .library import Reader
from .mappings import Mapping, mappings_of

if TYPE_CHECKING:
    import h5py


class MappedDataset(Protocol):
    """What a virtual dataset needs of each of its sources, which are instances of `Part`."""

    def reader(self) -> Reader: ...

    def current(self) -> Reader: ...

    def chunk_shape(self) -> tuple[int, ...] | None: ...

    def read(self, rows: Array, box: Box, out: Array, last: int) -> None: ...

    def advise(self, rows: Array, box: Box, last: int) -> None: ...

    def prepare(self, first: Array, stop: Array, writing: Callable[[], set[int]]) -> None: ...


S = TypeVar("S", bound=MappedDataset)


class _Use(NamedTuple, Generic[S]):
    """What one mapping gives to a read.

    Attributes
    ----------
    places, window
        Which of the read's rows it fills, and where in the box.
    numbers, inner
        The same rows and window, counted within the mapping.
    """

    mapping: Mapping[S]
    places: Array
    window: Box
    numbers: Array
    inner: Box


class Virtual(Reader, Generic[S]):
    """Reads boxes of the sources itself, and leaves other mappings to h5py after a check."""

    def __init__(
        self,
        path: str,
        layout: DatasetLayout,
        owner: object,
        dataset: h5py.Dataset,
        source: Callable[[str, str, object], S],
    ) -> None:
        self.mappings = list(mappings_of(dataset, layout, source))
        self.fill = dataset.fillvalue if layout.reason is None else None
        super().__init__(path, layout, owner)
        self.lows = np.array([mapping.span.start for mapping in self.mappings], np.int64)
        self.highs = np.array([mapping.span.stop for mapping in self.mappings], np.int64)

    def read(self, rows: Array, box: Box, out: Array) -> None:
        check_unchanged(self.layout)
        uses = list(self._uses(rows, box))
        requests = [request for use in uses if (request := self._request(use)) is not None]
        if len(requests) < len(uses) or self.layout.reason is not None:
            self._read_through_h5py(uses, rows, box, out)
            return
        covered = np.zeros(len(rows), bool)
        for use in uses:
            covered[use.places] |= tuple(map(len, use.window)) == out.shape[1:]
        out[~covered] = self.fill
        for use, request in zip(uses, requests, strict=True):
            target = out[(slice(None), *map(_as_slice, use.window))]
            _copy(use.mapping.part, *request, target, use.places)

    def _read_through_h5py(self, uses: list[_Use[S]], rows: Array, box: Box, out: Array) -> None:
        for use in uses:
            self._check_nested(use.mapping)
        # HDF5 holds every source open, and takes one that it cannot open for missing.
        step = len(rows) if len(uses) <= most_files() else 1
        for at in range(0, len(rows), step):
            self.read_uncached(rows[at : at + step], box, out[at : at + step])

    def prepare(self, first: Array, stop: Array) -> None:
        writing = functools.cache(open_for_writing)
        touched = stop.searchsorted(self.lows, "right") < first.searchsorted(self.highs)
        everything = np.array([0]), np.array([np.iinfo(np.int64).max])
        for part in dict.fromkeys(self.mappings[at].part for at in touched.nonzero()[0]):
            part.prepare(*everything, writing)

    def advise(self, rows: Array, box: Box) -> None:
        for use in self._uses(rows, box):
            if (request := self._request(use)) is not None:
                use.mapping.part.advise(*request, int(request[0].max()))

    def chunk_shape(self) -> tuple[int, ...] | None:
        """The first source's chunks, along this dataset's axes."""
        for mapping in self.mappings[:1]:
            theirs = mapping.part.chunk_shape()
            if theirs is None:
                break
            match = self._match(mapping)
            if match is None or mapping.target is None:
                return (theirs[0], *self.layout.shape[1:])
            picked, axes = match
            shape = [1] * len(mapping.target)
            for ours, other in axes.items():
                # A stride spreads a chunk out here, and one in the source leaves less of it.
                spread = math.ceil(theirs[other] / picked[other].step) * mapping.target[ours].step
                shape[ours] = min(spread, self.layout.shape[ours])
            return tuple(shape)
        return None

    def reason(self) -> str | None:
        for mapping in self.mappings if self.layout.reason is None else ():
            if self._match(mapping) is None:
                return f"it converts, reshapes or scatters its source {mapping.part}"
            if (inner := mapping.part.reader().reason()) is not None:
                return f"in its source {mapping.part}, {inner}"
        return self.layout.reason

    def sources(self) -> list[S]:
        return list(dict.fromkeys(mapping.part for mapping in self.mappings))

    def uses_whole_sources(self) -> bool:
        """Whether it is certain that no value of a source is left out."""
        unused = {part: math.prod(part.reader().layout.shape) for part in self.sources()}
        for part, picked in {(mapping.part, mapping.picked) for mapping in self.mappings}:
            if picked is not None:
                unused[part] -= math.prod(map(len, picked)) if picked else unused[part]
        return not any(unused.values())

    def _uses(self, rows: Array, box: Box) -> Iterator[_Use[S]]:
        """The mappings that serve a read."""
        for at in ((self.lows <= rows.max()) & (self.highs > rows.min())).nonzero()[0]:
            mapping = self.mappings[at]
            along = mapping.span if mapping.target is None else mapping.target[0]
            numbers, rest = np.divmod(rows - along.start, along.step)
            places = ((rest == 0) & (numbers >= 0) & (numbers < len(along))).nonzero()[0]
            shared = list(map(_shared, box, mapping.target[1:])) if mapping.target else []
            window = tuple(ours for ours, _ in shared)
            if len(places) and all(window):
                inner = tuple(theirs for _, theirs in shared)
                yield _Use(mapping, places, window, numbers[places], inner)

    def _request(self, use: _Use[S]) -> tuple[Array, Box] | None:
        """The rows and box to read from the source, or None if h5py must do the mapping."""
        match = self._match(use.mapping)
        if match is None:
            return None
        picked, axes = match
        for ours, theirs in axes.items():
            if ours:
                picked[theirs] = picked[theirs][_as_slice(use.inner[ours - 1])]
        if 0 in axes:
            return picked[0].start + use.numbers * picked[0].step, tuple(picked[1:])
        return np.array(picked[0]), tuple(picked[1:])  # All of it goes into one of our rows.

    def _match(self, mapping: Mapping[S]) -> tuple[list[range], dict[int, int]] | None:
        """The source's box, and its axis for each of ours that is longer than one."""
        source = self._checked(mapping)
        if mapping.target is None or mapping.picked is None or self.layout.reason is not None:
            return None
        picked = list(mapping.picked or map(range, source.shape))
        ours, theirs = (
            {axis: len(part) for axis, part in enumerate(parts) if len(part) > 1}
            for parts in (mapping.target, picked)
        )
        alike = list(ours.values()) == list(theirs.values()) and (0 not in ours or 0 in theirs)
        if not alike or not np.can_cast(source.dtype, self.layout.dtype, "equiv"):
            return None
        return picked, dict(zip(ours, theirs, strict=True))

    def _check_nested(self, mapping: Mapping[S]) -> None:
        """Check the sources of a source that is virtual too."""
        inner = mapping.part.reader()
        if isinstance(inner, Virtual):
            for nested in inner.mappings:
                inner._checked(nested)
                inner._check_nested(nested)

    def _checked(self, mapping: Mapping[S]) -> DatasetLayout:
        """The layout of a mapping's source, which must be there and large enough."""
        try:
            source = mapping.part.current().layout
        except DataError as error:
            raise DataError(
                f"The virtual dataset {self.layout} lacks a source, for which HDF5 would give "
                f"fill values: {error}"
            ) from None
        if isinstance(mapping.needs, int):
            fits = mapping.needs in (0, math.prod(source.shape))
        else:
            fits = all(
                have >= need for have, need in zip(source.shape, mapping.needs, strict=False)
            )
            fits &= len(source.shape) >= len(mapping.needs)
        if not fits:
            raise DataError(
                f"The virtual dataset {self.layout} does not fit its source {source}, which has "
                f"the shape {source.shape}. Make the virtual dataset again."
            )
        return source


def _copy(part: MappedDataset, rows: Array, box: Box, target: Array, places: Array) -> None:
    shape = (len(rows), *map(len, box))
    run = target[places[0] : places[-1] + 1]
    if len(run) == len(places) == len(rows) and run[0].size == math.prod(shape[1:]):
        # Only axes of length one differ, so this is a view.
        part.read(rows, box, run.reshape(shape), int(rows.max()))
    else:
        values = scratch(shape, target.dtype)
        part.read(rows, box, values, int(rows.max()))
        target[places] = values.reshape(-1, *target.shape[1:])


def _as_slice(part: range) -> slice:
    return slice(part.start, part.stop, part.step)


def _shared(one: range, other: range) -> tuple[range, range]:
    """The positions in each range of the values that are in both."""
    step = math.lcm(one.step, other.step)
    skip = max(0, -((one.start - other.start) // one.step))
    first = next((value for value in one[skip : skip + other.step] if value in other), None)
    if first is None:
        return range(0), range(0)
    last = min(one[-1], other[-1])
    ours, theirs = (
        range(part.index(first), (last - part.start) // part.step + 1, step // part.step)
        for part in (one, other)
    )
    return ours, theirs
