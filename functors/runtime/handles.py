"""Closing what readers have left open, for code that opens no `Workspace` of its own yet."""

from __future__ import annotations

from collections.abc import Callable

_closers: list[Callable[[], None]] = []


def on_close(closer: Callable[[], None]) -> None:
    """Have `close_files` call this. A reader's module does so when it is imported."""
    _closers.append(closer)


def close_files() -> None:
    """Drop what is kept outside workspaces."""
    for closer in _closers:
        closer()
