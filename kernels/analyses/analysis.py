"""What the whole analyses share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Unpack, cast

import trainmap as tm

from ...functors.runtime.public import upgrade
from ..pixels import Array, Name
from ..steps.mask import Mask
from ..steps.pixel_step import PixelStep

if TYPE_CHECKING:
    import xarray

# The names of results. Mapping is invariant in its keys, so users' dicts of str need Any here.
Reducers = Mapping[Any, tm.Reducer]
Arrays = dict[str, Array]

P = ParamSpec("P")

_HAND_BACK = "_hand_back"  # The private option by which `Analysis.of` asks.
_PROVENANCE = ("files", "selection", "settings", "train_ids", "versions")


@dataclasses.dataclass(frozen=True)
class Analysis:
    """One reduction, and what turns its result into the one that users get.

    `finish` reads no frames and leaves its argument alone, so it can be called on every partial
    result of a run that is still being written. Where the analysis turns frames into events,
    `by_frames` gives the same one without them.
    """

    reducers: Reducers
    source: tm.Functor
    finish: Callable[[tm.Result], tm.Result] = lambda result: result
    by_frames: Callable[[], Analysis] | None = None

    @staticmethod
    def of(public: Callable[P, tm.Result], *arguments: P.args, **keywords: P.kwargs) -> Analysis:
        """What a call such as ``scan(...)`` would run. A command may follow a run with it."""
        keywords[_HAND_BACK] = True
        return cast(Analysis, public(*arguments, **keywords))

    def run(self, **options: Unpack[tm.ReduceOptions]) -> tm.Result:
        if _HAND_BACK in options:
            return cast(tm.Result, self)
        try:
            result = tm.reduce(self.reducers, self.source, **options)
        except tm.CheckpointError as refusal:
            return cast(tm.Result, upgrade("analyses").resumed(self, options, refusal))
        if result is None:  # On the MPI ranks other than 0.
            return result
        return self.finish(result)

    def then(self, step: Callable[[tm.Result], tm.Result]) -> Analysis:
        """The analysis with one more step at the end."""
        return dataclasses.replace(self, finish=lambda result: step(self.finish(result)))


def attributes(
    reduced: xarray.Dataset, function: str, parameters: str, groups: Sequence[Hashable]
) -> dict[Hashable, object]:
    """The attributes of an analysis's dataset, with which `tm.combine` finds its rule.

    Parameters
    ----------
    reduced
        A reducer's dataset that went into it, which tells where the data came from.
    function, parameters
        The analysis, and those of its arguments that must be the same in results that combine.
    """
    return {
        "reducer": function,
        "parameters": f"{function}({parameters})",
        "combines_as": f"kernels.{function}",
        "groups": ", ".join(map(str, groups)),
        **{name: reduced.attrs[name] for name in _PROVENANCE},
    }


def with_more(own: Mapping[str, tm.Reducer], also: Reducers | None, *taken: str) -> Reducers:
    """An analysis's reducers, and those that the caller wants in the same pass."""
    if clash := {*own, *taken} & set(also or ()):
        raise ValueError(f"The names {sorted(clash)} are the analysis's own. Choose others.")
    return {**own, **(also or {})}


def apply_for_all(
    source: tm.Functor, step: PixelStep[Any, Any], also: Reducers | None
) -> tm.Functor:
    """Add an analysis's step. The reducers of `also` then leave out the pixels that it does."""
    applied = source.apply_frames(step)
    if not also:
        return applied
    name = source.resolve(cast("Name | None", step.field))
    if step.mask is not None or step.mask_bits:
        return applied.apply_frames(Mask(step.mask_bits, field=name, mask=step.mask))
    if step.mask_bits == 0 and _has_mask(source, name):
        return tm.trains(applied, mask_bits=0)
    return applied


def _has_mask(source: tm.Functor, name: Name) -> bool:
    field = source.fields[name]
    by_row = field.mask_bits != 0 and source.sibling(name, "mask") is not None
    return by_row or field.bad_pixels is not None or field.valid_range is not None


def one_row_a_train(source: tm.Functor, field: Name | None = None) -> bool:
    """Whether no train can have more than one row of a field."""
    if not source.fields[source.resolve(field)].framed:
        return True
    counts = source.recorded_frames(field).counts
    return counts is not None and bool(counts.max(initial=0) <= 1)
