"""How `Correct` is to tell a pixel's value and gain stage, from the constants and the data."""

from __future__ import annotations

import numpy as np

import trainmap as tm

from ..constants.constants import Constants
from ..constants.layout import STAGES, Layout, layout_of_detector
from ..pixels import Array, floating, loop_dtype
from . import fitting
from .gain_loops import Coding, Decoding, GainRules


def gain_rules(
    layout: Layout,
    stage_from: str,
    dtype: np.dtype[np.generic],
    constants: Constants,
    stage: int | None,
    bad_bits: int,
) -> GainRules:
    """The rules for raw words of a type. `stage` is the one that the detector was held in."""
    decoding = coding = None
    if stage_from in ("field", "bits"):
        lowest, count = layout.gain_bits if stage_from == "bits" else (0, 32)
        codes = [int(code) << int(lowest) for code in layout.codes]
        codes += [-1] * (STAGES - len(codes))
        coding = Coding(np.uint32(((1 << count) - 1) << lowest), tuple(codes))
    if coding is not None or layout.decodes:
        if layout.value_bits is None and dtype.itemsize > 2:
            raise tm.DataError(f"For raw words of type {dtype}, state the value_bits.")
        value_bits = (1 << (layout.value_bits or 32)) - 1
        decoding = Decoding(np.uint32(value_bits), np.float32(layout.zero))

    # Plain numbers may be wider than float32, and keep their precision until they are stored.
    is_plain = decoding is None and stage_from != "plane"
    like = np.empty(0, floating(loop_dtype(dtype)) if is_plain else np.float32)
    has_constants = np.zeros(STAGES + 1, bool)
    used = slice(None) if stage is None else slice(stage, stage + 1)
    has_constants[: len(constants.offset)][used] = fitting.measured_stages(constants.offset[used])
    if constants.mask is None:
        bad_bits = 0  # Then the loops read no mask.
    return GainRules(decoding, coding, like, np.uint32(bad_bits), has_constants)


def fields_needed(cells: Array | None, stage_from: str) -> tuple[str, ...]:
    needs: tuple[str, ...] = ()
    if cells is not None:
        needs += ("cellId",)
    if stage_from == "field":  # JUNGFRAU stores each pixel's stage beside its value.
        needs += ("gain",)
    if stage_from == "frame":  # LPD in parallel gain records each pulse once in every stage.
        needs += ("gainStage",)
    return needs


def check_thresholds(constants: Constants, stage_from: str) -> None:
    if stage_from == "plane" and constants.thresholds is None:
        raise ValueError(
            "Without thresholds the gain stage of an AGIPD pixel cannot be told. Take darks "
            "in all three stages, or pass stage=0 if no pixel leaves the first."
        )


def layout_for(constants: Constants, field: tm.Field, stage: int | None) -> Layout:
    """The layout that the constants state, or else that of the detector's raw data."""
    layout = None if constants.states_layout else layout_of_detector(field)
    if layout is None:
        return constants.layout
    if layout.gain == "plane" and constants.offset.shape[2:] == field.shape:
        return constants.layout  # The constants treat both planes as pixels.
    if layout.gain == "field" and (stage is not None or field.modules is None):
        return constants.layout  # The codes are not wanted, or a bare key has none beside it.
    return layout
