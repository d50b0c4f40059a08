"""Limits on the sizes that a file only claims. A file of a few bytes can claim any shape."""

from __future__ import annotations

import math

from ..columns.ids import MOST_TRAINS
from ..errors import DataError

MOST_ROW_BYTES = 4 << 30
MOST_CHUNK_BYTES = 4 << 30


def check_rows(count: int, what: str) -> None:
    """Refuse more rows in a train, or more IDs, than can be listed. `what` names them."""
    if count > MOST_TRAINS:
        raise DataError(f"{what} has {count:,} rows, over the limit of {MOST_TRAINS:,}.")


def check_shapes(row: tuple[int, ...], chunk: tuple[int, ...], itemsize: int, what: str) -> None:
    """Refuse rows or chunks that are too large to hold, since each is read as a whole."""
    for kind, shape, most in (("rows", row, MOST_ROW_BYTES), ("chunks", chunk, MOST_CHUNK_BYTES)):
        if math.prod(shape) * itemsize > most:
            raise DataError(
                f"{what} has {kind} of shape {shape}, which is over the limit of {most >> 30} GiB "
                "for one."
            )
