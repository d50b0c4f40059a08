"""Finding datasets by name, and by the conventions of NeXus, EIGER and CXI files."""

from __future__ import annotations

import collections
import posixpath
import re
from typing import TYPE_CHECKING

import numpy as np

from ..errors import DataError, near_matches

if TYPE_CHECKING:
    import h5py

# What h5py raises for a damaged file.
LIBRARY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError)

_MOST_LISTED = 5000
_MOST_DEFAULTS = 16
_CUSTOMARY = ("entry/data", "entry_1/data_1", "exchange")


def find(file: h5py.File, name: str) -> h5py.Group | h5py.Dataset:
    """The group or dataset of this name, or a `DataError` that says what is wrong with it."""
    try:
        return file[name]
    except LIBRARY_ERRORS as error:
        raise DataError(_why_absent(file, name, error)) from None


def find_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """The dataset of this name, which must have an axis of rows."""
    import h5py

    found = find(file, name)
    if not isinstance(found, h5py.Dataset):
        offer = near_matches(name, _listing(file, name))
        raise DataError(f"{name} in {file.filename} is not a dataset. {offer}")
    if not found.shape:
        raise DataError(f"{name} in {file.filename} is a single value, so it has no rows.")
    return found


def stacked_names(file: h5py.File, name: str | None) -> list[str]:
    """The datasets that `name` stands for, in order. A group stands for its signal."""
    import h5py

    place = name or "/"
    for _ in range(_MOST_DEFAULTS):
        node = find(file, place)
        if not isinstance(node, h5py.Group):
            return [place]
        signal = text(node.attrs.get("signal"))
        numbered = sorted(key for key in node if re.fullmatch(r"data_\d{6}", str(key)))
        if numbered and not (signal and signal in node and signal not in numbered):
            _check_numbers(file, place, numbered)
            return [posixpath.join(place, key) for key in numbered]
        inner = signal or text(node.attrs.get("default")) or _obvious_member(node, name is None)
        if inner is None:
            offer = near_matches("", _listing(file, place))
            raise DataError(f"Say which dataset of {file.filename} to read. {offer}")
        place = posixpath.join(place, inner)
    raise DataError(f"The 'default' attributes in {file.filename} lead in a circle.")


def text(value: object) -> str | None:
    """An attribute's value, if it is one string."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value if isinstance(value, str) and value else None


def _check_numbers(file: h5py.File, place: str, names: list[str]) -> None:
    for expected, name in enumerate(names, int(names[0][-6:])):
        if int(name[-6:]) != expected:
            raise DataError(
                f"{place} in {file.filename} lacks data_{expected:06}, so later frames would "
                "shift. Open the data files themselves instead."
            )


def _obvious_member(group: h5py.Group, guess: bool) -> str | None:
    """The one member that the conventions point to, if there is just one."""
    import h5py

    members = {key: group.get(key) for key in group}
    attributes = {key: node.attrs for key, node in members.items() if node is not None}
    candidates = [
        [key for key, attrs in attributes.items() if text(attrs.get("NX_class")) == kind]
        for kind in ("NXentry", "NXdata")
    ]
    datasets = [key for key, node in members.items() if isinstance(node, h5py.Dataset)]
    # Older NeXus files mark the signal on the dataset itself.
    marks = {key: attributes[key].get("signal") for key in datasets}
    candidates.append([key for key, m in marks.items() if (text(m) or str(m)) in ("1", "[1]")])
    if group.name == "/":
        candidates.append([place for place in _CUSTOMARY if place in group])
    elif "data" in members and (guess or text(group.attrs.get("NX_class")) == "NXdata"):
        candidates.append(["data"])
    if guess:
        candidates.append(list(members))
    return next((str(found[0]) for found in candidates if len(found) == 1), None)


def _why_absent(file: h5py.File, name: str, error: Exception) -> str:
    import h5py

    place = "/"
    try:
        for step in filter(None, name.split("/")):
            parent, place = file[place], posixpath.join(place, step)
            link = parent.get(step, getlink=True) if isinstance(parent, h5py.Group) else None
            if link is None:
                known = _listing(file, posixpath.dirname(place)) or _listing(file, "/")
                offer = near_matches(posixpath.join("/", name), known)
                return f"{file.filename} has no dataset {name!r}. {offer}"
            if isinstance(link, h5py.HardLink) or _resolves(parent, step):
                continue
            target = f"{link.path} in {getattr(link, 'filename', 'the same file')}"
            return (
                f"{place} in {file.filename} is a link to {target}, which is missing or damaged. "
                "Keep linked files beside the file that names them."
            )
    except LIBRARY_ERRORS:
        pass
    return f"{file.filename} is damaged where {name} is described: {error}"


def _resolves(group: h5py.Group, key: str) -> bool:
    try:
        return group.get(key) is not None
    except LIBRARY_ERRORS:
        return False


def _listing(file: h5py.File, start: str) -> list[str]:
    """The names of datasets and links below `start`, the shallowest first."""
    import h5py

    names: list[str] = []
    todo = collections.deque([posixpath.join("/", start)])
    for _ in range(_MOST_LISTED):
        if not todo or len(names) >= _MOST_LISTED:
            break
        place = todo.popleft()
        group = file[place]
        for key in group if isinstance(group, h5py.Group) else ():
            hard = isinstance(group.get(key, getlink=True), h5py.HardLink)
            inner = hard and group.get(key, getclass=True) is h5py.Group
            (todo if inner else names).append(posixpath.join(place, str(key)))
    return names
