"""The exact median of a few thousand floats, in a few passes that all run on whole vectors.

The floats become integer *keys* of the same order. Each pass counts the keys up to a guess. The
first guesses are samples, and later ones are interpolated between the counts so far.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import trainmap as tm

from ..pixels import Array

Key = np.signedinteger[Any]

_LINE_BYTES = 64
_SAMPLES = 15
_SAMPLE_STEP = 3
# Values that are spread very unevenly defeat interpolation. After so many guesses, each one halves
# the range of keys instead.
_INTERPOLATED = 12


class MedianRoom(NamedTuple):
    """The working memory of `median`.

    Attributes
    ----------
    keys
        One for each value. Fill it with `key_of`.
    key, number
        The same few bytes as an integer and as a float, to turn one into the other.
    top
        The largest integer of the keys' type, which is the key of NaN.
    """

    keys: Array
    samples: Array
    key: Array
    number: Array
    top: Key


def room_for(values: int, dtype: np.dtype[Any]) -> MedianRoom:
    # A vector that lies across two of the cache's lines takes twice as long to load.
    memory = np.empty(values * dtype.itemsize + _LINE_BYTES, np.uint8)
    keys = np.ndarray(values, f"i{dtype.itemsize}", memory, -memory.ctypes.data % _LINE_BYTES)
    key, top = np.empty(1, keys.dtype), keys.dtype.type(np.iinfo(keys.dtype).max)
    return MedianRoom(keys, np.empty(_SAMPLES, keys.dtype), key, key.view(dtype), top)


@tm.jit
def key_of(value: float, bits: Key, top: Key) -> Key:
    """Flipping the `bits` of negative floats makes the keys rise with the values. NaN goes last."""
    key = bits ^ top if bits < 0 else bits
    return key if value == value else top


@tm.jit
def _value(key: int, room: MedianRoom) -> float:
    room.key[0] = key ^ room.top if key < 0 else key
    return np.float64(room.number[0])


@tm.jit
def _typed(key: int, room: MedianRoom) -> Key:
    """The key in the keys' own type, of which a vector may hold more than of 64 bits."""
    room.key[0] = key
    typed: Key = room.key[0]
    return typed


@tm.jit
def _count_at_most(keys: Array, limit: Key) -> int:
    count = np.int32(0)
    for p in range(len(keys)):
        count = np.int32(count + (keys[p] <= limit))
    return int(count)


@tm.jit
def _nearest(room: MedianRoom, low: int, high: int) -> tuple[int, int]:
    """The least key above `low`, and the greatest up to `high`."""
    keys, top, bottom = room.keys, room.top, _typed(-np.int64(room.top) - 1, room)
    after, up_to = _typed(low, room), _typed(high, room)
    least, greatest = top, bottom
    for p in range(len(keys)):
        least = min(least, keys[p] if keys[p] > after else top)
        greatest = max(greatest, keys[p] if keys[p] <= up_to else bottom)
    return np.int64(least), np.int64(greatest)  # type: ignore[return-value]


@tm.jit
def _take_samples(keys: Array, samples: Array) -> None:
    """Some keys from all over, in rising order."""
    for taken in range(_SAMPLES):
        key, at = keys[(2 * taken + 1) * len(keys) // (2 * _SAMPLES)], taken
        while at and samples[at - 1] > key:
            samples[at] = samples[at - 1]
            at -= 1
        samples[at] = key


@tm.jit
def _between(low: int, high: int, part: float, room: MedianRoom) -> int:
    """The key of the value that lies a `part` of the way from one key to another."""
    start, end = _value(low, room), _value(high, room)
    room.number[0] = start + (end - start) * part
    key = np.int64(key_of(room.number[0], room.key[0], room.top))
    return min(max(key, low + 1), high - 1)  # type: ignore[return-value]


@tm.jit
def median(room: MedianRoom) -> float:
    """The median of the values whose keys are in `room`, or NaN if all are NaN."""
    keys, samples = room.keys, room.samples
    low, high = -np.int64(room.top) - 1, np.int64(room.top) - 1
    count = _count_at_most(keys, _typed(high, room))
    if not count:
        return np.nan

    # The lower of the middle values is above `low`, and at most `high`. These count the keys up
    # to each of them.
    wanted, up_to_low, up_to_high = (count + 1) // 2, 0, count
    _take_samples(keys, samples)
    sample, guesses, is_stuck, is_tight = _SAMPLES // 2, 0, False, False
    while up_to_high > wanted:
        has_open_end = not is_tight and (up_to_low == 0 or up_to_high == count)
        if has_open_end and 0 <= sample < _SAMPLES and low < samples[sample] < high:
            guess = np.int64(samples[sample])
        else:
            if is_stuck or has_open_end:  # Such as among many equal values.
                least, high = _nearest(room, low, high)
                low, is_tight = least - 1, True
            if high - 1 == low:
                break
            guess = (low >> 1) + (high >> 1) + (low & high & 1)  # Their sum could overflow.
            if guesses < _INTERPOLATED:
                part = (wanted - up_to_low + 0.5) / (up_to_high - up_to_low + 1)
                guess = _between(low, high, part, room)
        found = _count_at_most(keys, _typed(guess, room))
        is_stuck = not up_to_low < found < up_to_high
        guesses += 1
        if found < wanted:
            low, up_to_low, sample = guess, found, sample + _SAMPLE_STEP
        else:
            high, up_to_high, sample = guess, found, sample - _SAMPLE_STEP

    upper, lower = _nearest(room, high, high)
    if up_to_high > count // 2:
        upper = lower
    return float(_value(lower, room) + _value(upper, room)) / 2
