"""``trainmap bench``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import trainmap as tm

from ..engine.call import PHASES
from ..functors.files.commit import commit
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import format_bytes
from . import plots
from .display import Answer, counted, table, to_json
from .errors import UsageError
from .info import storage_of
from .inputs import Input
from .invocation import Invocation
from .logs import log
from .measuring import Bench, Bottleneck, Row, verdict
from .script import Script
from .selection import open_source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_WORKERS = 4096
_TOO_SHORT = 0.5


def bench(call: Invocation) -> Answer:
    counts = _counts(call.workers or [tm.default_workers()])
    script = None if call.script is None else Script.load(call.script)
    found = Input(call, call.paths)
    source = open_source(found)
    options: tm.ReduceOptions = {"memory": call.memory, "progress": False}
    reducers: Any = {"sum": tm.Sum()}
    if script is not None:
        reducers = script.reducers_for(source, script.steps(source), {})
        if any(isinstance(reducer, tm.Write) for reducer in reducers.values()):
            raise UsageError(
                f"bench repeats its job on samples. Leave tm.Write out of {script.path}."
            )

    def job(positions: Array, workers: int) -> tm.Report:
        sample = source[positions] if script is None else script.steps(source[positions])
        return tm.reduce(reducers, sample, **options | {"workers": workers}).report

    timer, rows = Bench(source, job), []
    for row in timer.rows(counts, call.seconds):
        log.info("%s: %s", counted(row.workers, "worker"), row.warm.report)
        rows.append(row)
    filters = storage_of(source._bind().column("data"))["filters"]
    compressed = bool(filters) or found.kind in ("zarr", "chunks")
    verdicts = {cache: verdict(rows, cache, compressed) for cache in ("warm", "cold")}
    decisive = verdicts["cold"] or verdicts["warm"]
    assert decisive is not None
    notes = _notes(rows, counts, timer.forgets)
    facts = {
        "command": "bench",
        "job": "sum" if script is None else script.path,
        "rows": [row.facts() for row in rows],
        "cache_dropped": bool(timer.forgets),
        "verdicts": {cache: each and each._asdict() for cache, each in verdicts.items()},
        "bound": decisive.bound,
        "workers": decisive.workers,
        "notes": notes,
    }
    sentences = [
        f"{cache.capitalize()}: bound by {each.bound} ({each.reason}). "
        f"Use --workers {each.workers}."
        for cache, each in verdicts.items()
        if each is not None
    ]
    if call.output is not None:
        with commit(call.output) as file:
            file.write(f"{to_json(facts)}\n".encode())
    if call.plot is not None:
        with plots.figure(call.plot, f"bench: {call.title}, {facts['job']}") as figure:
            _draw(figure, [row.facts() for row in rows], verdicts)
    return Answer(facts, "\n".join([_table(rows), "", *notes, *sentences]))


def _counts(given: list[int]) -> list[int]:
    if given[-1] > _MOST_WORKERS:
        raise UsageError(f"--workers can be at most {_MOST_WORKERS}.")
    if len(given) > 1:
        return given
    return sorted({*(1 << power for power in range(given[0].bit_length())), given[0]})


def _notes(rows: Sequence[Row], counts: Sequence[int], forgets: bool | None) -> list[str]:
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


def _table(rows: Sequence[Row]) -> str:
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


def _draw(
    figure: Figure, rows: list[dict[str, Any]], all_verdicts: Mapping[str, Bottleneck | None]
) -> None:
    verdicts = {cache: each for cache, each in all_verdicts.items() if each is not None}
    caches = list(verdicts)
    speed, *splits = plots.panels(figure, 1 + len(caches))
    places, workers = range(len(rows)), [str(row["workers"]) for row in rows]
    for cache, colour, axes in zip(caches, (plots.ORANGE, plots.BLUE), splits, strict=False):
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
