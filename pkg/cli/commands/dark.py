"""``trainmap dark``."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import trainmap as tm

from .. import values
from ..display import Answer, counted
from ..errors import UsageError
from ..flags import flag
from ..shared_flags import Choosing, Placing, Running, Saving

if TYPE_CHECKING:
    from ..invocation import Invocation


@dataclasses.dataclass(frozen=True)
class Dark(Placing, Choosing, Running, Saving):
    """Measure offsets, noise and bad pixels from dark runs."""

    heading = "analysis"
    examples = (
        "r0001 -o dark.h5 --plot",
        "r0001 --medium r0002 --low r0003 --gain 60,2,0.4 -o dark.h5",
    )

    medium: list[str] | None = flag(
        "PATH", "the dark in medium gain; PATH is in high", role="input", nargs="+"
    )
    low: list[str] | None = flag("PATH", "the dark in low gain", role="input", nargs="+")
    gain: list[float] | None = flag("LIST", "ADU for a photon in each stage", values.numbers)
    layout: str | None = flag(
        "NAME", "agipd, dssc, jungfrau, jungfrau-packed, lpd or plain (default: the detector's)"
    )
    sigmas: float = flag("N", "how far off a bad pixel is", values.positive, default=5.0)
    offset_limits: values.Interval = flag("LOW:HIGH", "of a good pixel, in ADU", values.interval)
    noise_limits: values.Interval = flag("LOW:HIGH", "of a good pixel, in ADU", values.interval)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low and not self.medium:
            raise UsageError("--low needs --medium too.")
        if self.writes_table:
            raise UsageError("Constants are no table. Give an --output that ends in .h5.")

    def run(self, call: Invocation) -> Answer | None:
        from .. import delivery, geometry, selection
        from ..inputs import Input

        stages = [paths for paths in (self.paths, self.medium, self.low) if paths]
        runs = [selection.choose_trains(Input(self, call, paths)) for paths in stages]
        if self.roi is not None:
            runs = [run.roi(self.roi) for run in runs]
        drawing = geometry.drawing(self.geometry, runs[0])
        constants = tm.kernels.darks(
            runs,
            layout=self.layout,
            gain=self.gain,
            sigmas=self.sigmas,
            offset_limits=self.offset_limits,
            noise_limits=self.noise_limits,
            **call.options,
        )
        if not call.leads:
            return None
        assert constants.mask is not None
        bad = constants.mask.any(axis=(0, 1))
        headline = f"{counted(int(bad.sum()), 'bad pixel')} of {bad.size:,}, in any cell or stage"
        facts = {"bad_pixels": bad.sum(), "pixels": bad.size}
        return delivery.deliver(self, call, constants.to_result(), drawing, headline, facts)
