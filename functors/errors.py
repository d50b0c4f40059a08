"""Errors about input, and the phrases that messages share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class DataError(OSError, ValueError):
    """The input is missing, damaged or inconsistent. The message names the place and the cause."""


def near_matches(wanted: object, known: Iterable[object]) -> str:
    """A sentence that offers the names closest to a misspelt one."""
    names = {str(name).lower(): name for name in known}
    close = difflib.get_close_matches(str(wanted).lower(), names, n=3, cutoff=0.6)
    if close:
        return f"Did you mean {' or '.join(repr(names[name]) for name in close)}?"
    listed = ", ".join(repr(name) for name in list(names.values())[:12])
    return (
        f"There are: {listed}{', ...' if len(names) > 12 else '.'}" if names else "There are none."
    )


def counted(number: int, one: str, several: str | None = None) -> str:
    """A number with its noun, such as "1 train" or "2,000 trains"."""
    return f"1 {one}" if number == 1 else f"{number:,} {several or one + 's'}"
