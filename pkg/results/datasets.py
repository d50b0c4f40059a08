"""Lining up the groups of datasets, to pool them or to lay them side by side.

The arithmetic is each reducer's own, in its `Reducer.combine_outputs`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..functors.runtime.arrays import Array
from ..reducers.base import Arrays
from ..reducers.combining import ExpectedOutputs, Rule, in_one_type
from .rules import find_rule

if TYPE_CHECKING:
    import xarray


@dataclasses.dataclass(frozen=True)
class GroupedDataset:
    """A dataset, and what its dimensions mean.

    Attributes
    ----------
    rule
        How it is pooled, or None if it cannot be.
    groups
        The group dimensions, with which every output begins.
    joined
        The dimension along which rows are joined, if there is one.
    """

    dataset: xarray.Dataset
    rule: Rule | None
    groups: tuple[Hashable, ...]
    joined: Hashable | None

    @classmethod
    def of(cls, name: Hashable, dataset: xarray.Dataset) -> GroupedDataset:
        rule = find_rule(dataset.attrs)
        dims = next(iter(dataset.data_vars.values())).dims
        joined = None
        if rule is not None:
            _check_outputs(name, dataset, rule)
            if rule.per_row:
                return cls(dataset, rule, (), dims[0])
            joined = rule.outputs and rule.outputs.joined_along
        return cls(dataset, rule, _group_dims(dims, dataset.attrs.get("groups", "")), joined)

    @property
    def expected(self) -> ExpectedOutputs:
        """What a built-in rule says of the outputs. Of any others nothing is known."""
        return (self.rule and self.rule.outputs) or ExpectedOutputs(())

    @property
    def united(self) -> tuple[Hashable, ...]:
        """The dimensions whose labels are united."""
        return self.groups + self.expected.united

    @property
    def free_dims(self) -> set[Hashable]:
        """The dimensions whose lengths may differ between results."""
        return {*self.united, self.joined}

    def traits(self, pooling: bool) -> dict[str, object]:
        """What must be the same in all results, by its name in a message."""
        dataset = self.dataset
        variables = dataset.variables.items()
        return {
            "reducer": dataset.attrs.get("parameters" if pooling else "reducer"),
            "rule": self.rule and self.rule.combine.__qualname__,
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
        blanks = self.expected.blanks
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


def why_no_rule(name: Hashable, dataset: xarray.Dataset) -> str:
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


def difference(old: GroupedDataset, new: GroupedDataset, *, pooling: bool) -> str | None:
    """What keeps two datasets from being combined, in words."""
    new_traits = new.traits(pooling)
    for trait, before in old.traits(pooling).items():
        if new_traits[trait] != before:
            return f"it has the {trait} {new_traits[trait]}, but the earlier ones have {before}"
    for name, coordinate in old.dataset.coords.items():
        fixed = not old.free_dims & set(coordinate.dims)
        if fixed and not coordinate.variable.equals(new.dataset[name].variable):
            return f"its {name!r} differs from that of the earlier ones"
    return None


def pooled(old: GroupedDataset, new: GroupedDataset) -> GroupedDataset:
    """The dataset over the rows of both, with the attributes of the first."""
    labels = {}
    for dim in old.united:
        new = dataclasses.replace(new, dataset=_with_near_labels(old.dataset[dim], new.dataset))
        labels[dim] = _united([old.dataset[dim].values, new.dataset[dim].values])
    return dataclasses.replace(old, dataset=_pooled_over(old, new, labels))


def _united(lists: Sequence[Array]) -> Array:
    return np.unique(np.concatenate(in_one_type(*lists)))


def _pooled_over(
    old: GroupedDataset, new: GroupedDataset, labels: Mapping[Hashable, Array]
) -> xarray.Dataset:
    import xarray

    arrays: dict[Hashable, Array] = {**labels}
    arrays.update(_apply_rule(old, new, labels))
    variables = {
        name: (variable.dims, arrays.get(name, variable.values), dict(variable.attrs))
        for name, variable in old.dataset.variables.items()
    }
    return xarray.Dataset(
        {name: variables[name] for name in old.dataset.data_vars},
        {name: variables[name] for name in old.dataset.coords},
        dict(old.dataset.attrs),
    )


def _with_near_labels(theirs: xarray.DataArray, new: xarray.Dataset) -> xarray.Dataset:
    """`new`, with `theirs` as its labels where it has the same step of a motor.

    A step's label is its median reading, which differs between runs. Such a coordinate has the
    attribute ``tolerance``.
    """
    dim = theirs.dims[0]
    own = new[dim]
    if not ("tolerance" in theirs.attrs | own.attrs and theirs.size and own.size):
        return new
    tolerance = max(theirs.attrs.get("tolerance", 0), own.attrs.get("tolerance", 0))
    nearest = _nearest(theirs.values, own.values)
    # Two steps that one run tells apart stay apart.
    mutual = _nearest(own.values, nearest) == own.values
    same = mutual & (np.abs(nearest - own.values) <= tolerance)
    labels = dim, np.where(same, nearest, own.values), own.attrs
    return new.assign_coords({dim: labels})


def _nearest(candidates: Array, values: Array) -> Array:
    candidates = np.sort(candidates)
    halfway = (candidates[:-1] + candidates[1:]) / 2
    return np.asarray(candidates[halfway.searchsorted(values)])


def _apply_rule(
    old: GroupedDataset, new: GroupedDataset, labels: Mapping[Hashable, Array]
) -> Arrays:
    assert old.rule is not None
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


def side_by_side(parts: Sequence[GroupedDataset], label: str, keys: Array) -> xarray.Dataset:
    """The datasets along a new first group dimension, with the attributes of the first."""
    import xarray

    first = parts[0]
    datasets = [part.dataset for part in parts]
    labels = {}
    for dim in first.united:
        seen = first.dataset[dim]
        for at, dataset in enumerate(datasets):
            datasets[at] = _with_near_labels(seen, dataset)
            labels[dim] = _united([seen.values, datasets[at][dim].values])
            seen = xarray.DataArray(labels[dim], dims=[dim], attrs=seen.attrs)
    datasets = [_filled(dataclasses.replace(first, dataset=each), labels) for each in datasets]
    if first.joined is not None:
        longest = max(each.sizes[first.joined] for each in datasets)
        gaps = [longest - each.sizes[first.joined] for each in datasets]
        for at in np.flatnonzero(gaps).tolist():
            datasets[at] = datasets[at].pad({first.joined: (0, gaps[at])}, keep_attrs=True)
    varying = [name for name, own in first.dataset.coords.items() if first.joined in own.dims]
    along = xarray.DataArray(keys, dims=[label], name=label)
    stacked = xarray.concat(datasets, along, "all", varying, compat="equals", join="exact")
    return stacked.assign_attrs(groups=", ".join(map(str, (label, *first.groups))))


def _filled(part: GroupedDataset, labels: Mapping[Hashable, Array]) -> xarray.Dataset:
    """The dataset over all these labels. Its rule knows what a group without rows looks like."""
    if all(np.array_equal(part.dataset[dim], labels[dim]) for dim in part.united):
        return part.dataset
    if part.rule is None or part.rule.outputs is None:
        return part.dataset.reindex(labels)
    nothing = part.dataset.isel({part.united[0]: slice(0)})
    return _pooled_over(part, dataclasses.replace(part, dataset=nothing), labels)
