"""Calibration constants, and their file."""

from __future__ import annotations

import dataclasses
import enum
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import Array, compact
from . import calibration, labelled_arrays
from .layout import STAGES, Layout, as_layout

if TYPE_CHECKING:
    import xarray

_FORMAT, _VERSION = "trainmap-constants", 1
# Cell IDs have 16 bits. A broadcast array can claim any number of cells.
MOST_CELLS = 1 << 16
_ARRAYS = ("offset", "noise", "gain", "mask", "thresholds")


class BadPixel(enum.IntFlag):
    """The bits of a mask, as the European XFEL numbers them.

    Examples
    --------
    >>> int(kernels.BadPixel.OFFSET | kernels.BadPixel.NOISE)
    3
    """

    OFFSET = 1 << 0
    NOISE = 1 << 1
    EVALUATION_ERROR = 1 << 2
    NO_DARK_DATA = 1 << 3
    NAN = 1 << 11
    OUT_OF_RANGE = 1 << 12
    GAIN_THRESHOLDING = 1 << 13
    ZERO_DEVIATION = 1 << 14
    WRONG_GAIN = 1 << 21
    NON_STANDARD_SIZE = 1 << 22

    def __invert__(self) -> int:  # type: ignore[override]
        """All other bits, including those without a name here."""
        return ~int(self) & 0xFFFFFFFF


class _Parameters(TypedDict, total=False):
    """Those of `Constants`."""

    offset: ArrayLike
    gain: ArrayLike | None
    noise: ArrayLike | None
    mask: ArrayLike | None
    thresholds: ArrayLike | None
    cells: ArrayLike | None
    modules: Sequence[int] | None
    layout: Layout | str | None
    units: str
    report: tm.Report | None


@suggests_options()
class Constants:
    """What `Correct` needs to know of a detector. Get it from `darks`, a file, or arrays.

    An xarray goes by the names of its dimensions, in any order: ``gain`` or ``stage``, ``cell``,
    ``module``, ``slow_scan`` and ``fast_scan``, and by its labels of cells and modules. Arrays
    that are float32 (the mask: uint32) and in the order below are not copied, so leave them
    unchanged.

    Parameters
    ----------
    offset
        The dark signal in ADU, of shape (stage, cell, *frame), where a frame is (module, slow
        scan, fast scan) or has no module axis.
    gain
        The ADU for each photon: a number, one for each stage, or an array with the axes of
        `offset`, of which any may have length 1. Without it, corrected data stays in ADU.
    noise, mask
        The dark's standard deviation and the `BadPixel` bits. Each is a number, one for each
        stage, or an array with the axes of `offset`.
    thresholds
        For AGIPD: the two levels above which the second and third stage apply.
    cells, modules
        The cell IDs and module numbers along those axes. By default cells count from 0, but a
        single one serves every frame.
    layout
        A `Layout` or its name. By default it is ``"agipd"`` with thresholds. Without them it is
        that of the detector whose raw data is corrected, and ``"plain"`` for other data.
    units
        What `gain` converts to.
    report
        How the constants were measured.

    Attributes
    ----------
    unused
        The names of the facility's constants that `from_calibration` left out.

    Examples
    --------
    >>> kernels.Constants(np.full((1, 4, 8, 8), 100), gain=2.5).save("constants.h5")
    >>> kernels.Constants.load("constants.h5")
    <Constants: 1 stages, 4 cells, frames of (8, 8); offset, gain>
    """

    def __init__(
        self,
        offset: ArrayLike,
        *,
        gain: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        thresholds: ArrayLike | None = None,
        cells: ArrayLike | None = None,
        modules: Sequence[int] | None = None,
        layout: Layout | str | None = None,
        units: str = "photons",
        report: tm.Report | None = None,
    ) -> None:
        given = {"gain": gain, "noise": noise, "mask": mask, "thresholds": thresholds}
        offset, others, cells, modules = labelled_arrays.in_order(offset, given, cells, modules)
        gain, noise, mask, thresholds = (others[name] for name in given)
        self.offset = _as_type(offset, np.float32)
        shape = self.offset.shape
        if len(shape) < 3 or not self.offset.size or shape[0] > STAGES:
            raise ValueError(
                f"offset must have the axes (stage, cell, *frame) with 1 to {STAGES} stages, not "
                f"shape {shape}. For a single dark image, pass image[None, None]."
            )
        if shape[1] > MOST_CELLS:
            raise ValueError(f"Constants may have {MOST_CELLS} cells, not {shape[1]}.")
        self.states_layout = bool(layout) or thresholds is not None
        self.layout = as_layout(layout or ("plain" if thresholds is None else "agipd"))
        if thresholds is not None and (self.layout.gain != "plane" or shape[0] != STAGES):
            raise ValueError("thresholds go with the layout 'agipd' and offsets for three stages.")
        if mask is not None and np.asarray(mask).dtype.kind not in "biu":
            raise ValueError(f"mask must hold integer bits, not {np.asarray(mask).dtype}.")
        self.gain = _fitted("gain", gain, shape, np.float32)
        self.noise = _fitted("noise", noise, shape, np.float32)
        self.mask = _fitted("mask", mask, shape, np.uint32)
        self.thresholds = _fitted("thresholds", thresholds, (2, *shape[1:]), np.float32)
        if cells is None and shape[1] > 1:
            cells = np.arange(shape[1])
        self.cells = None if cells is None else _labels("cells", cells, shape[1])
        if modules is not None and len(shape) < 4:
            raise ValueError(f"modules= needs a module axis, which the shape {shape} lacks.")
        self.modules: tuple[int, ...] | None = None
        if modules is not None:
            self.modules = tuple(_labels("modules", modules, shape[2]).tolist())
        self.units = units
        self.report = report
        self.unused: tuple[str, ...] = ()

    @classmethod
    @suggests_options()
    def from_calibration(
        cls,
        caldata: calibration.CalibrationData,
        *,
        caldb_root: str | os.PathLike[str] | None = None,
    ) -> Constants:
        """Read the European XFEL's offsets, noise, thresholds, gains and bad pixels.

        The attribute `unused` names the constants that were left out, because it is not confirmed
        how they apply. Those are the gains of AGIPD and LPD. `Correct` refuses the constants until
        you choose: add a gain with ``constants.replace(gain=...)``, or pass ``stage=`` for ADU.

        Parameters
        ----------
        caldata
            An ``extra.calibration.CalibrationData`` of an AGIPD, LPD, DSSC or JUNGFRAU.
        caldb_root
            The folder with the files of constants, if it is not EXtra's default.
        """
        found = calibration.read(caldata, caldb_root)
        constants = cls(
            found.arrays["offset"],
            gain=found.arrays.get("gain"),
            noise=found.arrays.get("noise"),
            mask=found.arrays.get("mask"),
            thresholds=found.arrays.get("thresholds"),
            modules=found.modules,
            layout=found.layout,
            units=found.units,
        )
        constants.unused = found.unused
        return constants

    def replace(self, **changes: Unpack[_Parameters]) -> Constants:
        """A copy with other parameters, such as ``constants.replace(gain=gain)``."""
        parameters = {name: getattr(self, name) for name in _Parameters.__annotations__}
        if not self.states_layout:
            parameters["layout"] = None
        parameters.update(changes)
        replaced = Constants(**parameters)
        replaced.unused = self.unused
        return replaced

    def to_result(self) -> tm.Result:
        """The arrays with their labels, as the dataset ``"constants"`` that `save` writes."""
        import xarray

        variables = {
            name: self._variable(name) for name in _ARRAYS if getattr(self, name) is not None
        }
        labels = {"stage": range(len(self.offset)), "cell": self.cells, "module": self.modules}
        coords = {dim: np.asarray(each) for dim, each in labels.items() if each is not None}
        attrs = {"format": _FORMAT, "format_version": _VERSION, "corrected_units": self.units}
        attrs["layout"] = json.dumps(dataclasses.asdict(self.layout), default=int)
        if self.states_layout and self.layout == Layout():
            attrs["layout_stated"] = 1  # Otherwise a plain layout yields to the detector's.
        report = self.report or tm.Report(trains=0, processed=0)
        return tm.Result({"constants": xarray.Dataset(variables, coords, attrs)}, report)

    def _variable(self, name: str) -> xarray.Variable:
        """One of the arrays, without the axes along which it was given only once."""
        import xarray

        dims = ["boundary" if name == "thresholds" else "stage", "cell"]
        if self.modules is not None:
            dims.append("module")
        image_axes = self.offset.ndim - len(dims)
        if image_axes == 2:
            dims += ["slow_scan", "fast_scan"]
        else:
            dims += [f"dim_{axis}" for axis in range(image_axes)]
        units = {"gain": f"ADU/{self.units}", "mask": None}.get(name, "ADU")
        variable = xarray.Variable(dims, getattr(self, name), {"units": units} if units else {})
        lengths = zip(dims, variable.shape, self.offset.shape, strict=True)
        return variable.isel({dim: 0 for dim, length, full in lengths if length == 1 < full})

    @suggests_options()
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an HDF5 file, whole or not at all. It replaces another only with `overwrite`."""
        self.to_result().save(path, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Constants:
        """Read what `save` wrote, in this release or an earlier one."""
        result = tm.load(path)
        dataset = result.get("constants")
        if dataset is None or dataset.attrs.get("format") != _FORMAT:
            raise tm.DataError(f"{path} holds no constants, but the results {list(result)}.")
        if (version := dataset.attrs.get("format_version")) != _VERSION:
            raise tm.DataError(
                f"{path} has constants of version {version}, and this release reads version "
                f"{_VERSION}. Upgrade trainmap."
            )
        try:
            return cls(**_saved_parameters(dataset), report=result.report)
        except (KeyError, TypeError, ValueError) as error:
            raise tm.DataError(f"The constants in {path} are damaged: {error!r}") from error

    def __repr__(self) -> str:
        stages, cells, *frame = self.offset.shape
        modules = "" if self.modules is None else f", modules {list(self.modules)}"
        names = ", ".join(name for name in _ARRAYS if getattr(self, name) is not None)
        return (
            f"<Constants: {stages} stages, {cells} cells, frames of {(*frame,)}{modules}; {names}>"
        )


def _saved_parameters(dataset: xarray.Dataset) -> dict[str, Any]:
    """The arguments of `Constants` in a dataset of `Constants.to_result`."""
    given: dict[str, Any] = {"units": dataset.attrs["corrected_units"]}
    for name in set(_ARRAYS) & set(dataset.data_vars):
        first, *rest = dataset["offset"].dims
        dims = ["boundary" if name == "thresholds" else first, *rest]
        absent = [dim for dim in dims if dim not in dataset[name].dims]
        given[name] = dataset[name].expand_dims(absent).transpose(*dims).values
    for name, dim in (("cells", "cell"), ("modules", "module")):
        if dim in dataset.coords:
            given[name] = dataset[dim].values
    saved = json.loads(dataset.attrs["layout"])
    layout = Layout(**saved | {key: tuple(saved[key]) for key in ("gain_bits", "codes")})
    if layout != Layout() or dataset.attrs.get("layout_stated"):
        given["layout"] = layout
    return given


def _as_type(values: ArrayLike, dtype: DTypeLike) -> Array:
    """The array itself if it has this type. A broadcast one stays broadcast."""
    array = np.asarray(values)
    if array.dtype == dtype or not array.size or 0 not in array.strides:
        return array.astype(dtype, copy=False)
    return np.broadcast_to(compact(array).astype(dtype), array.shape)


def _fitted(
    name: str, values: ArrayLike | None, shape: tuple[int, ...], dtype: DTypeLike
) -> Array | None:
    """The values with all axes of `shape`, of which any may have length 1."""
    if values is None:
        return None
    array = _as_type(values, dtype)
    given = array.shape
    if array.ndim <= 1:
        array = array.reshape(-1, *[1] * (len(shape) - 1))
    if array.ndim != len(shape) or any(
        n not in (1, m) for n, m in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {given}, but must be a number, one for each stage, or of shape "
            f"{shape} with 1 along any axis that it does not vary on."
        )
    if name in ("gain", "thresholds") and len(array) != shape[0]:
        raise ValueError(f"{name} needs {shape[0]} entries along its first axis, not {len(array)}.")
    return array


def _labels(name: str, values: ArrayLike, length: int) -> Array:
    labels = np.asarray(values)
    if labels.shape != (length,) or labels.dtype.kind not in "iu" or len(set(labels)) < length:
        raise ValueError(f"{name} must be {length} different integers, not {values!r}.")
    return labels.astype(np.int64)
