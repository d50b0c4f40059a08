"""Committing a file: a temporary name, fsync, rename. Readers see the old file or the new one."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import re
import stat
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
_ACCESS_LIST = "system.posix_acl_access"
_swept: set[Path] = set()


@contextlib.contextmanager
def commit_path(path: PathLike, *, overwrite: bool = False, durable: bool = True) -> Iterator[Path]:
    """An empty temporary file, which becomes `path` if the block ends without an error.

    For libraries that open the file themselves; they must close it within the block. The folder
    is made if need be. After an error or a kill, `path` is as it was before.

    Parameters
    ----------
    overwrite
        Whether a file of that name may be replaced. The new one then gets its mode and group.
        Otherwise it raises `FileExistsError`, also if it appears while the block runs.
    durable
        Whether the file must survive a power cut.
    """
    path = Path(path).absolute()
    refuse_special(path)  # The rename would put a file in its place.
    if not overwrite:
        refuse_existing(path)
    tag = f"{_computer()}-{os.getpid()}-{os.urandom(4).hex()}"
    temporary = path.with_name(f".{path.name[:48]}.{tag}.tmp")
    with explained(path):
        make_folder(path.parent)
        if path.parent not in _swept:  # Once, or a folder of n files would cost n * n.
            sweep(path.parent)
        try:
            # What replaces a file is private until it has that file's permissions.
            temporary.touch(0o600 if path.is_file() else 0o666, exist_ok=False)
            yield temporary
            with temporary.open("rb") as file:
                _copy_permissions(path, temporary)
                if durable:
                    sync(file.fileno())
            if overwrite:
                os.replace(temporary, path)
            else:
                _rename_to_free_name(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise
        if durable:
            _sync_folder(path.parent)


@contextlib.contextmanager
def commit(path: PathLike, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    """`commit_path`, with the temporary file open for writing."""
    with commit_path(path, overwrite=overwrite) as temporary, temporary.open("wb") as file:
        yield file


def refuse_existing(path: PathLike) -> None:
    """Raise `FileExistsError` if a file or a link has this name."""
    if os.path.lexists(path) and not os.path.isdir(path):  # No flag would replace a folder.
        message = f"{os.fspath(path)} exists. Choose another name, or pass overwrite=True."
        raise FileExistsError(errno.EEXIST, message)


def _rename_to_free_name(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)  # Unlike a rename, it fails if the name is taken.
    except OSError:
        refuse_existing(path)
        os.replace(temporary, path)  # This file system has no hard links.
    else:
        temporary.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the group, access list and mode of `old`, if there is such a file."""
    if not old.is_file():
        return
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    with contextlib.suppress(OSError):
        os.chown(new, -1, status.st_gid)
    with contextlib.suppress(OSError, AttributeError):  # Most files have no such list.
        os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    if new.stat().st_gid != status.st_gid:
        # Only its members can give a file to a group. Ours gets no more rights than everyone had.
        mode = (mode & ~stat.S_IRWXG) | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(PermissionError):  # Some file systems have one mode for all files.
        new.chmod(mode)


@contextlib.contextmanager
def explained(path: PathLike) -> Iterator[None]:
    """Say in words why `path` cannot be written. The error keeps its class and ``errno``."""
    try:
        yield
    except OSError as error:
        in_words = str(error.strerror).startswith(("Cannot write", f"{path} exists"))
        if error.errno not in _CAUSES or in_words:
            raise
        message = f"Cannot write {path}: {_CAUSES[error.errno]}. What was saved before is intact."
        raise OSError(error.errno, message) from error


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, so that they survive a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def check_writable(path: PathLike) -> None:
    """Raise now, before any work is done, what a commit of `path` would raise for its folder."""
    with contextlib.suppress(_Trial), commit_path(path, overwrite=True):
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


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot sync a folder.
            raise
