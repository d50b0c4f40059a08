"""What a source learns from its files besides their rows: IDs, units, scale and masks.

Each is noted with the file's stamp. If that changes, the file is asked again, and another answer is
an error.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...columns.ids import as_ids
from ...errors import DataError
from ...h5.beam import ENERGIES, stated_energy
from ...h5.dataset import NamedDataset
from ...h5.files import stamp_of
from ...h5.names import find_dataset, text
from ...h5.pixel_mask import StoredMasks, stored_masks
from ...h5.stack import Stack
from ...runtime.arrays import Array
from ...runtime.versions import ABSENT, Learnt, Stamp, digest, stamp_of_file
from ...runtime.workspace import Workspace
from ..limits import check_rows
from ..packed import Packing, packing_of
from ..written import output_in

if TYPE_CHECKING:
    import h5py

_MOST_ID_BYTES = 1000


def units_of(dataset: h5py.Dataset) -> str | None:
    attributes = dataset.attrs
    if symbol := text(attributes.get("unitSymbol")):
        return (text(attributes.get("metricPrefixSymbol")) or "") + symbol
    return text(attributes.get("units")) or text(attributes.get("unit"))


def photon_energy_of(file: h5py.File, name: str, dataset: h5py.Dataset) -> float | None:
    """In keV. It is looked for only where it can turn the values into photons."""
    is_energy = (units_of(dataset) or "").strip().lower() in ENERGIES
    return stated_energy(file, name) if is_energy else None


def packing_of_dataset(dataset: h5py.Dataset) -> Packing:
    return packing_of(dataset.attrs, dataset.dtype)


def _meaning(part: NamedDataset) -> tuple[object, ...]:
    """What a dataset's attributes now say of its values."""
    with part.anew().open() as (file, _):
        return _meaning_in(file, part.name, find_dataset(file, part.name))


def _meaning_in(file: h5py.File, name: str, dataset: h5py.Dataset) -> tuple[object, ...]:
    return (
        units_of(dataset),
        repr(packing_of_dataset(dataset)),
        photon_energy_of(file, name, dataset),
    )


def _masks_now(part: NamedDataset, names: list[str], bits: int | None) -> object:
    with part.anew().open() as (file, _):
        return _summary(stored_masks(file, names, bits))


def _summary(masks: StoredMasks) -> object:
    bad_pixels = None if masks.bad_pixels is None else digest(masks.bad_pixels)
    return bad_pixels, masks.valid_range, masks.datasets


def _first_ids(part: NamedDataset, count: int) -> bytes:
    """Only so many count, since the file may grow."""
    return digest(_read_ids(part.anew())[:count])


def _stamp(file: h5py.File) -> Stamp:
    """The stamp of the version that is open. No stamp shows what this process has not flushed."""
    if file.driver != "sec2" or file.id.get_intent():
        return ABSENT
    return stamp_of(file.id.get_vfd_handle())


def learn_meaning(part: NamedDataset, file: h5py.File, dataset: h5py.Dataset) -> None:
    """Have a part insist on the units and the scale that it has now."""
    ask = functools.partial(_meaning, part.anew())
    answer = _meaning_in(file, part.name, dataset)
    what = f"units or scale of {part.name}"
    for holder in {file, dataset.file}:  # The latter may lie behind a link.
        path = os.path.abspath(holder.filename)
        part.learnt.append(Learnt(what, path, _stamp(holder), ask, answer))


def learn_masks(
    parts: Sequence[NamedDataset], file: h5py.File, masks: StoredMasks, bits: int | None
) -> None:
    """Have the parts of one file insist on its bad pixels."""
    ask = functools.partial(_masks_now, parts[-1].anew(), [part.name for part in parts], bits)
    stamps = {path: stamp_of_file(path) for path in masks.linked_files}
    stamps[parts[-1].path] = _stamp(file)
    answer = _summary(masks)
    learnt = [Learnt("bad pixels", path, stamp, ask, answer) for path, stamp in stamps.items()]
    for part in parts:
        part.learnt += learnt


def _output(path: str) -> object:
    output = output_in(path)
    return output and (output.contents, digest(output.ids, output.counts))


def learn_output(path: str, groups: Iterable[list[NamedDataset]]) -> None:
    """Have the parts of an output of `Write` insist on its fields, masks and index."""
    ask = functools.partial(_output, path)
    learnt = Learnt("train IDs, counts or fields", path, stamp_of(path), ask, ask())
    for group in groups:
        for part in group:
            part.learnt.append(learnt)


def _read_ids(part: NamedDataset) -> Array:
    stack = Stack([part])
    if stack.shape not in ((), (1,)):
        raise DataError(f"{part} cannot hold train IDs, since its rows have shape {stack.shape}.")
    check_rows(int(stack.lengths[0]), f"The dataset of train IDs {part}")
    if stack.dtype.itemsize > _MOST_ID_BYTES:
        raise DataError(f"{part} has IDs over the limit of {_MOST_ID_BYTES} bytes.")
    values = np.empty((stack.lengths[0], *stack.shape), stack.dtype)
    stack.read(np.arange(len(values)), tuple(map(range, stack.shape)), values)
    return as_ids(values, f"The train IDs {part}")


def learn_ids(holder: NamedDataset, groups: Iterable[list[NamedDataset]]) -> Array:
    """The IDs in a dataset. The parts that they belong to are told to insist on them."""
    if not holder.on_disk:
        return _read_ids(holder)
    with Workspace() as look:
        ids = _read_ids(holder.anew())
    # No stamp is noted of a file that is open for writing.
    stamps = look.versions.read or {holder.path: ABSENT}
    ask, answer = functools.partial(_first_ids, holder, len(ids)), digest(ids)
    learnt = [Learnt("train IDs", path, stamp, ask, answer) for path, stamp in stamps.items()]
    for group in groups:
        for part in group:
            part.learnt += learnt
    return ids
