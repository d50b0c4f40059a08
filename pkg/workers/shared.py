"""Arrays that workers share with the process that started them."""

from __future__ import annotations

import math
import mmap
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..functors.runtime.arrays import Array


class _Internal(mmap.mmap):
    """Memory that the engine shares for its own ends, such as a result."""


def alloc(
    shape: Any = None,
    dtype: DTypeLike | None = None,
    *,
    fill: Any = 0,
    like: Any = None,
    per_worker: int | None = None,
) -> Array:
    """An array that kernels can write to, for the caller to see.

    Parameters
    ----------
    shape, dtype
        As for ``np.empty``. The default type is float64.
    fill
        A value, or an array that broadcasts to `shape`.
    like
        An array to take the shape and type from, where they are not given.
    per_worker
        The number of workers, for a first axis to index with `worker_id`. Use it for ``+=``,
        which is a race when several workers do it on one element.

    Examples
    --------
    >>> squares = tm.alloc(3, int)
    >>> def kernel(index, train_id, data):
    ...     squares[index] = data**2
    >>> report = tm.map(kernel, [1, 2, 3])
    >>> squares
    array([1, 4, 9])
    """
    if like is not None:
        like = like if hasattr(like, "shape") and hasattr(like, "dtype") else np.asarray(like)
        shape = like.shape if shape is None else shape
        dtype = like.dtype if dtype is None else dtype
    if shape is None:
        raise TypeError("tm.alloc needs a shape, or an array as like=.")
    shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if per_worker is not None:
        if isinstance(per_worker, bool) or per_worker < 1:
            raise ValueError("per_worker= is the number of workers, such as tm.default_workers().")
        shape = (per_worker, *shape)
    array = shared_array(shape, np.dtype(dtype), for_kernels=True)
    if fill is not None and not (type(fill) is int and fill == 0):
        if array.dtype.kind in "iub" and not (np.isfinite(fill) & (np.floor(fill) == fill)).all():
            raise ValueError(f"An array of {array.dtype} cannot hold fill={fill}.")
        array[...] = fill
    return array


def shared_array(
    shape: tuple[int, ...], dtype: np.dtype[Any], *, for_kernels: bool = False
) -> Array:
    """Zeros in an anonymous mapping, which leaves nothing behind."""
    if dtype.hasobject:
        raise TypeError("Python objects cannot be shared between processes. Use tm.Collect.")
    if any(size < 0 for size in shape):
        raise ValueError(f"A shape cannot be negative: {shape}.")
    size = math.prod(shape) * dtype.itemsize
    try:
        memory = (mmap.mmap if for_kernels else _Internal)(-1, max(size, 1))
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Cannot share {size:,} bytes for {dtype} of shape {shape}.") from error
    return np.ndarray(shape, dtype, memory)


def is_shared(array: Array) -> bool:
    """Whether other processes see writes to this array."""
    return _mapping(array) is not None


def is_output(array: Array) -> bool:
    """Whether the array is shared so that kernels can write to it, as by `alloc` or pasha."""
    mapping = _mapping(array)
    return array.flags.writeable and mapping is not None and not isinstance(mapping, _Internal)


def _mapping(array: Array) -> mmap.mmap | None:
    owner: Any = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        if isinstance(owner, np.memmap) and owner.mode == "c":
            return None
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner
