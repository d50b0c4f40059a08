"""From bright pixels to peaks: growing regions, and testing each against its surroundings."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import trainmap as tm

from ..pixels import Array
from .ring_tables import LARGEST

# The columns of the table that `find_peaks` fills. A `line` is a row, counted through all images.
COLUMNS = ("frame", "image", "line", "fs", "intensity", "pixels", "snr")
# What it counts, in the words of the report.
COUNTED = (
    "bright regions above max_pixels",
    "peaks rejected for a background without noise",
    "peaks beyond max_peaks",
    "frames with more than max_peaks",
)
_TOO_LARGE, _NO_NOISE, _BEYOND, _FULL_FRAMES = range(len(COUNTED))

_BRIGHT, _TAKEN = 1, 2  # The states of a pixel, other than 0.


class PanelMap(NamedTuple):
    """A frame's images one below the other, as (line, column).

    Attributes
    ----------
    panels
        Each pixel's panel, or -1 if it takes no part.
    inner
        Whether a pixel is off its panel's rim, and so may start a region.
    height
        The lines of one image.
    """

    panels: Array
    inner: Array
    height: int


class Criteria(NamedTuple):
    """The arguments of `kernels.peaks` that these loops need. `reach` is the disc's radius."""

    snr: float
    min_pixels: int
    max_pixels: int
    reach: int
    max_peaks: int


@tm.jit
def _grow(start: int, panels: Array, state: Array, region: Array) -> int:
    """List all bright pixels that are connected to one in `region`, and give their number."""
    lines, width = panels.shape
    panel = panels[start // width, start % width]
    state[start] = _TAKEN
    region[0], size, done = start, 1, 0
    while done < size:
        line, column = divmod(region[done], width)
        done += 1
        for y in range(max(line - 1, 0), min(line + 2, lines)):
            for x in range(max(column - 1, 0), min(column + 2, width)):
                if state[y * width + x] == _BRIGHT and panels[y, x] == panel:
                    state[y * width + x] = _TAKEN
                    region[size] = y * width + x
                    size += 1
    return size


@tm.jit
def _surroundings(
    row: Array, state: Array, panels: Array, panel: int, line: int, column: int, reach: int
) -> tuple[float, float, float]:
    """The mean, deviation and maximum of the good pixels of a disc that are not bright."""
    lines, width = panels.shape
    count, shift, total, squares, highest = 0, 0.0, 0.0, 0.0, -np.inf
    for y in range(max(line - reach, 0), min(line + reach + 1, lines)):
        half = int(np.sqrt(reach**2 - (y - line) ** 2))
        for x in range(max(column - half, 0), min(column + half + 1, width)):
            value = np.float64(row[y * width + x])
            if panels[y, x] == panel and state[y * width + x] == 0 and abs(value) <= LARGEST:
                if count == 0:  # Sums about one of the values are exactly 0 if all are equal.
                    shift = value
                count += 1
                total += value - shift
                squares += (value - shift) ** 2
                highest = max(highest, value)
    if count == 0:
        return 0.0, 0.0, 0.0
    variance = max(squares / count - (total / count) ** 2, 0.0)
    return shift + total / count, np.sqrt(variance), highest


@tm.jit
def find_peaks(
    rows: Array,
    states: Array,
    bright: Array,
    layout: PanelMap,
    criteria: Criteria,
    table: Array,
    counted: Array,
) -> int:
    """Fill `table` with the peaks of (row, pixel), add to `counted`, and give their number.

    `states` is 1 in the bright pixels, and `bright` lists their flat indices in rising order.
    """
    panels = layout.panels
    width = panels.shape[1]
    region = np.empty(len(bright), np.int64)
    in_frame = np.zeros(len(rows), np.int64)
    found = 0
    for at in bright:
        frame, start = divmod(at, rows.shape[1])
        row, state = rows[frame], states[frame]
        if state[start] != _BRIGHT or not layout.inner[start // width, start % width]:
            continue
        size = _grow(start, panels, state, region)
        if not criteria.min_pixels <= size <= criteria.max_pixels:
            counted[_TOO_LARGE] += size > criteria.max_pixels
            continue

        total = line = column = brightest = 0.0
        for pixel in region[:size]:
            value = np.float64(row[pixel])
            total += value
            line += value * (pixel // width)
            column += value * (pixel % width)
            brightest = max(brightest, value)
        line, column = line / total, column / total

        panel = panels[start // width, start % width]
        mean, sigma, highest = _surroundings(
            row, state, panels, panel, round(line), round(column), criteria.reach
        )
        if sigma == 0:
            counted[_NO_NOISE] += 1
            continue
        intensity = total - size * mean
        if intensity / sigma < criteria.snr or brightest < highest:
            continue

        in_frame[frame] += 1
        if in_frame[frame] > criteria.max_peaks:
            counted[_BEYOND] += 1
            counted[_FULL_FRAMES] += in_frame[frame] == criteria.max_peaks + 1
            continue
        image = start // width // layout.height
        peak = table[found]
        peak[0], peak[1], peak[2], peak[3] = frame, image, line, column
        peak[4], peak[5], peak[6] = intensity, size, intensity / sigma
        found += 1
    return found
