"""``trainmap bench``."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import trainmap as tm

from .. import values
from ..display import Answer, counted, to_json
from ..errors import UsageError
from ..flags import flag
from ..shared_flags import Joining, Saving

if TYPE_CHECKING:
    from ...functors.runtime.arrays import Array
    from ..invocation import Invocation

_MOST_WORKERS = 4096


@dataclasses.dataclass(frozen=True)
class BenchCommand(Joining, Saving):
    """Measure throughput on your data, and tell what limits it."""

    heading = "analysis"
    always_saves = saves_result = False
    examples = ("r0042 --plot bench.png", "r0042 --script analysis.py --workers 8,16,32 --json")

    script: str | None = flag("FILE", "as for 'trainmap run' (default: a sum)", role="input")
    workers: list[int] | None = flag(
        "LIST",
        "the counts to try, or the most for 1, 2, 4, ... (default: the cores you may use)",
        values.counts,
        names=["-j", "--workers"],
    )
    seconds: float = flag("N", "about how long to measure", values.positive, default=60)
    memory: str | None = flag("SIZE", "the budget for results and buffers: 8GB", values.size)
    output: str | None = flag(
        "FILE", "a file for the JSON document", role="output", names=["-o", "--output"]
    )

    def script_path(self) -> str | None:
        return self.script

    def run(self, call: Invocation) -> Answer:
        from ...functors.files.commit import commit
        from ...plotting import figures
        from .. import bench_report, selection
        from ..contents import storage_of
        from ..inputs import Input
        from ..logs import log
        from ..measuring import Bench, verdict
        from ..script import Script

        counts = _counts(self.workers or [tm.default_workers()])
        script = None if self.script is None else Script.load(self.script)
        found = Input(self, call, self.paths, aux=self.aux or ())
        (source,) = selection.joined_frames(self, [found])
        reducers: Any = {"sum": tm.Sum()}
        if script is not None:
            reducers = script.reducers_for(source, script.steps(source), {})
            if any(isinstance(reducer, tm.Write) for reducer in reducers.values()):
                raise UsageError(
                    f"bench repeats its job on samples. Leave tm.Write out of {script.path}."
                )

        def job(positions: Array, workers: int) -> tm.Report:
            sample = source[positions] if script is None else script.steps(source[positions])
            return tm.reduce(
                reducers, sample, memory=self.memory, progress=False, workers=workers
            ).report

        timer, rows = Bench(source, job), []
        for row in timer.rows(counts, self.seconds):
            log.info("%s: %s", counted(row.workers, "worker"), row.warm.report)
            rows.append(row)
        filters = storage_of(source._bind().column("data"))["filters"]
        compressed = bool(filters) or found.kind in ("zarr", "chunks")
        verdicts = {cache: verdict(rows, cache, compressed) for cache in ("warm", "cold")}
        decisive = verdicts["cold"] or verdicts["warm"]
        assert decisive is not None
        notes = bench_report.notes_on(rows, counts, timer.forgets)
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
        if self.output is not None:
            with commit(self.output, overwrite=self.force) as file:
                file.write(f"{to_json(facts)}\n".encode())
        if self.plot is not None:
            with figures.new_figure(f"bench: {self.title}, {facts['job']}") as figure:
                bench_report.draw(figure, [row.facts() for row in rows], verdicts)
                figures.save(figure, self.plot, self.force)
        return Answer(facts, "\n".join([bench_report.as_table(rows), "", *notes, *sentences]))


def _counts(given: list[int]) -> list[int]:
    if given[-1] > _MOST_WORKERS:
        raise UsageError(f"--workers can be at most {_MOST_WORKERS}.")
    if len(given) > 1:
        return given
    return sorted({*(1 << power for power in range(given[0].bit_length())), given[0]})
