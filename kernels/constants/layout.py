"""How a detector's raw data holds its value and its gain stage."""

from __future__ import annotations

import dataclasses

import numpy as np

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import Array, shown

STAGES = 3
# The `tm.Field.detector` of an LPD that records each pulse once in every stage.
PARALLEL_GAIN = "lpd-parallel"


@suggests_options()
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where raw data keeps each pixel's value and gain stage.

    The names ``"agipd"``, ``"jungfrau"``, ``"jungfrau-packed"``, ``"lpd"``, ``"dssc"`` and
    ``"plain"`` stand for the known layouts. State any other from the detector's manual.

    Parameters
    ----------
    gain
        Where the stage is: ``"plane"`` (a second plane with an analogue level), ``"field"`` (a code
        in the field ``gain``), ``"bits"`` (a code in the same word) or ``"none"``.
    value_bits
        How many of the word's low bits are the value, if not all.
    gain_bits
        For ``"bits"``: the code's lowest bit, and its number of bits.
    codes
        The code of each stage, for up to three. A pixel with another code becomes NaN.
    zero
        The value that a raw 0 stands for.

    Examples
    --------
    >>> layout = kernels.Layout("bits", value_bits=12, gain_bits=(12, 2), codes=(0, 1))
    >>> constants = kernels.Constants(np.zeros((2, 1, 2)), gain=[10, 1], layout=layout)
    >>> raw = tm.trains(np.array([[50, 4096 + 50]], np.uint16))
    >>> next(iter(raw.apply_frames(kernels.Correct(constants))))[2]
    array([ 5., 50.], dtype=float32)
    """

    gain: str = "none"
    value_bits: int | None = None
    gain_bits: tuple[int, int] = (0, 0)
    codes: tuple[int, ...] = (0, 1, 2)
    zero: int = 0

    def __post_init__(self) -> None:
        if self.gain not in ("plane", "field", "bits", "none"):
            raise ValueError(f"gain must be 'plane', 'field', 'bits' or 'none', not {self.gain!r}.")
        if self.value_bits is not None and not 0 < self.value_bits <= 24:
            raise ValueError(f"value_bits must be from 1 to 24, not {self.value_bits}.")
        if self.gain == "plane" and self.decodes:
            raise ValueError("With the stage in a plane, the value is the whole word.")
        lowest, count = self.gain_bits
        if self.gain == "bits" and not (self.value_bits or 32) <= lowest < lowest + count <= 32:
            raise ValueError(
                "gain='bits' needs value_bits=, and gain_bits=(lowest, count) above those, not "
                f"{self.value_bits} and {self.gain_bits}."
            )
        most = 1 << (count if self.gain == "bits" else 31)
        are_different = len(set(self.codes)) == len(self.codes)
        fit = all(0 <= code < most for code in self.codes)
        if not (0 < len(self.codes) <= STAGES and are_different and fit):
            raise ValueError(f"codes must be 1 to 3 different numbers under {most}: {self.codes}.")

    @property
    def decodes(self) -> bool:
        """Whether the value differs from the stored word."""
        return self.value_bits is not None or self.zero != 0

    @property
    def is_jungfraus(self) -> bool:
        return self in (_KNOWN["jungfrau"], _KNOWN["jungfrau-packed"])


_KNOWN = {
    "agipd": Layout("plane"),
    "jungfrau": Layout("field", codes=(0, 1, 3)),
    "jungfrau-packed": Layout("bits", 14, (14, 2), (0, 1, 3)),
    "lpd": Layout("bits", 12, (12, 2), (0, 1, 2)),
    "dssc": Layout(zero=256),
    "plain": Layout(),
}


def as_layout(layout: Layout | str) -> Layout:
    """The layout that a ``layout=`` argument means."""
    if isinstance(layout, Layout):
        return layout
    if layout not in _KNOWN:
        raise ValueError(f"layout must be a kernels.Layout or one of {list(_KNOWN)}: {layout!r}.")
    return _KNOWN[layout]


def layout_of_detector(field: tm.Field) -> Layout | None:
    """The layout of a known detector's raw words, or None if the field holds something else."""
    model = field.raw or field.detector
    if model is None or field.dtype.char != "H":  # Raw words are uint16.
        return None
    if model == "agipd" and _within_module(field)[-3:-2] != (2,):
        return None  # The signal plane is alone, and is plain numbers.
    return _KNOWN.get("lpd" if model == PARALLEL_GAIN else model)


def _within_module(field: tm.Field) -> tuple[int, ...]:
    return field.shape if field.modules is None else field.shape[1:]


def planes(layout: Layout, field: tm.Field, *, is_held: bool = False) -> int:
    """The length of the axis before the image axes that raw data has, or 0 without one.

    An AGIPD that `is_held` in one stage may have been recorded without its gain plane.
    """
    if field.dtype.kind not in "iu" and (layout.gain != "none" or layout.decodes):
        raise tm.DataError(f"Raw data is made of integers, but this is {field.dtype}.")
    before_image = _within_module(field)[-3:-2]
    if layout.gain == "plane":
        if is_held and before_image in ((), (1,)) and not _had_two_planes(field):
            return len(before_image)
        if before_image != (2,):
            raise tm.DataError(
                "Raw AGIPD data has a signal plane and a gain plane before its two image axes, "
                f"but this has {shown(field)}. Keep both, as roi(np.s_[:, rows, columns]) does. "
                "If no gain plane was recorded, give the stage= that the detector was held in."
            )
        return 2
    return 1 if before_image == (1,) else 0


def _had_two_planes(field: tm.Field) -> bool:
    """Whether ``roi`` has picked one, which may be the gain plane."""
    return any(shape[-3:-2] == (2,) for shape, _ in field.crops or ())


def without_planes(field: tm.Field) -> tm.Field:
    """The description of one plane of raw frames."""
    shape = field.shape[:-3] + field.shape[-2:]
    dims = field.dims and field.dims[:-3] + field.dims[-2:]
    return dataclasses.replace(field, shape=shape, dims=dims)


def values_of(layout: Layout, raw: Array) -> Array:
    """The value in each word."""
    values = raw if layout.value_bits is None else raw & _ones(layout.value_bits, raw)
    if layout.zero:
        wide_enough = np.uint16 if layout.zero < 1 << 16 else np.int64
        values = values + (values == 0).astype(wide_enough) * layout.zero
    return values


def codes_of(layout: Layout, raw: Array) -> Array:
    """The gain code in each word."""
    return raw >> layout.gain_bits[0] & _ones(layout.gain_bits[1], raw)


def _ones(count: int, like: Array) -> int:
    """The lowest `count` bits, as far as the array's type can hold them."""
    return min((1 << count) - 1, int(np.iinfo(like.dtype).max))
