"""The files of a checkpoint: a head that each commit replaces, and segments that never change.

Merged states change with every share, so they are in the head. Finished pieces and kept rows do
not: they are *records*, which move from the head to segments once there are enough of them.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..engine.collectors import Collector, Entry
from ..functors.errors import DataError
from ..functors.files.commit import PathLike, sweep
from ..functors.files.npz import Npz, write_npz
from ..functors.files.values import decode, encode
from ..functors.runtime.arrays import Array
from ..planning.plan import Pass
from ..planning.tuning import Tuning

VERSION = 3
# What an array costs besides its values, in bytes that could be written in the same time.
_ARRAY_BYTES = 16 << 10
_SEGMENT = re.compile(r"\d{6,}-[0-9a-f]{16}\.npz")

Collectors = Mapping[int, Collector]
# By reducer: how many of its records the segments hold.
_Counts = dict[int, dict[int | None, int]]


class Journal:
    """Writes collectors to `path`, and reads them back. Damage raises `DataError`."""

    def __init__(self, path: Path, tuning: Tuning) -> None:
        self.path = path
        self.folder = path.with_name(f"{path.name}.pieces")
        self._tuning = tuning
        self.forget()

    def forget(self) -> None:
        """Note that the collectors have started again from nothing."""
        self._filed: tuple[tuple[str, ...], _Counts] = (), {}

    def weight(self, collectors: Collectors) -> int:
        """About how many bytes `write` would write."""
        _, counts = self._filed
        sizes = [each.unsaved_bytes(counts.get(n, {})) for n, each in collectors.items()]
        return sum(size + arrays * _ARRAY_BYTES for size, arrays in sizes)

    def write(
        self, header: Mapping[str, Any], passes: Sequence[Pass], collectors: Collectors
    ) -> None:
        """Commit the collectors."""
        counts = {number: dict(self._filed[1].get(number, {})) for number in collectors}
        states: list[dict[str, Any]] = []
        records: list[dict[str, Any]] = []
        size = 0
        for number, collector in collectors.items():
            own_states, own_records = collector.save(dict(counts[number]))
            states += [_stored(number, entry) for entry in own_states]
            for entry in (part for whole in own_records for part in self._in_parts(whole)):
                _count(counts[number], entry)
                records.append(_stored(number, entry))
                size += _weight(entry)
                if size >= self._tuning.segment_bytes:
                    self._file(records, counts)
                    records, size = [], 0
        if size >= self._tuning.head_bytes:
            self._file(records, counts)
            records = []
        unlabelled = {number: collector.unlabelled for number, collector in collectors.items()}
        values = {
            "contents": {"states": states, "records": records, "unlabelled": unlabelled},
            "passes": [each.to_plain() for each in passes],
        }
        write_archive(
            self.path, "checkpoint", values, {"header": header, "segments": self._filed[0]}
        )

    def tidy(self) -> None:
        """Remove the segments that the head does not name, and what killed commits have left."""
        with contextlib.suppress(OSError):
            sweep(self.folder)
            for name in set(os.listdir(self.folder)).difference(self._filed[0]):
                if _SEGMENT.fullmatch(name):
                    (self.folder / name).unlink()
            self.folder.rmdir()

    def read(self, collectors: Collectors) -> None:
        """Fill empty collectors."""
        with open_archive(self.path) as head:
            segments = tuple(head.meta["segments"])
            contents = decode(head.meta["contents"], head.read)
        for stored in contents.pop("states"):
            collectors[stored["reducer"]].restore(_entry(stored), is_state=True)
        counts: _Counts = {}
        for name in segments:
            for stored in self._segment(name):
                collectors[stored["reducer"]].restore(_entry(stored), is_state=False)
                _count(counts.setdefault(stored["reducer"], {}), _entry(stored))
        for stored in contents["records"]:
            collectors[stored["reducer"]].restore(_entry(stored), is_state=False)
        for number, count in contents["unlabelled"].items():
            collectors[number].unlabelled = count
        self._filed = segments, counts

    def _segment(self, name: str) -> list[dict[str, Any]]:
        try:
            with open_archive(self.folder / name, "checkpoint-segment") as segment:
                return list(decode(segment.meta["contents"], segment.read))
        except FileNotFoundError:
            raise DataError(
                f"{self.folder / name} is missing. Put it back, or delete {self.path} to start "
                "again."
            ) from None

    def _in_parts(self, entry: Entry) -> Iterator[Entry]:
        """Kept rows in runs that each fit a segment."""
        if entry.keys is not None:
            yield entry
            return
        rows = len(entry.arrays["group"])
        step = max(rows * self._tuning.segment_bytes // _weight(entry), 1)
        for start in range(0, rows, step):
            arrays = {name: array[start : start + step] for name, array in entry.arrays.items()}
            yield entry._replace(arrays=arrays)

    def _file(self, records: list[dict[str, Any]], counts: _Counts) -> None:
        segments, _ = self._filed
        name = f"{len(segments):06}-{os.urandom(8).hex()}.npz"
        write_archive(self.folder / name, "checkpoint-segment", {"contents": records}, {})
        # One assignment, so that an interrupt cannot part the segments from their counts.
        self._filed = (*segments, name), {number: dict(own) for number, own in counts.items()}


def _count(counts: dict[int | None, int], record: Entry) -> None:
    if record.keys is None:
        counts[record.region] = counts.get(record.region, 0) + len(record.arrays["group"])
    else:
        counts[None] = counts.get(None, 0) + 1


def _stored(reducer: int, entry: Entry) -> dict[str, Any]:
    keys = {} if entry.keys is None else {"keys": entry.keys}
    return {"reducer": reducer, "tile": entry.region, **keys, "arrays": entry.arrays}


def _entry(stored: Mapping[str, Any]) -> Entry:
    return Entry(stored["tile"], stored.get("keys"), stored["arrays"])


def _weight(entry: Entry) -> int:
    return sum(array.nbytes + _ARRAY_BYTES for array in entry.arrays.values())


def write_archive(
    path: Path, kind: str, values: Mapping[str, object], meta: Mapping[str, Any]
) -> None:
    arrays: dict[str, Array] = {}
    try:
        coded = {name: encode(value, arrays) for name, value in values.items()}
    except TypeError as error:
        raise TypeError(
            f"A checkpoint cannot store this state without pickle: {error}. Turn such values "
            "into numbers or text in a step, or leave out checkpoint=."
        ) from None
    write_npz(path, arrays, {**meta, **coded}, kind=kind, version=VERSION, compress=False)


def open_archive(path: Path, kind: str = "checkpoint") -> Npz:
    # Nothing is compressed, so a file that declares more than its own size is not ours.
    return Npz(path, kind=kind, version=VERSION, limit=max(path.stat().st_size, 1 << 30))


def is_older(path: PathLike) -> bool:
    """Whether there is a file that only `trainmap.upgrade` may be able to go on from."""
    try:
        with open_archive(Path(path).expanduser()) as archive:
            return archive.version < VERSION or "begun_by" in archive.meta["header"]
    except (DataError, KeyError, TypeError):  # Followers had an archive of another kind.
        return True
    except OSError:
        return False
