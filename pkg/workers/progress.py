"""A progress bar that appears only for long work, and only where a person is watching."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import warnings
from typing import Any

from .options import Progress

_DELAY = 1.0


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Bar:
    def __init__(self, option: Progress, total: float, done: float = 0) -> None:
        self._callback = option if callable(option) else None
        watched = _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
        self._wanted = watched if option is None else not callable(option) and bool(option)
        self._due = time.monotonic() + (_DELAY if option is None else 0)
        self._total = total
        self._done = done
        self._bar: Any = None

    def advance(self, trains: float = 0) -> None:
        self._done += trains
        if self._callback is not None and trains:
            self._callback(round(self._done, 6), round(self._total, 6))
        if self._bar is None and self._wanted and time.monotonic() >= self._due:
            self._bar = self._open()
        if self._bar is not None:
            self._bar.update(round(self._done) - self._bar.n)

    def _open(self) -> Any:
        with warnings.catch_warnings(action="ignore"):  # About ipywidgets; text does as well.
            from tqdm.auto import tqdm

        # tqdm's monitor thread and process lock would outlive the call.
        lean: Any = type("tqdm", (tqdm,), {"monitor_interval": 0})
        lean.set_lock(threading.RLock())
        total, done = round(self._total), round(self._done)
        return lean(total=total, initial=done, unit=" trains", miniters=0, dynamic_ncols=True)

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """Lift the bar while something else is printed."""
        if self._bar is None:
            return contextlib.nullcontext()
        lifted: contextlib.AbstractContextManager[object] = self._bar.external_write_mode(
            sys.stderr
        )
        return lifted

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
