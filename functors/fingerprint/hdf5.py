"""The files behind HDF5 datasets, and the contents of files that may differ from the disk's."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..h5.external import external_of
from ..h5.files import opened
from ..h5.layout import layout_of
from ..h5.mappings import mappings_of
from .contents import Contents
from .texts import stamp

if TYPE_CHECKING:
    import h5py

_MOST_BYTES_READ = 1 << 30
_MOST_REMEMBERED = 1 << 14
_DAMAGED = (OSError, KeyError, ValueError, RuntimeError)  # Reading such a file will report it.


def open_node(node: h5py.HLObject) -> Contents:
    """A dataset, group or file that the user holds open."""
    import h5py

    path = os.path.abspath(node.file.filename)
    contents = Contents({"file": path, "name": node.name}, files=[path])
    members = list(_members(node))
    for member in members:
        contents.files_behind += _follow(_links(member))
    if node.file.mode == "r" and node.file.driver in ("sec2", "stdio"):
        return contents

    # The file is in memory, or open for writing, so its size and time on disk tell nothing.
    datasets = [member for member in members if isinstance(member, h5py.Dataset)]
    if sum(dataset.nbytes for dataset in datasets if dataset.shape is not None) > _MOST_BYTES_READ:
        contents.unseen.append("is HDF5 data of over 1 GiB that is in memory or open for writing")
        return contents
    for member in members:
        contents.second[f"the attributes of {member.name}"] = dict(member.attrs)
    for dataset in datasets:
        contents.second[f"the values of {dataset.name}"] = dataset[()]
    return contents


def _members(node: h5py.HLObject) -> Iterator[h5py.HLObject]:
    """A node and all below it, also through links to other files."""
    import h5py

    todo, seen = [node], set()
    while todo:
        node = todo.pop()
        if node not in seen:  # Links may lead in a circle.
            seen.add(node)
            yield node
            for name in node if isinstance(node, h5py.Group) else ():
                with contextlib.suppress(*_DAMAGED):
                    todo.append(node[name])


def files_behind_path(path: str, name: str) -> list[str]:
    """The files that a dataset gets its values from: by a link, as a virtual one, or raw."""
    return _follow(_Links((), ((path, name),)))


class _Links(NamedTuple):
    """The files that hold a node's own bytes, and the path and name of each virtual source."""

    files: tuple[str, ...]
    sources: tuple[tuple[str, str], ...]


def _follow(links: _Links) -> list[str]:
    files, todo = list(links.files), list(links.sources)
    seen = set(todo)
    while todo:
        path, name = todo.pop()
        inner = _links_at(path, name, stamp(path))
        files += [path, *inner.files]
        todo += set(inner.sources) - seen
        seen.update(inner.sources)
    return files


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _links_at(path: str, name: str, version: str) -> _Links:
    """`version` is the file's stamp, so that a file is opened again only if it has changed."""
    with contextlib.suppress(*_DAMAGED), opened(path) as file:
        return _links(file[name])
    return _Links((), ())


def _links(node: h5py.HLObject) -> _Links:
    import h5py

    files = [os.path.abspath(node.file.filename)]  # After an external link, this is its target.
    sources: list[tuple[str, str]] = []
    if isinstance(node, h5py.Dataset):
        if (external := external_of(node)) is not None:
            files += [segment.path for segment in external.segments]
        if node.is_virtual:
            layout = layout_of(node, node.name)
            mappings = mappings_of(node, layout, lambda path, name, lane: (path, name))
            sources = [mapping.part for mapping in mappings]
    return _Links(tuple(files), tuple(dict.fromkeys(sources)))
