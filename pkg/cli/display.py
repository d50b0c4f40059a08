"""What a command answers, as text and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..functors.errors import counted as counted


class Answer(NamedTuple):
    """The same facts for programs and for people. With a `failure` the exit code is 1."""

    facts: dict[str, Any]
    text: str
    failure: str | None = None


def to_json(facts: Mapping[str, Any]) -> str:
    """Strict JSON, with null for NaN and infinities."""
    return json.dumps(_plain(facts), indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], align: str = "") -> str:
    """Columns of text. `align` has ``<`` or ``>`` for each, and is ``<`` where it ends."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(align.ljust(len(widths), "<"), widths)]  # noqa: B905
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in cells)


def printable(value: object) -> str:
    """Text from a file or a user, with escapes for what would steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
