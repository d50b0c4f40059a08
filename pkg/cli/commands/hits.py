"""``trainmap hits``, and the files with which its hits leave for other programs."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trainmap as tm

from .. import values
from ..display import Answer, counted
from ..errors import UsageError
from ..flags import flag, spelt, switch
from ..reduction import CommandWork, Following
from ..shared_flags import Auxiliary, Placing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import DataArray, Dataset

    from ...plotting.images import Placement
    from ..inputs import Input
    from ..invocation import Invocation

_SIGMAS, _WINDOW, _MIN_PEAKS = 4.0, 200, 10
_OF_SEARCH = ("snr", "min_pixels", "min_radius")  # Arguments of `kernels.peaks`.


class _InPhotons(float):
    """Marks the default, as a threshold that is typed is in the units of the data."""


@dataclasses.dataclass(frozen=True)
class Hits(Placing, Auxiliary, Following):
    """Count lit pixels or Bragg peaks, and find the hits."""

    heading = "analysis"
    unfolds_cells = True
    examples = (
        "proc/r0042 --plot",
        "raw/r0042 --constants dark.h5 -o hits.h5",
        "r0042 r0043 --cxi hits.cxi --event-list hits.lst",
        "proc/r0042 --peaks --geometry agipd.geom --threshold 10 --cxi hits.cxi",
    )

    threshold: float = flag(
        "X",
        "above which a pixel is lit: in the data's units, but the default is in photons",
        values.number,
        default=_InPhotons(0.7),
    )
    energy: float | None = flag("KEV", "the photon energy, for frames in keV", values.positive)
    sigmas: float = flag("N", "how far a hit stands out", values.positive, default=_SIGMAS)
    window: int = flag("N", "the frames it is compared with", values.count, default=_WINDOW)
    peaks: bool = switch("judge frames by their Bragg peaks; needs --geometry and --threshold")
    min_peaks: int | None = flag("N", f"the peaks of a hit (default: {_MIN_PEAKS})", values.count)
    snr: float | None = flag("N", "how far a peak stands out (default: 5)", values.positive)
    min_pixels: int | None = flag("N", "the pixels of a peak (default: 2)", values.count)
    min_radius: float | None = flag("PIXELS", "ignore peaks nearer to the beam", values.number)
    cxi: str | None = flag("FILE", "write the hits' frames to a CXI file", role="output")
    event_list: str | None = flag("FILE", "list that file's frames for CrystFEL", role="output")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_peak_flags()
        if self.event_list is None:
            return
        if self.cxi is None:
            raise UsageError("--event-list names the frames in the file of --cxi. Give that too.")
        if any(character.isspace() for character in self.cxi):
            raise UsageError("CrystFEL cuts the lines of an --event-list at spaces. Rename --cxi.")

    def _check_peak_flags(self) -> None:
        if not self.peaks:
            for name in ("min_peaks", *_OF_SEARCH):
                if getattr(self, name) is not None:
                    raise UsageError(f"{spelt(name)} goes with --peaks.")
        elif self.geometry is None or isinstance(self.threshold, _InPhotons):
            raise UsageError("--peaks needs a --geometry, and a --threshold in the data's units.")
        elif (self.energy, self.sigmas, self.window) != (None, _SIGMAS, _WINDOW):
            raise UsageError("--energy, --sigmas and --window are for lit pixels, and not --peaks.")
        elif self.cxi is not None and self.roi is not None:
            raise UsageError("--cxi lists the peaks of whole frames. Use --mask in place of --roi.")

    def _energy_of_xgms(self, frames: tm.Field, inputs: Sequence[Input]) -> float | None:
        """The runs' photon energy in keV, if it is needed for the default threshold."""
        from ...functors.h5.beam import ENERGIES, one_energy

        units = (frames.units or frames.usual_units or "").lower()
        if units not in ENERGIES or not isinstance(self.threshold, _InPhotons):
            return None
        if any(found.kind != "run" for found in inputs):
            return None
        return one_energy([found.aux.run.photon_energy() for found in inputs])

    def work(self, call: Invocation, inputs: Sequence[Input]) -> CommandWork:
        from ...kernels.analyses.crystals import crystals_analysis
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
        by = RUN if len(inputs) > 1 else None
        if self.peaks:
            peaks = self._peaks_in(frames, drawing.placement.geometry)
            analysis = crystals_analysis(peaks, described(frames), self.min_peaks or _MIN_PEAKS, by)
        else:
            given = USUAL_THRESHOLD if isinstance(self.threshold, _InPhotons) else self.threshold
            energy = self.energy or self._energy_of_xgms(described(frames), inputs)
            threshold = in_units_of(described(frames), given, energy)
            lit = tm.kernels.LitPixels(threshold, scaled=True, mask_bits=0)
            also = {"image": tm.Sum()}
            analysis = hits_analysis(frames, lit, self.sigmas, self.window, by=by, also=also)
            analysis = analysis.then(with_mean_image)

        def deliver(result: tm.Result) -> Answer:
            found = result["hits"]
            hits, frames, rate = int(found["hit"].sum()), found["hit"].size, float(found["rate"])
            headline = f"{counted(hits, 'hit')} in {counted(frames, 'frame')} ({rate:.2%})"
            facts: dict[str, object] = {"hits": hits, "frames": frames, "rate": rate}
            facts |= {"cxi": self.cxi, "event_list": self.event_list}
            shown = drawing
            if self.peaks and hits:
                best = functools.partial(self._draw_best_hit, inputs, found, drawing.placement)
                shown = dataclasses.replace(drawing, first=(best,))
            return delivery.deliver(self, call, result, shown, headline, facts, table="hits")

        return CommandWork(analysis, deliver)

    def _peaks_in(self, frames: tm.Functor, geometry: object) -> tm.Functor:
        from ..inputs import described

        bits = self.bits_with(geometry, described(frames))
        given = {name: value for name in _OF_SEARCH if (value := getattr(self, name)) is not None}
        found: tm.Functor = tm.kernels.peaks(
            frames, geometry, threshold=self.threshold, mask_bits=bits, **given
        )
        return found

    def _flagged(
        self, inputs: Sequence[Input], flags: DataArray | None, *, whole: bool = False
    ) -> tm.Functor:
        """The corrected frames whose flags are true, or without flags all of them."""
        from .. import selection

        sources = []
        for found in inputs:
            source = selection.choose_trains(found)
            if flags is not None:
                source = selection.keep_flagged(found, source, flags)
            sources.append(selection.prepare(self, source, masked=self.peaks, whole=whole))
        return selection.end_to_end(inputs, sources, may_be_empty=True)

    def _draw_best_hit(
        self, inputs: Sequence[Input], hits: Dataset, placement: Placement, axes: Axes
    ) -> None:
        """Read the frame with most peaks once more, since a result holds no frames."""
        import numpy as np

        from ...plotting.analyses import marked_hit

        is_best = np.arange(hits["hit"].size) == hits["peaks"].values.argmax()
        source = self._flagged(inputs, hits["hit"].copy(data=is_best))
        frame = tm.reduce({"frame": tm.Collect()}, source, backend="serial")["frame"]["value"]
        collect = {name: tm.Collect(name) for name in ("module", "ss", "fs")}
        peaks = tm.reduce(collect, self._peaks_in(source, placement.geometry), backend="serial")
        module, ss, fs = (peaks[name]["value"].values for name in collect)
        marked_hit(axes, frame[0], module, ss, fs, placement)

    def second_pass(
        self, call: Invocation, inputs: Sequence[Input], result: tm.Result | None
    ) -> None:
        """Read the hits once more, whole, and write them for ``--cxi`` and ``--event-list``."""
        from ...functors.files.commit import commit
        from .. import geometry
        from ..logs import log

        if self.cxi is None:
            return
        # The other MPI ranks get their work from rank 0.
        hits = self._flagged(inputs, None if result is None else result["hits"]["hit"], whole=True)
        peaks = None
        if self.peaks:
            peaks = self._peaks_in(hits, geometry.drawing(self.geometry, hits).placement.geometry)
        options = dict(call.options)
        if self.checkpoint is not None:
            options["checkpoint"] = f"{self.checkpoint}.cxi"
        written = tm.kernels.write_cxi(hits, self.cxi, peaks=peaks, overwrite=self.force, **options)
        if result is None:
            return
        if skipped := written.report.skipped:
            log.warning("%s lacks the hits of trains that failed: %s", self.cxi, skipped)
        if self.event_list is not None:
            with commit(self.event_list, overwrite=self.force) as file:
                for frame in range(int(written["cxi"]["rows"].sum())):
                    file.write(b"%s //%d\n" % (os.fsencode(self.cxi), frame))
