"""Finding out by trials where a user's function puts the pixels of its input.

The function runs on a frame in which chosen pixels are planted. What changes in its images tells
whether bad pixels show there by themselves, and if not, which pixel each value comes from.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..columns.field import Name
from ..columns.masks import gaps_in
from ..runtime.arrays import Array, blank
from .mixed_rows import UnfitFunctionError, muted
from .outputs import Results

# The most that a `Trial` holds beside its rows: images in 64 bits, and the pixels' codes.
TRIAL_BYTES_FOR_A_PIXEL = 128

_SHARE_PLANTED = 1 / 8
_GAP = -1e30  # Stands for NaN where images are compared.
_BRIGHT = 30_000  # Above the usual thresholds, which the frame in hand may not reach.
# For other thresholds, and for tests of a number of photons.
_OTHER_VALUES = (1, 2, 3, -_BRIGHT, 10_000_000)
# A pixel's code has so many bits more than its number, so that chance rarely gives a valid one.
_SPARE_BITS = 6
_SCRAMBLE = 0x9E3779B1  # Odd, and so it can be undone.


@dataclasses.dataclass(frozen=True, eq=False)
class Paths:
    """How the bad pixels of a function's input reach one of its outputs.

    Attributes
    ----------
    kind
        ``"none"`` if nothing is to be added: the output has NaN where it should, or is made of
        many pixels at once, as a profile is. Otherwise the pixels ``"stay"``, ``"move"``, or go to
        places that are ``"unknown"``.
    sources
        If they move, the flat place in the input of each pixel of the output, or -1 for none.
    of_stack
        If the input is a stack of images of the output's shape, that shape. The paths are then
        those of each image, and a pixel is bad if it is in any of them.
    by_frame
        Whether the output is one array for a train, whose first axis runs over the train's frames.
    """

    kind: Literal["none", "stay", "move", "unknown"]
    sources: Array | None = None
    of_stack: tuple[int, ...] = ()
    by_frame: bool = False

    @property
    def keeps_places(self) -> bool:
        return self.kind == "stay" and not self.of_stack

    def agrees_with(self, other: Paths) -> bool:
        if self.sources is None or other.sources is None:
            return self.kind == other.kind
        both = (self.sources >= 0) & (other.sources >= 0)
        return bool((self.sources == other.sources)[both].all())

    def follow(self, flags: Array) -> Array:
        """The flags of the output's pixels, given those of the input's for each row."""
        if self.kind == "unknown" and flags.any():
            raise UnfitFunctionError(
                "Your function moves pixels in a way that their mask cannot follow, so bad values "
                "would count as good. Let them stay NaN: pass floats through apply_frames(), "
                "after kernels.Mask(), and do not replace NaN. To fill them on purpose, use a "
                "tm.Step that describes its output without_mask(). For the values as stored, open "
                "the source with mask_bits=0."
            )
        if self.of_stack:
            images = math.prod(flags.shape[1:]) // math.prod(self.of_stack)
            flags = np.bitwise_or.reduce(flags.reshape(len(flags), images, *self.of_stack), axis=1)
        if self.sources is None:
            return flags
        flat = flags.reshape(len(flags), math.prod(flags.shape[1:]))
        moved: Array = flat.take(self.sources, axis=1)
        moved *= self.sources >= 0
        return moved

    def follow_train(self, flags: Array, rows: int) -> Array:
        """The flags of so many rows that are made of all of a train's frames, given theirs."""
        if self.by_frame and self.sources is not None and len(flags) == len(self.sources):
            places = self.sources.reshape(len(flags), -1)
            moved: Array = np.take_along_axis(flags.reshape(len(flags), -1), places, axis=1)
            moved *= places >= 0
            return moved.reshape(1, *self.sources.shape)
        in_any = self.follow(np.bitwise_or.reduce(flags, keepdims=True))
        return np.broadcast_to(in_any, (rows, *in_any.shape[1:]))


NO_PATHS, IN_PLACE, UNKNOWN = Paths("none"), Paths("stay"), Paths("unknown")


class Trial:
    """Trials of a function on some rows.

    Parameters
    ----------
    function
        It runs the user's function with these fields in place of the real ones.
    rows
        The real rows of the field `main`, and of its mask if the function gets that.
    tells
        Those of the fields by which the function hears of bad pixels. It is empty if some bad
        pixels look to the function like any other.
    """

    def __init__(
        self,
        function: Callable[[Mapping[Name, Array]], Results],
        rows: Mapping[Name, Array],
        main: Name,
        tells: Sequence[Name],
    ) -> None:
        self._function, self._main, self._tells = function, main, tells
        values, gaps = np.asarray(rows[main]), gaps_in(rows[main])
        self._shape = values.shape[1:]
        self._seen = values[0][~gaps[0] & np.isfinite(values[0])]
        self._low = self._seen.min() if self._seen.size else values.dtype.type(0)
        self._clean = {name: np.zeros(each.shape, each.dtype) for name, each in rows.items()}
        self._clean[main] = np.where(gaps, self._low, values)
        self._random = np.random.default_rng(0)
        # Each planted pixel is in one of two halves, which the function gets in turn.
        lots = self._random.random(self._shape, np.float32)
        lots.flat[lots.argmin()] = 0
        self._planted, self._half = lots < _SHARE_PLANTED, lots < _SHARE_PLANTED / 2
        self._known: dict[object, Results] = {}
        self._changed_by: dict[float, set[Name | None]] = {}

    def paths(self, key: Name | None, shape: tuple[int, ...], guess: Paths) -> Paths:
        """The paths to the output `key`, whose rows have this shape.

        The `guess` is tried first, and holds if the output does not change at all.
        """
        if self._tells and all(self._shows_gaps(key, shape, name) for name in self._tells):
            return NO_PATHS
        is_alike = shape == self._shape
        high = self._value_that_shows(key, shape)
        if high is None:  # Nothing speaks of a move.
            return guess
        if guess.kind == "none" and is_alike:
            guess = IN_PLACE
        if guess.kind != "none":
            change = self._change_by_planted(key, shape, high)
            expected = guess.follow(self._planted[None])[0]
            if not (_strong(change, expected) & ~expected).any():
                return guess
        sources = self._sources(key, shape, high)
        if sources is None:
            return self._whether_near(key, high) if is_alike else NO_PATHS
        stay = (sources.ravel() == np.arange(sources.size)) | (sources.ravel() < 0)
        return IN_PLACE if is_alike and stay.all() else Paths("move", sources)

    def for_all_rows(self, key: Name | None, paths: Paths) -> Paths:
        """The paths to the first row, unless the last has others, as when frames are split."""
        if paths.sources is None or paths.of_stack:
            return paths

        def last_rows(changed: Mapping[Name, Array]) -> Results:
            return {name: rows[-1:] for name, rows in self._function(changed).items()}

        last = Trial(last_rows, self._clean, self._main, ())
        return paths if last.paths(key, paths.sources.shape, paths).agrees_with(paths) else UNKNOWN

    def for_whole_train(self, key: Name | None, paths: Paths) -> Paths:
        """The paths to one value for all rows, which may have a part for each, in their order."""
        frames = np.arange(len(self._clean[self._main]))
        if paths.sources is None or paths.of_stack or not 1 < len(frames) == len(paths.sources):
            return paths
        shape, everywhere = paths.sources.shape, np.ones(self._shape, bool)
        high = self._value_that_shows(key, shape)
        if high is None:
            return paths
        plain = self._with(everywhere, self._planted, high)[self._main]
        swapped = self._with(everywhere, ~self._planted, high)[self._main]
        before = _image(self._run({self._main: plain}), key, shape)
        for bit, value in itertools.product(range(int(frames[-1]).bit_length()), (0, 1)):
            chosen = (frames >> bit) & 1 == value
            rows = plain.copy()
            rows[chosen] = swapped[chosen]
            after = _image(self._run({self._main: rows}), key, shape)
            if before is None or after is None:
                return paths
            if ((after != before).reshape(len(frames), -1).any(axis=1) != chosen).any():
                return paths
        return dataclasses.replace(paths, by_frame=True)

    def paths_from_stack(self, key: Name | None, shape: tuple[int, ...]) -> Paths:
        """The paths to an image that is made of a row's several, as a window's difference is."""
        if not 2 <= len(shape) < len(self._shape) or self._shape[-len(shape) :] != shape:
            return NO_PATHS

        def on_stacks(images: Mapping[Name, Array]) -> Results:
            return self._function({n: x.reshape(-1, *self._shape) for n, x in images.items()})

        images = {name: rows.reshape(-1, *shape) for name, rows in self._clean.items()}
        paths = Trial(on_stacks, images, self._main, self._tells).paths(key, shape, NO_PATHS)
        return paths if paths.kind == "none" else dataclasses.replace(paths, of_stack=shape)

    def _run(self, changed: Mapping[Name, Array]) -> Results:
        """The first row of each output."""
        try:
            with muted(), np.errstate(all="ignore"):
                results = self._function({**self._clean, **changed})
        except Exception:  # The planted values are none of the user's, and nor is this error.
            return {}
        return {key: rows[0].copy() for key, rows in results.items() if len(rows) and rows.ndim > 1}

    def _kept(self, label: object, changed: Callable[[], Mapping[Name, Array]]) -> Results:
        """A run that serves all outputs."""
        if label not in self._known:
            self._known[label] = self._run(changed())
        return self._known[label]

    def _shows_gaps(self, key: Name | None, shape: tuple[int, ...], name: Name) -> bool:
        """Whether the output is NaN or masked where it comes from bad pixels."""
        clean, planted = self._clean[name], self._planted

        def spoilt() -> dict[Name, Array]:
            if name != self._main:
                return {name: np.where(planted, ~clean, clean)}
            if clean.dtype.kind in "fc":
                return {name: np.where(planted, blank((), clean.dtype), clean)}
            return {name: np.ma.masked_where(np.broadcast_to(planted, clean.shape), clean)}

        after = self._kept(("gaps", name), spoilt).get(key)
        before = self._kept("clean", dict).get(key)
        if after is None or before is None or not after.shape == before.shape == shape:
            return False
        gaps = gaps_in(after)
        new = gaps & ~gaps_in(before)
        if shape != self._shape:
            return bool(new.any())
        have_moved = (new & ~planted).any() and 2 * new.sum() >= planted.sum()
        return bool(have_moved or (new.any() and gaps[planted].all()))

    def _value_that_shows(self, key: Name | None, shape: tuple[int, ...]) -> float | None:
        """The first value whose planting changes an output, if any does."""
        for high in self._high_values(key):
            if self._change_by_planted(key, shape, high).any():
                return high
            # A small crop may have none of the planted pixels.
            if shape != self._shape and key in self._outputs_changed_by(high):
                return high
        return None

    def _change_by_planted(self, key: Name | None, shape: tuple[int, ...], high: float) -> Array:
        return self._change(key, shape, ("some", high), self._planted, self._half, high)

    def _high_values(self, key: Name | None) -> Iterator[float]:
        """Values to plant. A threshold or a window lets only some of them through."""
        dtype = self._low.dtype
        if dtype.kind == "b":
            yield float(not self._low)
            return
        if self._seen.size and self._seen.max() != self._low:
            yield float(self._seen.max().real)
        limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
        least, most = float(limits.min), float(limits.max)
        yield min(_BRIGHT, most)
        others = [min(max(value, least), most) for value in _OTHER_VALUES]
        if self._seen.size:
            others[:0] = np.quantile(np.unique(self._seen.real), [0.5, 0.2, 0.8], method="lower")
        yield from (value for value in others if key in self._outputs_changed_by(value))

    def _outputs_changed_by(self, high: float) -> set[Name | None]:
        """Those that differ between frames of the lowest value alone, and of this one alone."""
        if high not in self._changed_by:
            everywhere = np.ones(self._shape, bool)
            dark = self._kept("dark", lambda: self._with(everywhere, ~everywhere, high))
            bright = self._run(self._with(everywhere, everywhere, high))
            self._changed_by[high] = {
                key
                for key, image in dark.items()
                if np.any(_image(dark, key, image.shape) != _image(bright, key, image.shape))
            }
        return self._changed_by[high]

    def _with(self, where: Array, bright: Array, high: float) -> dict[Name, Array]:
        """Frames in which some pixels are set: to `high` if `bright`, and else to the lowest."""
        rows = self._clean[self._main].copy()
        middle = (high + float(self._low.real)) / 2 if rows.dtype.kind != "b" else high
        np.copyto(rows, self._low, where=where & ~bright)
        np.copyto(rows[::2], high, "unsafe", where & bright)
        # The difference of two frames would not tell the same values in both.
        np.copyto(rows[1::2], middle, "unsafe", where & bright)
        return {self._main: rows}

    def _change(
        self,
        key: Name | None,
        shape: tuple[int, ...],
        label: object,
        where: Array,
        bright: Array,
        high: float,
    ) -> Array:
        """How far each pixel of an output changes as some pixels swap bright and dark."""
        one = self._kept((label, 0), lambda: self._with(where, bright, high))
        other = self._kept((label, 1), lambda: self._with(where, ~bright, high))
        images = _image(one, key, shape), _image(other, key, shape)
        if images[0] is None or images[1] is None:
            return np.zeros(shape)
        return np.asarray(np.abs(images[0] - images[1]))

    def _sources(self, key: Name | None, shape: tuple[int, ...], high: float) -> Array | None:
        """The one pixel that each pixel of an output follows, if most of them have such a one.

        Each pixel of the input blinks its own code, a bit in each run. Half of them are bright at
        any time, so that what the function takes from a whole frame stays the same.
        """
        size, everywhere = math.prod(self._shape), np.ones(self._shape, bool)
        bits = max(size.bit_length(), 10) + _SPARE_BITS
        codes = np.arange(size, dtype=np.uint64).reshape(self._shape) * np.uint64(_SCRAMBLE)
        start = self._random.integers(2, size=self._shape, dtype=bool)

        def image(flipped: Array) -> Array | None:
            return _image(self._run(self._with(everywhere, start ^ flipped, high)), key, shape)

        zero, one = image(~everywhere), image(everywhere)
        if zero is None or one is None or not (responds := zero != one).any():
            return None
        follows, read, swing = responds.copy(), np.zeros(shape, np.uint64), np.abs(one - zero)
        for bit in map(np.uint64, range(bits)):
            shown = image((codes >> bit) & 1 == 1)
            if shown is None:
                return None
            is_one = np.abs(shown - one) < swing / 3
            follows &= is_one | (np.abs(shown - zero) < swing / 3)
            if 2 * follows.sum() <= responds.sum():
                return None
            read |= is_one.astype(np.uint64) << bit
        places = (read * np.uint64(pow(_SCRAMBLE, -1, 1 << bits))) & np.uint64((1 << bits) - 1)
        follows &= places < size
        if 2 * follows.sum() <= responds.sum():
            return None
        return np.where(follows, places.astype(np.int64), -1)

    def _whether_near(self, key: Name | None, high: float) -> Paths:
        """For an image whose pixels depend on several: a filter changes it where a patch is."""
        patch = np.zeros(self._shape, bool)
        sides = (slice(n // 8, n // 8 + max(n // 3, 1)) for n in self._shape[-2:])
        box: tuple[Any, ...] = (..., *sides)
        patch[box] = True
        change = self._change(key, self._shape, ("patch", high), patch, patch, high)
        strong = _strong(change, patch)
        is_near = strong[patch].sum() * (~patch).sum() >= 2 * strong[~patch].sum() * patch.sum()
        return IN_PLACE if is_near else UNKNOWN


def _image(results: Results, key: Name | None, shape: tuple[int, ...]) -> Array | None:
    """An output as finite floats, unless the run did not give it."""
    image = results.get(key)
    if image is None or image.shape != shape or image.dtype.kind not in "biufc":
        return None
    plain = np.asarray(image)
    values = np.clip(plain.real.astype(float) + plain.imag, _GAP, -_GAP)
    return np.where(gaps_in(image), _GAP, values)


def _strong(change: Array, expected: Array) -> Array:
    """Where an image changes by as much as where it was expected to, and not by a side effect."""
    own = change[expected & (change > 0)]
    return change > (np.median(own) / 2 if own.size else 0)
