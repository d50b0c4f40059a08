"""Joins by pulse take time in proportion to the frames."""

import numpy as np
import pandas as pd

import trainmap as tm

from .measure import medians

FRAMES = 352


def joined_sum(trains, on):
    """A job: join a vetoed detector with a shuffled Series that lacks some pulses, and sum."""
    rng = np.random.default_rng(0)
    ids = np.arange(trains) + 1_500_000_000
    rows = {"train_ids": ids, "rows_per_train": FRAMES}
    pulse_ids = 4 * np.arange(FRAMES, dtype=np.uint64)
    fields = {"data": np.ones(trains * FRAMES, np.float32), "pulseId": np.tile(pulse_ids, trains)}
    detector = tm.trains({name: tm.trains(values, **rows) for name, values in fields.items()})
    labels = pulse_ids if on == "pulseId" else np.arange(FRAMES)
    index = pd.MultiIndex.from_product([ids, labels], names=["trainId", on])
    i0 = pd.Series(np.float32(2), index).sample(frac=0.9, random_state=rng)
    expected = 2 * np.count_nonzero(i0.index.get_level_values(on) > 0)

    def job():
        joined = tm.trains({"det": detector.frames(np.s_[1:]), "i0": i0}, on=on)
        total = tm.reduce({"s": tm.Sum("det", weights="i0")}, joined, backend="serial")
        assert total["s"]["sum"] == expected

    return job


def checks():
    for on in ("pulseIndex", "pulseId"):
        short, long = medians([joined_sum(3_000, on), joined_sum(30_000, on)], repeats=1)
        yield f"a join on {on} of 3,000 trains of {FRAMES} frames", f"{short:.2f} s", ""
        yield "ten times the trains, over that", f"{long / short:.1f}×", "under 15×"
