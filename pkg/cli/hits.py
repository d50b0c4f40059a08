"""``trainmap hits``, and the files with which its hits leave for other programs."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trainmap as tm
from trainmap import kernels

from ..functors.files.commit import commit
from ..kernels.analyses.hits import hits_analysis
from ..kernels.analyses.mean_image import with_mean_image
from . import geometry, plots
from .analyses import corrected_frames
from .delivery import deliver
from .display import Answer, counted
from .errors import UsageError
from .inputs import RUN, Input, described
from .invocation import Invocation
from .jobs import CommandWork, execute
from .logs import log
from .selection import choose_trains, end_to_end, keep_flagged, prepare

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def hits(call: Invocation) -> Answer | None:
    return execute(call, hits_job)


def hits_job(call: Invocation, inputs: Sequence[Input]) -> CommandWork:
    if call.event_list is not None and call.cxi is None:
        raise UsageError("--event-list names the frames in the file of --cxi. Give that too.")
    if call.event_list is not None and any(character.isspace() for character in call.cxi):
        raise UsageError("CrystFEL cuts the lines of an --event-list at spaces. Rename the --cxi.")
    sources = [corrected_frames(found, masked=True) for found in inputs]
    if call.cxi is not None and len(described(sources[0]).shape) < 2 and call.roi is None:
        raise UsageError("--cxi takes images, and these frames have fewer than two axes.")
    layout = geometry.load(call.geometry, sources[0])
    analysis = hits_analysis(
        end_to_end(inputs, sources),
        kernels.LitPixels(call.threshold, scaled=True, mask_bits=0),
        call.sigmas,
        call.window,
        by=RUN if len(inputs) > 1 else None,
        also={"image": tm.Sum()},
    )

    def answer(result: tm.Result) -> Answer:
        found = result["hits"]
        count, frames, rate = int(found["hit"].sum()), found["hit"].size, float(found["rate"])
        headline = f"{counted(count, 'hit')} in {counted(frames, 'frame')} ({rate:.2%})"

        def draw(figure: Figure) -> None:
            lit_axes, rate_axes = plots.beside_mean_frame(
                figure, result["image"]["mean"], layout, 2
            )
            plots.lit_pixels(lit_axes, found)
            live_run = bool(call.follow) and inputs[0].kind == "run"
            plots.hit_rate(rate_axes, found, against_time=live_run)

        files = {"cxi": call.cxi, "event_list": call.event_list}
        return deliver(call, result, draw, headline, hits=count, frames=frames, rate=rate, **files)

    return CommandWork(
        analysis.then(with_mean_image), answer, functools.partial(_export, call, inputs)
    )


def _export(call: Invocation, inputs: Sequence[Input], result: tm.Result | None) -> None:
    """Read the hits once more, whole, and write them for ``--cxi`` and ``--event-list``."""
    if call.cxi is None:
        return
    sources = []
    for found in inputs:
        source = choose_trains(found)
        if result is not None:  # The other MPI ranks get their work from rank 0.
            source = keep_flagged(found, source, result["hits"]["hit"])
        sources.append(prepare(call, source, whole=True))
    options = dict(call.options)
    if call.checkpoint is not None:
        options["checkpoint"] = f"{call.checkpoint}.cxi"
    written = kernels.write_cxi(
        end_to_end(inputs, sources), call.cxi, overwrite=call.force, **options
    )
    if result is None:
        return
    if written.report.skipped:
        log.warning("%s lacks the hits of trains that failed: %s", call.cxi, written.report.skipped)
    if call.event_list is not None:
        with commit(call.event_list) as file:
            for frame in range(int(written["cxi"]["rows"].sum())):
                file.write(b"%s //%d\n" % (os.fsencode(call.cxi), frame))
