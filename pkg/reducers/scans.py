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
# Positions that differ by less than this part of their size may be the counts of an encoder.
_FINE_SCALE = 0.01


def in_time(readings: Array, ids: Array, runs: Array | None) -> tuple[Array, Array]:
    """The readings in order of time, and each train's place among them, or -1 if it has none.

    A train that the source repeats counts once.
    """
    there = np.isfinite(readings).nonzero()[0]
    run = np.zeros(len(there), np.int64) if runs is None else runs[there]
    if len(np.unique(ids[there])) == len(there):
        run = np.zeros_like(run)  # The IDs alone tell the time.
    order = np.lexsort([ids[there], run])
    trains, run = there[order], run[order]
    again = np.zeros(len(trains), bool)
    again[1:] = (ids[trains[1:]] == ids[trains[:-1]]) & (run[1:] == run[:-1])
    if (again[1:] & (readings[trains[1:]] != readings[trains[:-1]])).any():
        # Different readings share an ID, so only the order of the source can tell the time.
        trains, again = there, np.zeros_like(again)
    moment = np.full(len(readings), -1)
    moment[trains] = (~again).cumsum() - 1
    return readings[trains[~again]], moment


def find_steps(positions: Array, tolerance: float | None, min_trains: int, name: object) -> Array:
    """For readings in order of time, the median position of each one's step, or NaN if it moves."""
    needed = 1.0
    if tolerance is None:
        needed = len(positions) / 4
        tolerance, jumps = tolerance_for(positions)
        if jumps:  # Each train has a position of its own, and the motor is never seen moving.
            min_trains = 1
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


def tolerance_for(positions: Array) -> tuple[float, bool]:
    """The default tolerance, and whether the motor jumps between its positions at random.

    Such jumps look like jitter in order of time. But jitter does not fall into clusters that lie
    far apart and are all well filled.
    """
    tolerance = jitter(positions)
    if not tolerance:
        return 0.0, False
    ordered = np.sort(positions)
    span = ordered[-1] - ordered[0]
    often_far = (np.abs(np.diff(positions)) > span / 4).mean() >= 1 / 8
    if not often_far or span < _FINE_SCALE * np.abs(ordered).max():
        return tolerance, False
    gaps = np.diff(ordered)
    sizes = np.unique(np.append(gaps, 0))
    # The gaps between clusters begin where the sizes of all gaps last take a leap.
    for leap in (sizes[1:] >= _CLEAR_GAP * sizes[:-1]).nonzero()[0][::-1]:
        gap = sizes[leap + 1]
        clusters = np.split(ordered, (gaps >= gap).nonzero()[0] + 1)
        counts = np.array([len(cluster) for cluster in clusters])
        width = max(cluster[-1] - cluster[0] for cluster in clusters)
        # The counts of an encoder that flickers thin out toward the ends.
        thins_out = 3 * counts[0] < counts[1] or 3 * counts[-1] < counts[-2]
        if gap <= tolerance and 4 * width < gap and counts.min() > 1 and not thins_out:
            return float(2 * width), True
    return tolerance, False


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
