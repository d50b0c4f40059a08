"""The caller's side of `Write`: the file that presents the parts, and the folder of them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.errors import DataError
from ..functors.files.commit import commit
from ..functors.runtime.arrays import Array
from ..functors.sources.written import FORMAT, MASKS, VERSION
from ..reducers.base import Arrays
from .parts import ROWS, NewFile, Parts, Table, file_dtype, joined, new_file, storable

if TYPE_CHECKING:
    import xarray


# Each call writes its parts to a folder of its own. One of these files in it says that no output
# uses them yet. A folder without is never removed on a guess: its output may have been renamed.
_UNFINISHED, _RESUMABLE = "unfinished", "resumable"
_FOLDER = re.compile(r"[0-9a-f]{12}")
_SMALL = "small/"


def parts_folder(path: Path) -> Path:
    """A new name for the folder of one call's parts."""
    return path.with_name(f"{path.name}.parts") / os.urandom(6).hex()


class Output:
    """The `Outlet` of `Write`. Use it as a context, with the right to write `path` in hand."""

    def __init__(self, path: Path, spouts: Parts, overwrite: bool, resumable: bool) -> None:
        self.spouts = spouts
        self._path = path
        self._root = spouts.folder.parent
        self._overwrite = overwrite
        self._resumable = resumable
        self._published = False

    def __enter__(self) -> Output:
        return self

    def __exit__(self, *exception: object) -> None:
        folder = self.spouts.folder
        with contextlib.suppress(OSError):
            if (folder / _UNFINISHED).exists() or os.listdir(folder) == [_RESUMABLE]:
                _remove(folder)
        with contextlib.suppress(OSError):
            self._root.rmdir()

    def resume(self, receipts: Sequence[Arrays], finished: bool) -> None:
        if finished and receipts:
            self._published = _describe(self._path)[0] == _identity(receipts)
        if not self._published:
            self._check_free()
        self._check_parts(receipts, "Put it back, or delete the checkpoint to start again.")
        for folder in self._folders():
            if (folder / _UNFINISHED).exists():
                _remove(folder)
        if not finished:
            with commit(self.spouts.folder / (_RESUMABLE if self._resumable else _UNFINISHED)):
                pass

    def publish(self, receipts: Sequence[Arrays], facts: Mapping[str, Any]) -> None:
        names = [str(receipt["name"]) for receipt in receipts if receipt["size"]]
        used = {name.partition("/")[0] for name in names}
        replaced = _describe(self._path)[1] & {folder.name for folder in self._folders()}
        if not self._published:
            self._check_free()
            self._check_parts(receipts, "Do the workers and the caller see the same folder?")
            with new_file(self._path) as file:
                self._present(file, receipts)
                self._label(file.root, receipts, facts)
                # With the old output's folders, in case this call is killed before it removes them.
                file.root.attrs["folders"] = json.dumps(sorted(used | replaced))
                file.root.flush()
                file.check()
                for name in used:
                    for marker in (_UNFINISHED, _RESUMABLE):
                        (self._root / name / marker).unlink(missing_ok=True)
        wanted = {self._root / name for name in names}
        for folder in self._folders():
            if folder.name in used:
                with contextlib.suppress(OSError):
                    for leftover in set(folder.iterdir()) - wanted:
                        leftover.unlink(missing_ok=True)
            elif folder.name in replaced or (folder / _RESUMABLE).exists():
                _remove(folder)

    def dataset(self, receipts: Sequence[Arrays], final: bool) -> xarray.Dataset:
        import xarray

        ids, counts = self._trains(receipts)
        attrs = {"path": str(self._path)} if final else {}
        return xarray.Dataset({"rows": ("trainId", counts)}, {"trainId": ids}, attrs)

    def _trains(self, receipts: Sequence[Arrays]) -> tuple[Array, Array]:
        index, counts = (
            np.concatenate([np.empty(0, np.int64), *(receipt[key] for receipt in receipts)])
            for key in ("index", "count")
        )
        return self.spouts.ids[index], counts

    def _folders(self) -> list[Path]:
        if not self._root.is_dir():
            return []
        return [folder for folder in self._root.iterdir() if _FOLDER.fullmatch(folder.name)]

    def _check_free(self) -> None:
        if not self._overwrite and os.path.lexists(self._path):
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

    def _blanks(self, receipts: Sequence[Arrays]) -> Arrays:
        """No rows, for each dataset."""
        fields = self.spouts.fields.items()
        blanks = {name: storable(np.empty((0, *f.shape), f.dtype)) for name, (_, f) in fields}
        for name in self.spouts.labels:
            blanks[name] = storable(self.spouts.ids[:0]) if name == "trainId" else np.empty(0, int)
        for name, (_, field) in fields:
            if any(MASKS + name in receipt["datasets"].tolist() for receipt in receipts):
                blanks[MASKS + name] = np.empty((0, *field.shape), bool)
        return blanks

    def _present(self, file: NewFile, receipts: Sequence[Arrays]) -> None:
        """The datasets: virtual ones over the parts, or plain ones if there are no parts."""
        import h5py

        blanks, virtual = self._blanks(receipts), any(receipt["size"] for receipt in receipts)
        small = [
            {key.removeprefix(ROWS): rows for key, rows in receipt.items() if key.startswith(ROWS)}
            for receipt in receipts
        ]
        if any(small) or not virtual:
            with Table(file, self.spouts.level, _SMALL if virtual else "") as table:
                table.append(joined([blanks, *filter(None, small)]))
        counts = [int(receipt["count"].sum()) for receipt in receipts]
        here = sum(n for n, receipt in zip(counts, receipts, strict=True) if not receipt["size"])
        for name, blank in blanks.items() if virtual else ():
            shape, start, taken = blank.shape[1:], 0, 0
            layout = h5py.VirtualLayout((sum(counts), *shape), file_dtype(blank.dtype))
            own = h5py.VirtualSource(".", _plain(_SMALL + name), (here, *shape))
            for receipt, count in zip(receipts, counts, strict=True):
                if count and not receipt["size"]:
                    layout[start : start + count] = own[taken : taken + count]
                    taken += count
                elif name in receipt["datasets"].tolist():
                    part = _plain(f"{self._root.name}/{receipt['name']}")
                    source = h5py.VirtualSource(part, _plain(name), (count, *shape))
                    layout[start : start + count] = source
                start += count
            # HDF5 gives this value for the rows of a part that has gone.
            fill = np.array(np.nan, blank.dtype) if blank.dtype.kind in "fc" else None
            file.root.create_virtual_dataset(name, layout, fill)

    def _label(self, root: Any, receipts: Sequence[Arrays], facts: Mapping[str, Any]) -> None:
        ids, counts = self._trains(receipts)
        texts = dict(facts)
        index = {"trainId": ids, "count": counts, "skipped": texts.pop("skipped")}
        for name, array in index.items():
            array = storable(array)
            root.create_dataset(f"index/{name}", data=array.astype(file_dtype(array.dtype)))
        fields = {name: field for name, (_, field) in self.spouts.fields.items()}
        for name, field in fields.items():
            attrs = root[name].attrs
            if field.units:
                attrs["units"] = field.units
            if field.modules is not None:
                attrs["modules"] = field.modules
            if field.dims is not None:
                attrs["dims"] = json.dumps(field.dims)
        first = next(iter(fields))
        root.attrs.update(
            texts,
            format=FORMAT,
            version=VERSION,
            id=_identity(receipts),
            fields=json.dumps(list(fields)),
            framed=int(fields[first].framed),
            signal=first,
        )


def _plain(name: str) -> str:
    """In the name of a virtual source, ``%`` begins a pattern."""
    return name.replace("%", "%%")


def _identity(receipts: Sequence[Arrays]) -> str:
    names = " ".join(str(receipt["name"]) for receipt in receipts)
    return hashlib.sha256(names.encode()).hexdigest()[:32]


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
