"""``trainmap demo``."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .. import values
from ..display import Answer, counted
from ..errors import Failure
from ..flags import Command, flag, switch

if TYPE_CHECKING:
    from ..invocation import Invocation

_NO_GEOMETRY = (
    "The assembled image and the ring profile are left out, since they need pyFAI and "
    "EXtra-geom: pip install 'trainmap[geometry]'."
)


@dataclasses.dataclass(frozen=True)
class Demo(Command):
    """Analyse a synthetic experiment, check it against the truth, and draw it."""

    examples = ("", "--output demo --keep")

    output: str = flag(
        "FOLDER", "for the picture", default="trainmap-demo", names=["-o", "--output"]
    )
    workers: int | None = flag(
        "N", "how many (default: the cores you may use)", values.count, names=["-j", "--workers"]
    )
    keep: bool = switch("leave the synthetic runs in that folder, to try the other commands")
    force: bool = switch("replace what an earlier demo left there")

    def forces(self) -> bool:
        return self.force

    def run(self, call: Invocation) -> Answer:
        from ...functors.runtime.machine import format_bytes
        from ...plotting import figures
        from ..demo_experiment import SIZE, Story

        start, folder = time.monotonic(), Path(self.output)
        picture = str(folder / "demo.png")
        call.outputs.claim("--output", picture)
        with (
            _data_folder(folder, keep=self.keep, force=self.force) as data,
            contextlib.ExitStack() as files,
        ):
            print(f"Writing {format_bytes(SIZE.nbytes)} of synthetic AGIPD-1M runs ...", flush=True)
            story = Story(data, SIZE, {"workers": self.workers, "progress": False}, files)
            chapters = []
            for chapter in story.chapters():
                print(chapter.line(), flush=True)
                chapters.append(chapter)
            speed = story.speed()
        title = "A synthetic AGIPD-1M experiment: from raw frames to results"
        with figures.new_figure(title) as figure:
            story.draw(figure)
            figures.save(figure, picture, self.force)
        failed = [chapter.name for chapter in chapters if not chapter.passed]
        notes = [_NO_GEOMETRY] if story.geometry is None else []
        seconds = time.monotonic() - start
        checks = [
            {"name": name, "passed": passed, "finding": finding, "seconds": report.seconds}
            for name, report, finding, passed in chapters
        ]
        lines = [
            *notes,
            f"{len(chapters) - len(failed)} of {len(chapters)} checks passed in {seconds:.0f} s, "
            "which on a first run includes compiling.",
            f"Throughput: {format_bytes(speed.throughput)}/s of raw frames corrected and summed, "
            f"by {counted(speed.workers, 'worker')}.",
            f"wrote {picture}, and kept the runs in {folder}" if self.keep else f"wrote {picture}",
        ]
        facts = {"command": "demo", "passed": not failed, "checks": checks, "plot": picture}
        facts |= {"throughput": speed.throughput, "workers": speed.workers}
        failure = f"These differ from the planted truth: {', '.join(failed)}." if failed else None
        return Answer(facts | {"seconds": seconds, "notes": notes}, "\n".join(lines), failure)


@contextlib.contextmanager
def _data_folder(output: Path, *, keep: bool, force: bool) -> Iterator[Path]:
    """Beside the picture, since a temporary folder may be small, or held in memory."""
    from ...functors.runtime.machine import format_bytes
    from ..demo_experiment import RUNS, SIZE

    old = [file for name in RUNS for file in (output / name).glob("RAW-R000?-*.h5")] if keep else []
    if old and not force:
        raise Failure(f"{old[0].parent} exists. Choose another --output, or pass --force.")
    if (free := shutil.disk_usage(output).free) < 1.1 * SIZE.nbytes:
        raise Failure(
            f"The demo writes {format_bytes(SIZE.nbytes)} for a while, but {output} has only "
            f"{format_bytes(free)} free. Choose another --output."
        )
    for file in old:
        file.unlink()
    if keep:
        yield output
        return
    with tempfile.TemporaryDirectory(prefix="runs-", dir=output) as name:
        yield Path(name)
