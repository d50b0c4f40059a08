"""The arithmetic that the reducers' rules for `trainmap.combine` share.

A rule works on finished outputs and not on states, since only outputs are saved.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..functors.runtime.arrays import Array

_LARGEST_EXACT_FLOAT = 2**53


@dataclasses.dataclass(frozen=True)
class ExpectedOutputs:
    """What a built-in rule expects of a dataset. One that a user has changed is refused.

    Attributes
    ----------
    names
        The outputs that it always has.
    optional
        Those that it has with some parameters only.
    joined_along
        A dimension whose length may differ between results. The rule gets the coordinates along
        it too, and decides its new length.
    united
        Dimensions besides the groups whose labels may differ between results. Both sides are
        spread over all the labels.
    blanks
        What an output holds for a group without rows, where that is not 0.
    """

    names: tuple[str, ...]
    optional: tuple[str, ...] = ()
    joined_along: str | None = None
    united: tuple[str, ...] = ()
    blanks: Mapping[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Rule:
    """How the outputs of two datasets become those of one.

    Attributes
    ----------
    combine
        A function like `Reducer.combine_outputs`.
    outputs
        What it expects, or None for a user's rule.
    per_row
        Whether the outputs run along rows, and not along groups.
    """

    combine: Callable[
        [dict[str, Array], dict[str, Array], Mapping[Hashable, Any]], Mapping[str, object]
    ]
    outputs: ExpectedOutputs | None
    per_row: bool = False


def in_one_type(*arrays: Array) -> list[Array]:
    """The arrays in one type that holds all their values exactly."""
    dtype = np.result_type(*arrays)
    if dtype.kind == "f" and any(_too_large_for_floats(array) for array in arrays):
        dtype = np.dtype(object)
    return [array.astype(dtype, copy=False) for array in arrays]


def _too_large_for_floats(array: Array) -> bool:
    if array.dtype.kind not in "iu" or array.itemsize < 8:
        return False
    return bool(((array > _LARGEST_EXACT_FLOAT) | (array < -_LARGEST_EXACT_FLOAT)).any())


def add_exactly(first: Array, second: Array) -> Array:
    """The sum of two arrays, in Python's integers if NumPy's would overflow."""
    a, b = first.reshape(-1), second.reshape(-1)
    total = a + b
    if a.dtype.kind == b.dtype.kind == "i":
        # A sum has wrapped round if its sign differs from that of both its terms.
        wrapped = ((a ^ total) & (b ^ total)) < 0
        if wrapped.any():
            total = a.astype(object) + b.astype(object)
    return np.asarray(total.reshape(first.shape))


def join_rows(
    first: Mapping[str, Array], second: Mapping[str, Array], axis: int = 0
) -> dict[str, Array]:
    """Each array of the first side, followed by that of the second."""
    return {name: np.concatenate(in_one_type(first[name], second[name]), axis) for name in first}


def pool_means(weights: Sequence[Array], means: Sequence[Array]) -> tuple[Array, Array]:
    """The mean of two sides together, and the gap from the first side's mean to the second's.

    A side without weight has no mean, and the gap is then 0.
    """
    (first_weight, second_weight), (first, second) = weights, means
    has_first, has_second = first_weight > 0, second_weight > 0
    gap = np.where(has_first & has_second, second - first, 0)
    between = first + gap * (second_weight / (first_weight + second_weight))
    # With an infinite mean, the sum of the two is the answer: that infinity, or NaN.
    both = np.where(np.isfinite(gap), between, first + second)
    mean = np.select([has_first & has_second, has_first, has_second], [both, first, second], np.nan)
    return mean, gap


def pooled_products(
    weights: Sequence[Array], products: Sequence[Array], gap_products: Array
) -> Array:
    """The weighted sum of the products of deviations from the means, of two sides together.

    Parameters
    ----------
    weights, products
        Each side's sum of weights, and its own such sum.
    gap_products
        The product of the two gaps from `pool_means`, or the square of the one.
    """
    first_weight, second_weight = weights
    total: Array = gap_products * first_weight * (second_weight / (first_weight + second_weight))
    for weight, own in zip(weights, products, strict=True):
        total = total + np.where(weight == 0, 0, own)
    return total


def spread_from(products: Array, weight: Array, ddof: float) -> Array:
    """The variance or covariance, from such a sum."""
    return products / np.where(weight > ddof, weight - ddof, np.nan)


def products_from(spread: Array, weight: Array, count: Array, ddof: float) -> Array:
    """The reverse. A single row has no spread, although `ddof` may have turned that into NaN.

    Weights that add up to `ddof` or less hide a spread for good. Reducers with both keep the sum
    itself, as their output ``scatter``.
    """
    return np.where(count == 1, 0, spread * (weight - ddof))
