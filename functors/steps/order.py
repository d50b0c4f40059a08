"""Arithmetic on positions: cycles, batches and windows, and the seeds of random orders."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Literal, TypeVar

import numpy as np

from ..runtime.arrays import Array
from .arguments import count

T = TypeVar("T")

Pad = bool | Literal["start", "end"]

# Each entry of an index costs some tens of bytes for each field.
MOST_ENTRIES = 100_000_000
MOST_PADDING_BYTES = 4_000_000_000


def entries(number: int) -> int:
    """Refuse an index that would fill the memory."""
    if number > MOST_ENTRIES:
        raise ValueError(
            f"This step would list {number:,} entries, and the limit is {MOST_ENTRIES:,}. "
            "Ask for fewer, or call .stream() first, whose steps keep no index."
        )
    return number


def digest(*key: object) -> int:
    """64 random bits that depend on the key alone."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def generator(*key: object) -> np.random.Generator:
    """A generator for one purpose, so that steps with the same seed draw different numbers."""
    return np.random.default_rng(digest(*key))


def reseed(seed: int, turn: int, purpose: object = "epoch") -> int:
    """The seed of a later turn. The first keeps the seed, and so equals plain iteration."""
    return digest(seed, turn, purpose) if turn else seed


def shuffled(size: int, seed: int, turn: int = 0) -> Array:
    """The positions in a random order."""
    return generator("shuffle", seed, turn).permutation(size)


def cycled(positions: Array, size: int, each: int = 1) -> Array:
    """`size` entries, with every position `each` times in a row, going round as often as needed."""
    if size and not len(positions):
        raise ValueError("A source without data cannot be cycled.")
    result: Array = positions[np.arange(entries(size)) // each % max(len(positions), 1)]
    return result


def batches(keyed: Iterable[tuple[Hashable, T]], size: int, remainder: bool) -> Iterator[list[T]]:
    """Lists of values with equal keys, each as soon as it is full, and then the unfinished ones."""
    waiting: dict[Hashable, list[T]] = {}
    for key, value in keyed:
        waiting.setdefault(key, []).append(value)
        if len(waiting[key]) == size:
            yield waiting.pop(key)
    if remainder:
        yield from waiting.values()


@dataclasses.dataclass(frozen=True)
class Spacing:
    """Where windows lie in runs of trains or rows."""

    length: int
    step: int
    pad: Literal["start", "end"] | None

    @classmethod
    def of(cls, length: int, step: int, pad: Pad) -> Spacing:
        if pad not in (False, True, "start", "end"):
            raise ValueError(f"pad must be False, True, 'start' or 'end', not {pad!r}.")
        side: Literal["start", "end"] = "start" if pad == "start" else "end"
        # No run is as long as the largest step, so that gives one window as any larger would.
        step = min(count(step, "step"), 2**62)
        return cls(entries(count(length, "length")), step, side if pad else None)

    def check_padding(self, longest: int, row_bytes: int) -> None:
        """Refuse windows that are so much longer than any run that their padding fills memory."""
        padding = (self.length - longest) * row_bytes if self.pad else 0
        if padding > MOST_PADDING_BYTES:
            raise ValueError(
                f"A window of {self.length:,} has at most {longest:,} rows with data, and its "
                f"padding would take {padding:,} bytes. The limit is {MOST_PADDING_BYTES:,}."
            )

    def number(self, sizes: Array) -> Array:
        """How many windows each run has."""
        span = sizes if self.pad else np.maximum(sizes - self.length + 1, 0)
        return -(-span // self.step)

    def first(self, sizes: Array, window: Array) -> Array:
        """Where each window begins in its run, which is below 0 for padding at the start."""
        if self.pad != "start":
            forward: Array = window * self.step
            return forward
        # These windows are laid out from the end of the run.
        later_windows = self.number(sizes) - 1 - window
        backward: Array = sizes - self.length - later_windows * self.step
        return backward

    def places(self, sizes: Array, first: Array) -> Array:
        """For each window a row of places in its run, with -1 for padding."""
        if not entries(len(first) * self.length):
            return np.empty((0, self.length), np.int64)
        places = first[:, None] + np.arange(self.length)
        return np.where((places >= 0) & (places < sizes[:, None]), places, -1)
