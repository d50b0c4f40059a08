"""From raw words to photons."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .constants import Constants
from .layout import STAGES, planes, without_planes
from .pixel_step import PixelStep, blank
from .pixels import ALL_BITS, Array, Cleaned, Stored, flat, floating, shown

# Most tiles have no pixel outside the first stage, and then need a third of the constants.
_TILE = 2048
# The constants of a band stay in the cache while all the frames of a block pass through it.
_BAND = 8 * _TILE
_NO_CODE = 0xFFFFFFFF


@tm.jit
def _constants_at(table: Any, stage: Any, cell: Any, module: Any, start: Any, stop: Any) -> Any:
    """An axis of length 1 serves all."""
    return table[min(stage, len(table) - 1), min(cell, table.shape[1] - 1), module, start:stop]


@tm.jit
def _first_stage(signal: Any, level: Any, offset: Any, gain: Any, limit: Any, out: Any) -> Any:
    higher = False
    for p in range(len(out)):
        out[p] = (np.float32(signal[p]) - offset[p]) / gain[p]
        higher |= np.float32(level[p]) > limit[p]
    return higher


@tm.jit
def _later_stage(signal: Any, level: Any, offset: Any, gain: Any, limit: Any, out: Any) -> None:
    for p in range(len(out)):
        value, before = (np.float32(signal[p]) - offset[p]) / gain[p], out[p]
        out[p] = value if np.float32(level[p]) > limit[p] else before


@tm.jit
def _by_level(raw: Any, cells: Any, offset: Any, gain: Any, limits: Any, out: Any) -> None:
    frames, modules, _, size = raw.shape
    for m in range(modules):
        for band in range(0, size, _BAND):
            for i in range(frames):
                c = cells[i]
                for a in range(band, min(band + _BAND, size), _TILE):
                    b = min(a + _TILE, size)
                    signal, level, to = raw[i, m, 0, a:b], raw[i, m, 1, a:b], out[i, m, a:b]
                    for stage in range(STAGES):
                        o = _constants_at(offset, stage, c, m, a, b)
                        g = _constants_at(gain, stage, c, m, a, b)
                        limit = _constants_at(limits, max(stage - 1, 0), c, m, a, b)
                        if stage:
                            _later_stage(signal, level, o, g, limit, to)
                        elif not _first_stage(signal, level, o, g, limit, to):
                            break


@tm.jit
def _coded_stage(
    words: Any, coded: Any, form: Any, code: Any, first: Any, offset: Any, gain: Any, out: Any
) -> Any:
    """Correct the pixels that have this code, and tell whether there are others."""
    value_bits, code_bits, zero = form[0], form[1], np.float32(form[2])
    others = False
    for p in range(len(out)):
        x = np.float32(np.int32(np.uint32(words[p]) & value_bits))
        value = ((x if x != 0 else zero) - offset[p]) / gain[p]
        before = np.float32(np.nan) if first else out[p]
        mine = np.uint32(np.uint32(coded[p]) & code_bits) == code
        out[p] = value if mine else before
        others |= not mine
    return others


@tm.jit
def _by_code(
    raw: Any, coded: Any, form: Any, codes: Any, cells: Any, offset: Any, gain: Any, out: Any
) -> None:
    frames, modules, _, size = raw.shape
    for m in range(modules):
        for band in range(0, size, _BAND):
            for i in range(frames):
                for a in range(band, min(band + _BAND, size), _TILE):
                    b = min(a + _TILE, size)
                    words, told, to = raw[i, m, 0, a:b], coded[i, m, 0, a:b], out[i, m, a:b]
                    for stage in range(len(codes)):
                        o = _constants_at(offset, stage, cells[i], m, a, b)
                        g = _constants_at(gain, stage, cells[i], m, a, b)
                        if not _coded_stage(words, told, form, codes[stage], stage == 0, o, g, to):
                            break


@tm.jit
def _one_stage(raw: Any, like: Any, cells: Any, offset: Any, gain: Any, out: Any) -> None:
    """The arithmetic is in the type of `like`."""
    frames, modules, _, size = raw.shape
    for m in range(modules):
        for i in range(frames):
            signal, to = raw[i, m, 0], out[i, m]
            o = _constants_at(offset, 0, cells[i], m, 0, size)
            g = _constants_at(gain, 0, cells[i], m, 0, size)
            for p in range(size):
                to[p] = (like.dtype.type(signal[p]) - o[p]) / g[p]


@fingerprinted(
    "Correct",
    "cells constants decided gain has_own_bits layout limits needs offset pixels planes size "
    "stage sweep units",
)
class Correct(PixelStep):
    """Replaces raw frames by float32 ``(value - offset) / gain`` for each pixel's stage and cell.

    Bad pixels, and those in a stage without constants, become NaN. Constants that do not fit the
    data's shape, modules or cells are refused when the step is added.

    Parameters
    ----------
    constants
        `Constants`, which may hold more modules and cells than the data.
    stage
        The stage that the detector was held in. What the data says of its stage is then ignored.
    field, mask, mask_bits
        As for `LitPixels`. `mask_bits` also chooses among the bits of the constants' mask.

    Examples
    --------
    >>> constants = kernels.Constants([[[100, 200, 300]]], gain=10, mask=[[[0, 0, 1]]])
    >>> raw = tm.trains(np.array([[110, 250, 300]], np.uint16))
    >>> next(iter(raw.apply_frames(kernels.Correct(constants))))[2]
    array([ 1.,  5., nan], dtype=float32)
    """

    def __init__(self, constants: Constants, *, stage: int | None = None, **masks: Any) -> None:
        super().__init__(**masks)
        if not isinstance(constants, Constants):
            raise TypeError("Correct takes kernels.Constants(...) or Constants.load(path).")
        stages, self.layout = len(constants.offset), constants.layout
        self.decided = self.layout.gain if stage is None else "none"
        if stage is not None and stage not in range(stages):
            raise ValueError(f"The constants have the stages {[*range(stages)]}, not {stage}.")
        if self.decided == "plane" and constants.thresholds is None:
            raise ValueError(
                "Without thresholds the gain stage of an AGIPD pixel cannot be told. Take darks "
                "in all three stages, or pass stage=0 if no pixel leaves the first."
            )
        if stage is None and stages > 1:
            if self.decided == "none":
                raise ValueError(f"The constants have {stages} stages. Give them a layout=.")
            if constants.gain is None:
                raise ValueError(
                    "The stages have different gains, which darks cannot measure. Add them with "
                    "constants.replace(gain=...), or pass stage=0 if no pixel leaves the first."
                )
        self.constants: Constants | None = constants
        self.has_own_bits = constants.mask is not None
        self.stage = stage
        self.cells = constants.cells
        self.units = "ADU" if constants.gain is None else constants.units
        self.sweep = None if self.cells is None else "cellId"
        self.needs = ("cellId",) * (self.cells is not None) + ("gain",) * (self.decided == "field")

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        constants, self.constants = self.constants, None  # Workers need the tables alone.
        assert constants is not None
        self.planes = planes(self.layout, field)
        if self.planes == 1 and constants.offset.shape[2:] == field.shape:
            self.planes = 0
        self.pixels = without_planes(field) if self.planes else field
        if self.layout.value_bits is None and field.dtype.itemsize > 2 and self._coded:
            raise tm.DataError(f"For raw words of type {field.dtype}, state the value_bits.")
        places = _module_places(constants, self.pixels)
        if self.cells is not None and (cells := stored("cellId")) is not None:
            self._cell_places(cells)
        stages = slice(None) if self.stage is None else slice(self.stage, self.stage + 1)
        # The planes of each module lie side by side, so the loops take a module at a time.
        self.size = math.prod(self.pixels.shape[-2:])
        frame = constants.offset.shape[2:]
        frame = frame if places is None else (len(places), *frame[1:])

        def table(values: Array, stages: slice = stages) -> Array:
            """As (stage, cell, module, pixel)."""
            values = values if len(values) == 1 else values[stages]
            if places is not None and values.shape[2] > 1:
                values = values[:, :, places]
            if values.shape[2:] != frame:
                values = np.broadcast_to(values, values.shape[:2] + frame)
            return np.require(values, requirements=["C", "W"]).reshape(
                *values.shape[:2], -1, self.size
            )

        ones = np.ones([1] * constants.offset.ndim, np.float32)
        self.gain = table(ones if constants.gain is None else constants.gain)
        self.offset = table(constants.offset)
        bits = np.uint32(ALL_BITS if self.mask_bits is None else int(self.mask_bits) & ALL_BITS)
        bad = [(self.gain == 0) | ~np.isfinite(self.gain)]
        if constants.mask is not None:
            bad.append(table(constants.mask) & bits != 0)
        if self.decided == "plane":
            assert constants.thresholds is not None
            self.limits = table(constants.thresholds, slice(None))
            bad.append(~(self.limits[0] <= self.limits[1]))
        if any(flags.any() for flags in bad):
            # Folding all that is bad into the offsets spares the loops a test.
            self.offset = self.offset.copy()
            for flags in bad:
                np.copyto(self.offset, np.nan, where=flags)
        if self.decided == "plane" and (dead := np.isnan(self.offset).all(axis=0)).any():
            # The level of a pixel that is bad in every stage must not send its tile the long way.
            self.limits = np.where(dead, np.float32(np.inf), self.limits)

    @property
    def _coded(self) -> bool:
        return self.decided in ("field", "bits") or self.layout.decodes

    def _cell_places(self, cells: Array) -> Array:
        assert self.cells is not None
        if cells.size != len(cells):
            raise tm.DataError(f"cellId must have one value a frame, not {cells.shape[1:]}.")
        if np.ma.is_masked(cells):
            raise tm.DataError("Some frames have no cellId, so their constants are unknown.")
        cells = np.asarray(cells).reshape(-1)
        order = self.cells.argsort()
        places: Array = order.take(self.cells.searchsorted(cells, sorter=order), mode="clip")
        if (unknown := self.cells[places] != cells).any():
            raise tm.DataError(
                f"The data has the cells {_listed(cells)}, but the constants have "
                f"{_listed(self.cells)} and lack {_listed(cells[unknown])}. Take darks with the "
                "same cells, or leave those frames out with frames()."
            )
        return places

    def __call__(
        self,
        data: Array,
        cellId: Array | None = None,
        gain: Array | None = None,
        mask: Array | None = None,
    ) -> Array:
        signal = data[..., 0, :, :] if getattr(self, "planes", 0) else data
        if mask is not None and mask.shape == data.shape != signal.shape:
            mask = mask[..., 0, :, :]
        if gain is not None and np.ma.isMaskedArray(gain):
            gain = np.ma.filled(gain.astype(np.uint32), _NO_CODE)
        flags, bits = self.flags(signal, mask)
        cells = np.zeros(len(data), np.int64) if cellId is None else self._cell_places(cellId)
        modules = self.offset.shape[2]
        raw = flat(data).reshape(len(data), modules, max(self.planes, 1), self.size)
        out = tm.scratch((len(data), modules, self.size), np.float32)
        if self.decided == "plane":
            _by_level(raw, cells, self.offset, self.gain, self.limits, out)
        elif self._coded:
            if gain is not None and gain.shape != data.shape:
                raise tm.DataError(
                    f"The field gain has shape {gain.shape[1:]}, but the data {data.shape[1:]}."
                )
            coded = raw if gain is None else flat(gain).reshape(raw.shape)
            _by_code(raw, coded, *self._form(), cells, self.offset, self.gain, out)
        else:
            _one_stage(raw, np.empty(0, floating(raw.dtype)), cells, self.offset, self.gain, out)
        if len(flags) or not len(data):
            rows = flat(out)
            blank(rows, flags, bits, rows)
        return out.reshape(signal.shape)

    def _form(self) -> tuple[Array, Array]:
        """The bits of the value and of the code, the meaning of 0, and each stage's code."""
        layout = self.layout
        lowest, count = layout.gain_bits if self.decided == "bits" else (0, 32)
        code_bits, codes = ((1 << count) - 1) << lowest, layout.codes[: len(self.offset)]
        if self.decided == "none":
            code_bits, codes = 0, (0,)
        form = [(1 << (layout.value_bits or 32)) - 1, code_bits, layout.zero]
        return np.array(form, np.uint32), np.array(codes, np.uint32) << np.uint32(lowest)

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return Cleaned.of(self.pixels, dtype=field.dtype, units=self.units)


def _module_places(constants: Constants, pixels: tm.Field) -> list[int] | None:
    """Where the data's modules are in the constants, unless they are the same."""
    shape, own, theirs = constants.offset.shape[2:], constants.modules, pixels.modules
    if own is not None and theirs is not None:
        if set(theirs) <= set(own) and shape[1:] == pixels.shape[1:]:
            return None if own == theirs else [own.index(number) for number in theirs]
    elif shape == pixels.shape or (1, *shape) == pixels.shape or shape == (1, *pixels.shape):
        return None
    modules = "" if own is None else f" with the modules {list(own)}"
    raise tm.DataError(
        f"The constants have frames of shape {shape}{modules}, but the data has {shown(pixels)}. "
        "Use the constants of these modules, and the same roi() for darks and data."
    )


def _listed(cells: Array) -> str:
    """Runs of numbers, such as ``0-3, 8``."""
    values = np.unique(cells)
    runs = np.split(values, (np.diff(values) != 1).nonzero()[0] + 1)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:12]]
    return ", ".join(parts + ["..."] * (len(runs) > 12))
