"""Turning a collection into a functor: a table of what `trains` recognises, and how it opens it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pasha.functor
from numpy.typing import ArrayLike

from ..columns.bundle import Bundle
from ..columns.foreign import comes_from, is_instance
from ..columns.masks import checked_bits, choose_bits
from ..columns.recipe import recorded
from ..errors import DataError
from ..functor import Functor
from ..pulses.join import SlotsOfSources
from ..pulses.matching import On
from ..runtime.arrays import Array
from ..runtime.public import suggests_options
from ..steps.keep_modules import keep_modules
from . import extra, labelled, memory
from .by_run import mark_by_run, names_runs
from .join import join as join_sources
from .pasha import foreign_bundle, is_foreign, unwrap


@suggests_options()
@recorded
def trains(
    collection: Any,
    *,
    join: Literal["inner", "left", "outer"] = "inner",
    on: Literal["trainId", "pulseIndex", "pulseId"] = "trainId",
    slots: ArrayLike | slice | Mapping[str, ArrayLike | slice] | None = None,
    axis: int | str | None = None,
    train_ids: ArrayLike | None = None,
    rows_per_train: ArrayLike | Literal["auto"] | None = None,
    modules: Sequence[int] | None = None,
    shift: int = 0,
    mask_bits: int | None = None,
) -> Functor:
    """Wrap a collection in a functor. `map` and `reduce` do this for you.

    Parameters
    ----------
    collection
        An EXtra-data run, source, key or detector; EXtra's ``XGM`` or a pulse pattern; the folder
        of a run or of a chunk store; an ``h5py.Dataset``; a NumPy array, pandas or xarray object
        or sequence; a pasha functor; or a dict of these, which is joined by train ID.
    join
        For a dict: ``"inner"`` keeps the trains where all have data, ``"left"`` the trains of the
        first, and ``"outer"`` all. Kernels get None for what is absent. Frames that are paired
        follow the same rule, and a row without a partner is NaN or masked.
    on
        For a dict: ``"pulseIndex"`` also pairs frame ``k`` of each train with pulse ``k``,
        and ``"pulseId"`` by their pulse IDs. With ``"trainId"``, only rows that are
        labelled by pulse, such as those of a pandas Series, are paired, by their labels. If a
        source is the run's LITFRM, frames get the pulses that it has matched with them.
    slots
        With ``on="pulseIndex"``: the other sources' place for each of the detector's frames in
        turn, as a slice or a list with -1 for a frame without a pulse. A dict gives them by source.
    axis
        For arrays: the axis or dimension of the trains.
    train_ids
        For arrays, datasets and sequences: the IDs. Otherwise they are the positions, or an
        xarray object's ``trainId`` coordinate.
    rows_per_train
        For arrays and datasets: a number, a count for each train, or ``"auto"`` for runs of
        equal IDs.
    modules
        For detectors, and for functors of their frames: the module numbers to read.
    shift
        What to add to the train IDs: -1 for a device that files its data one train late.
    mask_bits
        The bits of the stored mask that make a pixel bad, for all later steps and reducers. By
        default any bit does. With 0 they get the values as stored, and no mask is read.

    Examples
    --------
    >>> energy = tm.trains([1.5, 2.5, 3.5], train_ids=[10, 11, 13])
    >>> motor = tm.trains([0.1, 0.2], train_ids=[11, 13])
    >>> list(tm.trains({"energy": energy, "motor": motor}))
    [(0, 11, {'energy': 2.5, 'motor': 0.1}), (1, 13, {'energy': 3.5, 'motor': 0.2})]
    >>> frames = tm.trains(np.arange(3), rows_per_train=3).frames([0, 2])
    >>> list(tm.trains({"det": frames, "i0": np.array([[5.0, 6, 7]])}, on="pulseIndex"))
    [(0, 0, {'det': array([0, 2]), 'i0': array([5., 7.])})]
    """
    options = {
        "axis": axis,
        "train_ids": train_ids,
        "rows_per_train": rows_per_train,
        "modules": modules,
        "join": None if join == "inner" else join,
        "on": None if on == "trainId" else on,
        "slots": slots,
    }
    value = unwrap(collection)
    adapter = next(adapter for adapter in _ADAPTERS if adapter.recognises(value))
    given: dict[str, object] = {
        name: option for name, option in options.items() if option is not None
    }
    for name in given:
        if name not in adapter.options:
            raise TypeError(f"{name}= does not apply to a {type(collection).__name__}.")
    bits = None if mask_bits is None else checked_bits(mask_bits)
    if "mask_bits" in adapter.options:
        given["mask_bits"], bits = bits, None
    opened = adapter.open(value, **given)
    if not isinstance(opened, Functor):
        opened = Functor._of(opened, adapter.label or type(value).__name__)
        if train_ids is None and names_runs(labelled.name_of_ids(value, axis)):
            mark_by_run(opened)
    if bits is not None:
        choose = functools.partial(choose_bits, mask_bits=bits)
        opened = opened._derive(choose, f"[mask_bits {bits:#x}]")
    return _shifted(opened, shift) if shift else opened


def _shifted(source: Functor, shift: int) -> Functor:
    ids = source.train_ids
    if not isinstance(shift, int | np.integer) or ids.dtype.kind not in "iu":
        raise TypeError(f"shift= adds whole trains to integer IDs, not {shift!r} to {ids.dtype}.")
    if len(ids):
        ends, limits = (
            (int(ids.min()) + int(shift), int(ids.max()) + int(shift)),
            np.iinfo(ids.dtype),
        )
        if ends[0] < limits.min or ends[1] > limits.max:
            raise ValueError(
                f"shift={shift} gives the IDs {ends[0]} to {ends[1]}, beyond {ids.dtype}."
            )
    size = ids.dtype.type(abs(int(shift)))
    moved = ids + size if shift > 0 else ids - size
    build = functools.partial(_with_ids, ids=moved)
    label = f"{source._label}[shift {shift}]"
    return Functor(moved, build, label, [source], present=source._present)


def _with_ids(bundle: Bundle, ids: Array) -> Bundle:
    return dataclasses.replace(bundle, ids=ids)


@dataclasses.dataclass(frozen=True)
class _Adapter:
    """One kind of collection. `open` gets it, and those of the `options` that the user gave."""

    recognises: Callable[[object], bool]
    open: Callable[..., Functor | Bundle]
    options: tuple[str, ...] = ()
    label: str = ""


def _open_functor(source: Functor, modules: int | Sequence[int] | None = None) -> Functor:
    if modules is None:
        return source
    numbers = tuple(np.atleast_1d(modules).tolist())
    build = functools.partial(keep_modules, numbers=numbers)
    return source._derive(build, f"[modules {list(numbers)}]")


def _join(
    sources: Mapping[str, object],
    join: str = "inner",
    on: On | None = None,
    slots: SlotsOfSources | None = None,
) -> Functor:
    functors = {key: trains(item) for key, item in sources.items()}
    lengths = {key: len(item) for key, item in sources.items() if type(item) is np.ndarray}
    if join == "inner" and len(set(lengths.values())) > 1:
        raise DataError(
            f"The arrays have no train IDs and differ in length, {lengths}, so it is unknown which "
            "rows belong together. Cut them to one length, or wrap each in tm.trains() with its "
            "train_ids= or rows_per_train=."
        )
    return join_sources(Functor, functors, join, on, slots)


# The readers of files are imported on first use, since they bring h5py with them.


def _open_dataset(dataset: object, **options: Any) -> Functor:
    from .hdf5.source import from_dataset

    return from_dataset(dataset, **options)


def _open_extra_data(value: object, modules: Sequence[int] | None = None) -> Functor:
    from .euxfel.run import from_extra_data

    return from_extra_data(value, modules=modules)


def _open_path(given: str | os.PathLike[str]) -> Functor:
    path = Path(given)
    has_chunks = any(path.glob("*.npz")) or any(path.glob("*/cache.npz"))
    if has_chunks and not any(path.glob("*.h5")):
        from .chunks import chunks

        return chunks(path)
    from .euxfel.run import open_run

    return open_run(path)


def _refuse_group(group: object) -> Functor:
    raise TypeError("An HDF5 group has no trains. Pass one of its datasets.")


def _ask_pasha(value: object) -> Functor:
    """Functors that users have written for pasha register themselves there."""
    try:
        wrapped = pasha.functor.Functor.try_wrap(value)
    except ValueError:
        raise TypeError(
            f"A {type(value).__name__} cannot be split into trains. Pass a run, dataset, array or "
            "sequence; list() makes one of an iterator."
        ) from None
    return trains(wrapped)


def _is_sequence(value: object) -> bool:
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


_ROWS = ("train_ids", "rows_per_train")

# The first that recognises a collection opens it.
_ADAPTERS = (
    _Adapter(lambda x: isinstance(x, Functor), _open_functor, ("modules",)),
    _Adapter(is_foreign, foreign_bundle),
    _Adapter(lambda x: isinstance(x, np.ndarray), memory.array_bundle, ("axis", *_ROWS), "array"),
    _Adapter(
        lambda x: is_instance(x, "xarray", "DataArray", "Dataset"),
        labelled.xarray_bundle,
        ("axis", *_ROWS),
    ),
    _Adapter(
        lambda x: is_instance(x, "pandas", "Series", "DataFrame"),
        labelled.pandas_bundle,
        (),
        "array",
    ),
    _Adapter(lambda x: is_instance(x, "h5py", "Dataset"), _open_dataset, (*_ROWS, "mask_bits")),
    _Adapter(lambda x: is_instance(x, "h5py", "Group"), _refuse_group),
    _Adapter(lambda x: isinstance(x, str | os.PathLike), _open_path),
    _Adapter(extra.is_component, extra.component_bundle),
    _Adapter(lambda x: comes_from(x, "extra_data"), _open_extra_data, ("modules",)),
    _Adapter(lambda x: isinstance(x, Mapping), _join, ("join", "on", "slots")),
    _Adapter(_is_sequence, memory.sequence_bundle, ("train_ids",)),
    _Adapter(lambda x: True, _ask_pasha),
)
