"""``trainmap reduce``."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import trainmap as tm

from .. import values
from ..errors import UsageError
from ..flags import Command, flag, in_order, switch
from ..reduction import CommandWork, Following
from ..shared_flags import Joining, Placing

if TYPE_CHECKING:
    from ..inputs import Input
    from ..invocation import Invocation


@dataclasses.dataclass(frozen=True)
class GroupingFlags(Command):
    heading = "groups and weights"

    field: str = flag("FIELD", "the field to reduce", default="data")
    by: list[tuple[str, Any]] | None = in_order(
        ("--by", "FIELD", "group by a field's value, such as cellId", str),
        ("--by-steps", "FIELD", "group by the steps of a motor", str),
        ("--by-bins", "FIELD=LOW:HIGH:N", "group by bins", values.binned_field),
        ("--by-pattern", "LABELS", "group frames by repeating labels: on,off", values.pattern),
    )
    pulse_ids: list[int] | None = flag(
        "LIST", "those along which that pattern runs, if frames are lost: 0:64:4", values.listed
    )
    where: str | None = flag("FIELD", "use only the rows where it is true")
    weights: str | None = flag("FIELD", "weigh the rows")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pulse_ids is not None and "--by-pattern" not in dict(self.by or ()):
            raise UsageError("--pulse-ids goes with --by-pattern. To choose frames, use --pulses.")

    def groups(self) -> list[object]:
        found: list[object] = []
        for name, value in self.by or ():
            if name == "--by-bins":
                found.append(tm.Bins(value[0], values.edges(value[1])))
            elif name == "--by-steps":
                found.append(tm.Steps(value))
            elif name == "--by-pattern":
                found.append(tm.Pattern(value, pulse_ids=self.pulse_ids))
            else:
                found.append(value)
        return found


@dataclasses.dataclass(frozen=True)
class Reduce(GroupingFlags, Placing, Joining, Following):
    """Run built-in reducers on a run or on plain HDF5 files, in one pass."""

    heading = "reducers"
    always_saves = False
    examples = (
        "r0042 --mean --median --by cellId -o cells.h5 --plot",
        "r0042 r0043 --sum --by run -o runs.h5",
        "'scan_*.h5' --dataset entry/data --sum --histogram 0:100:50 -o sums.h5",
        "r0042 --join delay=MOTOR/DELAY --mean --by-steps delay -o steps.h5",
    )

    sum: bool = switch("sum and count", makes=lambda _: tm.Sum)
    mean: bool = switch("mean, standard deviation and count", makes=lambda _: tm.MeanStd)
    median: bool = switch("the exact median", makes=lambda _: tm.Median)
    min: bool = switch("the least value", makes=lambda _: tm.Min)
    max: bool = switch("the greatest value", makes=lambda _: tm.Max)
    count: bool = switch("the number of values", makes=lambda _: tm.Count)
    collect: bool = switch("every row, with its train ID", makes=lambda _: tm.Collect)
    quantile: list[float] | None = flag(
        "LIST",
        "exact quantiles: 0.05,0.95",
        values.numbers,
        makes=lambda self: partial(tm.Quantile, q=self.quantile),
    )
    histogram: values.Bins | None = flag(
        "LOW:HIGH:N",
        "a histogram of all values",
        values.bins,
        makes=lambda self: partial(
            tm.Histogram, bins=self.histogram[2], range=self.histogram[:2], per_pixel=self.per_pixel
        ),
    )
    per_pixel: bool = switch("a histogram for each pixel instead")
    top: int | None = flag(
        "K",
        "the K rows with the greatest --top-key",
        values.count,
        makes=lambda self: partial(tm.TopK, k=self.top, key=self.top_key),
    )
    top_key: str | None = flag("FIELD", "what ranks them")
    ratio: str | None = flag(
        "FIELD",
        "the sum over that of FIELD, with its error",
        makes=lambda self: partial(tm.Ratio, denominator=self.ratio),
    )
    covariance: str | None = flag(
        "FIELD",
        "with FIELD, or with itself",
        makes=lambda self: partial(tm.Covariance, other=self.covariance or None),
        nargs="?",
        const="",
    )
    write: str | None = flag("FILE", "stream the rows to an HDF5 file", role="output")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_pixel and self.histogram is None:
            raise UsageError("--per-pixel goes with --histogram.")
        if self.top_key and self.top is None:
            raise UsageError("--top-key goes with --top.")
        if self.follow and (self.median or self.quantile is not None):
            raise UsageError(
                "An exact median or quantile needs all rows at once, so it does not go with "
                "--follow. Use --mean or --histogram."
            )
        if not self._asked_for() and self.write is None:
            raise UsageError("Choose a reducer, such as --sum. See 'trainmap reduce --help'.")

    def _asked_for(self) -> list[dataclasses.Field[Any]]:
        flags = [field for field in dataclasses.fields(self) if field.metadata.get("makes")]
        return [field for field in flags if getattr(self, field.name) not in (None, False)]

    def _reducers(self) -> dict[str, tm.Reducer]:
        reducers = {}
        shared = {"by": self.groups() or None, "where": self.where}
        for asked in self._asked_for():
            make = asked.metadata["makes"](self)
            if self.weights is not None:
                if "weights" not in inspect.signature(make).parameters:
                    raise UsageError(f"--weights does not apply to --{asked.name}.")
                make = partial(make, weights=self.weights)
            reducers[asked.name] = make(self.field, **shared)
        if self.write is not None:
            reducers["write"] = tm.Write(
                self.write, self.field, where=self.where, overwrite=self.force
            )
        return reducers

    def work(self, call: Invocation, inputs: Sequence[Input]) -> CommandWork:
        from ...kernels.analyses.analysis import Analysis
        from .. import delivery, geometry, selection

        reducers = self._reducers()
        sources = selection.joined_frames(self, inputs)
        drawing = geometry.drawing(self.geometry, sources[0])
        return CommandWork(
            Analysis(reducers, selection.end_to_end(inputs, sources)),
            lambda result: delivery.deliver(self, call, result, drawing),
        )
