"""Reading the index and the headers of one European XFEL file.

EXtra-data's own copy of the index is not used: it drops zero train IDs without realigning the
rows. h5py's low-level calls keep the cost of a run with thousands of keys down.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError
from ...h5.dataset import native
from ...h5.files import opened
from ...h5.names import LIBRARY_ERRORS
from ...runtime.arrays import Array

# For each source, the index groups that are wanted, or None for all. A control source has "".
Wanted = Mapping[str, Sequence[str] | None]

_MOST_ROWS = 1 << 48


class FileIndex(NamedTuple):
    """The trains of a file, without the zero IDs.

    Attributes
    ----------
    trusted
        False for the suspect trains.
    groups
        For each source and index group: the first row and the count of each train.
    sections
        The section of each source, where the file's own list was read.
    originals
        In an overview file: the files behind each source, whose index is then not read.
    """

    ids: Array
    trusted: Array
    groups: dict[str, dict[str, tuple[Array, Array]]]
    sections: dict[str, str]
    originals: dict[str, list[str]]


class Header(NamedTuple):
    """What a dataset holds. `packed` is the shape of its chunks, if they are compressed."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    units: str | None
    packed: tuple[int, ...] | None


@contextlib.contextmanager
def _inspected(path: str) -> Iterator[Any]:
    with opened(path) as file:
        try:
            yield file.id
        except DataError:
            raise
        except LIBRARY_ERRORS as error:
            raise DataError(f"{path} is damaged: {error}. Copy the file again.") from error


def read_index(path: str, wanted: Wanted | None) -> FileIndex:
    """The index of some sources, or of all that the file lists."""
    with _inspected(path) as file:
        if not _has(file, "INDEX/trainId"):
            raise DataError(
                f"{path} has no INDEX/trainId, so it is damaged or not in the European XFEL "
                "format. Other HDF5 files open with tm.hdf5(files, dataset)."
            )
        listed = _read(file, "INDEX/trainId").astype(np.uint64)
        places = listed.nonzero()[0]
        version = "0.5"
        if _has(file, "METADATA/dataFormatVersion"):
            version = _text(_read(file, "METADATA/dataFormatVersion").ravel()[0])
        if version == "0.5":
            trusted = _in_sequence(listed[places])
        else:
            trusted = (_at(file, "INDEX/flag", places, path) != 0) ^ (version == "1.1")
        sections = _sections(file, version, path) if wanted is None else {}
        if wanted is None:
            wanted = {name: ("",) if at == "CONTROL" else None for name, at in sections.items()}
        index = FileIndex(listed[places], trusted, {}, sections, {})
        overview = _has(file, ".source_files")
        for source, groups in wanted.items():
            if overview and (originals := _originals(file, source, path)):
                index.originals[source] = originals
            else:
                index.groups[source] = dict(_groups(file, source, groups, places, path))
        return index


def _sections(file: Any, version: str, path: str) -> dict[str, str]:
    name = f"METADATA/{'' if version == '0.5' else 'dataSources/'}dataSourceId"
    if not _has(file, name):
        raise DataError(
            f"{path} has no {name}, the list of its sources. Copy the file again, or read its "
            "datasets with tm.hdf5(files, dataset)."
        )
    sections = {}
    for entry in _read(file, name):
        section, _, source = _text(entry).partition("/")
        if section == "CONTROL":
            sections[source] = section
        elif section == "INSTRUMENT":
            device, _, channel = source.partition(":")
            sections[f"{device}:{channel.partition('/')[0]}"] = section
    return sections


def _groups(
    file: Any, source: str, groups: Sequence[str] | None, places: Array, path: str
) -> Iterator[tuple[str, tuple[Array, Array]]]:
    import h5py

    if groups is None:
        # The data is listed too, so that a lost index is an error and not a gap.
        bases = [base for at in ("INDEX", "INSTRUMENT") if _has(file, base := f"{at}/{source}")]
        groups = sorted({n.decode() for base in bases for n in h5py.h5g.open(file, base.encode())})
    for group in groups:
        base = f"INDEX/{source}/{group}".rstrip("/")
        if not _has(file, f"{base}/first"):
            if any(_has(file, f"{at}/{source}/{group}") for at in ("CONTROL", "INSTRUMENT")):
                raise DataError(f"{path} has data of {source} but no {base}. Copy the file again.")
            continue
        first = _at(file, f"{base}/first", places, path)
        if _has(file, f"{base}/count"):
            counts = _at(file, f"{base}/count", places, path)
        else:
            last, status = (_at(file, f"{base}/{n}", places, path) for n in ("last", "status"))
            counts = np.where(status != 0, last - first + 1, 0)
        first[counts == 0] = 0
        if len(first) and (np.r_[first, counts].astype(np.uint64) >= _MOST_ROWS).any():
            raise DataError(f"{base} in {path} points past any dataset. Copy the file again.")
        yield group, (first, counts)


def _in_sequence(ids: Array) -> Array:
    """Files without flags: at each step back, the side with fewer offenders is suspect."""
    trusted = np.ones(len(ids), bool)
    for after in (ids[1:] <= ids[:-1]).nonzero()[0] + 1:
        early = (ids[:after] >= ids[after]).nonzero()[0]
        late = after + (ids[after:] <= ids[after - 1]).nonzero()[0]
        trusted[early if len(early) < len(late) else late] = False
    return trusted


def _originals(file: Any, source: str, path: str) -> list[str]:
    """An overview holds absolute paths, but one in the run's own folder moves with the run."""
    import h5py

    for name in (f"CONTROL/{source}", f"INSTRUMENT/{source}"):
        if _has(file, name):
            group = h5py.Group(h5py.h5g.open(file, name.encode()))
            paths = [_text(entry) for entry in group.attrs.get("source_files", ())]
            beside = [os.path.join(os.path.dirname(path), os.path.basename(p)) for p in paths]
            return beside if all(map(os.path.exists, beside)) else paths
    return []


def read_headers(
    path: str, wanted: Sequence[tuple[str, str, Sequence[str] | None]]
) -> list[dict[str, Header]]:
    """For each ``(source's path, index group, keys or None for all)``: the keys that exist."""
    with _inspected(path) as file:
        found = []
        for base, group, keys in wanted:
            keys = _keys(file, base, group) if keys is None else keys
            names = {key: dataset_name(base, key) for key in keys}
            headers = {key: _header(file, name) for key, name in names.items() if _has(file, name)}
            found.append({key: header for key, header in headers.items() if header is not None})
        return found


def dataset_name(base: str, key: str) -> str:
    return f"{base}/{key.replace('.', '/')}"


def _keys(file: Any, base: str, group: str) -> list[str]:
    import h5py

    names: list[bytes] = []
    if _has(file, f"{base}/{group}"):
        holder = h5py.h5g.open(file, f"{base}/{group}".encode())  # Must outlive its `links`.
        holder.links.visit(names.append)
    return [f"{group}/{name.decode()}".lstrip("/").replace("/", ".") for name in names]


def _header(file: Any, name: str) -> Header | None:
    import h5py

    dataset = h5py.h5o.open(file, name.encode())
    if not isinstance(dataset, h5py.h5d.DatasetID):
        return None
    holders = [dataset]
    if name.startswith("CONTROL/") and name.endswith("/value"):
        holders.insert(0, h5py.h5o.open(file, name.removesuffix("/value").encode()))
    units = _attribute(holders, b"unitSymbol")
    if units is not None:
        prefix = _attribute(holders, b"metricPrefixSymbol") or ""
        units = ("μ" if prefix == "u" else prefix) + units
    creation, dtype = dataset.get_create_plist(), dataset.dtype
    packed = creation.get_chunk() if creation.get_nfilters() else None
    return Header(dataset.shape + dtype.shape, native(dtype.base), units or None, packed)


def _attribute(holders: Sequence[Any], name: bytes) -> str | None:
    import h5py

    for holder in holders:
        if h5py.h5a.exists(holder, name):
            attribute = h5py.h5a.open(holder, name)
            if attribute.get_storage_size():
                value = np.empty(attribute.shape, attribute.dtype)
                attribute.read(value)
                return _text(value.ravel()[0])
    return None


def _has(file: Any, name: str) -> bool:
    return name.rstrip("/").encode() in file


def _read(file: Any, name: str) -> Array:
    import h5py

    dataset = h5py.h5d.open(file, name.encode())
    values = np.empty(dataset.shape, dataset.dtype)
    if values.size:
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values


def _at(file: Any, name: str, places: Array, path: str) -> Array:
    """The entries of a part of the index for the trains at these places."""
    values = _read(file, name) if _has(file, name) else np.empty(0)
    if values.ndim != 1 or (len(places) and len(values) <= places[-1]):
        raise DataError(
            f"{name} in {path} has {values.size} entries for {len(places)} trains. "
            "The file is incomplete: copy it again."
        )
    return np.asarray(values[places], np.int64)


def _text(value: object) -> str:
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)
