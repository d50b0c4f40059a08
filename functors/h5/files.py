"""Opening files for the current workspace, with errors that say why one does not open."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import DataError
from ..files.paths import refuse_special
from ..runtime.open_files import Handle
from ..runtime.versions import Stamp
from ..runtime.workspace import current, workspace

if TYPE_CHECKING:
    import h5py


class ChangedError(DataError):
    """A file is no longer the one that was inspected."""

    @classmethod
    def of(cls, path: str) -> ChangedError:
        return cls(f"{path} keeps changing while it is read. Wait until its writer has finished.")


def stamp_of(file: str | int) -> Stamp:
    """The stamp of a path or a descriptor."""
    try:
        status = os.stat(file)
    except OSError as error:
        raise _unopenable(str(file), error) from None
    return Stamp.of(status)


def descriptor(path: str, stamp: Stamp) -> Handle[int]:
    """Borrow a descriptor of the file. After reading, `check_descriptor` tells if it was sound."""
    return (current.workspace or workspace()).files.lend(path, stamp, _open_descriptor, True)


def check_descriptor(handle: Handle[int], path: str) -> None:
    """Raise `ChangedError` if a borrowed file is not the version that was asked for."""
    assert handle.file is not None
    if stamp_of(handle.file) != handle.stamp:
        handle.keep = False
        raise ChangedError.of(path)


def library_file(path: str, keep: bool) -> Handle[h5py.File]:
    """Borrow an h5py file. With `keep` it stays open, until the workspace closes."""
    return workspace().files.lend(path, stamp_of(path), _open_library, keep)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], *, keep: bool = False) -> Iterator[h5py.File]:
    """A read-only ``h5py.File``, or a `DataError` that says why there is none.

    With `keep` it stays open until the workspace closes.
    """
    with library_file(os.path.abspath(path), keep) as handle:
        yield handle.file


def open_for_writing() -> set[int]:
    """The inodes of the files that this process has open for writing through h5py.

    A workspace looks once, as it would otherwise go through all open files for each dataset.
    """
    inodes: set[int] = current.memos[_writable_inodes]
    return inodes


def _writable_inodes() -> set[int]:
    return {status.st_ino for _, status in _open_in_this_process(only_writable=True)}


def _open_in_this_process(
    *, only_writable: bool = False
) -> list[tuple[h5py.h5f.FileID, os.stat_result]]:
    """Each file that h5py has open, and its status."""
    import h5py

    found = []
    for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        # Another thread may close a file meanwhile, and one in memory has no path.
        try:
            if not only_writable or file.get_intent() & h5py.h5f.ACC_RDWR:
                found.append((file, os.stat(file.name)))
        except (OSError, ValueError, RuntimeError, TypeError):
            continue
    return found


def _open_descriptor(path: str) -> int:
    refuse_special(path)
    try:
        return os.open(path, os.O_RDONLY)
    except OSError as error:
        raise _unopenable(path, error) from None


def _open_library(path: str) -> h5py.File:
    import h5py

    refuse_special(path)
    if os.path.isdir(path):
        raise DataError(f"{path} is not an HDF5 file, but a folder.")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        failure = error
    with contextlib.suppress(OSError, ValueError):
        # HDF5 insists on the settings of the user's own handle, such as ``locking=False``.
        for file, status in _open_in_this_process():
            if os.path.samestat(status, os.stat(path)):
                return h5py.File(file.reopen())
        if "open for write" in str(failure):  # A writer may allow readers that ask for SWMR.
            return h5py.File(path, "r", swmr=True)
    raise _unopenable(path, failure) from None


def _unopenable(path: str, error: OSError) -> DataError:
    text = str(error)
    if isinstance(error, FileNotFoundError):
        return DataError(f"{path} does not exist. Check the path, or copy the file again.")
    if "truncated file" in text:
        return truncated(path)
    if "signature not found" in text:
        return DataError(f"{path} is not an HDF5 file{'' if os.path.getsize(path) else ': empty'}.")
    if "unable to lock" in text or "open for write" in text:
        return DataError(
            f"{path} is open for writing in another process, or was never closed. "
            f"Close it there first. HDF5 says: {text}"
        )
    return DataError(f"{path} cannot be opened: {text}")


def truncated(path: str) -> DataError:
    """The error for a file that ends before its data does."""
    return DataError(
        f"{path} is truncated: it ends before its data does. Copy the file again, or pass "
        'on_error="skip".'
    )
