"""The inputs of a job that show only as it runs: the files that its steps open, and its seed.

Python's audit hook reports what is opened through Python, in any library. HDF5 opens its files
itself, so `h5py.File` is wrapped to report them too.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from .modules import is_small_package
from .reach import PROJECT, is_installed, library
from .texts import stamp

Opened = dict[str, str]
"""The stamp of each file by its absolute path, as it was when it was first opened."""

# These open files to load or show code, which a fingerprint compares in its own way.
_LOADERS = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "linecache", "numba"}
# The project reads its sources through these, and knows those files already.
READERS_OF_SOURCES = {"h5py", "extra_data", "extra", "pasha", "zarr"}
_CALLERS_OF_STEPS = f"{PROJECT}.functors.steps.", f"{PROJECT}.functors.columns.program"
_SYSTEM = re.compile("/(proc|sys|dev(?!/shm))/")


@dataclasses.dataclass(eq=False)
class _Listener:
    opened: Opened
    by_anyone: bool
    frame: object
    written: set[str] = dataclasses.field(default_factory=set)


# An audit hook belongs to the process. So a listener may also hear the steps of another thread's
# call, and its job then depends on a file more than it needs to.
_listeners: list[_Listener] = []
_hook = threading.local()

call_seed = contextvars.ContextVar("call_seed", default=0)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Let the caches that are bound in this block know the seed of the call."""
    token = call_seed.set(seed)
    try:
        yield
    finally:
        call_seed.reset(token)


class noting_opens:
    """A context that gives `opened`, and adds the files that users' code reads meanwhile.

    With `by_anyone`, those that the project's own code reads count too.
    """

    def __init__(self, opened: Opened | None = None, *, by_anyone: bool = False) -> None:
        self._listener = _Listener({} if opened is None else opened, by_anyone, None)

    def __enter__(self) -> Opened:
        _install_hooks()
        self._listener.frame = sys._getframe(1)
        _listeners.append(self._listener)
        return self._listener.opened

    def __exit__(self, *error: object) -> None:
        _listeners.remove(self._listener)
        self._listener.frame = None


def is_noting() -> bool:
    """Whether anyone listens, so that workers should report what they open."""
    return bool(_listeners)


def pass_on(opened: Mapping[str, str]) -> None:
    """Tell the listeners of files that were opened earlier or elsewhere, as to fill a cache."""
    for listener in list(_listeners):
        for path, then in opened.items():
            listener.opened.setdefault(path, then)


def changed_files(opened: Mapping[str, str]) -> list[str]:
    """A phrase for each file that is no longer as it was."""
    return [
        f"file {path}, which a step opened, changed from {then} to {now}"
        for path, then in opened.items()
        if (now := stamp(path)) != then
    ]


@functools.cache
def _install_hooks() -> None:
    import h5py

    open_hdf5 = h5py.File.__init__

    @functools.wraps(open_hdf5)
    def reporting(self: object, name: object, mode: str = "r", *more: Any, **options: Any) -> None:
        if _listeners:
            _heard(name, writes=mode != "r")
        open_hdf5(self, name, mode, *more, **options)

    h5py.File.__init__ = reporting
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _listeners:
        name, _, flags = arguments
        _heard(name, writes=bool(flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC)))


def _heard(name: object, writes: bool) -> None:
    if not isinstance(name, str | bytes | os.PathLike):  # A descriptor or a file object.
        return
    if getattr(_hook, "busy", False):  # Looking at a package's files opens them.
        return
    _hook.busy = True
    try:
        opener = _opener()
    finally:
        _hook.busy = False
    listeners = [each for each in _listeners if opener == "step" or each.by_anyone]
    if not listeners or opener == "loader":
        return
    path = os.path.abspath(os.fsdecode(name))
    if _SYSTEM.match(os.path.realpath(path)) or is_installed(path) or os.path.isdir(path):
        return
    for listener in listeners:
        if writes:  # What a step reads back from its own scratch file or log is no input.
            listener.written.add(path)
        elif path not in listener.written and path not in listener.opened:
            listener.opened[path] = stamp(path)


def _opener() -> str:
    """Who is opening a file: a ``"loader"`` of code, a user's ``"step"``, or the ``"project"``."""
    starts = [listener.frame for listener in _listeners]
    within_users_code = within_project = False
    frame: FrameType | None = sys._getframe(3)  # The caller of the hook.
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package == PROJECT and within_users_code:
            return "step"
        # A step may be a library's own function, such as ``np.load``. The project's open nothing.
        if package == PROJECT and not within_project and module.startswith(_CALLERS_OF_STEPS):
            return "step"
        within_project |= package == PROJECT
        if package in _LOADERS and not within_users_code:
            return "loader"
        if frame in starts:
            break
        if _is_own_code(module):
            within_users_code = True
        frame = frame.f_back
    return "project"


def _is_own_code(module: str) -> bool:
    """Whether it is the user's, or a small installed package such as a beamline's own."""
    package = module.partition(".")[0]
    if package in READERS_OF_SOURCES:
        return False
    return library(package) is None or is_small_package(package)
