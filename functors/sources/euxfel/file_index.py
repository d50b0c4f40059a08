"""Reading the index and the headers of one European XFEL file.

EXtra-data's own copy of the index is not used: it drops zero train IDs without realigning the
rows. h5py's low-level calls keep the cost of a run with thousands of keys down.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...errors import DataError
from ...h5.dataset import native
from ...h5.files import opened
from ...h5.names import LIBRARY_ERRORS
from ...runtime.arrays import Array
from ...runtime.versions import Stamp, stamp_of_file

if TYPE_CHECKING:
    from h5py.h5f import FileID
    from h5py.h5o import ObjectID

# For each source, the index groups that are wanted, or None for all. A control source has "".
Wanted = Mapping[str, Sequence[str] | None]

# What a file may claim. Arrays of these sizes are built before any data shows the claim false.
MOST_INDEX_ENTRIES = 1 << 22
MOST_FRAMES_IN_TRAIN = 1 << 16
MOST_ROWS_IN_FILE = 1 << 27
_MOST_METADATA_BYTES = 1 << 26
_MOST_STEPS_BACK = 1000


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
    stamp
        That of the file, just before it was read.
    """

    ids: Array
    trusted: Array
    groups: dict[str, dict[str, tuple[Array, Array]]]
    sections: dict[str, str]
    originals: dict[str, list[str]]
    stamp: Stamp


class KeyHeader(NamedTuple):
    """What a dataset holds. `packed` is the shape of its chunks, if they are compressed."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    units: str | None
    packed: tuple[int, ...] | None


@contextlib.contextmanager
def _inspected(path: str) -> Iterator[FileID]:
    with opened(path) as file:
        try:
            yield file.id
        except DataError:
            raise
        except LIBRARY_ERRORS as error:
            raise DataError(f"{path} is damaged: {error}. Copy the file again.") from error


def read_index(path: str, wanted: Wanted | None) -> FileIndex:
    """The index of some sources, or of all that the file lists."""
    stamp = stamp_of_file(path)
    with _inspected(path) as file:
        if not _has(file, "INDEX/trainId"):
            raise DataError(
                f"{path} has no INDEX/trainId, so it is damaged or not in the European XFEL "
                "format. Other HDF5 files open with tm.hdf5(files, dataset)."
            )
        listed = _read(file, "INDEX/trainId", path).astype(np.uint64)
        if listed.ndim != 1:
            raise DataError(f"INDEX/trainId in {path} is no list of IDs. Copy the file again.")
        places = listed.nonzero()[0]
        version = "0.5"
        if _has(file, "METADATA/dataFormatVersion"):
            version = _text(_read(file, "METADATA/dataFormatVersion", path).ravel()[0])
        if version == "0.5":
            trusted = _in_sequence(listed[places], path)
        elif version == "1.1":  # Only this version flags the suspect trains, and not the others.
            trusted = _at(file, "INDEX/flag", places, path) == 0
        else:
            trusted = _at(file, "INDEX/flag", places, path) != 0
        sections = {}
        if wanted is None:
            sections = _sections(file, version, path)
            wanted = {name: ("",) if at == "CONTROL" else None for name, at in sections.items()}
        index = FileIndex(listed[places], trusted, {}, sections, {}, stamp)
        overview = _has(file, ".source_files")
        for source, groups in wanted.items():
            if overview and (originals := _originals(file, source, path)):
                index.originals[source] = originals
            else:
                index.groups[source] = dict(_groups(file, source, groups, places, path))
        return index


def _sections(file: FileID, version: str, path: str) -> dict[str, str]:
    name = f"METADATA/{'' if version == '0.5' else 'dataSources/'}dataSourceId"
    if not _has(file, name):
        raise DataError(
            f"{path} has no {name}, the list of its sources. Copy the file again, or read its "
            "datasets with tm.hdf5(files, dataset)."
        )
    sections = {}
    for entry in _read(file, name, path):
        section, _, source = _text(entry).partition("/")
        if section == "CONTROL":
            sections[source] = section
        elif section == "INSTRUMENT":
            device, _, channel = source.partition(":")
            sections[f"{device}:{channel.partition('/')[0]}"] = section
    return sections


def _groups(
    file: FileID, source: str, groups: Sequence[str] | None, places: Array, path: str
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
        _check_claims(first, counts, group, f"{base} in {path}")
        yield group, (first, counts)


def _check_claims(first: Array, counts: Array, group: str, where: str) -> None:
    """Refuse rows that no dataset has. Negative numbers are huge unsigned ones in the file."""
    if not len(first):
        return
    in_range = all(each.min() >= 0 and each.max() <= MOST_ROWS_IN_FILE for each in (first, counts))
    if not in_range or (first + counts).max() > MOST_ROWS_IN_FILE:
        raise DataError(
            f"{where} points past the limit of {MOST_ROWS_IN_FILE:,} rows in a file. "
            "Copy the file again."
        )
    if group == "image" and counts.max() > MOST_FRAMES_IN_TRAIN:
        raise DataError(
            f"{where} claims {counts.max():,} frames in a train, and so points past the limit of "
            f"{MOST_FRAMES_IN_TRAIN:,}. Copy the file again."
        )
    used = counts > 0
    order = np.argsort(first[used])
    begins, ends = first[used][order], (first + counts)[used][order]
    if (overlaps := begins[1:] < ends[:-1]).any():
        raise DataError(
            f"{where} points past the end of a train, and gives row {begins[1:][overlaps][0]} to "
            "two trains. Copy the file again."
        )


def _in_sequence(ids: Array, path: str) -> Array:
    """Files without flags: at each step back, the side with fewer offenders is suspect."""
    trusted = np.ones(len(ids), bool)
    steps_back = (ids[1:] <= ids[:-1]).nonzero()[0] + 1
    if len(steps_back) > _MOST_STEPS_BACK:
        raise DataError(
            f"INDEX/trainId in {path} steps back {len(steps_back):,} times, and the limit is "
            f"{_MOST_STEPS_BACK:,}. Copy the file again."
        )
    for after in steps_back:
        early = (ids[:after] >= ids[after]).nonzero()[0]
        late = after + (ids[after:] <= ids[after - 1]).nonzero()[0]
        trusted[early if len(early) < len(late) else late] = False
    return trusted


def _originals(file: FileID, source: str, path: str) -> list[str]:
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
) -> list[dict[str, KeyHeader]]:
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


def _keys(file: FileID, base: str, group: str) -> list[str]:
    import h5py

    names: list[bytes] = []
    if _has(file, f"{base}/{group}"):
        holder = h5py.h5g.open(file, f"{base}/{group}".encode())  # Must outlive its `links`.
        holder.links.visit(names.append)
    return [f"{group}/{name.decode()}".lstrip("/").replace("/", ".") for name in names]


def _header(file: FileID, name: str) -> KeyHeader | None:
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
    return KeyHeader(dataset.shape + dtype.shape, native(dtype.base), units or None, packed)


def _attribute(holders: Sequence[ObjectID], name: bytes) -> str | None:
    import h5py

    for holder in holders:
        if h5py.h5a.exists(holder, name):
            attribute = h5py.h5a.open(holder, name)
            if attribute.get_storage_size():
                value = np.empty(attribute.shape, attribute.dtype)
                attribute.read(value)
                return _text(value.ravel()[0])
    return None


def _has(file: FileID, name: str) -> bool:
    # One look-up, where ``in`` makes one for each part of the name.
    try:
        return bool(file.links.exists(name.rstrip("/").encode()))
    except (KeyError, RuntimeError):  # A group on the way is missing, or the file is damaged.
        return name.rstrip("/").encode() in file


def _read(file: FileID, name: str, path: str) -> Array:
    import h5py

    dataset = h5py.h5d.open(file, name.encode())
    entries = math.prod(dataset.shape)
    if entries > MOST_INDEX_ENTRIES or entries * dataset.dtype.itemsize > _MOST_METADATA_BYTES:
        raise DataError(
            f"{name} in {path} claims {entries:,} entries of {dataset.dtype.itemsize:,} bytes. The "
            f"limits are {MOST_INDEX_ENTRIES:,} entries and 64 MiB. Copy the file again."
        )
    values = np.empty(dataset.shape, dataset.dtype)
    if values.size:
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values


def _at(file: FileID, name: str, places: Array, path: str) -> Array:
    """The entries of a part of the index for the trains at these places."""
    values = _read(file, name, path) if _has(file, name) else np.empty(0)
    if values.ndim != 1 or (len(places) and len(values) <= places[-1]):
        raise DataError(
            f"{name} in {path} has {values.size} entries for {len(places)} trains. "
            "The file is incomplete: copy it again."
        )
    return np.asarray(values[places], np.int64)


def _text(value: object) -> str:
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)
