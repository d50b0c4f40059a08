"""The caller's side of `Write`: publishing the file, and keeping the folder of parts tidy."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..functors.errors import DataError
from ..functors.files.commit import commit
from ..functors.runtime.arrays import Array
from ..functors.sources.written import FORMAT
from ..reducers.base import Arrays
from . import contents
from .parts import Parts
from .table import new_file

if TYPE_CHECKING:
    import h5py
    import xarray

# Each call writes its parts to a folder of its own. One of these files in it says that no output
# uses them yet. A folder without is never removed on a guess: its output may have been renamed.
_UNFINISHED, _RESUMABLE = "unfinished", "resumable"
_FOLDER = re.compile(r"[0-9a-f]{12}")


def parts_folder(path: Path) -> Path:
    """A new name for the folder of one call's parts."""
    return path.with_name(f"{path.name}.parts") / os.urandom(6).hex()


@dataclasses.dataclass(frozen=True)
class Destination:
    """The file to make.

    Attributes
    ----------
    single_file
        Whether the parts are copied into it and then removed.
    complete
        Adds to the file once it has its rows, and before it gets its name.
    """

    path: Path
    overwrite: bool
    single_file: bool
    complete: Callable[[h5py.File], None]


class OpenWrite:
    """The `OpenSink` of `Write`. Use it as a context, with the right to write the file in hand."""

    def __init__(self, destination: Destination, writers: Parts, resumable: bool) -> None:
        self.writers = writers
        self._destination = destination
        self._path = destination.path
        self._root = writers.folder.parent
        self._resumable = resumable
        self._published = False

    def __enter__(self) -> OpenWrite:
        return self

    def __exit__(self, *exception: object) -> None:
        folder = self.writers.folder
        with contextlib.suppress(OSError):
            if (folder / _UNFINISHED).exists() or os.listdir(folder) == [_RESUMABLE]:
                _remove(folder)
        with contextlib.suppress(OSError):
            self._root.rmdir()

    def resume(self, receipts: Sequence[Arrays], finished: bool) -> None:
        if finished and receipts:
            self._published = _describe(self._path)[0] == contents.output_id(receipts)
        if not self._published:
            self._check_free()
        if not self._destination.single_file:
            self._check_parts(receipts, "Put it back, or delete the checkpoint to start again.")
        elif not self._published:
            advice = (
                "Parts are removed once the file is complete. If that has been moved, put it back. "
                "Otherwise delete the checkpoint to start again."
            )
            self._check_parts(receipts, advice)
        for folder in self._folders():
            if (folder / _UNFINISHED).exists():
                _remove(folder)
        if not finished:
            with commit(self.writers.folder / (_RESUMABLE if self._resumable else _UNFINISHED)):
                pass

    def publish(self, receipts: Sequence[Arrays], facts: Mapping[str, str | Array]) -> None:
        # The parts that the output goes on using, each as "folder/file".
        linked = [str(receipt["name"]) for receipt in receipts if receipt["size"]]
        if self._destination.single_file:
            linked = []
        used = {name.partition("/")[0] for name in linked}
        replaced = _describe(self._path)[1] & {folder.name for folder in self._folders()}
        if not self._published:
            self._check_free()
            self._check_parts(receipts, "Do the workers and the caller see the same folder?")
            with new_file(self._path) as file:
                write_rows = contents.link_rows if linked else contents.copy_rows
                write_rows(file, self.writers, receipts)
                contents.label(file.root, self.writers, receipts, facts)
                self._destination.complete(file.root)
                # With the old output's folders, in case this call is killed before it removes them.
                file.root.attrs["folders"] = json.dumps(sorted(used | replaced))
                file.root.flush()
                file.check()
                for name in used:
                    for marker in (_UNFINISHED, _RESUMABLE):
                        (self._root / name / marker).unlink(missing_ok=True)
        wanted = {self._root / name for name in linked}
        for folder in self._folders():
            if folder.name in used:
                with contextlib.suppress(OSError):
                    for leftover in set(folder.iterdir()) - wanted:
                        leftover.unlink(missing_ok=True)
            elif folder.name in replaced or (folder / _RESUMABLE).exists():
                _remove(folder)

    def dataset(self, receipts: Sequence[Arrays], final: bool) -> xarray.Dataset:
        import xarray

        ids, counts = contents.trains_written(self.writers, receipts)
        attrs = {"path": str(self._path)} if final else {}
        return xarray.Dataset({"rows": ("trainId", counts)}, {"trainId": ids}, attrs)

    def _folders(self) -> list[Path]:
        if not self._root.is_dir():
            return []
        return [folder for folder in self._root.iterdir() if _FOLDER.fullmatch(folder.name)]

    def _check_free(self) -> None:
        if not self._destination.overwrite and os.path.lexists(self._path):
            raise FileExistsError(
                f"{self._path} exists. Choose another path, or pass overwrite=True to replace it "
                "once the new output is complete."
            )

    def _check_parts(self, receipts: Sequence[Arrays], advice: str) -> None:
        for receipt in receipts:
            part, size = self._root / str(receipt["name"]), int(receipt["size"])
            if size and not (part.is_file() and part.stat().st_size == size):
                what = f"no longer has {size:,} bytes" if part.exists() else "is missing"
                raise DataError(f"{part}, a part of {self._path}, {what}. {advice}")


def _describe(path: Path) -> tuple[str, set[str]]:
    """The ``id`` and ``folders`` of an output, or nothing for any other file."""
    import h5py

    foreign = contextlib.suppress(OSError, KeyError, ValueError, TypeError)
    with foreign, open(path, "rb") as raw, h5py.File(raw) as file:
        if file.attrs["format"] == FORMAT:
            return file.attrs["id"], set(json.loads(file.attrs["folders"]))
    return "", set()


def _remove(folder: Path) -> None:
    """Remove a folder of parts. Its marker goes last, so that a later call can finish the job."""
    with contextlib.suppress(OSError):
        for part in folder.glob("*.h5"):
            part.unlink()
    shutil.rmtree(folder, ignore_errors=True)
