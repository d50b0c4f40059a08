"""Figures: their style, their grid of panels, the text on them, and their files."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..functors.files.commit import PathLike, commit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#2a6fb0", "#d9600f", "#8c8c8c"
FORMATS = (".png", ".pdf", ".svg")

_PANEL = (5.2, 4.0)
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}
_SYMBOLS = {"^-1": "⁻¹", "^-2": "⁻²", "uJ": "µJ"}
_MADE_BY = "trainmap-made-by:"


def text(value: object) -> str:
    """Any text, safe from being read as a formula, and with escapes for what has no glyph."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    return shown.replace("$", r"\$")


def label(name: object, units: object = None) -> str:
    shown = str(units)
    for plain, symbol in _SYMBOLS.items():
        shown = shown.replace(plain, symbol)
    return text(f"{name} ({shown})" if units else name)


@contextlib.contextmanager
def new_figure(title: str | None = None) -> Iterator[Figure]:
    """A figure that pyplot does not know of. What the block draws gets our style."""
    import matplotlib.figure
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]):
        figure = matplotlib.figure.Figure(layout="constrained", dpi=120)
        # A notebook shows figures only once pyplot has drawn one, unless they have this.
        figure._repr_png_ = functools.partial(_as_png, figure)
        if title is not None:
            figure.suptitle(text(title), fontweight="bold", wrap=True)
        yield figure


def _as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def grid(figure: Figure, count: int) -> list[Axes]:
    """Size the figure for so many panels, and give their axes."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure.set_size_inches(_PANEL[0] * columns, _PANEL[1] * rows + 0.3)
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def save(figure: Figure, path: PathLike, overwrite: bool, made_by: str | None = None) -> None:
    """Write a picture, whole or not at all. The function `made_by` reads that text back."""
    suffix = Path(path).suffix.lower()
    if suffix not in FORMATS:
        raise ValueError(f"The picture {path} must end in {', '.join(FORMATS)}.")
    metadata = {}
    if made_by is not None:
        key = "Subject" if suffix == ".pdf" else "Description"
        metadata[key] = f"{_MADE_BY}{urllib.parse.quote(made_by, errors='surrogateescape')};"
    with commit(path, overwrite=overwrite) as file:
        figure.savefig(file, format=suffix[1:], metadata=metadata)


def made_by(path: PathLike) -> str | None:
    """What `save` has noted in a picture. Quoted, it is the same bytes in all three formats."""
    if Path(path).suffix.lower() not in FORMATS:
        return None
    found = re.search(f"{_MADE_BY}([^;]*);".encode(), Path(path).read_bytes())
    return None if found is None else urllib.parse.unquote(found[1], errors="surrogateescape")
