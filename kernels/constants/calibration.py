"""Reading the European XFEL's constants through EXtra's ``CalibrationData``.

Only its public members are used, and EXtra is not imported. Each module's constant is one HDF5
dataset, whose axes come in any order.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

import trainmap as tm

from ...functors.runtime.public import users_stacklevel
from ..pixels import ALL_BITS, Array
from .layout import STAGES

if TYPE_CHECKING:
    import h5py

Folder = str | os.PathLike[str] | None

# A file only claims its shape. The largest real constant, AGIPD's thresholds, has under half this.
MOST_VALUES_IN_MODULE = 1 << 28
_AXES = ("gain", "cell", "slow_scan", "fast_scan")
# AGIPD's thresholds are stored alone, or before the mean levels of the three stages.
_THRESHOLD_LENGTHS = (2, 2 + STAGES)


class _OtherShapeError(tm.DataError):
    """A constant does not fit the offsets, or no module."""


class SingleConstant(Protocol):
    def file_path(self, caldb_root: Folder) -> os.PathLike[str]: ...

    def dataset_obj(self, caldb_root: Folder) -> h5py.Dataset: ...


class MultiModuleConstant(Protocol):
    @property
    def module_nums(self) -> Sequence[int]: ...

    def __getitem__(self, module: int) -> SingleConstant: ...


class CalibrationData(Protocol):
    @property
    def detector_name(self) -> str: ...

    @property
    def module_details(self) -> Sequence[Mapping[str, object]]: ...

    def __iter__(self) -> Iterator[str]: ...

    def __getitem__(self, name: str) -> MultiModuleConstant: ...


@dataclasses.dataclass(frozen=True)
class _Detector:
    """What is confirmed of a detector's constants.

    Attributes
    ----------
    image
        A module's length along the slow scan and the fast scan.
    names
        The facility's name for each of the arrays of `Constants`, but for the mask.
    masks
        The names of the bad pixels that belong with those. Other maps count where they fit.
    """

    image: tuple[int, int]
    stages: int
    names: Mapping[str, str]
    masks: tuple[str, ...]
    units: str = "photons"


_DARK = {"offset": "Offset", "noise": "Noise"}
_DETECTORS = {
    "agipd": _Detector((512, 128), 3, _DARK | {"thresholds": "ThresholdsDark"}, ("BadPixelsDark",)),
    "lpd": _Detector((256, 256), 3, _DARK, ("BadPixelsDark",)),
    "dssc": _Detector((128, 512), 1, _DARK, ()),
    "jungfrau": _Detector(
        (512, 1024),
        3,
        {"offset": "Offset10Hz", "noise": "Noise10Hz", "gain": "RelativeGain10Hz"},
        ("BadPixelsDark10Hz", "BadPixelsFF10Hz"),
        units="keV",
    ),
}


@dataclasses.dataclass(frozen=True)
class FacilityConstants:
    """The arguments for `Constants`, and the names of the constants that were left out."""

    arrays: Mapping[str, Array]
    modules: list[int]
    layout: str
    units: str
    unused: tuple[str, ...]


def read(caldata: CalibrationData, root: Folder) -> FacilityConstants:
    """The constants of every module that has an offset."""
    if not hasattr(caldata, "module_details") or hasattr(caldata, "calibration_name"):
        raise TypeError(
            "from_calibration() takes an extra.calibration.CalibrationData, not a "
            f"{type(caldata).__name__}."
        )
    layout = _kind_of(caldata)
    detector = _DETECTORS[layout]
    present = [name for name in caldata if caldata[name].module_nums]
    if (offset_name := detector.names["offset"]) not in present:
        raise tm.DataError(
            f"The constants of {caldata.detector_name} have no {offset_name}, only {present}."
        )
    modules = sorted(caldata[offset_name].module_nums)
    reader = _Reader(caldata, root, modules, _offset_shape(caldata[offset_name], detector, root))

    notes = []
    arrays: dict[str, Array] = {}
    used, further = [], []
    for role, name in detector.names.items():
        if name in present:
            values = reader.thresholds(name) if role == "thresholds" else reader.floats(name)
            if values is not None:
                arrays[role] = values
                used.append(name)
    if masks := [name for name in detector.masks if name in present]:
        arrays["mask"] = reader.bad_pixels(masks)
        used += masks
    # These come from measuring the gains, and mark pixels that are bad with any gain.
    for name in sorted(set(present) - set(used)):
        if name.startswith("BadPixels") and (bits := reader.further_bad_pixels(name)) is not None:
            arrays["mask"] = np.bitwise_or(bits, arrays.get("mask", 0), out=bits)
            further.append(name)

    for name in used:
        if lacking := sorted(set(modules) - set(caldata[name].module_nums)):
            notes.append(f"{name} lacks the modules {lacking}, whose pixels become NaN.")
    unused = tuple(sorted(set(present) - {*used, *further}))
    if notes:
        warnings.warn(
            f"Constants of {caldata.detector_name}: {' '.join(notes)}",
            stacklevel=users_stacklevel(),
        )
    return FacilityConstants(arrays, modules, layout, detector.units, unused)


def _kind_of(caldata: CalibrationData) -> str:
    """Which of the known detectors this is, by the type of its modules or else by its name."""
    types = " ".join(str(module.get("detector_type")) for module in caldata.module_details)
    for text in (types, caldata.detector_name):
        kinds = [kind for kind in _DETECTORS if kind in text.lower()]
        if len(kinds) == 1:
            return kinds[0]
    if _DETECTORS["jungfrau"].names["offset"] in list(caldata):  # Its names are like SPB_JF4M.
        return "jungfrau"
    raise tm.DataError(
        f"{caldata.detector_name} is no AGIPD, LPD, DSSC or JUNGFRAU, so the conventions of its "
        "constants are unknown. Pass its arrays to kernels.Constants."
    )


@contextlib.contextmanager
def _opened(constant: SingleConstant, root: Folder) -> Iterator[h5py.Dataset]:
    path = constant.file_path(root)
    if not os.path.isfile(path):
        raise tm.DataError(f"{path} is no file of constants. Is caldb_root= right?")
    try:
        dataset = constant.dataset_obj(root)
    except (OSError, KeyError) as error:
        raise tm.DataError(f"The constant in {path} cannot be read: {error}") from error
    with dataset.file:
        if not 0 < (dataset.size or 0) <= MOST_VALUES_IN_MODULE or dataset.dtype.kind not in "iuf":
            raise tm.DataError(
                f"{_place(dataset)} has {dataset.dtype} of shape {dataset.shape}, but a module's "
                f"constant has 1 to {MOST_VALUES_IN_MODULE} numbers."
            )
        yield dataset


def _place(dataset: h5py.Dataset) -> str:
    return f"{dataset.name} in {dataset.file.filename}"


def _offset_shape(
    offset: MultiModuleConstant, detector: _Detector, root: Folder
) -> tuple[int, ...]:
    """The lengths of (stage, cell, slow scan, fast scan), which the other constants share."""
    with _opened(offset[min(offset.module_nums)], root) as dataset:
        slow, fast = detector.image
        axes = _axes(dataset, [(detector.stages,), None, (slow,), (fast,)])
        lengths = dict(zip(axes, dataset.shape, strict=True))
    return tuple(lengths.get(axis, 1) for axis in _AXES)


def _axes(dataset: h5py.Dataset, lengths: Sequence[Sequence[int] | None]) -> tuple[str, ...]:
    """The names of a dataset's axes, by its labels or else by the `lengths` that each may have."""
    if "dims" in dataset.attrs:
        labels = np.atleast_1d(dataset.attrs["dims"]).tolist()
        axes = tuple(each.decode() if isinstance(each, bytes) else str(each) for each in labels)
        is_complete = len(set(axes)) == len(axes) == dataset.ndim and set(_AXES[2:]) <= set(axes)
        if not is_complete or not set(axes) <= set(_AXES):
            raise tm.DataError(
                f"{_place(dataset)} has the shape {dataset.shape} and the axes {axes}, which "
                f"should be among {_AXES}."
            )
        return axes

    allowed = dict(zip(_AXES, lengths, strict=True))
    names = _AXES[1:] if dataset.ndim == 3 and 1 in (allowed["gain"] or ()) else _AXES
    fitting = [
        order
        for order in itertools.permutations(names)
        if len(order) == dataset.ndim
        and all(
            length in (allowed[axis] or [length])
            for axis, length in zip(order, dataset.shape, strict=True)
        )
    ]
    # The facility never puts the cells first, which tells 128 cells from AGIPD's 128 columns.
    fitting = [order for order in fitting if order[0] != "cell"] or fitting
    # Two axes of length 1 may be swapped without changing anything.
    distinct = {
        tuple(axis for axis, length in zip(order, dataset.shape, strict=True) if length > 1)
        for order in fitting
    }
    if len(distinct) != 1:
        problem = f"could be {' or '.join(map(str, fitting[:2]))}" if fitting else "fits no module"
        raise _OtherShapeError(
            f"{_place(dataset)} does not name its axes, and its shape {dataset.shape} {problem}. "
            f"Load it with xarray(), rename its dimensions to {', '.join(_AXES)}, and pass it to "
            "kernels.Constants."
        )
    return fitting[0]


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads constants as (stage, cell, module, slow scan, fast scan), one module at a time."""

    caldata: CalibrationData
    root: Folder
    modules: list[int]
    shape: tuple[int, ...]  # A module's offset.

    def _each_module(self, name: str, stages: Sequence[int]) -> Iterator[tuple[int, Array]]:
        """The place of each module that has this constant, and its values."""
        constant = self.caldata[name]
        for place, number in enumerate(self.modules):
            if number not in constant.module_nums:
                continue
            with _opened(constant[number], self.root) as dataset:
                _, cells, slow, fast = self.shape
                axes = _axes(dataset, [stages, (cells,), (slow,), (fast,)])
                absent = [axis for axis in _AXES if axis not in axes]
                lengths = dict.fromkeys(absent, 1) | dict(zip(axes, dataset.shape, strict=True))
                own = tuple(lengths[axis] for axis in _AXES)
                if own[0] not in stages or own[1:] != self.shape[1:]:
                    raise _OtherShapeError(
                        f"{name} of module {number}, {_place(dataset)}, has {own} as {_AXES}, but "
                        f"the offset of module {self.modules[0]} has {self.shape}."
                    )
                values = dataset[()].reshape(tuple(lengths.values()))
            yield place, values.transpose([[*lengths].index(axis) for axis in _AXES])

    def _filled(self, stages: int, value: float, dtype: type[np.generic]) -> Array:
        _, cells, *image = self.shape
        return np.full((stages, cells, len(self.modules), *image), value, dtype)

    def floats(self, name: str) -> Array:
        whole = self._filled(self.shape[0], np.nan, np.float32)
        for place, values in self._each_module(name, self.shape[:1]):
            whole[:, :, place] = values
        return whole

    def bad_pixels(self, names: Sequence[str]) -> Array:
        whole = self._filled(self.shape[0], 0, np.uint32)
        for name in names:
            for place, values in self._each_module(name, self.shape[:1]):
                whole[:, :, place] |= values.astype(np.uint32, copy=False)
            # Without its map, no pixel of a module is known to be good.
            whole[:, :, ~np.isin(self.modules, self.caldata[name].module_nums)] = ALL_BITS
        return whole

    def further_bad_pixels(self, name: str) -> Array | None:
        """A map for each stage or for all, or None if it has other cells than the offsets."""
        whole = self._filled(self.shape[0], 0, np.uint32)
        try:
            for place, values in self._each_module(name, (1, self.shape[0])):
                whole[:, :, place] = values
        except _OtherShapeError:
            return None
        return whole

    def thresholds(self, name: str) -> Array | None:
        """AGIPD's two thresholds, or None unless the values show that these are the first two."""
        if self.shape[0] != STAGES:
            return None
        whole = self._filled(2, np.nan, np.float32)
        confirmed = modules = 0
        for place, values in self._each_module(name, _THRESHOLD_LENGTHS):
            whole[:, :, place] = values[:2]
            confirmed += _begins_with_thresholds(values)
            modules += 1
        return whole if 2 * confirmed > modules else None  # A broken module proves nothing.


def _begins_with_thresholds(values: Array) -> bool:
    """Whether, in most pixels, the first two values lie between the three levels after them."""
    if len(values) == 2:
        rising = values
    else:
        lower, upper, high_gain, medium_gain, low_gain = values
        rising = np.stack([high_gain, lower, medium_gain, upper, low_gain])
    return bool((rising[:-1] < rising[1:]).all(axis=0).mean() > 0.5)
