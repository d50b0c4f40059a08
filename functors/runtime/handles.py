"""Closing what readers have left open, at the end of a call."""

from __future__ import annotations

from collections.abc import Callable

_closers: list[Callable[[], None]] = []


def on_close(closer: Callable[[], None]) -> None:
    """Have `close_files` call this. A reader's module does so when it is imported."""
    _closers.append(closer)


def close_files() -> None:
    """Close every file that was kept open. One that is being read closes when that read ends."""
    for closer in _closers:
        closer()
