"""Keeping a file to one call at a time, and getting a last word in before SIGTERM."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

# A POSIX lock belongs to a process, so it cannot keep that process's own calls apart. In return,
# forked workers do not inherit it, and so it ends with the caller.


class BeforeTermination:
    """A context in which SIGTERM first calls `action`, and then does what it would have done.

    If the program is not `ready` at that moment, the signal waits for `catch_up` or the end of
    the context. Only the main thread can handle signals, so elsewhere this does nothing.
    """

    def __init__(self, action: Callable[[], None], ready: Callable[[], bool]) -> None:
        self._action = action
        self._ready = ready
        self._process = os.getpid()
        self._before: Any = None
        self._open = False
        self._waiting = False

    def __enter__(self) -> Self:
        self._before = signal.getsignal(signal.SIGTERM)
        main = threading.current_thread() is threading.main_thread()
        if main and self._before not in (None, signal.SIG_IGN):
            self._open = True
            signal.signal(signal.SIGTERM, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = False
        # A handler that was set meanwhile stays. If it passes the signal on, so does this one.
        if signal.getsignal(signal.SIGTERM) == self._handle:
            with contextlib.suppress(ValueError):  # A generator is closed in another thread.
                signal.signal(signal.SIGTERM, self._before)
        self.catch_up()

    def catch_up(self) -> None:
        """Handle the signal now, if one is waiting."""
        if self._waiting:
            self._waiting = False
            signal.raise_signal(signal.SIGTERM)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        active = self._open and os.getpid() == self._process
        if active and not self._ready():
            self._waiting = True
            return
        try:
            if active:
                self._action()
        finally:
            if callable(self._before):
                self._before(number, frame)
            else:
                handler = signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
                signal.signal(number, handler)  # The first process of a container lives on.
