"""What the whole analyses share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import trainmap as tm

from .pixels import Name

if TYPE_CHECKING:
    import xarray

# The names of results. Mapping is invariant in its keys, so users' dicts of str need Any here.
Reducers = Mapping[Any, tm.Reducer]


@dataclasses.dataclass(frozen=True)
class Analysis:
    """One reduction, and what turns its result into the one that users get.

    `finish` reads no frames and leaves its argument alone, so it can be called on every partial
    result of a run that is still being written.
    """

    reducers: Reducers
    source: tm.Functor
    finish: Callable[[tm.Result], tm.Result] = lambda result: result

    def run(self, **options: Unpack[tm.ReduceOptions]) -> tm.Result:
        result = tm.reduce(self.reducers, self.source, **options)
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
        **{name: reduced.attrs[name] for name in ("files", "selection", "versions")},
    }


def with_more(own: Mapping[str, tm.Reducer], also: Reducers | None, *taken: str) -> Reducers:
    """An analysis's reducers, and those that the caller wants in the same pass."""
    if clash := {*own, *taken} & set(also or ()):
        raise ValueError(f"The names {sorted(clash)} are the analysis's own. Choose others.")
    return {**own, **(also or {})}


def resolve(source: tm.Functor, field: Name | None) -> tuple[Name, tm.Field]:
    """The full name and the description of the field that a user means."""
    # The selected field comes first, before any that travel with it unseen.
    return next(iter(source.select(field or "data").fields.items()))


def beside(source: tm.Functor, field: Name, key: str) -> Name | None:
    return source.sibling(field, key)


def in_turn(reports: Sequence[tm.Report]) -> tm.Report:
    """One report for the passes over several runs."""
    return sum(reports[1:], reports[0])
