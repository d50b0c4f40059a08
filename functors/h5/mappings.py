"""What a virtual dataset's header says: its sources, and where each one goes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from ..runtime.slabs import Box
from .layout import DatasetLayout

if TYPE_CHECKING:
    import h5py

S = TypeVar("S")


@dataclasses.dataclass(frozen=True)
class Mapping(Generic[S]):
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

    part: S
    span: range
    target: Box | None
    picked: Box | None
    needs: tuple[int, ...] | int


def mappings_of(
    dataset: h5py.Dataset, layout: DatasetLayout, source: Callable[[str, str, object], S]
) -> Iterator[Mapping[S]]:
    """The mappings of an open virtual dataset.

    ``source(path, name, lane)`` makes each source, once. Those in one lane fill the same part
    of a row.
    """
    from h5py import h5s

    creation = dataset.id.get_create_plist()
    parts: dict[tuple[str, str], S] = {}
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
            yield Mapping(parts[file, name], span, target, picked, needs)


def _substitute(block: int) -> Callable[[re.Match[str]], str]:
    """In a source's name, ``%b`` stands for the number of its block."""
    return lambda match: "%" if match[0] == "%%" else str(block)


def _targets(
    space: h5py.h5s.SpaceID, shape: tuple[int, ...], names: tuple[str, str]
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


def _unlimited_axis(space: h5py.h5s.SpaceID) -> int | None:
    from h5py import h5s

    if not space.is_regular_hyperslab():
        return None
    pairs = zip(*space.get_regular_hyperslab()[2:], strict=True)
    return next((axis for axis, pair in enumerate(pairs) if h5s.UNLIMITED in pair), None)


def _extent(space: h5py.h5s.SpaceID) -> tuple[int, ...]:
    if _unlimited_axis(space) is not None:
        return ()
    return tuple(high + 1 for high in space.get_select_bounds()[1])


def _box(space: h5py.h5s.SpaceID) -> Box | None:
    """A selection as a range along each axis, if it is that simple."""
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
