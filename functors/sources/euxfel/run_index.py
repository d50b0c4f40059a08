"""Joining the indexes of a run's files, to give a column for each key."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...columns.field import Field
from ...columns.stored import Stored
from ...errors import DataError
from ...h5.remembered import Remembered
from ...h5.stack import Stack
from ...runtime.arrays import Array, starts
from ...runtime.fork import forked_map
from ...runtime.versions import Learnt, digest
from .contested import ContestedStack
from .file_index import FileIndex, KeyHeader, dataset_name, read_headers, read_index
from .models import model_of_key, raw_model, usual_units
from .passed_over import aggregator_of, sequences

# Planning allocates for each row, so an index that claims more in one file is checked first.
_PLAUSIBLE_ROWS = 1 << 22

_Group = tuple[str, str]  # A source, and one of its index groups.

_indexes: Remembered[FileIndex] = Remembered(most=1024)
_headers: Remembered[list[dict[str, KeyHeader]]] = Remembered(
    most=1 << 16, size=lambda groups: 1 + sum(map(len, groups))
)
# Of the files that were not selected, only the framed groups are kept, so many more fit.
_framed: Remembered[frozenset[_Group]] = Remembered(most=1 << 16)


@dataclasses.dataclass(frozen=True)
class Request:
    """The `keys` of a source (None for all), and `extras` that are taken where they exist."""

    source: str
    section: str
    files: Sequence[str]
    keys: Sequence[str] | None = None
    extras: Sequence[str] = ()

    @property
    def base(self) -> str:
        return f"{self.section}/{self.source}"

    @functools.cached_property
    def groups(self) -> dict[str, list[str] | None] | None:
        """The wanted keys of each index group, where the groups are known."""
        if self.section == "CONTROL":
            return {"": None if self.keys is None else [*self.keys, *self.extras]}
        if self.keys is None:
            return None
        keys = [*self.keys, *self.extras]
        groups = dict.fromkeys(key.partition(".")[0] for key in keys)
        return {group: [key for key in keys if key.partition(".")[0] == group] for group in groups}


class Key(NamedTuple):
    """The column of a key, and what its dataset holds."""

    column: Stored
    header: KeyHeader


class _Rows(NamedTuple):
    """An index group over the selected trains, and the files that hold any of its rows.

    `first` counts rows through those files, end to end. `contested` has the reason for each
    range of rows whose train ID a suspect train claims too. `learnt` has the index of each file.
    """

    request: Request
    group: str
    files: list[str]
    lengths: Array
    first: Array
    counts: Array
    framed: bool
    contested: dict[range, str]
    learnt: list[Learnt]


class _Entries(NamedTuple):
    """The entries of an index group in several files. `file` is each one's place in `paths`."""

    paths: list[str]
    file: Array
    ids: Array
    trusted: Array
    first: Array
    counts: Array

    def only(self, which: Array) -> _Entries:
        arrays = (self.file, self.ids, self.trusted, self.first, self.counts)
        return _Entries(self.paths, *(array[which] for array in arrays))


class _IndexPart(NamedTuple):
    """Of the first so many `entries` of an index group, those of trains from `low` to `high`."""

    path: str
    source: str
    group: str
    entries: int
    low: int
    high: int

    def as_now(self) -> bytes | None:
        return self.of(read_index(self.path, {self.source: [self.group]}))

    def of(self, index: FileIndex) -> bytes | None:
        rows = index.groups.get(self.source, {}).get(self.group)
        if rows is None:
            return None
        ids = index.ids[: self.entries]
        wanted = ((ids >= self.low) & (ids <= self.high)).nonzero()[0]
        return digest(*(values[wanted] for values in (index.ids, index.trusted, *rows)))


class RunIndex:
    """The indexes of the files that hold some sources."""

    def __init__(self, requests: Iterable[Request], known: Mapping[str, FileIndex] | None = None):
        self.requests = list(requests)
        self.files = dict(_scan(self.requests) if known is None else known)
        # An overview file only points to the files behind it, which are read in its place.
        behind = {}
        for at, request in enumerate(self.requests):
            listed = [self.files[path].originals.get(request.source) for path in request.files]
            if any(listed):
                pairs = zip(request.files, listed, strict=True)
                paths = {path for own, originals in pairs for path in originals or [own]}
                behind[at] = dataclasses.replace(request, files=sorted(paths))
        if behind:
            self.requests = [behind.get(at, old) for at, old in enumerate(self.requests)]
            self.files = _scan(self.requests)

    @classmethod
    def of_files(cls, paths: Sequence[str]) -> tuple[RunIndex, Array]:
        """The index of every source in these files, and all their train IDs."""
        found = forked_map(read_index, [(path, None) for path in paths])
        holders = collections.defaultdict(list)
        for path, index in zip(paths, found, strict=True):
            for source, section in index.sections.items():
                holders[source, section].append(path)
        requests = [Request(*source, files) for source, files in sorted(holders.items())]
        ids = np.unique(np.concatenate([index.ids for index in found]))
        return cls(requests, dict(zip(paths, found, strict=True))), ids

    def keys(self, ids: Array, suspects: bool = True) -> dict[str, dict[str, Key]]:
        """The columns of each source over these trains. `suspects` keeps the suspect trains."""
        unique, again = np.unique(ids, return_inverse=True)
        groups = [
            self._rows(request, group, unique, again, suspects)
            for request in self.requests
            for group in self._groups(request)
        ]
        # Writers give a dataset without rows whatever shape they like, so ask a file with some.
        by_file = collections.defaultdict(list)
        for rows in groups:
            by_file[rows.files[0] if rows.files else self._example(rows)].append(rows)
        asked = [(path, [_asked(rows) for rows in listed]) for path, listed in by_file.items()]
        found: dict[str, dict[str, Key]] = {request.source: {} for request in self.requests}
        answered = _headers.read_all(read_headers, asked)
        for listed, answers in zip(by_file.values(), answered, strict=True):
            for rows, headers in zip(listed, answers, strict=True):
                for key, header in headers.items():
                    found[rows.request.source][key] = Key(_column(rows, key, header), header)
        for request in self.requests:
            for key in set(request.keys or ()) - set(found[request.source]):
                raise DataError(
                    f"{key} of {request.source} is absent from a file that should hold it, "
                    f"{next(path for path, each in by_file.items() if _serves(each, request))}. "
                    "Copy the file again, or leave out its trains."
                )
        return {source: dict(sorted(keys.items())) for source, keys in found.items()}

    def _groups(self, request: Request) -> list[str]:
        listed = (self.files[path].groups[request.source] for path in request.files)
        return sorted(request.groups or {group for groups in listed for group in groups})

    def _entries(self, request: Request, group: str) -> dict[str, tuple[Array, Array]]:
        listed = {path: self.files[path].groups[request.source] for path in request.files}
        return {path: groups[group] for path, groups in listed.items() if group in groups}

    def _example(self, rows: _Rows) -> str:
        entries = self._entries(rows.request, rows.group)
        return max(entries, key=lambda path: entries[path][1].sum(), default=rows.request.files[0])

    def _listed(self, request: Request, group: str) -> _Entries:
        """The entries of an index group in all the request's files."""
        entries = self._entries(request, group)
        indexes = [self.files[path] for path in entries]
        return _Entries(
            paths=list(entries),
            file=np.arange(len(indexes)).repeat([len(index.ids) for index in indexes]),
            ids=_end_to_end([index.ids for index in indexes], np.uint64),
            trusted=_end_to_end([index.trusted for index in indexes], np.bool_),
            first=_end_to_end([first for first, _ in entries.values()], np.int64),
            counts=_end_to_end([counts for _, counts in entries.values()], np.int64),
        )

    def _rows(
        self, request: Request, group: str, ids: Array, again: Array, suspects: bool
    ) -> _Rows:
        """Place an index group on the trains ``ids[again]``, where `ids` are sorted and unique."""
        entries = self._listed(request, group)
        several_rows = entries.counts.max(initial=0) > 1
        framed = (
            group == "image" or several_rows or (request.source, group) in self._framed_elsewhere
        )
        used = (entries.counts > 0) & np.isin(entries.ids, ids)
        if not suspects:
            used &= entries.trusted
        entries, reasons = _one_for_each_train(entries.only(used), request.source)

        # The files that hold any of the rows lie end to end, each up to its last wanted row.
        holders, holder = np.unique(entries.file, return_inverse=True)
        lengths = np.zeros(len(holders), np.int64)
        np.maximum.at(lengths, holder, entries.first + entries.counts)
        first, counts = np.zeros((2, len(ids)), np.int64)
        at = ids.searchsorted(entries.ids)
        first[at] = starts(lengths)[holder] + entries.first
        counts[at] = entries.counts

        contested = {}
        for train_id, reason in reasons.items():
            train = ids.searchsorted(np.uint64(train_id))
            contested[range(first[train], first[train] + counts[train])] = reason
        files = [entries.paths[number] for number in holders]
        learnt = [self._learnt(path, (request.source, group), ids) for path in files]
        first, counts = first[again], counts[again]
        return _Rows(request, group, files, lengths, first, counts, bool(framed), contested, learnt)

    def _learnt(self, path: str, group: _Group, ids: Array) -> Learnt:
        """The part of a file's index that places these sorted trains. Others may be added."""
        index = self.files[path]
        part = _IndexPart(path, *group, len(index.ids), int(ids[0]), int(ids[-1]))
        what = f"trains or rows of {part.source}"
        return Learnt(what, path, index.stamp, part.as_now, part.of(index))

    @functools.cached_property
    def _framed_elsewhere(self) -> set[_Group]:
        """The index groups with several rows in a train of a file that was not selected.

        EXtra-data forgets such files when trains are selected, but they decide the frame axis too.
        """
        folders = functools.cache(sequences)
        wanted: dict[str, list[_Group]] = collections.defaultdict(list)
        for request in self.requests:
            groups = [group for group in self._groups(request) if group not in ("", "image")]
            if groups:
                paths: set[str] = set()
                for aggregator in set(map(aggregator_of, request.files)):
                    paths.update(folders(os.path.dirname(aggregator)).get(aggregator, ()))
                for path in paths - set(request.files):
                    wanted[path] += [(request.source, group) for group in groups]

        found = _framed.read_all(_framed_groups, list(wanted.items()))
        return {group for framed in found for group in framed}


def _end_to_end(arrays: Sequence[Array], dtype: type[np.generic]) -> Array:
    return np.concatenate([np.empty(0, dtype), *arrays])


def _one_for_each_train(entries: _Entries, source: str) -> tuple[_Entries, dict[int, str]]:
    """Drop the suspect entries that repeat an ID, and say for each such ID what is wrong."""
    entries = entries.only(np.lexsort((~entries.trusted, entries.ids)))  # Trusted ones first.
    repeats = np.zeros(len(entries.ids), bool)
    repeats[1:] = entries.ids[1:] == entries.ids[:-1]
    reasons = {}
    for at in repeats.nonzero()[0]:
        train_id = int(entries.ids[at])
        files = dict.fromkeys(entries.paths[file] for file in entries.file[at - 1 : at + 1])
        twice = f"{source} has train {train_id} twice, in {' and '.join(files)}."
        if entries.trusted[at]:
            raise DataError(f"{twice} Neither is flagged as suspect. Leave out one of the files.")
        reasons[train_id] = (
            f'{twice} One is flagged as suspect. Pass on_error="skip", or open the run with '
            "extra_data.RunDirectory(path, inc_suspect_trains=False) to use the other."
        )
    return entries.only(~repeats), reasons


def _scan(requests: Iterable[Request]) -> dict[str, FileIndex]:
    wanted: dict[str, dict[str, list[str] | None]] = collections.defaultdict(dict)
    for request in requests:
        for path in request.files:
            wanted[path][request.source] = None if request.groups is None else list(request.groups)
    return dict(zip(wanted, _indexes.read_all(read_index, list(wanted.items())), strict=True))


def _framed_groups(path: str, groups: Sequence[_Group]) -> frozenset[_Group]:
    """Those of the groups that have several rows in a train of this file."""
    wanted = collections.defaultdict(list)
    for source, group in groups:
        wanted[source].append(group)
    try:
        index = read_index(path, wanted)
    except DataError:  # Selecting trains is how one gets round a damaged file.
        return frozenset()
    return frozenset(
        (source, group)
        for source, entries in index.groups.items()
        for group, (_, counts) in entries.items()
        if counts.max(initial=0) > 1
    )


def _asked(rows: _Rows) -> tuple[str, str, list[str] | None]:
    request = rows.request
    return request.base, rows.group, None if request.groups is None else request.groups[rows.group]


def _serves(groups: Iterable[_Rows], request: Request) -> bool:
    return any(rows.request is request for rows in groups)


def _units(path: str, base: str, group: str, key: str) -> str | None:
    header = read_headers(path, [(base, group, [key])])[0].get(key)
    return None if header is None else header.units


def _column(rows: _Rows, key: str, header: KeyHeader) -> Stored:
    name = dataset_name(rows.request.base, key)
    for at in (rows.lengths > _PLAUSIBLE_ROWS).nonzero()[0]:
        if (has := Stack([(rows.files[at], name)]).lengths[0]) < rows.lengths[at]:
            raise DataError(
                f"{name} in {rows.files[at]} has {has} rows, but its index points past them, to "
                f"row {rows.lengths[at] - 1}. Copy the file again."
            )
    parts, shape = [(path, name) for path in rows.files], header.shape[1:]
    stack: Stack
    if rows.contested:
        stack = ContestedStack(parts, rows.lengths, header, rows.contested)
    else:
        stack = Stack(parts, lengths=rows.lengths, shape=shape, dtype=header.dtype)
    for part, index in zip(stack.parts, rows.learnt, strict=True):
        units = functools.partial(_units, part.path, rows.request.base, rows.group, key)
        part.learnt += [index, Learnt("units", part.path, index.stamp, units, header.units)]
    stack.compressed = header.packed is not None
    detector = model_of_key(rows.request.source, key)
    raw = raw_model(detector, header.dtype)
    field = Field(
        shape,
        header.dtype,
        rows.framed,
        units=header.units,
        detector=detector,
        raw=raw,
        usual_units=usual_units(detector, header.dtype),
    )
    return Stored(stack, field, rows.first, rows.counts)
