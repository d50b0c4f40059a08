"""What a call did."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

from ..functors.errors import counted
from ..functors.runtime.machine import format_bytes

_LISTED = 5


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    """What ran, what was left out and why, and where the time went.

    Attributes
    ----------
    trains, processed
        How many trains the source has, and how many of them were worked on.
    missing, dropped
        The IDs of trains without data, and of those that a step dropped.
    skipped
        From train ID to the error, under ``on_error="skip"``.
    lost
        For each source of a join, the number of trains that it had no data for.
    unpaired
        For each source of a join by pulse, the number of its frames that have no partner.
    unlabelled
        For each reducer, the rows left out only for lack of a label, weight or ``where`` value.
    counted
        What steps have counted with `Step.tally`, such as pixels without constants, and the
        frames that an analysis has left out, by reason.
    waiting
        In `follow`: for each file that is awaited, the IDs of the trains that it holds up.
    replays
        A sentence for each time that work was run again.
    coverage
        The part of the work that is done, which is 1 except in `watch` and `follow`.
    resumed
        The part of the work that came from a checkpoint.
    bytes_read
        The uncompressed size of what the plan reads.
    seconds
        The time of the whole call.
    times
        Seconds of ``planning`` and ``merging`` in the caller, and of ``reading``, ``decoding``,
        ``kernel`` (steps and reducers too) and ``idling`` summed over the workers.

    Examples
    --------
    >>> source = tm.trains(np.arange(3), rows_per_train=[2, 0, 1], train_ids=[7, 8, 9])
    >>> tm.map(lambda index, train_id, data: None, source).missing
    [8]
    """

    trains: int
    processed: int
    missing: list[Any] = dataclasses.field(default_factory=list)
    dropped: list[Any] = dataclasses.field(default_factory=list)
    skipped: dict[Any, str] = dataclasses.field(default_factory=dict)
    lost: dict[str, int] = dataclasses.field(default_factory=dict)
    unpaired: dict[str, int] = dataclasses.field(default_factory=dict)
    unlabelled: dict[str, int] = dataclasses.field(default_factory=dict)
    counted: dict[str, int] = dataclasses.field(default_factory=dict)
    waiting: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    replays: list[str] = dataclasses.field(default_factory=list)
    coverage: float = 1.0
    resumed: float = 0.0
    backend: str = ""
    workers: int = 1
    shares: int = 0
    passes: int = 1
    bytes_read: int = 0
    seconds: float = 0.0
    times: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def throughput(self) -> float:
        """Uncompressed bytes a second."""
        return self.bytes_read / self.seconds if self.seconds else 0.0

    def __add__(self, other: Report) -> Report:
        """The report of two calls together. Counts and times add up, and lists are joined."""
        if not isinstance(other, Report):
            return NotImplemented
        names = [field.name for field in dataclasses.fields(Report)]
        values = {name: _add(getattr(self, name), getattr(other, name)) for name in names}
        values["skipped"] = self.skipped | other.skipped
        values["workers"] = max(self.workers, other.workers)
        # These two are parts of the work, so each call counts by its trains.
        for name, of_no_trains in (("coverage", 1.0), ("resumed", 0.0)):
            trains = getattr(self, name) * self.trains + getattr(other, name) * other.trains
            values[name] = trains / values["trains"] if values["trains"] else of_no_trains
        return Report(**values)

    def __repr__(self) -> str:
        lines = [
            f"{self.processed:,} of {self.trains:,} trains in {self.seconds:.3g} s: "
            f"{format_bytes(self.bytes_read)} at {format_bytes(self.throughput)}/s "
            f"({self.backend}, {counted(self.workers, 'worker')}, "
            f"{counted(self.shares, 'share')})"
        ]
        if self.coverage < 1:
            lines.append(f"partial: {self.coverage:.0%} of the work")
        if self.resumed:
            lines.append(f"resumed: {self.resumed:.0%} of the work came from the checkpoint")
        for title, ids in (("missing", self.missing), ("dropped", self.dropped)):
            if ids:
                lines.append(f"{title}: {len(ids):,} ({_some(ids, ', ')})")
        if self.skipped:
            reasons = [f"{train_id}: {reason}" for train_id, reason in self.skipped.items()]
            lines.append(f"skipped: {len(reasons):,}\n    " + _some(reasons, "\n    "))
        tallies = {
            "trains absent": self.lost,
            "frames unpaired": self.unpaired,
            "rows unlabelled": self.unlabelled,
            "counted": self.counted,
        }
        for title, counts in tallies.items():
            if any(counts.values()):
                lines.append(f"{title}: " + ", ".join(f"{k} {n:,}" for k, n in counts.items() if n))
        for awaited, ids in self.waiting.items():
            trains = f"{len(ids):,} ({ids[0]} to {ids[-1]}) " if ids else ""
            lines.append(f"waiting: {trains}for {awaited}")
        if self.replays:
            lines.append(f"replayed: {len(self.replays):,}\n    " + _some(self.replays, "\n    "))
        if self.times:
            lines.append("seconds: " + ", ".join(f"{k} {t:.3f}" for k, t in self.times.items()))
        return "\n  ".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def total_of(reports: Sequence[Report]) -> Report:
    """The sum of reports. Adding them by halves copies their lists of trains less often."""
    half = len(reports) // 2
    return total_of(reports[:half]) + total_of(reports[half:]) if half else reports[0]


def _add(first: Any, second: Any) -> Any:
    """Two values of one of the report's fields together, whatever the field's type."""
    if isinstance(first, dict):
        in_both = {key: _add(first[key], second[key]) for key in first.keys() & second.keys()}
        return first | second | in_both
    if isinstance(first, str):
        return join_words(first, second)
    return first + second


def join_words(first: str, second: str) -> str:
    """Two lists of words with commas as one, in which no word comes twice."""
    return ", ".join(dict.fromkeys(f"{first}, {second}".split(", ")))


def _some(items: Sequence[object], separator: str) -> str:
    """The first few items."""
    shown = [str(item) for item in items[:_LISTED]]
    if len(items) > _LISTED:
        shown.append("...")
    return separator.join(shown)
