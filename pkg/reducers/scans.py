"""Finding the steps of a motor scan in its readings."""

from __future__ import annotations

import numpy as np

from ..functors.errors import DataError
from ..functors.runtime.arrays import Array

# The tolerance, in units of the jitter's typical move: about seven standard deviations of
# normal noise, or a few counts of an encoder that flickers now and then.
_REACH_OF_NOISE = 6.5
_REACH_OF_FLICKER = 3
_CLEAR_GAP = 20


def find_steps(positions: Array, tolerance: float | None, min_trains: int, name: object) -> Array:
    """For readings in order of time, the median position of each one's step, or NaN if it moves."""
    needed = len(positions) / 4 if tolerance is None else 1
    tolerance = jitter(positions) if tolerance is None else tolerance
    resting = _resting(positions, tolerance, min(min_trains, len(positions))).nonzero()[0]
    if len(resting) < needed:
        raise DataError(
            f"{name!r} does not rest in steps: it runs from {positions.min():g} to "
            f"{positions.max():g}, and seldom stays within {tolerance:g} for {min_trains} trains. "
            "Give tolerance= or min_trains=, or use tm.Bins."
        )
    resting = resting[np.argsort(positions[resting], kind="stable")]
    labels = np.full(len(positions), np.nan)
    for step in np.split(resting, (np.diff(positions[resting]) > tolerance).nonzero()[0] + 1):
        own, tail = positions[step], len(step) // 10
        if own[-1 - tail] - own[tail] > tolerance:
            raise DataError(
                f"{name!r} does not rest in steps from {own[0]:g} to {own[-1]:g}: it drifts, or "
                f"its steps cannot be told from a jitter of {tolerance:g}. Give tolerance= or "
                "min_trains=, or use tm.Bins."
            )
        centre = (own[len(own) // 2] + own[(len(own) - 1) // 2]) / 2
        labels[step[np.abs(own - centre) <= tolerance]] = centre
    return labels


def _resting(positions: Array, tolerance: float, trains: int) -> Array:
    """Whether each reading is among so many in a row that stay within the tolerance."""
    windows = np.lib.stride_tricks.sliding_window_view(positions, trains)
    calm = np.ptp(windows, axis=1) <= tolerance
    return np.convolve(calm, np.ones(trains)) > 0


def jitter(positions: Array) -> float:
    """A tolerance that covers the small moves that are undone again, or 0 if there are none.

    In doubt it is 0, since a step that is split in two shows, and two that are joined do not.
    """
    moves = np.diff(positions)
    changes = moves[moves != 0]
    sizes = np.abs(changes)
    turns = np.minimum(sizes[1:], sizes[:-1])[_turns(changes)]
    if not len(turns):
        return 0.0
    repeats = 1 - len(changes) / len(moves)
    tolerance = _REACH_OF_FLICKER * float(np.median(turns))
    if repeats <= 1 / 2 or not _turns(moves).any():
        # The turns find the scale, and all the moves on that scale then measure it.
        tolerance = _REACH_OF_NOISE * float(sizes[sizes <= 5 * tolerance].mean())
    small = sizes <= tolerance
    undone = small.sum() >= 3 and _turns(changes[small]).mean() >= 1 / 3
    apart = not small.all() and sizes[~small].min() >= _CLEAR_GAP * sizes[small].max()
    if repeats < 1 / 4:
        return tolerance if undone or apart else 0.0
    # Where readings are held for a while, small moves may be steps that go back and forth.
    flickers = _turns(np.where(np.abs(moves) <= tolerance, moves, 0)).sum() >= small.sum() / 8
    return tolerance if undone and (flickers or apart) else 0.0


def _turns(moves: Array) -> Array:
    """Whether each move but the first goes against the one before it."""
    result: Array = np.sign(moves[1:]) * np.sign(moves[:-1]) < 0
    return result
