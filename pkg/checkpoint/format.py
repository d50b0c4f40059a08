"""The files of a checkpoint: a head that each commit replaces, and segments that never change.

Merged states change with every share, so they are in the head. Finished pieces and kept rows do
not: they are *records*, which move from the head to segments once there are enough of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..engine.collectors import Total
from ..engine.pipeline import Part
from ..functors.errors import DataError
from ..functors.files.commit import sweep
from ..functors.files.npz import Npz, write_npz
from ..functors.files.values import decode, encode
from ..functors.runtime.arrays import Array
from ..reducers.base import Arrays

VERSION = 1
# Records stay in the head up to this weight, and a segment is closed at the second.
_HEAD_BYTES = 4 << 20
_SEGMENT_BYTES = 64 << 20
# What an array costs besides its values, in bytes that could be written in the same time.
_ARRAY_BYTES = 16 << 10
_SEGMENT = re.compile(r"\d{6,}-[0-9a-f]{16}\.npz")

Totals = Mapping[int, Total]


@dataclasses.dataclass(frozen=True)
class _Filed:
    """The segments, and how many pieces (by reducer) and kept rows (by tile too) they hold."""

    segments: tuple[str, ...] = ()
    counts: Mapping[tuple[int, int | None], int] = dataclasses.field(default_factory=dict)


class Journal:
    """Writes totals to `path`, and reads them back. Damage raises `DataError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.with_name(f"{path.name}.pieces")
        self._filed = _Filed()

    def header(self) -> dict[str, Any] | None:
        """What was given to `write` besides the totals, or None if there is no file."""
        try:
            with _open(self.path, "checkpoint") as head:
                return dict(head.meta["header"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def forget(self) -> None:
        """Note that the totals have started again from nothing."""
        self._filed = _Filed()

    def weight(self, totals: Totals) -> int:
        """About how many bytes `write` would write."""
        size = 0
        for number, total in totals.items():
            for tile, state in total.states.items():
                start = self._filed.counts.get((number, tile), 0)
                size += _weight(state.grouped()) + _weight(state.kept(start))
            group = sum(array.nbytes for array in total.census.blank.values()) // len(total.tiles)
            for piece in total.pieces[self._filed.counts.get((number, None), 0) :]:
                size += len(piece.keys) * group if piece.outputs is None else _weight(piece.outputs)
        return size

    def write(self, header: Mapping[str, Any], totals: Totals) -> None:
        """Commit the totals."""
        counts = dict(self._filed.counts)
        records: list[Any] = []
        size = 0
        for key, count, record in self._records(totals):
            counts[key] = count
            records.append(record)
            size += _weight(record["arrays"])
            if size >= _SEGMENT_BYTES:
                self._file(records, counts)
                records, size = [], 0
        if size >= _HEAD_BYTES:
            self._file(records, counts)
            records = []
        states = [
            {"reducer": number, "tile": tile, "keys": state.keys, "arrays": state.grouped()}
            for number, total in totals.items()
            for tile, state in total.states.items()
        ]
        contents = {
            "states": states,
            "records": records,
            "unlabelled": {number: total.unlabelled for number, total in totals.items()},
        }
        meta = {"header": header, "segments": self._filed.segments}
        _write(self.path, "checkpoint", contents, meta)

    def tidy(self) -> None:
        """Remove the segments that the head does not name, and what killed commits have left."""
        with contextlib.suppress(OSError):
            sweep(self.folder)
            for name in set(os.listdir(self.folder)).difference(self._filed.segments):
                if _SEGMENT.fullmatch(name):
                    (self.folder / name).unlink()
            self.folder.rmdir()

    def read(self, totals: Totals) -> None:
        """Fill empty totals."""
        with _open(self.path, "checkpoint") as head:
            segments = tuple(head.meta["segments"])
            contents = decode(head.meta["contents"], head.read)
        for entry in contents.pop("states"):
            totals[entry["reducer"]].state(entry["tile"]).restore(entry["keys"], entry["arrays"])
        counts: dict[tuple[int, int | None], int] = {}
        for name in segments:
            try:
                with _open(self.folder / name, "checkpoint-segment") as segment:
                    records = decode(segment.meta["contents"], segment.read)
            except FileNotFoundError:
                raise DataError(
                    f"{self.folder / name} is missing. Put it back, or delete {self.path} to "
                    "start again."
                ) from None
            for record in records:
                key, count = _apply(record, totals)
                counts[key] = counts.get(key, 0) + count
        for record in contents["records"]:
            _apply(record, totals)
        for number, count in contents["unlabelled"].items():
            totals[number].unlabelled = count
        self._filed = _Filed(segments, counts)

    def _records(self, totals: Totals) -> Iterator[tuple[tuple[int, int | None], int, Any]]:
        """The records that are in no segment, each with the count that it would bring."""
        filed = self._filed.counts
        for number, total in totals.items():
            start = filed.get((number, None), 0)
            for count, piece in enumerate(total.pieces[start:], start + 1):
                outputs = piece.outputs
                if outputs is None:
                    assert total.canvas is not None
                    outputs = total.canvas.read(piece.keys, total.tiles[piece.tile])
                record = {"reducer": number, "tile": piece.tile, "keys": piece.keys}
                yield (number, None), count, {**record, "arrays": outputs}
            for tile, state in total.states.items():
                start = filed.get((number, tile), 0)
                rows = state.kept(start)
                count = len(rows.get("group", ()))
                step = max(count * _SEGMENT_BYTES // max(_weight(rows), 1), 1)
                for at in range(0, count, step):
                    arrays = {name: array[at : at + step] for name, array in rows.items()}
                    record = {"reducer": number, "tile": tile, "arrays": arrays}
                    yield (number, tile), start + min(at + step, count), record

    def _file(self, records: list[Any], counts: Mapping[tuple[int, int | None], int]) -> None:
        name = f"{len(self._filed.segments):06}-{os.urandom(8).hex()}.npz"
        _write(self.folder / name, "checkpoint-segment", records, {})
        self._filed = _Filed((*self._filed.segments, name), dict(counts))


def _apply(record: Mapping[str, Any], totals: Totals) -> tuple[tuple[int, int | None], int]:
    number, tile, arrays = record["reducer"], record["tile"], record["arrays"]
    if "keys" in record:
        totals[number].add(tile, Part(record["keys"], arrays, 0))
        return (number, None), 1
    totals[number].state(tile).keep(arrays)
    return (number, tile), len(arrays["group"])


def _weight(arrays: Arrays) -> int:
    return sum(array.nbytes + _ARRAY_BYTES for array in arrays.values())


def _write(path: Path, kind: str, contents: Any, meta: Mapping[str, Any]) -> None:
    arrays: dict[str, Array] = {}
    try:
        coded = encode(contents, arrays)
    except TypeError as error:
        raise TypeError(
            f"A checkpoint cannot store this state without pickle: {error}. Turn such values "
            "into numbers or text in a step, or leave out checkpoint=."
        ) from None
    write_npz(path, arrays, {**meta, "contents": coded}, kind=kind, version=VERSION, compress=False)


def _open(path: Path, kind: str) -> Npz:
    # Nothing is compressed, so a file that declares more than its own size is not ours.
    return Npz(path, kind=kind, version=VERSION, limit=max(path.stat().st_size, 1 << 30))
