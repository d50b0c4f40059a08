"""Limits on the sizes that a file only claims. A file of a few bytes can claim any shape."""

from __future__ import annotations

import math

from ..columns.ids import MOST_TRAINS
from ..errors import DataError

MOST_STORED_ROWS = 100_000_000_000
MOST_ROW_BYTES = 4 << 30
MOST_CHUNK_BYTES = 4 << 30


def check_rows(count: int, what: str) -> None:
    """Refuse more rows in a train, or more IDs, than can be listed. `what` names them."""
    if count > MOST_TRAINS:
        raise DataError(f"{what} has {count:,} rows, over the limit of {MOST_TRAINS:,}.")


def check_shapes(whole: tuple[int, ...], chunk: tuple[int, ...], itemsize: int, what: str) -> None:
    """Refuse too many rows, and rows or chunks that are too large to be read as a whole."""
    if whole and whole[0] > MOST_STORED_ROWS:
        raise DataError(
            f"{what} claims more than {MOST_STORED_ROWS:,} rows, which is over the limit."
        )
    row = whole[1:]
    for kind, shape, most in (("rows", row, MOST_ROW_BYTES), ("chunks", chunk, MOST_CHUNK_BYTES)):
        if math.prod(shape) * itemsize > most:
            raise DataError(
                f"{what} has {kind} of shape {shape}, which is over the limit of {most >> 30} GiB "
                "for one."
            )
