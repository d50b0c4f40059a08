"""The measurements of ``trainmap bench`` as notes, a table and a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..engine.call import PHASES
from ..functors.runtime.machine import format_bytes
from ..plotting import figures
from .display import counted, table
from .measuring import Bottleneck, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOO_SHORT = 0.5


def notes_on(rows: Sequence[Row], counts: Sequence[int], forgets: bool | None) -> list[str]:
    last = rows[-1]
    notes = ["GB/s count uncompressed bytes. 'bare' reads the same stored bytes, and does no more."]
    if forgets is None:
        notes = ["These data are not read from HDF5 chunks, so there is no bare or cold read."]
    elif not forgets:
        notes.append("The cache cannot be dropped on this file system, so there is no cold read.")
    if len(rows) < len(counts):
        notes.append(f"The time ran out after {counted(last.workers, 'worker')}. Raise --seconds.")
    if last.warm.report.workers < last.workers:
        notes.append(f"The sample has work for only {last.warm.report.workers} of the workers.")
    if last.warm.report.seconds < _TOO_SHORT:
        notes.append(
            f"A job took only {last.warm.report.seconds:.2g} s, so starting it weighs on the "
            "figures. More data or --seconds give better ones."
        )
    return notes


def as_table(rows: Sequence[Row]) -> str:
    def rate(value: float | None, unit: float) -> str:
        if value is None:
            return "-"
        return f"{value / unit:,.0f}" if value / unit >= 100 else f"{value / unit:.3g}"

    lines = []
    for facts in (row.facts() for row in rows):
        line = [facts["workers"], f"{facts['trains']:,}", format_bytes(facts["bytes"])]
        for timing in (facts["warm"], facts["cold"] or {}):
            line.append(rate(timing.get("bytes_per_second"), 1e9))
            line.append(rate(timing.get("frames_per_second"), 1))
            line.append(rate(timing.get("bare_bytes_per_second"), 1e9))
        lines.append(line)
    header = ["workers", "trains", "size"]
    for cache in ("warm", "cold"):
        header += [f"{cache} GB/s", "frames/s", "bare GB/s"]
    return table(header, lines, ">" * len(header))


def draw(
    figure: Figure, rows: list[dict[str, Any]], all_verdicts: Mapping[str, Bottleneck | None]
) -> None:
    verdicts = {cache: each for cache, each in all_verdicts.items() if each is not None}
    caches = list(verdicts)
    speed, *splits = figures.grid(figure, 1 + len(caches))
    places, workers = range(len(rows)), [str(row["workers"]) for row in rows]
    for cache, colour, axes in zip(caches, (figures.ORANGE, figures.BLUE), splits, strict=False):
        for key, name, style in (("", "trainmap", "o-"), ("bare_", "bare read", "s--")):
            rates = [row[cache][f"{key}bytes_per_second"] for row in rows]
            if None not in rates:
                rates = [rate / 1e9 for rate in rates]
                speed.plot(places, rates, style, color=colour, ms=4, label=f"{name}, {cache}")
        bottom = [0.0] * len(rows)
        for phase, shade in zip(PHASES, (*(f"C{n}" for n in range(5)), "#d8d8d8"), strict=True):
            shares = [_share(row, cache, phase) for row in rows]
            axes.bar(places, shares, 0.6, bottom, label=phase, color=shade)
            bottom = [low + share for low, share in zip(bottom, shares, strict=True)]
        axes.set(ylabel="share of the time (%)", ylim=(0, 100))
        found = verdicts[cache]
        best = counted(found.workers, "worker")
        axes.set_title(f"{cache.capitalize()}: bound by {found.bound}; use {best}")
    splits[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    for axes in (speed, *splits):
        axes.set_xticks(places, workers)
        axes.set(xlabel="workers", xlim=(-0.5, len(rows) - 0.5))
    speed.set(ylabel="uncompressed GB/s", ylim=(0, None))
    speed.set_title("Throughput")
    speed.legend()
    if size := rows[-1]["bytes"] / rows[-1]["frames"] / 1e9:
        scale = (lambda rate: rate / size, lambda frames: frames * size)
        speed.secondary_yaxis("right", functions=scale).set_ylabel("frames/s")


def _share(row: dict[str, Any], cache: str, phase: str) -> float:
    """Of a worker's time. Workers that wait while the caller merges count as merging."""
    times = dict(row[cache]["times"])
    times["planning"] *= row["workers_used"]
    times["merging"] = min(times["merging"] * row["workers_used"], times["idling"])
    times["idling"] -= times["merging"]
    return float(100 * times[phase] / sum(times.values()))
