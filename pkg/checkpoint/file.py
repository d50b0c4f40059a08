"""The file of a checkpoint: whose job it holds, and who may use it."""

from __future__ import annotations

import contextlib
import numbers
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from .._version import VERSION as RELEASE
from ..functors.columns.column import Column
from ..functors.errors import DataError
from ..functors.files.commit import PathLike, check_writable
from ..functors.files.lock import exclusive
from ..functors.files.npz import Npz
from ..functors.files.values import decode
from ..functors.fingerprint.entries import differences, examine
from ..functors.fingerprint.opened import changed_files
from ..functors.runtime.public import upgrade
from ..planning.tuning import DEFAULT
from .format import is_older, open_archive, write_archive


class CheckpointError(ValueError):
    """A checkpoint belongs to another job, is damaged, or is in use. The file is left as it is.

    Examples
    --------
    >>> result = tm.reduce({"total": tm.Sum()}, np.arange(4), checkpoint="sum.ckpt")
    >>> tm.reduce({"total": tm.Sum()}, np.arange(4), checkpoint="sum.ckpt", seed=1)
    Traceback (most recent call last):
    trainmap.checkpoint.file.CheckpointError: ...seed changed from 0 to 1...
    """


class CheckpointFile:
    """The checkpoint of a reduction or a follower. A file of another job is refused at once.

    Make it before any step runs in this process, as a step may change a value that it has
    captured. `job` names all that the result depends on.

    Attributes
    ----------
    opened
        The files that the job's steps have opened so far. Its user adds to it.
    unwritable
        Why the file, which exists, cannot be replaced. That is no matter if it is finished.
    """

    def __init__(self, path: PathLike, every: float | None, job: Mapping[str, object]) -> None:
        if every is not None and not (isinstance(every, numbers.Real) and float(every) >= 0):
            raise ValueError(f"checkpoint_every must be 0 or more seconds, not {every!r}.")
        self.every = every
        self.path = Path(path).expanduser().resolve()
        self.unwritable: OSError | None = None
        try:
            check_writable(self.path)
        except OSError as error:
            if not self.path.is_file():
                raise
            self.unwritable = error
        self._job = dict(job)
        self._findings = examine(self._job)
        self._matched: object = None
        self._next_commit = 0.0
        self.opened = dict(self._findings.opened)
        is_new = self.meta() is None  # Work that has begun may go on.
        if is_new and job.get("version") is None and (why := self._findings.refusal("checkpoint")):
            raise CheckpointError(why)
        self._findings.forget_memos()

    @staticmethod
    def of(path: PathLike, every: float | None, job: Mapping[str, object]) -> CheckpointFile:
        """The checkpoint at `path`, whichever release has begun it."""
        kind = upgrade("checkpoints").OlderFile if is_older(path) else CheckpointFile
        return kind(path, every, job)

    def meta(self) -> dict[str, Any] | None:
        """What the file says of itself, if there is one. It must be this job's."""
        with self.reading():
            try:
                meta = self._read_meta()
            except (FileNotFoundError, NotADirectoryError):
                return None
            header = meta["header"]
            changes = changed_files(header["opened"])
            if header["identity"] != self._matched:
                changes += self._changes(header)
        if changes:
            raise self.mismatch("; ".join(changes))
        self._matched = header["identity"]  # By the next look, a step may have run here.
        self.opened |= header["opened"]
        return meta

    def _archive(self) -> Npz:
        return open_archive(self.path)

    def _read_meta(self) -> dict[str, Any]:
        with self._archive() as archive:
            return archive.meta

    def _changes(self, header: Mapping[str, Any]) -> list[str]:
        return differences(header["identity"], self._findings.entries)

    def check_numbers(self, columns: Iterable[Column]) -> None:
        """Refuse the file if it has wrong numbers for these columns. A ``revision`` tells ours."""

    def header(self) -> dict[str, Any]:
        """The part of a commit's header that tells the job."""
        return {"identity": self._findings.entries, "opened": self.opened, "release": RELEASE}

    def mismatch(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is the checkpoint of another job: {what}. Undo that to go on, or "
            "start again: delete the file, or choose another path."
        )

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A context that turns the errors of a damaged file into `CheckpointError`."""
        try:
            yield
        except CheckpointError:
            raise
        except (DataError, KeyError, IndexError, TypeError, ValueError) as error:
            cause = error if isinstance(error, DataError) else f"It is damaged ({error!r})."
            raise CheckpointError(
                f"Cannot use {self.path} as the checkpoint, and left it as it is. {cause}"
            ) from error

    def exclusive(self) -> AbstractContextManager[object]:
        if self.unwritable:
            return contextlib.nullcontext()
        busy = f"Another call is using the checkpoint {self.path}. Wait for it, or choose another."
        return exclusive(self.path, CheckpointError(busy))

    # A follower keeps all that it knows in this one file. A reduction has a `Journal` instead.

    def load(self) -> dict[str, Any] | None:
        """The values of the last `save`, or None if there is no file yet."""
        if self.unwritable:
            raise self.unwritable
        meta = self.meta()
        if meta is None:
            return None
        with self.reading(), self._archive() as archive:
            return dict(decode(meta["values"], archive.read))

    def save(self, values: Mapping[str, object]) -> None:
        start = time.monotonic()
        write_archive(self.path, "checkpoint", {"values": dict(values)}, {"header": self.header()})
        now = time.monotonic()
        pause = (now - start) / DEFAULT.commit_part if self.every is None else self.every
        self._next_commit = now + pause

    @property
    def due(self) -> bool:
        """Whether it is time for the next `save`."""
        return time.monotonic() >= self._next_commit
