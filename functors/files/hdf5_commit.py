"""Committing an HDF5 file, on a disk that may fill up."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .commit import PathLike, commit_path

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class PatientFile(io.FileIO):
    """Keeps a failed write from HDF5, which could then neither close the file nor say why."""

    error: OSError | None = None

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
        return len(view)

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
        try:
            yield raw
        finally:
            raw.check()  # Any other error only follows from the lost write.
