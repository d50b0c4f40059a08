"""The files that a command will write, checked before it does any work."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..functors.files.commit import check_writable
from .errors import Failure, UsageError

# Opening any other pipe may wait for ever.
_OPEN_STREAM = re.compile(r"/dev/(null|tty|stdout|stderr|fd/\d+)|/proc/self/fd/\d+")


@dataclasses.dataclass
class OutputFiles:
    """The paths by their flags, and those that must not be harmed.

    With `writes` false, as on the MPI ranks that write nothing, nothing is checked.
    """

    force: bool
    writes: bool
    paths: dict[str, str] = dataclasses.field(default_factory=dict)
    _inputs: list[str] = dataclasses.field(default_factory=list)
    _own: dict[str, object] = dataclasses.field(default_factory=dict)  # Their versions, by path.

    def claim(self, flag: str, path: str, *, continues: bool = False) -> None:
        """Refuse a path that cannot or must not be written. One that `continues` may exist."""
        if not path:
            raise UsageError(f"{flag} needs the name of a file.")
        for other, taken in self.paths.items():
            if _same(path, taken):
                raise UsageError(f"{flag} and {other} are both {path}. Give each its own file.")
        self.paths[flag] = path
        if not self.writes:
            return
        _spare(flag, path, self._inputs)
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise Failure(f"{flag} {path} is a device or a pipe. Give the name of a file.")
        if continues:
            self._own[path] = _version(path)
            return
        if os.path.isfile(path) and not self.force:
            raise Failure(f"{path} exists. Choose another {flag}, or replace it with --force.")
        check_writable(path)

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[bool]:
        """Tell the block that writes `path` whether it may replace what is there now.

        Without ``--force``, that is only the file that this command has left there.
        """
        yield self.force or (os.path.exists(path) and self._own.get(path) == _version(path))
        self._own[path] = _version(path)

    def claim_log(self, path: str) -> None:
        """A log is appended to. It may go to the terminal, or to a stream that is open already."""
        if _OPEN_STREAM.fullmatch(path):
            return
        self.claim("--log-file", path, continues=os.path.isfile(path))
        if self.writes and os.path.isfile(path):
            with open(path, "rb") as file:
                if b"\0" in file.read(4096):
                    raise Failure(f"--log-file {path} holds data, not a log. Choose another name.")

    def protect(self, inputs: Iterable[str]) -> None:
        """Refuse the outputs, claimed so far or later, that are among these files or folders."""
        inputs = list(inputs)
        inputs += [path.partition("::")[0] for path in inputs if "::" in path]  # FILE::DATASET
        self._inputs += inputs
        for flag, path in self.paths.items() if self.writes else ():
            _spare(flag, path, inputs)


def _version(path: str) -> object:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _same(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _spare(flag: str, path: str, inputs: list[str]) -> None:
    target = Path(path).resolve()
    for given in inputs:
        if _same(path, given):
            raise Failure(f"{flag} {path} is an input, which is never replaced. Choose another.")
        if os.path.isdir(given):
            joins = target.suffix in (".h5", ".npz") and _same(str(target.parent), given)
        else:
            folder, pattern = os.path.split(os.path.realpath(given))
            joins = not os.path.exists(given) and target.parent.match(folder)
            joins = joins and fnmatch.fnmatchcase(target.name, pattern)
        if joins:
            raise Failure(
                f"{flag} {path} would count as part of {given} from then on. Choose another "
                f"folder or name with {flag}."
            )
