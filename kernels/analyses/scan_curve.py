"""From the reduction of a scan to its dataset."""

from __future__ import annotations

import dataclasses
import json

import trainmap as tm

from ...results.analyses.scan import SIDES, curve_of, sides_in
from ..pixels import Array
from .analysis import attributes
from .scan_sums import REASONS


@dataclasses.dataclass(frozen=True)
class CurveMaker:
    """Finishes the reduction of a scan.

    Attributes
    ----------
    delays
        The grouping by delay.
    units
        Those of the signal over I0.
    settings
        What else must be the same in curves that are pooled, in words.
    """

    absorption: bool
    delays: object
    units: str | None
    settings: str

    def __call__(self, result: tm.Result) -> tm.Result:
        import xarray

        reduced = result["scan"]
        reduced = reduced.rename({reduced["left_out"].dims[0]: "delay"})
        sums = {str(name): variable.values for name, variable in reduced.data_vars.items()}
        left_out = _frames_left_out(sums.pop("left_out"))
        for side in sides_in(sums):
            if side != "dark" and result.coverage == 1 and not sums[f"{side}_count"].any():
                raise tm.DataError(_why_no_frames(side, left_out))

        variables = {}
        for name, array in curve_of(sums, self.absorption).items():
            curve = name.removesuffix("_error")
            has_units = curve in SIDES or (curve == "difference" and not self.absorption)
            units = {"units": self.units} if has_units and self.units else {}
            variables[name] = reduced["scatter_0"].dims, array, units
        delays: object = "steps"
        if isinstance(self.delays, tm.Bins):
            delays = tm.Bins("delay", self.delays.edges)
        parameters = f"{delays}, absorption={self.absorption}"
        attrs = attributes(reduced, "scan", parameters, ["delay"])
        attrs["settings"] = json.dumps([*json.loads(reduced.attrs["settings"]), self.settings])
        attrs["absorption"] = int(self.absorption)
        report = dataclasses.replace(result.report, counted=result.report.counted | left_out)
        return tm.Result({"scan": xarray.Dataset(variables, reduced.coords, attrs)}, report)


def _frames_left_out(counts: Array) -> dict[str, int]:
    """By reason, from counts of (delay, reason, ...). A frame that gave any pixel was used."""
    pixels = tuple(range(2, counts.ndim))
    totals = counts.min(axis=pixels).sum(axis=0).tolist()
    return {reason: total for reason, total in zip(REASONS, totals, strict=True) if total}


def _why_no_frames(side: str, left_out: dict[str, int]) -> str:
    what = "has" if side == "signal" else f"is {side!r} and has"
    counts = "".join(f" There are {count:,} {reason}." for reason, count in left_out.items())
    return (
        f"No frame {what} a signal, an I0 and a delay.{counts} Check the pattern, the slots, the "
        "bins, and that no module of the ROI is absent or masked throughout."
    )
