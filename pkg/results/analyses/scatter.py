"""How the sums of a scan scatter from train to train.

A *side* is the frames of one label: ``on``, ``off`` and ``dark``, or ``signal`` where nothing is
pumped. The sides of a train drift together, so each train gives one vector of *terms*: the sums of
I0 and of the signal on each side. The *scatter* is the triangular factor R of the matrix of all
these vectors. The squares of any weighted sum w of the terms, added over the trains, are then
``|R @ w|**2``. Sums of products would tell the same, but lose a small spread on a large signal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...functors.runtime.arrays import Array
from ...functors.runtime.jit import jit


def terms_of(sides: Sequence[str]) -> list[str]:
    """The names of a train's terms. A dark is subtracted from each frame, so counts matter."""
    terms = [f"{side}_{part}" for side in sides for part in ("denominator", "numerator")]
    if "dark" in sides:
        terms += [f"{side}_count" for side in sides if side != "dark"]
    return terms


def scatter_places(terms: int) -> list[tuple[int, int]]:
    """The row and the column in R of each entry of the scatter."""
    return [(row, column) for row in range(terms) for column in range(row, terms)]


@jit
def add_to_scatter(scatter: Array, vector: Array) -> None:
    """Take one more vector of (term, pixel) into a scatter of (entry, pixel), by Givens rotations.

    The vector is used up.
    """
    terms, pixels = vector.shape
    for p in range(pixels):
        diagonal = 0
        for row in range(terms):
            old, new = scatter[diagonal, p], vector[row, p]
            if new != 0:
                length = math.hypot(old, new)
                cosine, sine = old / length, new / length
                for column in range(row, terms):
                    entry = diagonal + column - row
                    above, below = scatter[entry, p], vector[column, p]
                    scatter[entry, p] = cosine * above + sine * below
                    vector[column, p] = cosine * below - sine * above
            diagonal += terms - row


def pooled_scatter(first: Array, second: Array, terms: int) -> Array:
    """The scatter of the trains of two others, which have the entries along their first axis."""
    pooled = np.array(first, float, order="C")
    rows = np.array([row for row, _ in scatter_places(terms)])
    for row in range(terms):
        vector = np.zeros((terms, *pooled.shape[1:]))
        vector[row:] = second[rows == row]
        add_to_scatter(as_table(pooled), as_table(vector))
    return pooled


def as_table(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:]))
