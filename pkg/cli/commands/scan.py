"""``trainmap scan``."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trainmap as tm

from .. import values
from ..display import Answer, counted
from ..errors import UsageError
from ..flags import flag, spelt, switch
from ..reduction import CommandWork, Following
from ..shared_flags import Auxiliary, Integrating

if TYPE_CHECKING:
    from ..inputs import Input
    from ..invocation import Invocation


@dataclasses.dataclass(frozen=True)
class Scan(Integrating, Auxiliary, Following):
    """Make a pump-probe curve: on minus off against delay, normalised by I0."""

    heading = "analysis"
    examples = (
        "proc/r0042 --aux raw/r0042 --plot",
        "r0042 --motor DELAY --pattern on,off,dark -o curve.csv",
        "r0042 --geometry agipd.geom --npt 200 --normalise 12:18 --outliers 5 --plot",
    )

    i0: str | None = flag("NAME", "a SOURCE,KEY, a dataset, or LITFRM (default: the only XGM)")
    motor: str | None = flag("NAME", "a SOURCE,KEY or dataset (default: the one that moves)")
    pattern: list[str | None] = flag(
        "LABELS",
        "on, off, dark or - for each frame in turn, or none if nothing is pumped",
        values.pattern,
        default="on,off",
    )
    slots: values.Choice = flag("RANGE", "the XGM's slot for each frame in turn", values.choice)
    pulse_ids: list[int] | None = flag(
        "LIST", "the detector's pulse ID for each slot, if frames are lost: 0:64:4", values.listed
    )
    per_pixel: bool = switch("keep the images, for a curve in each pixel")
    bins: values.Bins | None = flag("LOW:HIGH:N", "instead of the motor's steps", values.bins)
    tolerance: float | None = flag("X", "the motor's jitter within a step", values.positive)
    absorption: bool = switch("take the difference of -log(on) and -log(off)")
    outliers: float | None = flag("N", "leave out frames so many deviations off", values.positive)
    profiles: bool = switch("integrate each frame first, for a map against q and delay")
    normalise: values.Interval = flag(
        "LOW:HIGH", "divide each profile by its own signal there, and not by I0", values.interval
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalise is not None and self.i0 is not None:
            raise UsageError("Give --normalise or --i0, not both.")
        if not self._integrates:
            for name, default in _integration_defaults().items():
                if getattr(self, name) != default:
                    raise UsageError(f"{spelt(name)} goes with --profiles or --normalise.")

    @property
    def _integrates(self) -> bool:
        return self.profiles or self.normalise is not None or self.sectors is not None

    def settings(self) -> dict[str, object]:
        unused = [] if self._integrates else [spelt(name) for name in _integration_defaults()]
        return {name: value for name, value in super().settings().items() if name not in unused}

    def work(self, call: Invocation, inputs: Sequence[Input]) -> CommandWork:
        from ...kernels import scan
        from ...kernels.analyses.analysis import Analysis
        from .. import delivery, geometry, selection
        from ..inputs import described, for_each

        frames = selection.corrected_frames(self, inputs, masked=self._integrates)
        drawing = geometry.drawing(self.geometry, frames[0])
        units = {}
        if self._integrates:
            step = self.integration(drawing.placement.geometry, described(frames[0]))
            frames = [each.apply_frames(step).select("intensity") for each in frames]
            units = {step.axis: step.axis_units, "chi": "deg"}
        beside = for_each(inputs, lambda found: self._i0_and_delay(found.aux))
        used = self._chosen_keys(inputs)
        slow: dict[str, tm.Functor | str]
        if "match" in beside[0]:
            matched = [
                _matched(each, **others) for each, others in zip(frames, beside, strict=True)
            ]
            source = selection.end_to_end(inputs, matched)
            slow, field = {"i0": "i0", "delay": "delay"}, "det"
        elif len(inputs) == 1:
            source, slow, field = frames[0], dict(beside[0]), None
        else:  # Each run is joined on its own, since train IDs may recur in another.
            runs = zip(frames, beside, strict=True)
            source = selection.end_to_end(inputs, [tm.trains({"det": d, **b}) for d, b in runs])
            slow, field = {name: name for name in beside[0]}, "det"
        analysis = Analysis.of(
            scan,
            source,
            slow.get("i0"),
            slow["delay"],
            pattern=None if self.pattern == ["none"] else self.pattern,
            bins=self.bins and values.edges(self.bins),
            tolerance=self.tolerance,
            absorption=self.absorption,
            normalise=self.normalise,
            outliers=self.outliers,
            slots=self.slots,
            pulse_ids=self.pulse_ids,
            per_pixel=self.per_pixel or self._integrates,
            field=field,
            mask_bits=0 if self.mask_bits == 0 else None,
        )

        def deliver(result: tm.Result) -> Answer:
            result["scan"].attrs |= {name: key for name, key in used.items() if key is not None}
            for axis in units.keys() & result["scan"].coords.keys():
                result["scan"][axis].attrs["units"] = units[axis]
            delays = counted(result["scan"].sizes["delay"], "delay")
            headline = f"{delays} of {used['motor']}"
            if used["i0"] is not None:
                headline += f"; I0 from {used['i0']}"
            return delivery.deliver(self, call, result, drawing, headline, used)

        return CommandWork(analysis, deliver)

    def _i0_and_delay(self, slow: Input) -> dict[str, tm.Functor]:
        if slow.kind != "run" and not ((self.i0 or self.normalise) and self.motor):
            raise UsageError(
                "Name the datasets with --i0 and --motor, as this is no European XFEL run."
            )
        xgms, motors = (slow.run.xgms, slow.run.motors) if slow.kind == "run" else ([], [])
        found = {}
        match = slow.run.lit_frames(self.i0) if self.i0 and slow.kind == "run" else None
        if match is not None:
            if self.slots is not None or "dark" in self.pattern:
                raise UsageError("LITFRM tells each frame's pulse. Leave out --slots, and 'dark'.")
            found["match"] = match
        elif self.i0:
            found["i0"] = slow.beside(self.i0, "--i0", xgms)
        elif self.normalise is None:
            found["i0"] = slow.run.only("XGM", "--i0", xgms)
        if self.motor:
            found["delay"] = slow.beside(self.motor, "--motor", motors)
        else:
            found["delay"] = slow.run.only("motor", "--motor", slow.run.moving_motors())
        return found

    def _chosen_keys(self, inputs: Sequence[Input]) -> dict[str, str | None]:
        """What serves as I0 and as the motor, which must be the same in every run."""
        used = {}
        for name, given in (("i0", self.i0), ("motor", self.motor)):
            keys = {}
            for found in inputs:
                key = found.aux.run.chosen.get(f"--{name}") if found.aux.kind == "run" else given
                keys[key] = f"{key} in {found.name}"
            if len(keys) > 1:
                raise UsageError(f"Choose one --{name} for all runs: {', '.join(keys.values())}.")
            (used[name],) = keys
        return used


def _matched(frames: tm.Functor, match: tm.Functor, delay: tm.Functor) -> tm.Functor:
    """The frames, each with the energy that the facility has found for it as ``i0``."""
    from ..euxfel import ENERGY_OF_FRAME

    joined = tm.trains({"det": frames, "match": match}, on="pulseId")
    joined = joined.select("det", f"match.{ENERGY_OF_FRAME}")
    both = tm.trains({"both": joined, "delay": delay})
    return both.rename(
        {f"both.{joined.resolve('det')}": "det", f"both.match.{ENERGY_OF_FRAME}": "i0"}
    )


def _integration_defaults() -> dict[str, object]:
    plain = Integrating()
    return {name: getattr(plain, name) for name in inspect.get_annotations(Integrating)}
