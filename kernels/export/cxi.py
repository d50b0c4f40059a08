"""Frames as a CXI file, in the layout of EXtra-data's ``write_virtual_cxi``."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self, Unpack

import numpy as np

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..analyses.analysis import Analysis
from ..constants.constants import BadPixel
from ..pixels import ALL_BITS, Array, Name, Stored, shown
from ..units import refuse_whole_trains
from . import peak_lists

if TYPE_CHECKING:
    import h5py

_DETECTOR = "entry_1/instrument_1/detector_1"
# The dataset of each output of the step.
_DATASETS = {
    "cxi_data": f"{_DETECTOR}/data",
    "cxi_mask": f"{_DETECTOR}/mask",
    "cxi_gain": f"{_DETECTOR}/gain",
    "cxi_cell": "entry_1/cellId",
}
_CXI_VERSION = 150
_MODULES_OF_1M = 16
_MOST_MODULES = 256


@suggests_options(tm.ReduceOptions)
def write_cxi(
    source: object,
    path: str | os.PathLike[str],
    *,
    field: Name | None = None,
    where: Name | None = None,
    peaks: object = None,
    max_peaks: int = 2048,
    modules: int | Sequence[int] | None = None,
    compression: Literal["gzip"] | int | None = "gzip",
    overwrite: bool = False,
    **options: Unpack[tm.ReduceOptions],
) -> tm.Result:
    """Write frames to one CXI file that CrystFEL reads, and that can be moved alone.

    ``entry_1/data_1/data`` has a place for each of the detector's modules, and beside it are the
    ``mask`` and, if the source has one, the ``gain``. ``entry_1`` has ``trainId``, and ``pulseId``
    and ``cellId`` if the source has them. An absent module is NaN or 0, and has all bits in the
    mask. A pixel that is NaN for any other reason has `BadPixel.NAN`, unless it has other bits.

    Parameters
    ----------
    source
        The frames, such as ``corrected.frames(hits["hit"])``, or anything that `tm.trains` takes.
    path
        The file to make. All workers must see its folder.
    field
        The field with the frames.
    where
        A field that is true for the frames or trains to write.
    peaks
        The events of `kernels.peaks`, for these frames or more, to list in ``entry_1/result_1``.
        The modules then lie one below the other, in the slab that CrystFEL needs for such lists.
    max_peaks
        The width of those lists. A frame with more peaks is an error.
    modules
        The module numbers that the file has places for, or how many. By default they are 0 to 15
        for AGIPD, DSSC and LPD, 1 to the highest for a JUNGFRAU of several modules, and otherwise
        those of the source.
    compression
        ``"gzip"``, a gzip level from 1 to 9, or None.
    overwrite
        Whether to replace an existing file. It stays as it is until the new one is complete.
    **options
        How to run, such as ``workers``, ``backend``, ``on_error`` and ``checkpoint``.

    Returns
    -------
    Result
        Its dataset ``"cxi"`` has the ``rows`` written for each train, and the attribute ``path``.
        Under MPI, ranks other than 0 get None.

    Examples
    --------
    >>> frames = tm.trains(np.ones((6, 2, 8, 4)), rows_per_train=3, train_ids=[7, 8])
    >>> kernels.write_cxi(frames.frames([0, 2]), "hits.cxi")["cxi"]["rows"].values
    array([2, 2])
    >>> import h5py
    >>> with h5py.File("hits.cxi") as file:
    ...     print(file["entry_1/data_1/data"].shape, file["entry_1/trainId"][:])
    (4, 2, 8, 4) [7 7 8 8]
    """
    places_in_detector = getattr(source, "n_modules", None)  # EXtra-data's detectors know theirs.
    source = tm.trains(source)
    field = source.resolve(field)
    rows = source.fields[field]
    refuse_whole_trains(rows, "write_cxi")
    if modules is None:
        # A JF500K is one module, whatever its number.
        is_lone = ["_JF500K" in name for name in rows.module_sources.values()] == [True]
        modules = rows.modules if is_lone else places_in_detector
    places = _module_numbers(rows, modules)
    # A field called gain or mask beside the frames need not be one of pixels.
    wants = [key for key in ("mask", "gain") if _has_shape(source, field, key, rows.shape)]
    step = _InPlaces(places, (*wants, "cellId"), as_slab=peaks is not None)
    placed = source.apply_frames(step, field=field)
    datasets: dict[str, Name] = {
        dataset: name for name, dataset in _DATASETS.items() if name in placed.fields
    }
    if peaks is not None:
        placed = peak_lists.with_peak_lists(placed, "cxi_data", peaks, rows, places, max_peaks)
        datasets |= {f"{peak_lists.GROUP}/{name}": name for name in peak_lists.DATASETS}
    write = _CxiWrite(path, datasets, places, where, compression, overwrite)
    return Analysis({"cxi": write}, placed).run(**options)


def _has_shape(source: tm.Functor, field: Name, key: str, shape: tuple[int, ...]) -> bool:
    name = source.sibling(field, key)
    return name is not None and source.fields[name].shape == shape


def _module_numbers(rows: tm.Field, wanted: int | Sequence[int] | None) -> tuple[int, ...] | None:
    """The modules that the file has places for, or None to write the frames as they are."""
    if len(rows.shape) < 2 or rows.dtype.kind not in "iuf":
        raise tm.DataError(f"write_cxi writes images of numbers, not {rows.dtype} {shown(rows)}.")
    if rows.modules is None:
        if wanted is not None:
            raise ValueError("modules= needs a detector's frames, which know their module numbers.")
        return None
    first = 1 if rows.detector == "jungfrau" else 0
    if wanted is None:
        if rows.detector is None:
            return rows.modules
        wanted = max(rows.modules) if rows.detector == "jungfrau" else _MODULES_OF_1M
    if isinstance(wanted, int | np.integer):
        wanted = range(first, first + wanted)
    if len(wanted) > _MOST_MODULES:
        raise ValueError(f"A CXI file has places for {_MOST_MODULES} modules, not {len(wanted):,}.")
    numbers = tuple(map(operator.index, wanted))
    if len(set(numbers)) < len(numbers) or not set(rows.modules) <= set(numbers):
        raise ValueError(
            f"The source has the modules {list(rows.modules)}, and modules= must name each of "
            f"them once, unlike {list(numbers)}."
        )
    return numbers


def _slab(frames: Array) -> Array:
    """The modules of each frame, one below the other."""
    return frames.reshape(len(frames), math.prod(frames.shape[1:-1]), frames.shape[-1])


class _InPlaces(tm.Step):
    """Puts each module into its place among all the detector's, and completes the mask."""

    rows: tm.Field

    def __init__(
        self, numbers: tuple[int, ...] | None, wants: tuple[str, ...], as_slab: bool = False
    ) -> None:
        self.numbers = numbers
        self.as_slab = as_slab
        self.wants = wants

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        self.rows = field
        return self

    def __call__(
        self,
        data: Array,
        mask: Array | None = None,
        gain: Array | None = None,
        cellId: Array | None = None,
    ) -> dict[str, Array]:
        blank = np.nan if data.dtype.kind == "f" else 0
        values = np.ma.filled(data, blank)
        flags = self._flags(data, mask)
        outputs = {
            "cxi_data": self._placed(values, blank),
            "cxi_mask": self._placed(flags, ALL_BITS),
        }
        if gain is not None:
            outputs["cxi_gain"] = self._placed(np.ma.filled(gain, 0), 0)
        if self.as_slab:
            outputs = {name: _slab(array) for name, array in outputs.items()}
        if cellId is not None:
            outputs["cxi_cell"] = self._cells(np.ma.filled(cellId, 0), flags)
        return outputs

    def _flags(self, data: Array, mask: Array | None) -> Array:
        """The stored mask, which also marks every pixel that has no value."""
        flags = np.zeros(data.shape, np.uint32)
        if mask is not None:
            flags[...] = np.ma.filled(mask.astype(np.uint32), ALL_BITS)
        if np.ma.isMaskedArray(data):
            flags[np.ma.getmaskarray(data)] = ALL_BITS
        if data.dtype.kind == "f":
            flags[np.isnan(np.asarray(data)) & (flags == 0)] = BadPixel.NAN
        return flags

    def _cells(self, cells: Array, flags: Array) -> Array:
        """EXtra-data gives each module its own cell ID, and 0 where the module is absent."""
        if self.numbers is None:
            return cells
        present = (flags != ALL_BITS).any(axis=tuple(range(2, flags.ndim)))
        return self._placed((cells if cells.ndim > 1 else cells[:, None]) * present, 0)

    def _placed(self, array: Array, blank: float) -> Array:
        if self.numbers is None or self.numbers == self.rows.modules:
            return array
        placed = np.full((len(array), len(self.numbers), *array.shape[2:]), blank, array.dtype)
        placed[:, [self.numbers.index(module) for module in self.rows.modules or ()]] = array
        return placed

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        if name == "cxi_cell":
            return tm.Field(field.shape, field.dtype, field.framed)
        units = self.rows.units if name == "cxi_data" else None
        if self.as_slab:
            return tm.Field(field.shape, field.dtype, field.framed, units=units)
        return tm.Field(
            field.shape,
            field.dtype,
            field.framed,
            modules=self.numbers,
            units=units,
            dims=self.rows.dims,
            detector=self.rows.detector,
            raw=self.rows.raw if name == "cxi_data" else None,
            mask_bits=0,  # The mask goes into the file beside the values.
        )


class _CxiWrite(tm.Write):
    """A single file with the links, labels and attributes that readers of CXI look for."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        datasets: dict[str, Name],
        numbers: tuple[int, ...] | None,
        where: Name | None,
        compression: Literal["gzip"] | int | None,
        overwrite: bool,
    ) -> None:
        super().__init__(path, datasets, where=where, compression=compression, overwrite=overwrite)
        self._numbers = numbers

    def complete(self, file: h5py.File) -> None:
        import h5py

        entry, detector = file["entry_1"], file[_DETECTOR]
        file["cxi_version"] = [_CXI_VERSION]
        entry["data_1"] = h5py.SoftLink(f"/{_DETECTOR}")
        self._identify_frames(file)
        detector["experiment_identifier"] = h5py.SoftLink("/entry_1/experiment_identifier")

        axes = ["experiment_identifier", "y", "x"]
        shape = detector["data"].shape
        if len(shape) > 3:
            axes.insert(1, "module_identifier")
        if len(shape) > 3 or self._numbers is not None:
            detector["module_identifier"] = self._numbers or np.arange(shape[1])
        if len(shape) > 4:  # The two planes of raw AGIPD data.
            axes.insert(2, "data_gain")
            entry["data_gain"] = ["data", "gain"][: shape[2]]
            detector["data_gain"] = h5py.SoftLink("/entry_1/data_gain")
        for name in {"data", "mask", "gain"} & set(detector):
            detector[name].attrs["axes"] = ":".join(axes)
        if "cellId" in entry:
            of_cells = ["experiment_identifier", "module_identifier"][: entry["cellId"].ndim]
            entry["cellId"].attrs["axes"] = ":".join(of_cells)

    def _identify_frames(self, file: h5py.File) -> None:
        """Add each frame's IDs, and its name such as ``10042:8``."""
        import h5py

        entry = file["entry_1"]
        labels = {}
        for name in ("trainId", "pulseId", "frame"):
            if name in file:
                labels[name] = file[name][:].reshape(-1)
        for name in {"trainId", "pulseId"} & set(labels):
            ids = labels[name]
            unsigned = ids.dtype.kind == "i" and not (ids < 0).any()
            entry[name] = ids.astype(np.uint64) if unsigned else ids
        # Without a pulse ID, the frame's place in its train tells it from the others.
        parts = [ids.astype(str).tolist() for ids in list(labels.values())[:2]]
        names = [":".join(each) for each in zip(*parts, strict=True)]
        entry.create_dataset("experiment_identifier", data=np.array(names, h5py.string_dtype()))
