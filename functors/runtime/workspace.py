"""What one call or loop holds open and remembers.

A call, a loop over trains or a quick look at some files runs in ``with Workspace():``. Readers find
it through `current`. Nothing that they open or decode outlives it, and no other call sees it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Container, Generator, Iterator
from typing import Any, ParamSpec, Self, TypeVar

import numpy as np

from .machine import format_bytes
from .open_files import OpenFiles
from .versions import Versions

T = TypeVar("T")
P = ParamSpec("P")


class Scope:
    """The surroundings of the kernels and steps in one worker.

    `key` identifies the train and the function that are running, and is None between trains.
    `tallies` holds what steps have counted for the report. `repeated` holds the columns whose
    pixels are counted elsewhere, as when several regions each run a step on the whole frame.
    `sole_reader` is a kernel that needs no copy of its trains, since nothing else reads them.
    `free_bytes` is what ``memory=`` leaves for the events in hand, or for trying a function.
    `claimed` is the most that was asked of `claim`.
    """

    def __init__(self, seed: int = 0, worker: int = 0) -> None:
        self.seed = seed
        self.worker = worker
        self.key: tuple[object, ...] | None = None
        self.tallies: collections.Counter[str] = collections.Counter()
        self.repeated: Container[object] = ()
        self.sole_reader: object = None
        self.free_bytes = float("inf")
        self.claimed = 0
        self._set_aside: list[collections.Counter[str]] = []
        self._drawn: tuple[object, np.random.Generator] | None = None

    def claim(self, size: int) -> None:
        """Refuse to try a user's function, before there is a plan, if that takes too much."""
        if size > self.free_bytes:
            raise MemoryError(
                f"Trying your function on one train needs {format_bytes(size)}, and memory= allows "
                f"{format_bytes(self.free_bytes)}. Give it less with select(), frames() or roi(), "
                "or raise the limit."
            )
        self.claimed = max(self.claimed, size)

    def pause_tallies(self, block: object = None) -> None:
        """Throw away what is counted until `resume_tallies`. Both can serve as a program's ops."""
        self._set_aside.append(self.tallies)
        self.tallies = collections.Counter()

    def resume_tallies(self, block: object = None) -> None:
        self.tallies = self._set_aside.pop()

    def enter(self, index: int, key: tuple[object, ...] | None) -> None:
        """Note that work begins on the train at `index` of the outermost source."""
        self.key = key

    def leave(self) -> None:
        """Note that a step is done with its trains."""
        self.key = None

    def generator(self) -> np.random.Generator:
        if self._drawn is None or self._drawn[0] is not self.key:
            digest = hashlib.blake2b(repr((self.seed, self.key)).encode(), digest_size=16)
            self._drawn = self.key, np.random.default_rng(int.from_bytes(digest.digest()))
        return self._drawn[1]


class _Memos(dict[Callable[[], Any], Any]):
    """One object of each kind, which is made when it is first asked for."""

    def __missing__(self, kind: Callable[[], Any]) -> Any:
        self[kind] = made = kind()
        return made


class _NoMemos(_Memos):
    """Outside a workspace nothing is kept."""

    def __missing__(self, kind: Callable[[], Any]) -> Any:
        return kind()


class _Current(threading.local):
    """What this thread is working in.

    Attributes
    ----------
    memos
        ``memos[kind]`` is ``workspace.memo(kind)`` without a Python call.
    scope
        The train that a user's function is working on.
    """

    workspace: Workspace | None = None
    memos: _Memos = _NoMemos()
    scope: Scope | None = None


current = _Current()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.memos = _Memos()


class Workspace:
    """The open files, file versions and memos of one call or loop.

    Its ``with`` block makes it the current one of this thread, and closes it at the end. Forked
    workers inherit it, and threads join it with `active`. A generator that opens one must be
    decorated with `own_loop`.

    Parameters
    ----------
    scope
        The scope of the steps that run in it. By default they keep the one that they find.
    """

    def __init__(self, scope: Scope | None = None) -> None:
        self.files = OpenFiles()
        self.versions = Versions()
        self._scope = scope
        self._shared: dict[object, Any] = {}
        self._thread = _PerThread()

    def __enter__(self) -> Self:
        self._activation = self.active()
        self._activation.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self._activation.__exit__(None, None, None)
        self.close()
        if current.workspace is not None:  # What was read within a look belongs to that look.
            current.workspace.versions.read.update(self.versions.read)
        if kind is None:
            self.versions.check_remote()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Let this thread work in the workspace for a while. It stays open afterwards."""
        outer = current.workspace, current.memos, current.scope
        current.workspace, current.memos = self, self._thread.memos
        current.scope = self._scope or current.scope
        try:
            yield
        finally:
            # The garbage collector may end an abandoned loop in the midst of another call.
            if current.workspace is self:
                current.workspace, current.memos, current.scope = outer

    def memo(self, kind: Callable[[], T]) -> T:
        """This thread's ``kind()``, which is made on first use and dropped with the workspace.

        Each thread has its own, so no worker waits for another.
        """
        memo: T = self._thread.memos[kind]
        return memo

    def shared(self, owner: object, make: Callable[[], T]) -> T:
        """What ``make()`` gave when `owner` first asked. All threads and later forks get it."""
        if owner not in self._shared:
            self._shared.setdefault(owner, make())
        value: T = self._shared[owner]
        return value

    def release(self) -> None:
        """Close the files and drop this thread's memos, as before a fork. Versions still count."""
        self.files.close_all()
        self._thread.memos.clear()

    def close(self) -> None:
        """Release everything. A file that is being read closes when that read ends."""
        self.files.keeps = False
        self.release()
        self._shared.clear()
        self._thread = _PerThread()  # This drops the memos of the other threads.


def workspace() -> Workspace:
    """The current workspace. Outside any, it is a closed one, which keeps nothing."""
    found = current.workspace
    if found is None:
        found = Workspace()
        found.close()
    return found


def own_loop(function: Callable[P, Generator[T]]) -> Callable[P, Generator[T]]:
    """Decorate a generator function whose workspace must not be current in its consumer's code."""

    @functools.wraps(function)
    def start(*arguments: P.args, **options: P.kwargs) -> Generator[T]:
        return _taking_turns(function(*arguments, **options))

    return start


def _taking_turns(items: Generator[T]) -> Generator[T]:
    """The items. The generator and its consumer each find `current` as they left it."""
    inside = current.workspace, current.memos, current.scope

    def resume(action: Callable[[], Any]) -> Any:
        nonlocal inside
        outside = current.workspace, current.memos, current.scope
        current.workspace, current.memos, current.scope = inside
        try:
            return action()
        finally:
            inside = current.workspace, current.memos, current.scope
            current.workspace, current.memos, current.scope = outside

    try:
        while True:
            yield resume(items.__next__)  # No name holds the item, so its buffer can be reused.
    except StopIteration:
        return
    finally:
        resume(items.close)
