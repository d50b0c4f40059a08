"""The files behind HDF5 datasets, and the contents of files that may differ from the disk's."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .contents import Contents
from .texts import stamp

if TYPE_CHECKING:
    import h5py

_MOST_BYTES_READ = 1 << 30
_DAMAGED = (OSError, KeyError, ValueError, RuntimeError)  # Reading such a file will report it.


def open_node(node: h5py.HLObject) -> Contents:
    """A dataset, group or file that the user holds open."""
    import h5py

    path = os.path.abspath(node.file.filename)
    contents = Contents({"file": path, "name": node.name}, files=[path])
    members = list(_members(node))
    for member in members:
        contents.files_behind += _behind(*_place(member), seen=set(), node=member)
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


def _place(node: h5py.HLObject) -> tuple[str, str]:
    return os.path.abspath(node.file.filename), node.name


def files_behind_path(path: str, name: str) -> list[str]:
    """The files that a dataset gets its values from: by a link, as a virtual one, or raw."""
    return list(_behind(path, name, set()))


def _behind(
    path: str, name: str, seen: set[tuple[str, str]], node: h5py.HLObject | None = None
) -> Iterator[str]:
    if (path, name) in seen:
        return
    seen.add((path, name))
    files, sources = _links_at(path, name, stamp(path)) if node is None else _links(node)
    yield from files
    for holder, file, dataset in sources:
        for found in _locate(file, holder):
            yield found
            yield from _behind(found, dataset, seen)


# The files that hold a node's bytes; and for each source of a virtual dataset, the file that
# names it, the name of its file, and its own name.
_Links = tuple[tuple[str, ...], tuple[tuple[str, str, str], ...]]


@functools.lru_cache(maxsize=1 << 14)
def _links_at(path: str, name: str, version: str) -> _Links:
    """`version` is the file's stamp, so that a file is opened again only if it has changed."""

    with contextlib.suppress(*_DAMAGED):
        if os.path.isfile(path):
            with _opened(path) as file:
                return _links(file[name])
    return (), ()


def _opened(path: str) -> h5py.File:
    """HDF5 opens a file again only with the locking that it is already open with, in a process."""
    import h5py

    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        return h5py.File(path, "r")


def _links(node: h5py.HLObject) -> _Links:
    import h5py

    home = _place(node)[0]
    if not isinstance(node, h5py.Dataset):
        return (home,), ()
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", os.path.dirname(home))
    raw = [os.path.abspath(os.path.join(prefix, name)) for name, _, _ in node.external or ()]
    creation = node.id.get_create_plist()
    count = creation.get_virtual_count() if node.is_virtual else 0
    sources = {
        (home, creation.get_virtual_filename(at), creation.get_virtual_dsetname(at)): None
        for at in range(count)
    }
    return (home, *raw), tuple(sources)


def _locate(name: str, holder: str) -> list[str]:
    """The files that a virtual dataset in `holder` may mean by a name. ``%b`` is any number."""
    if name == ".":
        return [holder]
    folder = os.path.dirname(holder)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(":")
    tail = os.path.basename(name) if os.path.isabs(name) else name
    places = [*filter(None, prefixes), folder, "", os.path.dirname(os.path.realpath(holder))]
    paths = [os.path.join(place, tail) for place in places]
    for path in [name, *paths] if os.path.isabs(name) else paths:
        pattern = glob.escape(path).replace("%b", "[0-9]*").replace("%%", "%")
        if found := sorted(glob.glob(pattern)):
            return [os.path.abspath(each) for each in found]
    return [os.path.join(folder, name)]  # It counts as absent.
