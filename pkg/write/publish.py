"""The caller's side of `Write`: gathering the workers' parts into one file, and tidying up.

Parts are copied in the order of their shares while the workers go on, and their chunks stay
compressed. Each is then removed, unless a checkpoint may need it for a later call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..functors.errors import DataError
from ..functors.files.commit import commit, explained, refuse_existing
from ..functors.runtime.arrays import Array
from ..functors.sources.written import FORMAT
from ..reducers.base import Arrays
from . import contents
from .parts import Discarded, Parts
from .table import GrowingDatasets, new_file

if TYPE_CHECKING:
    import h5py
    import xarray

# Each call has a folder of its own for its parts, with one of these files in it. A folder with
# neither is never removed, as some finished output may read its rows from there.
_UNFINISHED, _RESUMABLE = "unfinished", "resumable"
_FOLDER = re.compile(r"[0-9a-f]{12}")


def parts_folder(path: Path) -> Path:
    """A new name for the folder of one call's parts."""
    return path.with_name(f"{path.name}.parts") / os.urandom(6).hex()


@dataclasses.dataclass(frozen=True)
class Destination:
    """The file to make. `complete` adds to it once it has its rows, and before it gets its name."""

    path: Path
    overwrite: bool
    complete: Callable[[h5py.File], None]


class OpenWrite:
    """The `OpenSink` of `Write`. Use it as a context, with the right to write the file in hand."""

    def __init__(self, destination: Destination, writers: Parts) -> None:
        self.writers = writers
        self._destination = destination
        self._path = destination.path
        self._root = writers.folder.parent
        self._published = False
        self._draft = contextlib.ExitStack()  # Closing it gives the file its name.
        self._table: GrowingDatasets | None = None
        self._taken: list[Arrays] = []

    def __enter__(self) -> OpenWrite:
        return self

    def __exit__(self, *exception: object) -> None:
        self._discard_draft()
        folder = self.writers.folder
        with contextlib.suppress(OSError):
            if (folder / _UNFINISHED).exists() or os.listdir(folder) == [_RESUMABLE]:
                _remove(folder)
        with contextlib.suppress(OSError):
            self._root.rmdir()

    def resume(self, receipts: Sequence[Arrays], finished: bool) -> None:
        if finished and receipts:
            self._published = _id_of(self._path) == contents.output_id(receipts)
        if not self._published:
            if not self._destination.overwrite:
                refuse_existing(self._path)
            advice = "Put it back, or delete the checkpoint to start again."
            if finished:
                advice = (
                    "Parts are removed once the file is complete. If that has been moved, put it "
                    "back. Otherwise delete the checkpoint to start again."
                )
            for receipt in receipts:
                self._check_part(receipt, advice)
        self._remove_folders(_UNFINISHED)
        if not finished:
            marker = _RESUMABLE if self.writers.resumable else _UNFINISHED
            with commit(self.writers.folder / marker, overwrite=False):
                pass
            if self._path.exists():  # The rows may be as private as those that they replace.
                with contextlib.suppress(PermissionError):
                    self.writers.folder.chmod(0o700)

    def take(self, receipts: Sequence[Arrays]) -> None:
        """Copy the shares that are done into the file, unless they are there already."""
        if self._taken and not (receipts and receipts[0] is self._taken[0]):
            self._discard_draft()  # All shares run again, without some skipped trains.
        for receipt in receipts[len(self._taken) :]:
            self._check_part(receipt, "Do the workers and the caller see the same folder?")
            table = self._open_table(receipts)
            with explained(self._path):
                contents.add_share(table, self.writers, receipt)
            self._taken.append(receipt)
            if receipt["size"] and not self.writers.resumable:
                self.writers.path_of(receipt).unlink()

    def publish(self, receipts: Sequence[Arrays], facts: Mapping[str, str | Array]) -> None:
        if not self._published:
            self.take(receipts)
            table = self._open_table(receipts)
            with self._draft:
                table.finish()
                contents.label(table.file.root, self.writers, receipts, facts)
                self._destination.complete(table.file.root)
        self._remove_folders(_RESUMABLE)

    def dataset(self, receipts: Sequence[Arrays], final: bool) -> xarray.Dataset:
        import xarray

        ids, counts = contents.trains_written(self.writers, receipts)
        attrs = {"path": str(self._path)} if final else {}
        return xarray.Dataset({"rows": ("trainId", counts)}, {"trainId": ids}, attrs)

    def _open_table(self, receipts: Sequence[Arrays]) -> GrowingDatasets:
        if self._table is None:
            draft = new_file(self._path, overwrite=self._destination.overwrite)
            self._table = GrowingDatasets(self._draft.enter_context(draft), self.writers.storage)
            contents.begin(self._table, self.writers, receipts)
        return self._table

    def _discard_draft(self) -> None:
        self._table, self._taken = None, []
        # A full disk, which the draft may tell of once more, has been reported already.
        with contextlib.suppress(Discarded, OSError), self._draft:
            raise Discarded

    def _remove_folders(self, marker: str) -> None:
        for found in list(self._root.glob(f"*/{marker}")):
            if _FOLDER.fullmatch(found.parent.name):
                _remove(found.parent)

    def _check_part(self, receipt: Arrays, advice: str) -> None:
        part, size = self.writers.path_of(receipt), int(receipt["size"])
        if size and not (part.is_file() and part.stat().st_size == size):
            what = f"no longer has {size:,} bytes" if part.exists() else "is missing"
            raise DataError(f"{part}, a part of {self._path}, {what}. {advice}")


def _id_of(path: Path) -> str | None:
    """The ``id`` of an output, or None for any other file."""
    import h5py

    foreign = contextlib.suppress(OSError, KeyError, ValueError, TypeError)
    with foreign, open(path, "rb") as raw, h5py.File(raw) as file:
        if file.attrs["format"] == FORMAT:
            return str(file.attrs["id"])
    return None


def _remove(folder: Path) -> None:
    """Remove a folder of parts. Its marker goes last, so that a later call can finish the job."""
    with contextlib.suppress(OSError):
        for part in folder.glob("*.h5"):
            part.unlink()
    shutil.rmtree(folder, ignore_errors=True)
