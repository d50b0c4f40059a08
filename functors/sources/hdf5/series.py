"""One field's datasets, in all the files of a source."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ...columns.column import Column
from ...columns.field import Field
from ...columns.masks import (
    AnyMask,
    WholeParts,
)
from ...columns.stored import Store, Stored
from ...errors import DataError
from ...h5.beam import one_energy
from ...h5.dataset import NamedDataset
from ...h5.files import opened
from ...h5.live import LivePart
from ...h5.names import LIBRARY_ERRORS, find_dataset, stacked_names
from ...h5.pixel_mask import StoredMasks, common_masks, stored_masks
from ...h5.stack import Stack
from ...runtime.arrays import Array
from ..euxfel.models import raw_model_of_dataset, usual_units_of_path
from ..grids import by_point, grid_of
from ..limits import check_shapes
from ..packed import Packing, Unpacked, unpacks
from .learnt import (
    learn_masks,
    learn_meaning,
    packing_of_dataset,
    photon_energy_of,
    units_of,
)

if TYPE_CHECKING:
    import h5py


def _check_claims(dataset: h5py.Dataset) -> None:
    what = f"{dataset.name} in {dataset.file.filename}"
    check_shapes(dataset.shape, dataset.chunks or (), dataset.dtype.itemsize, what)


@dataclasses.dataclass(frozen=True)
class Series:
    """One field's datasets, and which of them belong to each file that the user named."""

    stack: Stack
    parts: list[list[NamedDataset]]
    units: str | None
    packings: list[Packing]
    indirect: bool  # Whether a file's rows lie in another file.
    masks: StoredMasks
    mask_rows: Mapping[str, Stack]  # The datasets of the `masks` that have a row for each frame.
    raw: str | None
    grid: tuple[int, ...]  # The points of a scan in each row.
    photon_energy: float | None
    usual_units: str | None

    @classmethod
    def of(cls, paths: list[str], name: str | None, bits: int | None) -> Series:
        parts, units, packings, indirect = [], {}, [], False
        masks: dict[str, StoredMasks] = {}
        energies = []
        for path in paths:
            with opened(path, keep=True) as file:
                try:
                    parts.append([NamedDataset(path, found) for found in stacked_names(file, name)])
                    for part in parts[-1]:
                        dataset = find_dataset(file, part.name)
                        _check_claims(dataset)
                        units[units_of(dataset)] = part
                        packings.append(packing_of_dataset(dataset))
                        learn_meaning(part, file, dataset)
                        indirect |= dataset.is_virtual or dataset.file.filename != file.filename
                    raw, grid = raw_model_of_dataset(dataset), grid_of(file, part.name)
                    energies.append(photon_energy_of(file, part.name, dataset))
                    masks[path] = stored_masks(file, [part.name for part in parts[-1]], bits)
                    learn_masks(parts[-1], file, masks[path], bits)
                except DataError:
                    raise
                except LIBRARY_ERRORS as error:
                    raise DataError(f"{path} is damaged: {error}") from error
        units.pop(None, None)
        if len(units) > 1:
            listed = ", but ".join(f"{part} is in {unit}" for unit, part in list(units.items())[:2])
            raise DataError(f"{listed}. Open files with different units separately.")
        stack = Stack([part for group in parts for part in group])
        common = common_masks(masks)
        mask_rows = {}
        for dataset_name in common.datasets:
            mask_rows[dataset_name] = Stack([NamedDataset(path, dataset_name) for path in paths])
        return cls(
            stack,
            parts,
            next(iter(units), None),
            packings,
            indirect,
            common,
            mask_rows,
            raw,
            grid,
            one_energy(energies),
            usual_units_of_path(parts[0][0].name, stack.dtype),
        )

    @classmethod
    def of_open(cls, part: LivePart, dataset: h5py.Dataset, bits: int | None) -> Series:
        """Of a dataset that the user has opened, which may be in memory or have no name."""
        _check_claims(dataset)
        file, stack = dataset.file, Stack([part])
        masks = stored_masks(file, [dataset.name], bits) if dataset.name else StoredMasks()
        if part.on_disk:
            learn_meaning(part, file, dataset)
            learn_masks([part], file, masks, bits)
        return cls(
            stack,
            [stack.parts],
            units_of(dataset),
            [packing_of_dataset(dataset)],
            False,
            masks,
            {name: Stack([LivePart(find_dataset(file, name))]) for name in masks.datasets},
            raw_model_of_dataset(dataset),
            grid_of(file, dataset.name) if dataset.name else (),
            photon_energy_of(file, dataset.name or "", dataset),
            usual_units_of_path(dataset.name or "", dataset.dtype),
        )

    def mask_of(self, frames: Stored, grid: tuple[int, ...]) -> Column | None:
        """The mask of each of these frames, if the files have any that varies."""
        found: list[Column] = []
        for name, rows in self.mask_rows.items():
            if not np.array_equal(rows.lengths.cumsum(), self.ends):
                raise DataError(f"{name} does not have one entry for each row of {self}.")
            field = Field(rows.shape, rows.dtype, frames.field.framed)
            column = Stored(rows, field, frames.first, frames.counts)
            if name != self.masks.good_frames:
                found.append(by_point(column, grid))
            elif field.size == 1:
                found.append(WholeParts(column.narrow((0,) * len(field.shape)), frames.field))
            else:
                raise DataError(f"{name} does not have one entry for each row of {self}.")
        if len(found) > 1 or any(each.field.dtype.kind == "f" for each in found):
            return AnyMask(found)
        return found[0] if found else None

    def store(self, unpack: bool | None) -> tuple[Store, np.dtype[np.generic]]:
        """The store that gives the field's values, and their type."""
        stack = self.stack
        if not unpacks(self.packings, unpack):
            return stack, stack.dtype
        limits = self.masks.valid_range
        unpacked = Unpacked(stack, stack.dtype, stack.lengths, self.packings, limits)
        return unpacked, unpacked.dtype

    @property
    def ends(self) -> Array:
        """The number of rows up to the end of each file."""
        ends: Array = self.stack.lengths.cumsum()[np.cumsum([len(p) for p in self.parts]) - 1]
        return ends

    def __str__(self) -> str:
        more = len(self.parts) - 1
        return f"{self.parts[0][0]}{f' and {more} more files' if more else ''}"
