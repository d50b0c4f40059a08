"""``trainmap azimuthal``."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trainmap as tm

from ..errors import UsageError
from ..flags import switch
from ..reduction import CommandWork, Following
from ..shared_flags import Integrating

if TYPE_CHECKING:
    from ..inputs import Input
    from ..invocation import Invocation


@dataclasses.dataclass(frozen=True)
class AzimuthalCommand(Integrating, Following):
    """Integrate frames to I(q), or to a cake."""

    examples = (
        "r0042 --geometry agipd.geom --distance 0.2 --energy 9.3 --plot",
        "master.h5 --geometry eiger.poni --npt 1000 --per-frame -o profiles.h5",
        "master.h5 --geometry master.h5 -o profile.csv",
    )

    per_frame: bool = switch("keep each frame's profile too")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_frame and self.writes_table:
            raise UsageError("--per-frame gives more than one table. Give an --output in .h5.")

    def work(self, call: Invocation, inputs: Sequence[Input]) -> CommandWork:
        from ...kernels import integrate
        from ...kernels.analyses.analysis import Analysis
        from ...kernels.analyses.mean_image import with_mean_image
        from .. import delivery, geometry, selection
        from ..inputs import described

        sources = selection.corrected_frames(self, inputs, masked=True)
        drawing = geometry.drawing(self.geometry, sources[0])
        analysis = Analysis.of(
            integrate,
            selection.end_to_end(inputs, sources),
            self.integration(drawing.placement.geometry, described(sources[0])),
            per_frame=self.per_frame,
            also={"image": tm.Sum()},
        )
        return CommandWork(
            analysis.then(with_mean_image),
            lambda result: delivery.deliver(self, call, result, drawing, table="profile"),
        )
