"""Turning a collection into a functor."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pasha.functor

from ..functor import Functor
from ..steps.join import join as join_sources
from . import memory
from . import pasha as foreign


def trains(
    collection: Any,
    *,
    join: str = "inner",
    axis: int | str | None = None,
    train_ids: Any = None,
    rows_per_train: Any = None,
    modules: Any = None,
) -> Functor:
    """Wrap a collection in a functor. `map` and `reduce` do this for you.

    Parameters
    ----------
    collection
        An EXtra-data run, source, key or detector; the folder of a run or of a chunk store; an
        ``h5py.Dataset``; a NumPy array, xarray object or sequence; a pasha functor; or a dict of
        these, which is joined by train ID.
    join
        For a dict: ``"inner"`` keeps the trains where all have data, ``"left"`` the trains of the
        first, and ``"outer"`` all. Kernels get None for what is absent.
    axis
        For arrays: the axis or dimension of the trains.
    train_ids
        For arrays, datasets and sequences: the IDs. Otherwise they are the positions, or an
        xarray object's ``trainId`` coordinate.
    rows_per_train
        For arrays and datasets: a number, a count for each train, or ``"auto"`` for runs of
        equal IDs.
    modules
        For detectors: the module numbers to read.

    Examples
    --------
    >>> energy = tm.trains([1.5, 2.5, 3.5], train_ids=[10, 11, 13])
    >>> motor = tm.trains([0.1, 0.2], train_ids=[11, 13])
    >>> list(tm.trains({"energy": energy, "motor": motor}))
    [(0, 11, {'energy': 2.5, 'motor': 0.1}), (1, 13, {'energy': 3.5, 'motor': 0.2})]
    """
    given = {"axis": axis, "train_ids": train_ids, "rows_per_train": rows_per_train}
    given |= {"modules": modules, "join": None if join == "inner" else join}

    def allow(*options: str) -> None:
        for name, option in given.items():
            if option is not None and name not in options:
                raise TypeError(f"{name}= does not apply to a {type(collection).__name__}.")

    value = foreign.unwrap(collection)
    label = type(value).__name__
    if isinstance(value, Functor):
        allow()
        return value
    if foreign.is_foreign(value):
        allow()
        return Functor._of(foreign.foreign_bundle(value), label)
    if isinstance(value, np.ndarray):
        allow("axis", "train_ids", "rows_per_train")
        along: Any = axis or 0
        return Functor._of(memory.array_bundle(value, along, train_ids, rows_per_train), "array")
    if _is(value, "xarray", "DataArray", "Dataset"):
        allow("axis", "train_ids", "rows_per_train")
        return Functor._of(memory.xarray_bundle(value, axis, train_ids, rows_per_train), label)
    if _is(value, "h5py", "Dataset"):
        from .hdf5 import from_dataset

        allow("train_ids", "rows_per_train")
        return from_dataset(value, train_ids=train_ids, rows_per_train=rows_per_train)
    if isinstance(value, str | os.PathLike):
        allow()
        return _from_path(Path(value))
    if any(base.__module__.startswith("extra_data.") for base in type(value).__mro__):
        from .euxfel.run import from_extra_data

        allow("modules")
        return from_extra_data(value, modules=modules)
    if _is(value, "pandas", "DataFrame"):
        raise TypeError("Use tm.table(frame, id=...) for a DataFrame, to say where its IDs are.")
    if _is(value, "pandas", "Series"):
        allow()
        return trains(value.to_numpy(), train_ids=value.index.to_numpy())
    if _is(value, "h5py", "Group"):
        raise TypeError("An HDF5 group has no trains. Pass one of its datasets.")
    if isinstance(value, Mapping):
        allow("join")
        return join_sources({key: trains(item) for key, item in value.items()}, join)
    if hasattr(value, "__len__") and hasattr(value, "__getitem__"):
        allow("train_ids")
        return Functor._of(memory.sequence_bundle(value, train_ids), label)
    try:
        wrapped = pasha.functor.Functor.try_wrap(value)
    except ValueError:
        raise TypeError(
            f"A {label} cannot be split into trains. Pass a run, dataset, array or sequence; "
            "list() makes one of an iterator."
        ) from None
    return trains(wrapped)


def _is(value: object, module: str, *classes: str) -> bool:
    """``isinstance`` without an import: no value has a type from a module that is not loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def _from_path(path: Path) -> Functor:
    stored = any(path.glob("*.npz")) or any(path.glob("*/cache.npz"))
    if stored and not any(path.glob("*.h5")):
        from .chunks import chunks

        return chunks(path)
    from .euxfel.run import open_run

    return open_run(path)
