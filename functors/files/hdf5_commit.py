"""Committing an HDF5 file, on a disk that may fill up."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .commit import PathLike, commit_path, sync

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_SYNC_EVERY_BYTES = 16 << 20


class PatientFile(io.FileIO):
    """Keeps a failed write from HDF5, which could then neither close the file nor say why.

    A `durable` one goes to the disk while it is written, so that little is left for the end.
    """

    error: OSError | None = None
    durable = False
    _unsynced_bytes = 0
    _syncing: threading.Thread | None = None

    def write(self, data: ReadableBuffer) -> int:
        view = memoryview(data).cast("B")
        end = self.tell() + len(view)
        rest = view
        try:
            while len(rest) and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        if len(rest):
            self.seek(end)
        self._unsynced_bytes += len(view)
        if self.durable and self._unsynced_bytes >= _SYNC_EVERY_BYTES:
            self._start_syncing()
        return len(view)

    def _start_syncing(self) -> None:
        if self._syncing is None or not self._syncing.is_alive():
            self._unsynced_bytes = 0
            thread = threading.Thread(target=self._sync, name="trainmap-sync", daemon=True)
            with contextlib.suppress(RuntimeError):  # Without a thread, all is left for the end.
                thread.start()
                self._syncing = thread

    def _sync(self) -> None:
        try:
            sync(self.fileno())
        except OSError as error:  # The system tells of a failed write only once.
            self.error = self.error or error.with_traceback(None)

    def wait_for_sync(self) -> None:
        if self._syncing is not None:
            self._syncing.join()

    def check(self) -> None:
        if self.error is not None:
            raise OSError(*self.error.args) from None

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
            return size or 0


@contextlib.contextmanager
def commit_hdf5(
    path: PathLike, *, overwrite: bool = False, durable: bool = True
) -> Iterator[PatientFile]:
    """A file object for HDF5 to write to. It gets its name if no write has failed."""
    with (
        commit_path(path, overwrite=overwrite, durable=durable) as temporary,
        PatientFile(temporary, "r+") as raw,
    ):
        raw.durable = durable
        try:
            yield raw
        finally:
            raw.wait_for_sync()
            raw.check()  # Any other error only follows from the lost write.
