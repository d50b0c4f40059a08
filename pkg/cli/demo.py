"""``trainmap demo``."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..functors.runtime.machine import format_bytes
from . import plots
from .analyses import noise_histogram
from .demo_experiment import RUNS, Chapter, Size, Story
from .display import Answer, counted
from .errors import Failure
from .invocation import Invocation

SIZE = Size()
_NO_GEOMETRY = (
    "The assembled image and the ring profile are left out, since they need pyFAI and "
    "EXtra-geom: pip install 'trainmap[geometry]'."
)


def demo(call: Invocation) -> Answer:
    start, folder = time.monotonic(), Path(call.output)
    picture = str(folder / "demo.png")
    call.outputs.claim("--output", picture)
    with (
        _data_folder(folder, keep=call.keep, force=call.force) as data,
        contextlib.ExitStack() as files,
    ):
        print(f"Writing {format_bytes(SIZE.nbytes)} of synthetic AGIPD-1M runs ...", flush=True)
        story = Story(data, SIZE, call.options | {"progress": False}, files)
        chapters = []
        for chapter in story.chapters():
            print(_line(chapter), flush=True)
            chapters.append(chapter)
        speed = story.speed()
    with plots.figure(
        picture, "A synthetic AGIPD-1M experiment: from raw frames to results"
    ) as figure:
        _draw(figure, story)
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
        f"Throughput: {format_bytes(speed.throughput)}/s of raw frames corrected and summed, by "
        f"{counted(speed.workers, 'worker')}.",
        f"wrote {picture}, and kept the runs in {folder}" if call.keep else f"wrote {picture}",
    ]
    facts = {"command": "demo", "passed": not failed, "checks": checks, "plot": picture}
    facts |= {"throughput": speed.throughput, "workers": speed.workers}
    failure = f"These differ from the planted truth: {', '.join(failed)}." if failed else None
    return Answer(facts | {"seconds": seconds, "notes": notes}, "\n".join(lines), failure)


def _line(chapter: Chapter) -> str:
    mark = "ok" if chapter.passed else "WRONG"
    return f"  {mark:5} {chapter.name:15} {chapter.report.seconds:5.1f} s  {chapter.finding}"


@contextlib.contextmanager
def _data_folder(output: Path, *, keep: bool, force: bool) -> Iterator[Path]:
    """Beside the picture, since a temporary folder may be small, or held in memory."""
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


def _draw(figure: Any, story: Story) -> None:
    truth, assembled = story.truth, story.geometry is not None
    layout = ["ABC", "ADE"] if assembled else ["BCE"]
    options = {"width_ratios": [2.15, 1, 1]} if assembled else {}
    axes = figure.subplot_mosaic([list(row) for row in layout], **options)
    figure.set_size_inches((14, 6.4) if assembled else (12, 3.8))
    figure.get_layout_engine().set(wspace=0.04, hspace=0.05)

    noise_histogram(axes["B"], story.constants)
    axes["B"].set_title("Darks: noise in each gain stage")
    plots.lit_pixels(axes["C"], story.hits)
    axes["C"].set_title(f"Hits: {axes['C'].get_title('left')}".replace("hits in", "of"))
    if assembled:
        plots.image(axes["A"], story.image, "mean signal", story.geometry)
        axes["A"].set_title(f"Corrected frames: the mean of {story.hits['hit'].size}")
        top = float(story.profile.max())
        dashed = {"color": plots.GREY, "linewidth": 0.8, "linestyle": "--"}
        axes["D"].vlines(story.rings, 0, 1.03 * top, label="planted rings", **dashed)
        plots.profile(axes["D"], story.profile)
        axes["D"].set_ylim(0, 1.2 * top)
        axes["D"].legend(loc="upper left")
        axes["D"].set_title("Azimuthal profile")
    axes["E"].plot(truth.delays, truth.curve, "--", color=plots.GREY, lw=0.8, label="planted")
    plots.delay_curve(axes["E"], story.curve, "ratio", "on / off", linestyle="", label="measured")
    axes["E"].legend()
    axes["E"].set_title("Pump-probe scan, normalised by I0")
