"""Committing a file: a temporary name, fsync, rename. Readers see the old file or the new one."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .paths import PathLike as PathLike
from .paths import refuse_special

# Whether a writer on another computer lives cannot be told, so its files get this long.
_STALE_SECONDS = 24 * 3600
_TEMPORARY = re.compile(r"\..*\.([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}\.tmp", re.S)
_CAUSES = {
    errno.ENOSPC: "the disk is full. Free some space, or choose another folder",
    errno.EDQUOT: "the disk quota is used up. Free some space, or choose another folder",
    errno.EFBIG: "the disk or the file size limit (ulimit -f) has no room for it",
    errno.EROFS: "the file system is read-only. Choose another folder",
    errno.EACCES: "the folder is read-only for you. Choose another, or change its permissions",
    errno.EPERM: "the folder is read-only for you. Choose another, or change its permissions",
    errno.EISDIR: "a folder has that name. Give the name of a file",
    errno.ENOTDIR: "a file stands where a folder should be",
    errno.EEXIST: "a file stands where a folder should be",
}
_swept: set[Path] = set()


@contextlib.contextmanager
def commit_path(path: PathLike) -> Iterator[Path]:
    """An empty temporary file, which becomes `path` if the block ends without an error.

    For libraries that open the file themselves; they must close it within the block. The folder
    is made if need be. After an error or a kill, `path` is as it was before.
    """
    path = Path(path).absolute()
    refuse_special(path)  # The rename would put a file in its place.
    tag = f"{_computer()}-{os.getpid()}-{os.urandom(4).hex()}"
    temporary = path.with_name(f".{path.name[:48]}.{tag}.tmp")
    with explained(path):
        make_folder(path.parent)
        if path.parent not in _swept:  # Once, or a folder of n files would cost n * n.
            sweep(path.parent)
        try:
            temporary.touch(exist_ok=False)
            yield temporary
            _sync(temporary)
            os.replace(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise
        _sync(path.parent)


@contextlib.contextmanager
def commit(path: PathLike) -> Iterator[BinaryIO]:
    """`commit_path`, with the temporary file open for writing."""
    with commit_path(path) as temporary, temporary.open("wb") as file:
        yield file


@contextlib.contextmanager
def explained(path: PathLike) -> Iterator[None]:
    """Say in words why `path` cannot be written. The error keeps its class and ``errno``."""
    try:
        yield
    except OSError as error:
        if error.errno not in _CAUSES or str(error.strerror).startswith("Cannot write"):
            raise
        message = f"Cannot write {path}: {_CAUSES[error.errno]}. What was saved before is intact."
        raise OSError(error.errno, message) from error


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, so that they survive a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def check_writable(path: PathLike) -> None:
    """Raise now, before any work is done, what a commit of `path` would raise for its folder."""
    with contextlib.suppress(_Trial), commit_path(path):
        if Path(path).is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        raise _Trial


class _Trial(Exception):
    pass


def sweep(folder: PathLike) -> None:
    """Remove the temporary files that dead writers left in a folder."""
    _swept.add(Path(folder).absolute())
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if match := _TEMPORARY.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    if match[1] == _computer():
                        stale = not _alive(int(match[2]))
                    else:
                        stale = time.time() - entry.stat().st_mtime > _STALE_SECONDS
                    if stale:
                        os.unlink(entry.path)


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # Signal 0 only asks.
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


@functools.cache
def _computer() -> str:
    """A tag for the processes whose IDs mean the same as ours: one host, one container."""
    name = os.uname().nodename
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(name.encode()).hexdigest()[:8]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
