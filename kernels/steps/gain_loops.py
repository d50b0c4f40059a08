"""The compiled loops of `Correct`.

They are bound by the bytes that pass through the caches, not by their arithmetic. So a band of
pixels goes through all the neighbouring frames of one cell, which share each load of a constant:

1. Once for the band, fold the first gain stage's constants into an offset and a limit.
2. In each frame, correct every pixel as if it were in that stage, as nearly all are, and mark those
   that are not.
3. Correct the marked pixels again: one by one where they are scattered, and in vectors where they
   crowd the band. Only this pass reads the later stages' constants.

An argument that is None takes its branches out of the compiled code. Places are unsigned, which
spares the test for a negative index.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import trainmap as tm

from ..constants.layout import STAGES
from ..pixels import Array
from .gain_tables import ConstantTable, GainTables

UNKNOWN_CELL = -1

# The folded constants of so many pixels stay in the first-level cache.
_BAND = 2048
# With this many marks, a band is quicker in vectors than pixel by pixel.
_CROWD = _BAND // 16
_MARKS_IN_WORD = 8
_FLOATS_IN_LINE = 16
_NAN = np.float32(np.nan)


class Decoding(NamedTuple):
    """The bits of a word that are its value, and the value that 0 stands for."""

    value_bits: np.uint32
    zero: np.float32


class Coding(NamedTuple):
    """The bits of a word that tell its stage, and what they are in each. -1 is for no stage."""

    code_bits: np.uint32
    codes: tuple[int, ...]


class GainRules(NamedTuple):
    """How raw words become photons.

    Attributes
    ----------
    like
        An empty array of the type that the arithmetic is done in.
    bad_bits
        The bits of the constants' mask that count.
    has_constants
        For each stage, and in a last place for any other, whether there are constants for it.
    """

    decoding: Decoding | None
    coding: Coding | None
    like: Array
    bad_bits: np.uint32
    has_constants: NDArray[np.bool_]


class CellLookup(NamedTuple):
    """The rising cell IDs of the tables, and the place of each. Both are empty if one serves all.

    The IDs are floats, so that those of the data compare rightly whatever their type.
    """

    ids: NDArray[np.float64]
    places: NDArray[np.int64]


class _Band(NamedTuple):
    """The pixels of a module from `start` on, and the place of their cell in the tables."""

    start: int
    pixels: int
    cell: int


@tm.jit
def _plane(table: ConstantTable, stage: int, band: _Band) -> Array:
    """The constants of one stage, from the band's first pixel on."""
    return table.values[stage * table.stage_step + band.cell * table.cell_step + band.start :]


@tm.jit
def _value(word: int, decoding: Decoding | None, like: Array) -> float:
    if decoding is None:
        return like.dtype.type(word)  # type: ignore[no-any-return]
    value = np.float32(np.int32(np.uint32(word) & decoding.value_bits))
    return value if value != 0 else decoding.zero  # type: ignore[return-value]


@tm.jit
def _usable_offset(offset: np.float32, gain: np.float32, bad: int) -> np.float32:
    """The offset, or NaN for a bad pixel, which then carries through the arithmetic."""
    is_finite = gain - gain == 0  # This takes fewer instructions than any plainer test.
    is_good = (np.uint32(bad) == 0) & (gain != 0) & is_finite
    return offset if is_good else _NAN


@tm.jit
def _stage_code(coding: Coding, stage: int) -> np.uint32:
    """The code of a stage, or that of the first if it has none."""
    return np.uint32(coding.codes[stage if coding.codes[stage] >= 0 else 0])


@tm.jit
def _fold(
    stage: int,
    band: _Band,
    tables: GainTables,
    thresholds: ConstantTable | None,
    bad_bits: np.uint32,
    usable: NDArray[np.float32],
    divisors: NDArray[np.float32],
    limits: NDArray[np.float32],
) -> None:
    """The first pass. A level above its limit needs the third, as all do where none can be told."""
    offsets, gains = _plane(tables.offset, stage, band), _plane(tables.gain, stage, band)
    masks = _plane(tables.mask, stage, band)
    if thresholds is not None:
        lower, upper = _plane(thresholds, 0, band), _plane(thresholds, 1, band)
    for p in range(np.uint64(band.pixels)):
        divisors[p] = gain = gains[p]
        usable[p] = _usable_offset(offsets[p], gain, masks[p] & bad_bits if bad_bits else 0)
        if thresholds is not None:
            limit = lower[p]
            limits[p] = limit if limit <= upper[p] else np.float32(-np.inf)


@tm.jit
def _is_marked(told: int, limit: float, has_levels: object, coding: Coding | None) -> bool:
    """Whether a pixel needs the third pass."""
    if has_levels is not None:
        return bool(np.float32(told) > limit)
    if coding is not None:
        return bool(np.uint32(np.uint32(told) & coding.code_bits) != np.uint32(coding.codes[0]))
    return False


@tm.jit
def _list_marked(
    told: Array,
    limits: NDArray[np.float32],
    has_levels: object,
    coding: Coding | None,
    listed: NDArray[np.uint32],
) -> None:
    """Put the places of a band's marked pixels at the start of `listed`."""
    marks, marked_words = np.zeros(_BAND, np.uint8), listed[_CROWD:]
    for p in range(len(told)):
        marks[p] = _is_marked(told[p], limits[p], has_levels, coding)
    # Every place is written, and kept only if it counts. A branch would often be mispredicted.
    words = marks.view(np.uint64)
    count = found = np.uint64(0)
    for word in range(len(words)):
        marked_words[count] = word
        count += np.uint64(words[word] != 0)
    for at in range(count):
        for k in range(_MARKS_IN_WORD):
            place = np.uint32(marked_words[at] * _MARKS_IN_WORD + k)
            listed[found] = place
            found += np.uint64(marks[place])


@tm.jit
def _correct_marked(
    words: Array,
    told: Array,
    band: _Band,
    marked: NDArray[np.uint32],
    tables: GainTables,
    thresholds: ConstantTable | None,
    rules: GainRules,
    coding: Coding | None,
    out: Array,
) -> int:
    """The third pass, for one frame. It gives the change in the pixels without constants."""
    offsets, offset_step = _plane(tables.offset, 0, band), tables.offset.stage_step
    gains, gain_step = _plane(tables.gain, 0, band), tables.gain.stage_step
    masks, mask_step = _plane(tables.mask, 0, band), tables.mask.stage_step
    if thresholds is not None:
        lower, upper = _plane(thresholds, 0, band), _plane(thresholds, 1, band)
    decoding, like, has_constants = rules.decoding, rules.like, rules.has_constants
    lacking = 0
    for p in marked:
        stage, is_told = STAGES, True
        if thresholds is not None:
            level = np.float32(told[p])
            stage = int(level > lower[p]) + int(level > upper[p])
            is_told = lower[p] <= upper[p]
        if coding is not None:
            code = np.int64(np.uint32(told[p]) & coding.code_bits)
            for candidate in range(STAGES):
                stage = candidate if code == coding.codes[candidate] else stage
        is_known = has_constants[np.uint64(stage)]
        lacking += not is_known

        stage = stage if is_known else 0
        gain = gains[np.uint64(stage * gain_step + p)]
        mask = masks[np.uint64(stage * mask_step + p)] & rules.bad_bits
        offset = _usable_offset(offsets[np.uint64(stage * offset_step + p)], gain, mask)
        value = (_value(words[p], decoding, like) - offset) / gain
        out[p] = value if is_known & is_told else _NAN
    if not has_constants[0]:  # They were counted with all of their frame.
        lacking -= len(marked)
    return lacking


@tm.jit
def _correct_crowded(
    words: Array,
    told: Array,
    band: _Band,
    tables: GainTables,
    thresholds: ConstantTable | None,
    rules: GainRules,
    coding: Coding | None,
    out: Array,
) -> int:
    """As `_correct_marked`, in vectors, for the whole band.

    The later stages take turns, as the planes of all at once would evict each other from the cache.
    """
    if thresholds is not None:
        lower, upper = _plane(thresholds, 0, band), _plane(thresholds, 1, band)
    decoding, like, bad_bits = rules.decoding, rules.like, rules.bad_bits
    has_first = rules.has_constants[0]
    lacking = 0
    for stage in range(1, STAGES):
        is_known, is_second = rules.has_constants[stage], stage == 1
        place = stage if is_known else 0
        offsets, gains = _plane(tables.offset, place, band), _plane(tables.gain, place, band)
        masks = _plane(tables.mask, place, band)
        if coding is not None:
            first, own = _stage_code(coding, 0), _stage_code(coding, stage)
            other = _stage_code(coding, 2 if is_second else 1)
        in_stage = in_none = np.int32(0)
        # Counts of 32 bits keep the vectors wide.
        for p in range(len(words)):
            is_in_stage, is_told = False, True
            if thresholds is not None:
                level = np.float32(told[p])
                over_lower, over_upper = level > lower[p], level > upper[p]
                is_in_stage = over_lower != over_upper if is_second else over_lower & over_upper
                is_told = lower[p] <= upper[p]
            if coding is not None:
                code = np.uint32(np.uint32(told[p]) & coding.code_bits)
                is_in_stage = (code == own) & (code != first)
                is_told = (code == first) | (code == own) | (code == other)
                in_none = np.int32(in_none + (not is_told))
            in_stage = np.int32(in_stage + is_in_stage)

            gain, before = gains[p], out[p]
            offset = _usable_offset(offsets[p], gain, masks[p] & bad_bits)
            value = (_value(words[p], decoding, like) - offset) / gain
            value = value if is_known else _NAN
            value = value if is_in_stage else before
            out[p] = value if is_told else _NAN
        if has_first and not is_known:
            lacking += int(in_stage)
        if is_known and not has_first:  # They were counted with all of their frame.
            lacking -= int(in_stage)
        if has_first and is_second:  # Every turn finds the same pixels in no stage.
            lacking += int(in_none)
    return lacking


@tm.jit
def _cell_place(cell_id: float, lookup: CellLookup) -> int:
    if not len(lookup.ids):
        return 0
    low, high = 0, len(lookup.ids) - 1
    while low < high:
        middle = (low + high) // 2
        if lookup.ids[middle] < cell_id:
            low = middle + 1
        else:
            high = middle
    return int(lookup.places[low]) if lookup.ids[low] == cell_id else UNKNOWN_CELL


@tm.jit
def correct_module(
    raw: Array,
    told: Array,
    module: int,
    cell_ids: NDArray[np.float64],
    stages: NDArray[np.int64],
    lookup: CellLookup,
    tables: GainTables,
    rules: GainRules,
    out: NDArray[np.float32],
) -> int:
    """Correct one module. It gives the pixels in a stage without constants, or `UNKNOWN_CELL`.

    Parameters
    ----------
    raw, told, out
        The words, what tells their stages, and the photons, as (frame, module, plane, pixel).
        The first two may hold this module alone.
    cell_ids, stages
        Each frame's cell, and the stage of those of its pixels that tell no other.
    """
    thresholds, coding, size = tables.thresholds, rules.coding, raw.shape[-1]
    usable, gains, limits = _aligned_band(), _aligned_band(), _aligned_band()
    listed, counts = np.empty(_BAND, np.uint32), np.empty(len(raw), np.int32)
    has_levels, decoding, like = _has(thresholds), rules.decoding, rules.like
    given = module if raw.shape[1] > 1 else 0
    lacking = stop = 0
    while stop < len(raw):
        first, stage, cell = stop, stages[stop], _cell_place(cell_ids[stop], lookup)
        if cell == UNKNOWN_CELL:
            return UNKNOWN_CELL
        stop += 1
        while stop < len(raw) and cell_ids[stop] == cell_ids[first] and stages[stop] == stage:
            stop += 1
        is_known = 0 <= stage < STAGES and rules.has_constants[stage]
        if not is_known:
            stage = 0
            lacking += (stop - first) * size
        for start in range(0, size, _BAND):
            band = _Band(start, min(_BAND, size - start), cell)
            own = slice(start, start + band.pixels)
            _fold(stage, band, tables, thresholds, rules.bad_bits, usable, gains, limits)
            for p in range(0 if is_known else _BAND):
                usable[p] = _NAN
            # This loop calls nothing that takes an array, as counting references would stall it.
            for frame in range(first, stop):
                words, levels = raw[frame, given, 0, own], told[frame, given, -1, own]
                to, count = out[frame, module, 0, own], np.int32(0)
                for p in range(len(words)):
                    to[p] = (_value(words[p], decoding, like) - usable[p]) / gains[p]
                    count = np.int32(count + _is_marked(levels[p], limits[p], has_levels, coding))
                counts[frame] = count
            for frame in range(first, stop):
                if not counts[frame]:
                    continue
                words, levels = raw[frame, given, 0, own], told[frame, given, -1, own]
                to, marked = out[frame, module, 0, own], listed[: counts[frame]]
                if counts[frame] >= _CROWD:
                    lacking += _correct_crowded(
                        words, levels, band, tables, thresholds, rules, coding, to
                    )
                else:
                    _list_marked(levels, limits, has_levels, coding, listed)
                    lacking += _correct_marked(
                        words, levels, band, marked, tables, thresholds, rules, coding, to
                    )
    return lacking


@tm.jit
def _aligned_band() -> NDArray[np.float32]:
    """A vector that lies across two of the cache's lines takes twice as long to load."""
    memory = np.empty(_BAND + _FLOATS_IN_LINE, np.float32)
    return memory[-(np.int64(memory.ctypes.data) // 4) % _FLOATS_IN_LINE :][:_BAND]


@tm.jit
def _has(table: ConstantTable | None) -> bool | None:
    """True or None, which unlike the table holds no reference to count."""
    if table is None:
        return None
    return True
