"""Timing a job against the number of workers, within a budget of time and memory."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import trainmap as tm

from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import default_memory
from .errors import Failure
from .read_limit import Bare, ByteRange, library_extents, traced

# A row is a traced run, a cold one, a few warm ones, and the bare reads.
_RUNS_IN_A_ROW = 6
_WARM_RUNS = 3
_NEARLY_BEST = 0.9


class Timing(NamedTuple):
    """One job, and the seconds of a bare read of its bytes where that is known."""

    report: tm.Report
    bare: float | None


@dataclasses.dataclass(frozen=True)
class Row:
    """What one number of workers did on its own sample of trains."""

    workers: int
    trains: int
    frames: int
    stored_bytes: int | None
    warm: Timing
    cold: Timing | None

    def facts(self) -> dict[str, Any]:
        size = self.warm.report.bytes_read
        found = {"workers": self.workers, "workers_used": self.warm.report.workers}
        found |= {"trains": self.trains, "frames": self.frames, "bytes": size}
        timings = {
            cache: timing
            and {
                "seconds": timing.report.seconds,
                "bytes_per_second": timing.report.throughput,
                "frames_per_second": self.frames / timing.report.seconds,
                "bare_bytes_per_second": timing.bare and size / timing.bare,
                "times": timing.report.times,
            }
            for cache, timing in (("warm", self.warm), ("cold", self.cold))
        }
        return found | {"stored_bytes": self.stored_bytes} | timings


@dataclasses.dataclass
class Bench:
    """Times ``job(positions, workers)`` on the first trains of `source` that have data.

    More workers get more trains, so that each row takes about as long, and a terabyte run no
    longer than a small one.
    """

    source: tm.Functor
    job: Callable[[Array, int], tm.Report]
    forgets: bool | None = None

    def __post_init__(self) -> None:
        self._lead = self.source._bind().column("data")
        counts = self._lead.counts
        self._counts = np.ones(len(self.source), int) if counts is None else counts
        self._positions = self._counts.nonzero()[0]
        if not len(self._positions):
            raise Failure("None of the chosen trains has data.")

    def rows(self, counts: Sequence[int], seconds: float) -> Iterator[Row]:
        """A row for each count, or fewer if single trains are too slow for the time."""
        report = self.job(self._positions[:1], 1)  # It compiles the loops.
        deadline = time.monotonic() + seconds
        each = seconds / (len(counts) * _RUNS_IN_A_ROW)
        fits = max(1, default_memory() // 2 // max(report.bytes_read, 1))
        most = min(fits, len(self._positions))
        trains, workers = 1, counts[0]
        took = self.job(self._positions[:1], workers).seconds
        while took < each / 2 and trains < most:
            trains = min(4 * trains, most)
            took = self.job(self._positions[:trains], workers).seconds
        for count in counts:
            wanted = trains * min(each / took, 4) * count / workers
            trains, workers = min(max(int(wanted), count), most), count
            row = self._row(self._positions[:trains], workers)
            took = (row.cold or row.warm).report.seconds
            yield row
            if time.monotonic() > deadline + seconds / 2:
                return

    def _row(self, positions: Array, workers: int) -> Row:
        extents: list[ByteRange] = []
        with traced(extents):
            self.job(positions, workers)
        hidden = library_extents(self.source[positions]._bind().column("data"))
        bare = Bare.of([] if hidden is None else extents + hidden)
        reports = [self.job(positions, workers) for _ in range(_WARM_RUNS)]
        best = min(reports, key=lambda report: report.seconds)
        frames = int(self._counts[positions].sum())
        if not bare.extents:
            return Row(workers, len(positions), frames, None, Timing(best, None), None)
        warm = Timing(best, min(bare.read(workers) for _ in range(_WARM_RUNS)))
        if self.forgets is None:
            self.forgets = bare.can_forget()
        cold = None
        if self.forgets:
            bare.forget()
            limit = bare.read(workers)
            bare.forget()
            cold = Timing(self.job(positions, workers), limit)
        return Row(workers, len(positions), frames, bare.nbytes, warm, cold)


class Bottleneck(NamedTuple):
    """What limits a job, the evidence in words, and the fewest workers that come near the best."""

    bound: str
    reason: str
    workers: int


def verdict(rows: Sequence[Row], cache: str, compressed: bool) -> Bottleneck | None:
    """For ``"warm"`` or ``"cold"``. `compressed` says whether the data has to be decoded."""
    timed: list[tuple[Row, Timing]] = [(row, t) for row in rows if (t := getattr(row, cache))]
    if not timed:
        return None
    best = max(timing.report.throughput for _, timing in timed)
    row, timing = next(each for each in timed if each[1].report.throughput >= _NEARLY_BEST * best)
    report, warm = timing.report, row.warm.report
    times = {phase: seconds / warm.workers for phase, seconds in warm.times.items()}
    parts = {
        "disk": times["reading"],
        "decompression": times["decoding"],
        "kernel": times["kernel"],
        "merging": warm.times["merging"],
    }
    if compressed and not times["decoding"]:
        # Other libraries decode as they read, so all beyond the bare read is put down to that.
        parts["disk"] = min(row.warm.bare or 0.0, times["reading"])
        parts["decompression"] = times["reading"] - parts["disk"]
    if cache == "cold":
        # The system reads ahead during other phases, so the wait shows only against the warm run.
        waited = max(report.seconds - warm.seconds, 0.0)
        parts["disk"] = min(max(parts["disk"] + waited, timing.bare or 0.0), report.seconds)
    bound = max(parts, key=lambda name: parts[name])
    doing = {"disk": "reading" if cache == "cold" else "reading from the cache"}
    doing |= {"kernel": "the kernel"}
    reason = (
        f"{doing.get(bound, bound)} takes {min(parts[bound] / report.seconds, 1):.0%} of the time"
    )
    if timing.bare:
        reason += f", and a bare read {timing.bare / report.seconds:.0%}"
    return Bottleneck(bound, reason, row.workers)
