"""Virtual datasets, read from their sources. HDF5 would give fill values for a missing one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import scratch
from ..runtime.slabs import Box
from .files import most_files, open_for_writing
from .layout import Layout, check_unchanged
from .library import Reader

if TYPE_CHECKING:
    from .dataset import Part


@dataclasses.dataclass(frozen=True)
class _Mapping:
    """A source, and where it goes.

    Attributes
    ----------
    span
        The rows of the virtual dataset from its first to its last.
    target, picked
        The selections there and in the source, or None for one that is not a plain box.
        `picked` is empty for the whole source.
    needs
        The least shape that the source must have, or the least size if it is used whole.
    """

    part: Part
    span: range
    target: Box | None
    picked: Box | None
    needs: tuple[int, ...] | int


class Virtual(Reader):
    """Reads boxes of the sources itself, and leaves other mappings to h5py after a check."""

    def __init__(
        self,
        path: str,
        layout: Layout,
        owner: object,
        dataset: Any,
        source: Callable[[str, str, object], Part],
    ) -> None:
        self.mappings = list(_mappings(dataset, layout, source))
        self.fill = dataset.fillvalue if layout.reason is None else None
        super().__init__(path, layout, owner)
        self.lows = np.array([mapping.span.start for mapping in self.mappings], np.int64)
        self.highs = np.array([mapping.span.stop for mapping in self.mappings], np.int64)

    def read(self, rows: Array, box: Box, out: Array) -> None:
        check_unchanged(self.layout)
        touched = list(self._touched(rows, box))
        requests = [self._request(*entry) for entry in touched]
        if None in requests or self.layout.reason is not None:
            for mapping, *_ in touched:
                self._check_nested(mapping)
            # HDF5 holds every source open, and takes one that it cannot open for missing.
            step = len(rows) if len(touched) <= most_files() else 1
            for at in range(0, len(rows), step):
                self.read_uncached(rows[at : at + step], box, out[at : at + step])
            return
        covered = np.zeros(len(rows), bool)
        for _, places, window, _ in touched:
            covered[places] |= tuple(map(len, window)) == out.shape[1:]
        out[~covered] = self.fill
        for (mapping, places, window, _), request in zip(touched, requests, strict=True):
            assert request is not None
            _copy(mapping.part, *request, out[(slice(None), *map(_as_slice, window))], places)

    def prepare(self, first: Array, stop: Array) -> None:
        writing = functools.cache(open_for_writing)
        touched = stop.searchsorted(self.lows, "right") < first.searchsorted(self.highs)
        everything = np.array([0]), np.array([np.iinfo(np.int64).max])
        for part in dict.fromkeys(self.mappings[at].part for at in touched.nonzero()[0]):
            part.prepare(*everything, writing)

    def advise(self, rows: Array, box: Box) -> None:
        for entry in self._touched(rows, box):
            if (request := self._request(*entry)) is not None:
                entry[0].part.advise(*request, int(request[0].max()))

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

    def sources(self) -> list[Part]:
        return list(dict.fromkeys(mapping.part for mapping in self.mappings))

    def _touched(self, rows: Array, box: Box) -> Iterator[tuple[_Mapping, Array, Box, Any]]:
        """The mappings that serve a read: which of its rows, where in the box, and with what."""
        for at in ((self.lows <= rows.max()) & (self.highs > rows.min())).nonzero()[0]:
            mapping = self.mappings[at]
            along = mapping.span if mapping.target is None else mapping.target[0]
            numbers, rest = np.divmod(rows - along.start, along.step)
            places = ((rest == 0) & (numbers >= 0) & (numbers < len(along))).nonzero()[0]
            shared = list(map(_shared, box, mapping.target[1:])) if mapping.target else []
            if len(places) and all(window for window, _ in shared):
                inner = [picks for _, picks in shared]
                yield (
                    mapping,
                    places,
                    tuple(window for window, _ in shared),
                    (numbers[places], inner),
                )

    def _request(
        self, mapping: _Mapping, places: Array, window: Box, picks: tuple[Array, list[range]]
    ) -> tuple[Array, Box] | None:
        """The rows and box to read from the source, or None if h5py must do the mapping."""
        match = self._match(mapping)
        if match is None:
            return None
        (picked, axes), (numbers, inner) = match, picks
        for ours, theirs in axes.items():
            if ours:
                picked[theirs] = picked[theirs][_as_slice(inner[ours - 1])]
        rows = picked[0].start + numbers * picked[0].step if 0 in axes else np.array(picked[0])
        return rows, tuple(picked[1:])

    def _match(self, mapping: _Mapping) -> tuple[list[range], dict[int, int]] | None:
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

    def _check_nested(self, mapping: _Mapping) -> None:
        inner = mapping.part.reader()
        if isinstance(inner, Virtual):
            for nested in inner.mappings:
                inner._checked(nested)
                inner._check_nested(nested)

    def _checked(self, mapping: _Mapping) -> Layout:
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


def _copy(part: Part, rows: Array, box: Box, target: Array, places: Array) -> None:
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


def _mappings(
    dataset: Any, layout: Layout, source: Callable[[str, str, object], Part]
) -> Iterator[_Mapping]:
    from h5py import h5s

    creation = dataset.id.get_create_plist()
    parts: dict[tuple[str, str], Part] = {}
    for at in range(creation.get_virtual_count()):
        space = creation.get_virtual_vspace(at)
        if space.get_select_type() == h5s.SEL_NONE:
            continue
        names = creation.get_virtual_filename(at), creation.get_virtual_dsetname(at)
        inner = creation.get_virtual_srcspace(at)
        for block, span, target in _targets(space, dataset.shape, names):
            file, name = (re.sub("%[b%]", _substitute(block), text) for text in names)
            if (file, name) not in parts:
                lane = None if target is None else target[1:]
                parts[file, name] = source(_locate(file, layout.path), name, lane)
            picked: Box | None = ()
            needs: tuple[int, ...] | int = 0 if target is None else math.prod(map(len, target))
            if inner.get_select_type() != h5s.SEL_ALL:
                picked, needs = _box(inner), _extent(inner)
            yield _Mapping(parts[file, name], span, target, picked, needs)


def _substitute(block: int) -> Callable[[re.Match[str]], str]:
    return lambda match: "%" if match[0] == "%%" else str(block)


def _targets(
    space: Any, shape: tuple[int, ...], names: tuple[str, str]
) -> Iterator[tuple[int, range, Box | None]]:
    """The span and box of a selection, or of each block where every block has its own source."""
    from h5py import h5s

    if space.get_select_type() == h5s.SEL_ALL:
        yield 0, range(shape[0]), tuple(map(range, shape))
    elif (axis := _unlimited_axis(space)) is None:
        low, high = space.get_select_bounds()
        yield 0, range(low[0], high[0] + 1), _box(space)
    elif any("%b" in text.replace("%%", "") for text in names):
        start, stride, _, size = space.get_regular_hyperslab()
        for block, first in enumerate(range(start[axis], shape[axis], stride[axis])):
            yield block, range(shape[0]) if axis else range(first, first + size[0]), None
    else:
        yield 0, range(shape[0]), None


def _unlimited_axis(space: Any) -> int | None:
    from h5py import h5s

    if not space.is_regular_hyperslab():
        return None
    pairs = zip(*space.get_regular_hyperslab()[2:], strict=True)
    return next((axis for axis, pair in enumerate(pairs) if h5s.UNLIMITED in pair), None)


def _extent(space: Any) -> tuple[int, ...]:
    if _unlimited_axis(space) is not None:
        return ()
    return tuple(high + 1 for high in space.get_select_bounds()[1])


def _box(space: Any) -> Box | None:
    if not space.is_regular_hyperslab() or _unlimited_axis(space) is not None:
        return None
    box = []
    for start, stride, count, size in zip(*space.get_regular_hyperslab(), strict=True):
        if count == 1 or stride == size:
            box.append(range(start, start + count * size))
        elif size == 1:
            box.append(range(start, start + count * stride, stride))
        else:
            return None
    return tuple(box)


def _locate(name: str, virtual: str) -> str:
    """The path of a source file, searched for in the order that HDF5 uses."""
    if name == ".":
        return virtual
    folder = os.path.dirname(virtual)
    tail = os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(":")
    folders = [*filter(None, prefixes), folder, "", os.path.dirname(os.path.realpath(virtual))]
    first = [name] if os.path.isabs(name) else []
    for path in first + [os.path.join(place, tail) for place in folders]:
        with contextlib.suppress(OSError):
            os.stat(path)
            return os.path.abspath(path)
    return os.path.join(folder, name)
