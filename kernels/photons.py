"""Masks, common mode and photon counting: steps that replace the frames, and photon lists."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import numpy as np

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .analysis import beside, resolve
from .pixels import Array, Cleaned, Name, PixelStep, Stored, finite, shown


@fingerprinted("Mask")
class Mask(PixelStep):
    """Replaces the frames by floats with NaN in the bad pixels, which reducers then leave out.

    Parameters
    ----------
    mask_bits, field, mask
        As for `LitPixels`.

    Examples
    --------
    >>> bits = np.array([[0, 1, kernels.BadPixel.NON_STANDARD_SIZE]], np.uint32)
    >>> source = tm.trains({"data": np.ones((1, 3)), "mask": bits})
    >>> masked = source.apply_frames(kernels.Mask(~kernels.BadPixel.NON_STANDARD_SIZE))
    >>> next(iter(masked))[2]["data"]
    array([ 1., nan,  1.])
    """

    def __init__(self, mask_bits: int | None = None, **masks: Any) -> None:
        super().__init__(mask_bits=mask_bits, **masks)

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        bound = super().bind(field, stored)
        if type(self) is Mask and self.mask is None and "mask" in bound.wants:
            bound.needs = ("mask",)  # Without it, this step would do nothing and not say so.
        return bound

    def __call__(self, data: Array, mask: Array | None = None) -> Array:
        rows = self.cleaned(data, mask)
        self.change(rows)
        return rows.reshape(data.shape)

    def change(self, rows: Array) -> None:
        """What a subclass does to the masked copy, in place."""

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return Cleaned.of(self.pixels, dtype=field.dtype)


@tm.jit
def _at_most(keys: Any, limit: Any) -> Any:
    count = np.int32(0)
    for p in range(len(keys)):
        count = np.int32(count + (keys[p] <= limit))
    return count


@tm.jit
def _median(values: Any, keys: Any, top: Any) -> Any:
    """`keys` is `values` seen as integers, and `top` the largest. Both are overwritten.

    Bisecting the keys has no branch that depends on a pixel, so it runs on whole vectors.
    """
    count = 0
    for p in range(len(keys)):
        x, key = values[p], keys[p]
        count += x == x
        keys[p] = (key ^ top if key < 0 else key) if x == x else top
    if not count:
        return np.nan
    narrow = np.empty(1, keys.dtype)
    low, high = -np.int64(top) - 1, np.int64(top)
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        narrow[0] = middle
        if _at_most(keys, narrow[0]) > (count - 1) // 2:
            high = middle
        else:
            low = middle + 1
    narrow[0] = low
    lower = upper = narrow[0]
    if _at_most(keys, lower) <= count // 2:
        upper = top
        for p in range(len(keys)):
            upper = min(upper, keys[p] if keys[p] > lower else top)
    keys[0] = lower ^ top if lower < 0 else lower
    first = np.float64(values[0])
    keys[0] = upper ^ top if upper < 0 else upper
    return (first + values[0]) / 2


@tm.jit
def _subtract_medians(
    images: Any, height: Any, width: Any, limit: Any, values: Any, keys: Any, top: Any
) -> None:
    for image in images:
        for y in range(0, image.shape[0], height):
            for x in range(0, image.shape[1], width):
                for line in range(height):
                    own, to = image[y + line, x : x + width], values[line * width :]
                    for p in range(width):
                        to[p] = own[p]
                values[0] = _median(values, keys, top)
                shift = values[0]
                if abs(shift) <= limit:
                    for line in range(height):
                        own = image[y + line, x : x + width]
                        for p in range(width):
                            own[p] -= shift


@fingerprinted("CommonMode", "block limit")
class CommonMode(Mask):
    """Subtracts from each ASIC the median of its good pixels. Bad pixels become NaN.

    Parameters
    ----------
    block
        The shape of an ASIC, or of any block that drifts as one, such as ``(1, 64)``.
    limit
        A median further from zero than this is taken for light, and stays. The default is half a
        photon for data in photons. None always subtracts.
    field, mask, mask_bits
        As for `LitPixels`.

    Examples
    --------
    >>> frames = np.array([[[0.25, 0.25, 1.25, 2, 2, 2]]])
    >>> next(iter(tm.trains(frames).apply_frames(kernels.CommonMode((1, 3)))))[2]
    array([[0., 0., 1., 2., 2., 2.]])
    """

    def __init__(
        self, block: tuple[int, int] = (64, 64), limit: float | None = 0.5, **masks: Any
    ) -> None:
        super().__init__(**masks)
        if np.shape(block) != (2,) or not all(n == int(n) > 0 for n in block):
            raise ValueError(f"block must be two positive integers, not {block!r}.")
        if limit is not None and not limit >= 0:
            raise ValueError(f"limit must be 0 or more, or None, not {limit}.")
        self.block = int(block[0]), int(block[1])
        self.limit = np.inf if limit is None else float(limit)

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        if len(field.shape) < 2 or np.remainder(field.shape[-2:], self.block).any():
            raise tm.DataError(f"Blocks of {self.block} do not tile {shown(field)}.")

    def change(self, rows: Array) -> None:
        values = np.empty(self.block[0] * self.block[1], rows.dtype)
        keys = values.view(f"i{values.itemsize}")
        top = keys.dtype.type(np.iinfo(keys.dtype).max)
        images = rows.reshape(-1, *self.pixels.shape[-2:])
        _subtract_medians(images, *self.block, self.limit, values, keys, top)


@tm.jit
def _round_to_photons(values: Any, adu: Any, shift: Any, zero: Any) -> None:
    for p in range(len(values)):
        count = np.floor(values[p] / adu + shift)
        values[p] = zero if count < zero else count


@fingerprinted("Photons", "adu_per_photon rounding")
class Photons(Mask):
    """Replaces the frames by whole photons, none below 0. They are floats, with NaN where bad.

    Parameters
    ----------
    adu_per_photon
        The signal of one photon.
    rounding
        The part of a photon from which a signal is rounded up.
    field, mask, mask_bits
        As for `LitPixels`.

    Examples
    --------
    >>> next(iter(tm.trains(np.array([[-9, 4, 6, 26.0]])).apply_frames(kernels.Photons(10))))[2]
    array([0., 0., 1., 3.])
    """

    def __init__(self, adu_per_photon: float = 1.0, rounding: float = 0.5, **masks: Any) -> None:
        super().__init__(**masks)
        if not (finite(adu_per_photon, "adu_per_photon") > 0 and 0 < rounding <= 1):
            raise ValueError(
                "adu_per_photon must be positive, and rounding above 0 and at most 1, not "
                f"{adu_per_photon} and {rounding}."
            )
        self.adu_per_photon = adu_per_photon
        self.rounding = rounding

    def change(self, rows: Array) -> None:
        numbers = np.array([self.adu_per_photon, 1 - self.rounding, 0], rows.dtype)
        _round_to_photons(rows.reshape(-1), *numbers)

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return Cleaned.of(self.pixels, dtype=field.dtype, units="photons")


@fingerprinted("Listing", "name pulses size")
@dataclasses.dataclass(frozen=True)
class _Listing:
    name: Name
    pulses: Name | None
    size: int

    def __call__(self, index: int, train_id: Any, data: Any) -> dict[str, tm.Rows] | None:
        counts = _entry(data, self.name)
        if counts is None:
            return None
        counts = counts.reshape(-1)
        lit = np.flatnonzero(counts > 0)
        photons = counts[lit]
        if len(lit) and not photons.max() < 2.0**31:
            raise tm.DataError(f"Train {train_id} has {photons.max()} photons in one pixel.")
        frame, pixel = np.divmod(lit, self.size)
        found = {
            "image": frame.astype(np.int32),
            "pixel": pixel,
            "photons": photons.astype(np.int32),
        }
        if self.pulses is not None:
            pulses = _entry(data, self.pulses)
            found["pulse"] = (
                np.full(len(lit), -1)
                if pulses is None
                else np.ravel(pulses)[frame].astype(np.int64)
            )
        return {name: tm.Rows(values) for name, values in found.items()}


def _entry(data: Any, name: Name) -> Any:
    if not isinstance(data, dict):
        return data
    return data.get(name) if isinstance(name, str) else data.get(name[0], {}).get(name[1])


def photon_list(
    source: Any,
    adu_per_photon: float = 1.0,
    rounding: float = 0.5,
    *,
    field: Name | None = None,
    **masks: Any,
) -> tm.Functor:
    """A source with one row for each pixel that has photons. The parameters are those of `Photons`.

    Its fields are ``image``, the place among the train's frames in `source`; ``pixel``, a flat
    index into a frame; ``photons``; and ``pulse`` if the frames have a ``pulseId``. Keep them with
    `tm.Collect` or `tm.Write`.

    Examples
    --------
    >>> frames = tm.trains(np.array([[0, 2.1, 0], [0.9, 0, 0]]), rows_per_train=2)
    >>> events = next(iter(kernels.photon_list(frames)))[2]
    >>> [events[name].tolist() for name in ("image", "pixel", "photons")]
    [[0, 1], [1, 0], [2, 1]]
    """
    frames = tm.trains(source)
    name, pixels = resolve(frames, field)
    pulses = beside(frames, name, "pulseId")
    counted = frames.apply_frames(Photons(adu_per_photon, rounding, **masks), field=name)
    counted = counted.select(name) if pulses is None else counted.select(name, pulses)
    listed = counted.apply(_Listing(name, pulses, pixels.size))
    return listed.select("image", "pixel", "photons", *["pulse"] * (pulses is not None))
