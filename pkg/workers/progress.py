"""A progress bar that appears only for long work, and only where a person is watching."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import warnings
from typing import TYPE_CHECKING

from .options import Progress

if TYPE_CHECKING:
    from tqdm import tqdm

# Unless a bar is asked for, it appears after this long.
_DELAY_SECONDS = 1.0


class Bar:
    """Tells of progress as the ``progress=`` option asks: by a bar, by a function or not at all."""

    def __init__(self, option: Progress, total: float, done: float = 0) -> None:
        self._total = total
        self._done = done
        self._callback = option if callable(option) else None
        self._bar: tqdm | None = None
        self._opens_at = float("inf")
        if option is None:
            if _is_watched():
                self._opens_at = time.monotonic() + _DELAY_SECONDS
        elif option and not callable(option):
            self._opens_at = time.monotonic()

    def advance(self, trains: float = 0) -> None:
        """Count so many trains as done. With none, it only brings the bar up to date."""
        self._done += trains
        if self._callback is not None and trains:
            # Shares count in fractions of trains, whose sum is not exact.
            self._callback(round(self._done, 6), round(self._total, 6))
        if self._bar is None and time.monotonic() >= self._opens_at:
            self._bar = self._open()
        if self._bar is not None:
            self._bar.update(round(self._done) - self._bar.n)

    def _open(self) -> tqdm:
        with warnings.catch_warnings(action="ignore"):  # About ipywidgets; text does as well.
            from tqdm.auto import tqdm as automatic

        # tqdm's monitor thread and process lock would outlive the call.
        class Lean(automatic):  # type: ignore[misc]
            monitor_interval = 0

        Lean.set_lock(threading.RLock())
        total, done = round(self._total), round(self._done)
        return Lean(total=total, initial=done, unit=" trains", miniters=0, dynamic_ncols=True)

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """Lift the bar while something else is printed."""
        lifted: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if self._bar is not None:
            lifted = self._bar.external_write_mode(sys.stderr)
        return lifted

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_watched() -> bool:
    """Whether the output goes to a notebook or a terminal."""
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return True
    return sys.stderr is not None and sys.stderr.isatty()
