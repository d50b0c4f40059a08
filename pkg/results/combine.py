"""Putting together the results of the same reducers over different data.

This file checks that two datasets are alike and lines up their groups. The arithmetic is each
reducer's own, in its `Reducer.combine_outputs`.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..functors.runtime.arrays import Array
from ..reducers.base import Arrays, Attributes
from ..reducers.combining import in_one_type
from .report import join_words
from .result import Result
from .rules import Rule, find_rule

if TYPE_CHECKING:
    import xarray

_NEEDS_RESULTS = "tm.combine takes a list of results, from tm.reduce or tm.load."


def combine(results: Iterable[Result]) -> Result:
    """The result over the data of several results together, such as those of several runs.

    They must come from the same reducers with the same parameters. Groups are united by equal
    labels. `Median` and `Quantile` are refused, as their outputs do not merge, and so is a reducer
    of your own that has no `Reducer.combine_outputs`.

    Parameters
    ----------
    results
        From `reduce`, `load` or an analysis such as ``kernels.scan``. Only two are needed at a
        time, so a generator saves memory.

    Examples
    --------
    >>> runs = [np.array([1, 3]), np.array([8])]
    >>> both = tm.combine(tm.reduce({"x": tm.MeanStd()}, run) for run in runs)
    >>> float(both["x"]["mean"]), int(both["x"]["count"])
    (4.0, 3)
    """
    if isinstance(results, Result):
        raise TypeError(_NEEDS_RESULTS)
    combined: Result | None = None
    for number, result in enumerate(results):
        if not isinstance(result, Result):
            raise TypeError(_NEEDS_RESULTS)
        sides = {name: _Side.of(name, dataset) for name, dataset in result.items()}
        if combined is None:
            combined = result
            continue
        if set(result) != set(combined):
            raise ValueError(
                f"Result {number} has the names {list(result)}, but result 0 has {list(combined)}."
            )
        datasets = {}
        for name, dataset in combined.items():
            earlier = _Side.of(name, dataset)
            if difference := _difference(earlier, sides[name]):
                raise ValueError(f"{name!r} of result {number} cannot be combined: {difference}.")
            datasets[name] = _combine(earlier, sides[name])
        combined = Result(datasets, combined.report + result.report)
    if combined is None:
        raise ValueError("tm.combine needs at least one result.")
    return combined


@dataclasses.dataclass(frozen=True)
class _Side:
    """A dataset that can be combined.

    Attributes
    ----------
    groups
        The group dimensions, with which every output begins.
    joined
        The dimension along which rows are joined, if there is one.
    """

    dataset: xarray.Dataset
    rule: Rule
    groups: tuple[Hashable, ...]
    joined: Hashable | None

    @classmethod
    def of(cls, name: Hashable, dataset: xarray.Dataset) -> _Side:
        rule = find_rule(dataset.attrs)
        if rule is None:
            raise ValueError(_why_no_rule(name, dataset))
        _check_outputs(name, dataset, rule)
        dims = next(iter(dataset.data_vars.values())).dims
        if rule.per_row:
            return cls(dataset, rule, (), dims[0])
        joined = None if rule.outputs is None else rule.outputs.joined_along
        return cls(dataset, rule, _group_dims(dims, dataset.attrs["groups"]), joined)

    @property
    def united(self) -> tuple[Hashable, ...]:
        """The dimensions whose labels are united."""
        return self.groups + (() if self.rule.outputs is None else self.rule.outputs.united)

    @property
    def free_dims(self) -> set[Hashable]:
        """The dimensions whose lengths may differ between results."""
        return {*self.united, self.joined}

    def traits(self) -> dict[str, object]:
        """What must be the same in all results, by its name in a message."""
        dataset = self.dataset
        variables = dataset.variables.items()
        return {
            "reducer": dataset.attrs["parameters"],
            "rule": self.rule.combine.__qualname__,
            "shape": {dim: n for dim, n in dataset.sizes.items() if dim not in self.free_dims},
            "layout": {name: variable.dims for name, variable in variables},
            "units": {name: v.attrs["units"] for name, v in variables if "units" in v.attrs},
            "kind of labels": [_kind_of(dataset[dim].values) for dim in self.groups],
        }

    def spread(self, labels: Mapping[Hashable, Array]) -> Arrays:
        """Copies of its outputs, and of the coordinates of its rows, over all these labels."""
        dataset = self.dataset
        names = list(dataset.data_vars)
        for name, coordinate in dataset.coords.items():
            if name not in labels and self.free_dims & set(coordinate.dims):
                names.append(name)
        blanks = {} if self.rule.outputs is None else self.rule.outputs.blanks
        arrays = {}
        for name in map(str, names):
            variable = dataset.variables[name]
            array = np.array(variable.values)
            for axis, dim in enumerate(variable.dims):
                if dim in labels:
                    places = labels[dim].searchsorted(dataset[dim].values)
                    array = _placed(array, axis, places, len(labels[dim]), blanks.get(name))
            arrays[name] = array
        return arrays

    def has_groups(self, labels: Mapping[Hashable, Array]) -> Array:
        """For each combination of these labels, whether it is a group of its own."""
        has = np.ones((), bool)
        for dim in self.groups:
            has = np.logical_and.outer(has, np.isin(labels[dim], self.dataset[dim].values))
        return has


def _placed(array: Array, axis: int, places: Array, length: int, blank: float | None) -> Array:
    """The array at these places of a longer axis, with `blank` or zeros in between."""
    if np.array_equal(places, np.arange(length)):
        return array
    longer = np.zeros((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
    if blank is not None:
        longer[...] = blank
    np.moveaxis(longer, axis, 0)[places] = np.moveaxis(array, axis, 0)
    return longer


def _why_no_rule(name: Hashable, dataset: xarray.Dataset) -> str:
    reducer = dataset.attrs.get("reducer", "no reducer")
    if dataset.attrs.get("combines_as"):
        return (
            f"{name!r} comes from {reducer}, whose rule for combining is not loaded. Import or "
            f"define {dataset.attrs['combines_as']} first."
        )
    return (
        f"{name!r} comes from {reducer}, whose outputs cannot be combined. Reduce tm.concat([...]) "
        "of the sources instead. A reducer of your own needs the method combine_outputs, and must "
        "be defined in this program."
    )


def _check_outputs(name: Hashable, dataset: xarray.Dataset, rule: Rule) -> None:
    if rule.outputs is None:
        return
    expected = [*rule.outputs.names, *(each for each in rule.outputs.optional if each in dataset)]
    if set(dataset.data_vars) != set(expected):
        raise ValueError(
            f"{name!r} has the outputs {list(dataset.data_vars)}, but those of "
            f"{dataset.attrs['reducer']} are {expected}. Combine results before you change them."
        )


def _group_dims(dims: tuple[Hashable, ...], listed: str) -> tuple[Hashable, ...]:
    """The first `dims` that make up the attribute ``groups``. A name may have a comma itself."""
    for length in range(len(dims) + 1):
        if ", ".join(map(str, dims[:length])) == listed:
            return dims[:length]
    return ()


def _kind_of(labels: Array) -> str:
    return "text" if labels.dtype.kind in "UO" else "numbers"


def _difference(old: _Side, new: _Side) -> str | None:
    """What keeps two datasets from being combined, in words."""
    new_traits = new.traits()
    for trait, before in old.traits().items():
        if new_traits[trait] != before:
            return f"it has the {trait} {new_traits[trait]}, but the earlier ones have {before}"
    for name, coordinate in old.dataset.coords.items():
        fixed = not old.free_dims & set(coordinate.dims)
        if fixed and not coordinate.variable.equals(new.dataset[name].variable):
            return f"its {name!r} differs from that of the earlier ones"
    return None


def _combine(old: _Side, new: _Side) -> xarray.Dataset:
    import xarray

    labels = {}
    for dim in old.united:
        new = _with_near_labels(old, new, dim)
        both = in_one_type(old.dataset[dim].values, new.dataset[dim].values)
        labels[dim] = np.unique(np.concatenate(both))
    arrays: dict[Hashable, Array] = {**labels}
    arrays.update(_apply_rule(old, new, labels))
    variables = {
        name: (variable.dims, arrays.get(name, variable.values), dict(variable.attrs))
        for name, variable in old.dataset.variables.items()
    }
    return xarray.Dataset(
        {name: variables[name] for name in old.dataset.data_vars},
        {name: variables[name] for name in old.dataset.coords},
        old.dataset.attrs | _add_provenance(old.dataset.attrs, new.dataset.attrs),
    )


def _with_near_labels(old: _Side, new: _Side, dim: Hashable) -> _Side:
    """`new`, with the labels of `old` where it has the same step of a motor.

    A step's label is its median reading, which differs between runs. Such a coordinate has the
    attribute ``tolerance``.
    """
    theirs, own = old.dataset[dim], new.dataset[dim]
    if "tolerance" not in theirs.attrs or not (theirs.size and own.size):
        return new
    tolerance = max(theirs.attrs["tolerance"], own.attrs.get("tolerance", 0))
    nearest = _nearest(theirs.values, own.values)
    # Two steps that one run tells apart stay apart.
    mutual = _nearest(own.values, nearest) == own.values
    same = mutual & (np.abs(nearest - own.values) <= tolerance)
    labels = dim, np.where(same, nearest, own.values), own.attrs
    return dataclasses.replace(new, dataset=new.dataset.assign_coords({dim: labels}))


def _nearest(candidates: Array, values: Array) -> Array:
    candidates = np.sort(candidates)
    halfway = (candidates[:-1] + candidates[1:]) / 2
    return np.asarray(candidates[halfway.searchsorted(values)])


def _apply_rule(old: _Side, new: _Side, labels: Mapping[Hashable, Array]) -> Arrays:
    first, second = old.spread(labels), new.spread(labels)
    with np.errstate(divide="ignore", invalid="ignore"):
        returned = old.rule.combine(first, second, old.dataset.attrs)
    if not isinstance(returned, Mapping) or set(returned) != set(first):
        raise ValueError(
            f"combine_outputs of {old.dataset.attrs['reducer']} must return a dict with the keys "
            f"{list(first)}."
        )
    combined = {name: np.asarray(array) for name, array in returned.items()}
    if old.rule.outputs is None:
        # A user's rule may take the zeros of an absent group for values, so it is overruled there.
        in_first, in_second = old.has_groups(labels), new.has_groups(labels)
        for side, alone in ((old, in_first & ~in_second), (new, in_second & ~in_first)):
            if alone.any():
                for name, own in side.spread(labels).items():  # The rule may work in place.
                    flags = alone.reshape(alone.shape + (1,) * (own.ndim - alone.ndim))
                    combined[name] = np.where(flags, own, combined[name])
    return combined


def _add_provenance(old: Attributes, new: Attributes) -> dict[Hashable, str]:
    """The attributes that tell where both datasets came from."""
    files = {*json.loads(old["files"]), *json.loads(new["files"])}
    versions = json.loads(old["versions"])
    for library, version in json.loads(new["versions"]).items():
        versions[library] = join_words(versions.get(library, version), version)
    return {
        "files": json.dumps(sorted(files)),
        "selection": f"{old['selection']} + {new['selection']}",
        "versions": json.dumps(versions),
    }
