"""Photons of a detector whose pixels share a photon's charge."""

from __future__ import annotations

import dataclasses
import heapq
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.events.bad_pixels import packed
from ...functors.events.call import Found
from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name, Region, Stored, finite, spread
from ..units import refuse_raw
from .images import module_numbers
from .sparse import ListingStep

MOST_PHOTONS = 1 << 22  # In one module of one frame.

_NEIGHBOURS = ((-1, 0), (0, -1), (0, 1), (1, 0))
_MEMBER, _TAKEN = 1, 2  # The states of a pixel, other than 0.


@suggests_options()
def droplets(
    source: object,
    adu_per_photon: float,
    threshold: ArrayLike | None = None,
    *,
    rim_threshold: ArrayLike | None = None,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
) -> tm.Functor:
    """Events, one for each photon in the droplets of pixels that share their charge.

    Their fields are the ``module`` number, and ``ss`` and ``fs`` as indices with fractions into
    that module's image in `source`. A droplet has its sum over `adu_per_photon` in photons,
    rounded. One module may have 2**22 photons in a frame, and more are an error.

    Parameters
    ----------
    source
        Corrected frames, or anything that `tm.trains` takes.
    adu_per_photon
        The signal of one photon, in the units of the data.
    threshold
        Pixels that reach it join a droplet, through their four neighbours. It is a number, or an
        array for a frame or one module. Five times the noise is usual, and the default is a fifth
        of a photon.
    rim_threshold
        Their neighbours join too if they reach this. By default it is half of `threshold`.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits of the ``mask`` field that make a pixel bad: by default all, and 0 to leave the
        field unread. After `Mask`, `Correct`, `CommonMode` or `Photons` the default is 0.

    Examples
    --------
    >>> frames = np.array([[[0, 40, 40, 0], [0, 10, 10, 0.0]]])
    >>> photons = next(iter(kernels.droplets(frames, 100)))[2]
    >>> photons["ss"], photons["fs"]
    (array([0.2], dtype=float32), array([1.5], dtype=float32))
    """
    step = _Droplets(adu_per_photon, threshold, rim_threshold, mask=mask, mask_bits=mask_bits)
    return tm.trains(source).events(step, field=field)


class _Thresholds(NamedTuple):
    """Those of each pixel of a region, as (image, ss, fs), and each image's module number."""

    core: Array
    rim: Array
    numbers: Array


@tm.jit
def _add_rims(image: Array, rim: Array, cores: Array, state: Array) -> None:
    height, width = image.shape
    for core in cores:
        for down, right in _NEIGHBOURS:
            y, x = core // width + down, core % width + right
            if 0 <= y < height and 0 <= x < width and rim[y, x] <= image[y, x] < np.inf:
                state[y, x] = _MEMBER


@tm.jit
def _grow(start: int, state: Array, droplet: Array) -> int:
    """List the (ss, fs) of all members that are connected to one, and give their number."""
    height, width = state.shape
    droplet[0, 0], droplet[0, 1] = divmod(start, width)
    state[droplet[0, 0], droplet[0, 1]] = _TAKEN
    size, done = 1, 0
    while done < size:
        for down, right in _NEIGHBOURS:
            y, x = droplet[done, 0] + down, droplet[done, 1] + right
            if 0 <= y < height and 0 <= x < width and state[y, x] == _MEMBER:
                state[y, x] = _TAKEN
                droplet[size, 0], droplet[size, 1] = y, x
                size += 1
        done += 1
    return size


@tm.jit
def _place_several(image: Array, adu: float, droplet: Array, rest: Array, places: Array) -> None:
    """Fill `places` with the (ss, fs) of a droplet's photons.

    Each pixel gets its whole photons. Each further one goes to the largest remainder, and takes
    what it lacks from the largest neighbour. `rest` is 0 before and after, and has a rim of zeros.
    """
    placed = 0
    largest = [(0.0, 0, 0)]  # A heap of (-remainder, ss, fs). numba learns its type from this.
    largest.clear()
    for k in range(len(droplet)):
        y, x = droplet[k, 0], droplet[k, 1]
        whole, rest[y + 1, x + 1] = divmod(np.float64(image[y, x]) / adu, 1.0)
        heapq.heappush(largest, (-rest[y + 1, x + 1], y, x))
        for _ in range(min(int(whole), len(places) - placed)):
            places[placed, 0], places[placed, 1] = y, x
            placed += 1

    while placed < len(places):
        listed, y, x = heapq.heappop(largest)
        remainder = rest[y + 1, x + 1]
        if -listed != remainder:  # It has given to a neighbour since.
            heapq.heappush(largest, (-remainder, y, x))
            continue
        most, dy, dx = 0.0, 0, 0
        for down, right in _NEIGHBOURS:
            if rest[y + 1 + down, x + 1 + right] > most:
                most, dy, dx = rest[y + 1 + down, x + 1 + right], down, right
        lack = 1 - remainder
        places[placed, 0], places[placed, 1] = y + dy * lack, x + dx * lack
        placed += 1
        rest[y + 1 + dy, x + 1 + dx] = max(most - lack, 0.0)
        rest[y + 1, x + 1] = 0.0

    for k in range(len(droplet)):
        rest[droplet[k, 0] + 1, droplet[k, 1] + 1] = 0.0


@tm.jit
def _photons_of(
    image: Array, rim: Array, adu: float, state: Array, cores: Array, rest: Array
) -> tuple[Array, float]:
    """The (ss, fs) of an image's photons, and their number. Beyond the limit they are not listed.

    `state` is 1 in the pixels that reach the threshold, and `cores` lists their flat indices.
    """
    _add_rims(image, rim, cores, state)
    width = image.shape[1]
    members = np.empty((min(5 * len(cores), image.size), 2), np.int64)
    ends, counts = np.zeros(len(cores) + 1, np.int64), np.zeros(len(cores))
    centres = np.empty((len(cores), 2))
    found = 0
    for core in cores:
        if state[core // width, core % width] != _MEMBER:
            continue
        ends[found + 1] = ends[found] + _grow(core, state, members[ends[found] :])
        total = ss = fs = 0.0
        for k in range(ends[found], ends[found + 1]):
            y, x = members[k, 0], members[k, 1]
            value = np.float64(image[y, x])
            total, ss, fs = total + value, ss + value * y, fs + value * x
        counts[found] = np.floor(total / adu + 0.5)
        centres[found, 0], centres[found, 1] = ss / total, fs / total
        found += 1

    photons = counts.sum()
    if photons > MOST_PHOTONS:
        return np.empty((0, 2), np.float32), photons
    places, placed = np.empty((int(photons), 2), np.float32), 0
    for k in range(found):
        count = int(counts[k])
        if count == 1:
            places[placed, 0], places[placed, 1] = centres[k, 0], centres[k, 1]
        elif count > 1:
            droplet = members[ends[k] : ends[k + 1]]
            _place_several(image, adu, droplet, rest, places[placed : placed + count])
        placed += count
    return places, photons


class _Droplets(ListingStep[Array, _Thresholds]):
    """No droplet reaches into another module."""

    acts_on = "module"

    def __init__(
        self,
        adu_per_photon: float,
        threshold: ArrayLike | None,
        rim_threshold: ArrayLike | None,
        *,
        mask: ArrayLike | None,
        mask_bits: int | None,
    ) -> None:
        super().__init__(mask=mask, mask_bits=mask_bits)
        if not finite(adu_per_photon, "adu_per_photon") > 0:
            raise ValueError(f"adu_per_photon must be positive, not {adu_per_photon}.")
        self.adu_per_photon = float(adu_per_photon)
        core = np.asarray(adu_per_photon / 5 if threshold is None else threshold, float)
        rim = np.asarray(core / 2 if rim_threshold is None else rim_threshold, float)
        self.thresholds = core, rim

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        refuse_raw(field, "droplets()")
        return super().bind(field, stored)

    def prepare(self, field: tm.Field, stored: Stored) -> Array:
        numbers = module_numbers(field, "droplets()")
        core, rim = self._by_pixel(field)
        # NaN passes, as the noise of a bad pixel often is. Such a pixel joins no droplet.
        wrong = ((core <= 0) | (rim < 0) | (rim > core)) & ~self.fixed(field)
        if wrong.any() or np.isnan(core).all() or np.isnan(rim).all():
            at = np.unravel_index(wrong.argmax(), field.shape)
            raise ValueError(
                "threshold must be positive and rim_threshold from 0 to threshold, not "
                f"{core[at]:g} and {rim[at]:g}. Put a pixel without noise in mask=."
            )
        return numbers

    def _by_pixel(self, field: tm.Field) -> list[Array]:
        return [
            spread(each, field, "A threshold") if each.ndim else np.broadcast_to(each, field.shape)
            for each in self.thresholds
        ]

    def tables_for(self, region: Region, stored: Stored) -> _Thresholds:
        numbers = self.binding.prepared
        if len(region) > 2:
            numbers = numbers[region[0]]
        shape = (len(numbers), *self.pixels.shape[-2:])
        core, rim = (
            each[region].astype(np.float32, order="C").reshape(shape)
            for each in self._by_pixel(self.pixels)
        )
        return _Thresholds(core, rim, numbers)

    def __call__(self, data: Array, mask: Array | None = None) -> Found:
        core, _, numbers = self._part.tables
        frames = self.cleaned(data, mask).astype(np.float32, copy=False)
        bad = packed(np.isnan(frames))
        frames = frames.reshape(len(data), *core.shape)
        rest = np.zeros((core.shape[1] + 2, core.shape[2] + 2))
        if not len(data):  # The call on no rows compiles the loops, before the workers start.
            self._places(np.zeros_like(core[0]), 0, rest)
        images = np.ndindex(frames.shape[:2])
        found = [self._places(frames[frame, image], image, rest) for frame, image in images]
        ss, fs = np.concatenate([np.empty((0, 2), np.float32), *found]).T.copy()
        owners = np.arange(len(found), dtype=np.int32).repeat([len(each) for each in found] or 0)
        frame, image = np.divmod(owners, len(numbers))
        fields: dict[Name, Array] = {"module": numbers[image], "ss": ss, "fs": fs}
        return Found(fields, np.bincount(frame, minlength=len(data)), bad)

    def _places(self, values: Array, image: int, rest: Array) -> Array:
        core, rim, numbers = self._part.tables
        reached = (values >= core[image]) & (values < np.inf)
        cores, state = np.flatnonzero(reached), reached.view(np.uint8)
        places, photons = _photons_of(values, rim[image], self.adu_per_photon, state, cores, rest)
        if photons > MOST_PHOTONS:
            raise tm.DataError(
                f"Module {numbers[image]} has {photons:.3g} photons in one frame, and droplets() "
                f"lists up to {MOST_PHOTONS:,}. Mask the direct beam, and check that "
                f"adu_per_photon={self.adu_per_photon:g} is in the units of the data."
            )
        return np.asarray(places)

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return dataclasses.replace(field, units="pixels") if name in ("ss", "fs") else field

    def __repr__(self) -> str:
        return f"droplets({self.adu_per_photon})"
