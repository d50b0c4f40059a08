"""A setting of the whole process that several threads need at overlapping times."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator


class Overlap:
    """The first user makes the setting, and the last one undoes it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._undo = contextlib.ExitStack()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        """Another thread may have held it at the fork, and does not exist in the child."""
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def use(
        self, setting: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> Iterator[None]:
        """Be inside ``setting()``, or inside that of an earlier user who is not yet done."""
        with self._lock:
            if self._users == 0:
                self._undo.enter_context(setting())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._undo.close()
