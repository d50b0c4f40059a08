"""Arrays that workers share with the process that started them."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import operator
from collections.abc import Iterable
from typing import SupportsIndex, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes, memory_limit
from ..functors.runtime.public import suggests_options

_MOST_AXES = 64  # As in NumPy.
# A smaller array is not worth looking up the limit on memory.
_SURELY_FITS = 1 << 20

_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, which Python's mmap does not name.


class _Internal(mmap.mmap):
    """Memory that the engine shares for its own ends, such as a result."""


@suggests_options()
def alloc(
    shape: SupportsIndex | Iterable[SupportsIndex] | None = None,
    dtype: DTypeLike | None = None,
    *,
    fill: ArrayLike | None = 0,
    like: ArrayLike | None = None,
    per_worker: int | None = None,
) -> Array:
    """An array that kernels can write to, for the caller to see.

    Parameters
    ----------
    shape, dtype
        The array's shape, and its type, which is float64 by default.
    fill
        A value, or an array that broadcasts to `shape`.
    like
        An array to take the shape and type from, where they are not given.
    per_worker
        The number of workers, for a first axis to index with `worker_id`. Use it for ``+=``,
        which `map` refuses where several workers would add to one element.

    Raises
    ------
    MemoryError
        If the array is larger than the memory that the machine, the cgroup or SLURM allows.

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
        # An HDF5 dataset or a lazy array tells both without being read.
        described = hasattr(like, "shape") and hasattr(like, "dtype")
        template = cast(Array, like) if described else np.asarray(like)
        if shape is None:
            shape = template.shape
        if dtype is None:
            dtype = template.dtype
    if shape is None:
        raise TypeError("tm.alloc needs a shape, or an array as like=.")
    if isinstance(dtype, int):
        raise TypeError(f"A shape is one argument, as in tm.alloc(({shape}, {dtype})).")
    lengths = _lengths(shape)
    if per_worker is not None:
        if isinstance(per_worker, bool) or per_worker < 1:
            raise ValueError("per_worker= is the number of workers, such as tm.default_workers().")
        lengths = (per_worker, *lengths)

    array = shared_array(lengths, np.dtype(dtype), for_kernels=True)
    # A new mapping holds zeros, and takes no memory until it is written to.
    if fill is not None and not (type(fill) is int and fill == 0):
        if array.dtype.kind in "iub" and not _is_whole(fill):
            raise ValueError(f"An array of {array.dtype} cannot hold fill={fill!s}.")
        try:
            array[...] = fill
        except ValueError as error:
            raise ValueError(f"fill= does not fit the array: {error}.") from None
    return array


def _lengths(shape: SupportsIndex | Iterable[SupportsIndex]) -> tuple[int, ...]:
    try:
        if not np.iterable(shape):
            return (operator.index(shape),)
        lengths = tuple(map(operator.index, itertools.islice(shape, _MOST_AXES + 1)))
    except TypeError:
        raise TypeError(
            f"A shape is an integer or a tuple of them, not this {type(shape).__name__}. For one "
            "value a train, give len(source). To copy the shape of an array, use like=."
        ) from None
    if len(lengths) > _MOST_AXES:
        raise ValueError(
            f"A shape has at most {_MOST_AXES} axes. To copy the shape of an array, use like=."
        )
    return lengths


def _is_whole(values: ArrayLike) -> bool:
    return bool(np.all(np.isfinite(values) & (np.floor(values) == values)))


def shared_array(
    shape: tuple[int, ...], dtype: np.dtype[np.generic], *, for_kernels: bool = False
) -> Array:
    """Zeros in an anonymous mapping, which leaves nothing behind.

    An array `for_kernels` is one that a user has asked for, and so no plan has counted.
    """
    if dtype.hasobject:
        raise TypeError("Python objects cannot be shared between processes. Use tm.Collect.")
    if any(length < 0 for length in shape):
        raise ValueError(f"A shape cannot be negative: {shape}.")
    # NumPy's integers would overflow in the product.
    size = math.prod(map(operator.index, shape)) * dtype.itemsize
    refusal = f"Cannot share {size:,} bytes for {dtype} of shape {shape}."
    # The system grants such a mapping, and kills the process once it is filled.
    if for_kernels and size > _SURELY_FITS and size > (limit := memory_limit()):
        raise MemoryError(
            f"{refusal} This process may use {format_bytes(limit)}. Use tm.Write to stream "
            "results to a file."
        )
    kind = mmap.mmap if for_kernels else _Internal
    try:
        memory = kind(-1, max(size, 1))
    except (OSError, OverflowError) as error:
        raise MemoryError(refusal) from error
    return np.ndarray(shape, dtype, memory)


def map_pages(part: Array) -> None:
    """Get the pages of a part of a shared array in one request, and not by a fault for each."""
    mapping = _mapping(part)
    if mapping is None or not part.flags.c_contiguous:
        return
    start = part.ctypes.data - np.frombuffer(mapping, np.uint8, 1).ctypes.data
    first_page = start - start % mmap.PAGESIZE
    with contextlib.suppress(OSError):  # Linux before 5.14 lacks it, and then faults as usual.
        mapping.madvise(_POPULATE_WRITE, first_page, start + part.nbytes - first_page)


def is_shared(array: Array) -> bool:
    """Whether other processes see writes to this array."""
    return _mapping(array) is not None


def is_output(array: Array) -> bool:
    """Whether the array is shared so that kernels can write to it, as by `alloc` or pasha."""
    mapping = _mapping(array)
    return array.flags.writeable and mapping is not None and not isinstance(mapping, _Internal)


def _mapping(array: Array) -> mmap.mmap | None:
    """The shared mapping that an array is a view of, if there is one."""
    owner: object = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        if isinstance(owner, np.memmap) and owner.mode == "c":  # Its writes stay private.
            return None
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner
