"""``trainmap hits``, and the files with which its hits leave for other programs."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trainmap as tm

from .. import values
from ..display import Answer, counted
from ..errors import UsageError
from ..flags import flag
from ..reduction import CommandWork, Following
from ..shared_flags import Placing

if TYPE_CHECKING:
    from ..inputs import Input
    from ..invocation import Invocation


@dataclasses.dataclass(frozen=True)
class Hits(Placing, Following):
    """Count lit pixels and find the hits."""

    heading = "analysis"
    unfolds_cells = True
    examples = (
        "proc/r0042 --plot",
        "raw/r0042 --constants dark.h5 -o hits.h5",
        "r0042 r0043 --cxi hits.cxi --event-list hits.lst",
    )

    threshold: float | None = flag(
        "X", "above which a pixel is lit, in the data's units (default: 0.7 photons)", values.number
    )
    energy: float | None = flag("KEV", "the photon energy, for frames in keV", values.positive)
    sigmas: float = flag("N", "how far a hit stands out", values.positive, default=4.0)
    window: int = flag("N", "the frames it is compared with", values.count, default=200)
    cxi: str | None = flag("FILE", "write the hits' frames to a CXI file", role="output")
    event_list: str | None = flag("FILE", "list that file's frames for CrystFEL", role="output")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.event_list is None:
            return
        if self.cxi is None:
            raise UsageError("--event-list names the frames in the file of --cxi. Give that too.")
        if any(character.isspace() for character in self.cxi):
            raise UsageError("CrystFEL cuts the lines of an --event-list at spaces. Rename --cxi.")

    def work(self, call: Invocation, inputs: Sequence[Input]) -> CommandWork:
        from ...kernels.analyses.hits import USUAL_THRESHOLD, hits_analysis, in_units_of
        from ...kernels.analyses.mean_image import with_mean_image
        from .. import delivery, geometry, selection
        from ..inputs import RUN, described

        sources = selection.corrected_frames(self, inputs, masked=True)
        if self.cxi is not None and len(described(sources[0]).shape) < 2 and self.roi is None:
            raise UsageError("--cxi takes images, and these frames have fewer than two axes.")
        live_run = self.follow and inputs[0].kind == "run"
        drawing = geometry.drawing(self.geometry, sources[0], against_time=live_run)
        frames = selection.end_to_end(inputs, sources)
        given = USUAL_THRESHOLD if self.threshold is None else self.threshold
        threshold = in_units_of(described(frames), given, self.energy)
        analysis = hits_analysis(
            frames,
            tm.kernels.LitPixels(threshold, scaled=True, mask_bits=0),
            self.sigmas,
            self.window,
            by=RUN if len(inputs) > 1 else None,
            also={"image": tm.Sum()},
        )

        def deliver(result: tm.Result) -> Answer:
            found = result["hits"]
            hits, frames, rate = int(found["hit"].sum()), found["hit"].size, float(found["rate"])
            headline = f"{counted(hits, 'hit')} in {counted(frames, 'frame')} ({rate:.2%})"
            facts: dict[str, object] = {"hits": hits, "frames": frames, "rate": rate}
            facts |= {"cxi": self.cxi, "event_list": self.event_list}
            return delivery.deliver(self, call, result, drawing, headline, facts, table="hits")

        return CommandWork(analysis.then(with_mean_image), deliver)

    def second_pass(
        self, call: Invocation, inputs: Sequence[Input], result: tm.Result | None
    ) -> None:
        """Read the hits once more, whole, and write them for ``--cxi`` and ``--event-list``."""
        from ...functors.files.commit import commit
        from .. import selection
        from ..logs import log

        if self.cxi is None:
            return
        sources = []
        for found in inputs:
            source = selection.choose_trains(found)
            if result is not None:  # The other MPI ranks get their work from rank 0.
                source = selection.keep_flagged(found, source, result["hits"]["hit"])
            sources.append(selection.prepare(self, source, whole=True))
        options = dict(call.options)
        if self.checkpoint is not None:
            options["checkpoint"] = f"{self.checkpoint}.cxi"
        hits = selection.end_to_end(inputs, sources, may_be_empty=True)
        written = tm.kernels.write_cxi(hits, self.cxi, overwrite=self.force, **options)
        if result is None:
            return
        if skipped := written.report.skipped:
            log.warning("%s lacks the hits of trains that failed: %s", self.cxi, skipped)
        if self.event_list is not None:
            with commit(self.event_list, overwrite=self.force) as file:
                for frame in range(int(written["cxi"]["rows"].sum())):
                    file.write(b"%s //%d\n" % (os.fsencode(self.cxi), frame))
