"""Putting together the results of the same reducers over different data."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.runtime.arrays import Array
from ..reducers.base import Arrays
from ..reducers.pairs import RATIO_STATE, finish_ratios, merge_ratios
from ..reducers.shaping import with_gaps
from .report import Report
from .result import Result

if TYPE_CHECKING:
    import xarray

# The dimension whose length may differ between results, and along which they are joined.
_JOINED = {"Collect": "trainId", "TopK": "rank"}


def combine(results: Iterable[Result]) -> Result:
    """The result over the data of several results together, such as those of several runs.

    They must come from the same reducers with the same parameters. Groups are united by equal
    labels. `Median`, `Quantile` and your own reducers are refused, as their outputs do not merge.

    Examples
    --------
    >>> runs = [np.array([1, 3]), np.array([8])]
    >>> both = tm.combine(tm.reduce({"x": tm.MeanStd()}, run) for run in runs)
    >>> float(both["x"]["mean"]), int(both["x"]["count"])
    (4.0, 3)
    """
    combined: Result | None = None
    for number, result in enumerate([None] if isinstance(results, Result) else results):
        if not isinstance(result, Result):
            raise TypeError("tm.combine takes a list of results, from tm.reduce or tm.load.")
        for name, dataset in result.items():
            _require_rule(name, dataset)
        if combined is None:
            combined = result
            continue
        if set(result) != set(combined):
            raise ValueError(
                f"Result {number} has the names {list(result)}, but result 0 has {list(combined)}."
            )
        datasets = {}
        for name, dataset in combined.items():
            if difference := _difference(dataset, result[name]):
                raise ValueError(f"{name!r} of result {number} cannot be combined: {difference}.")
            datasets[name] = _combine(dataset, result[name])
        combined = Result(datasets, _add_reports(combined.report, result.report))
    if combined is None:
        raise ValueError("tm.combine needs at least one result.")
    return combined


def _require_rule(name: Any, dataset: xarray.Dataset) -> None:
    reducer = dataset.attrs.get("reducer", "no reducer")
    if reducer not in _RULES:
        raise ValueError(
            f"{name!r} comes from {reducer}, whose outputs cannot be combined. "
            "Reduce tm.concat([...]) of the sources instead."
        )
    outputs = _RULES[reducer][1].split()
    if "weight" in dataset and reducer == "MeanStd":
        outputs.append("weight")
    if set(dataset.data_vars) != set(outputs):
        raise ValueError(
            f"{name!r} has the outputs {list(dataset.data_vars)}, but those of {reducer} are "
            f"{outputs}. Combine results before you change them."
        )


def _groups(dataset: xarray.Dataset) -> tuple[Any, ...]:
    """The group dimensions, with which every output begins."""
    dims = next(iter(dataset.data_vars.values())).dims
    starts = (dims[:length] for length in range(len(dims) + 1))
    found = (start for start in starts if ", ".join(map(str, start)) == dataset.attrs["groups"])
    return () if dataset.attrs["reducer"] == "Collect" else next(found, ())


def _difference(old: xarray.Dataset, new: xarray.Dataset) -> str | None:
    """What keeps two datasets from being combined, in words."""
    free = {*_groups(old), _JOINED.get(old.attrs["reducer"])}

    def traits(dataset: xarray.Dataset) -> dict[str, Any]:
        variables = dataset.variables.items()
        return {
            "reducer": dataset.attrs["parameters"],
            "shape": {dim: size for dim, size in dataset.sizes.items() if dim not in free},
            "layout": {name: variable.dims for name, variable in variables},
            "units": {name: v.attrs["units"] for name, v in variables if "units" in v.attrs},
            "kind of labels": [
                "text" if dataset[dim].dtype.kind in "UO" else "numbers" for dim in _groups(dataset)
            ],
        }

    for (trait, before), now in zip(traits(old).items(), traits(new).values(), strict=True):
        if before != now:
            return f"it has the {trait} {now}, but the earlier ones have {before}"
    for name, labels in old.coords.items():
        if not free & set(labels.dims) and not labels.variable.equals(new[name].variable):
            return f"its {name!r} differs from that of the earlier ones"
    return None


def _combine(old: xarray.Dataset, new: xarray.Dataset) -> xarray.Dataset:
    import xarray

    groups, reducer = _groups(old), old.attrs["reducer"]
    levels = {
        dim: np.unique(np.concatenate(_alike(old[dim].values, new[dim].values))) for dim in groups
    }
    free = {*groups, _JOINED.get(reducer)}
    names = [
        *old.data_vars,
        *(n for n in old.coords if free & set(old[n].dims) and n not in groups),
    ]
    sides = [_spread(dataset, names, levels, reducer in _JOINED) for dataset in (old, new)]
    with np.errstate(divide="ignore", invalid="ignore"):
        arrays = _RULES[reducer][0](sides[0], sides[1], old) | levels
    variables = {
        name: (variable.dims, arrays.get(name, variable.values), dict(variable.attrs))
        for name, variable in old.variables.items()
    }
    return xarray.Dataset(
        {name: variables[name] for name in old.data_vars},
        {name: variables[name] for name in old.coords},
        old.attrs | _add_provenance(old.attrs, new.attrs),
    )


def _spread(
    dataset: xarray.Dataset, names: Sequence[Any], levels: dict[Any, Array], ranked: bool
) -> Arrays:
    """Copies of arrays over all the `levels`. New groups have zeros, and no key."""
    places = np.ix_(*(level.searchsorted(dataset[dim].values) for dim, level in levels.items()))
    arrays = {}
    for name in names:
        values = dataset[name].values
        shape = (*map(len, levels.values()), *values.shape[len(levels) :])
        arrays[name] = np.zeros(shape, values.dtype)
        if ranked and levels and name == "key":
            arrays[name][...] = np.nan
        arrays[name][(*places, ...)] = values
    return arrays


def _alike(*arrays: Array) -> list[Array]:
    """The arrays in one type that holds all their values exactly."""
    dtype = np.result_type(*arrays)
    wide = [array for array in arrays if array.dtype.kind in "iu" and array.itemsize == 8]
    if dtype.kind == "f" and any(((a > 2**53) | (a < -(2**53))).any() for a in wide):
        dtype = np.dtype(object)
    return [array.astype(dtype, copy=False) for array in arrays]


def _add(one: Arrays, two: Arrays, like: xarray.Dataset) -> Arrays:
    totals = {}
    for name in one:
        a, b = one[name].reshape(-1), two[name].reshape(-1)
        total = a + b
        if a.dtype.kind == b.dtype.kind == "i" and (((a ^ total) & (b ^ total)) < 0).any():
            total = a.astype(object) + b.astype(object)
        totals[name] = total.reshape(one[name].shape)
    return totals


def _extreme(name: str, one: Arrays, two: Arrays, like: xarray.Dataset) -> Arrays:
    a, b = _alike(one[name], two[name])
    better = (two["count"] > 0) & ((one["count"] == 0) | (b > a if name == "max" else b < a))
    count = np.asarray(one["count"] + two["count"])
    return {name: with_gaps(np.where(better, b, a), count == 0), "count": count}


def _pool(one: Arrays, two: Arrays, weight: str, mean: str) -> tuple[Array, Array]:
    """The mean of both, and the gap between their own means."""
    n, m, a, b = one[weight], two[weight], one[mean], two[mean]
    gap = np.where((n > 0) & (m > 0), b - a, 0)
    both = np.where(np.isfinite(gap), a + gap * (m / (n + m)), a + b)
    return np.where(m > 0, np.where(n > 0, both, b), np.where(n > 0, a, np.nan)), gap


def _second_moment(
    weights: Sequence[Array],
    moments: Sequence[Array],
    gaps: Array,
    ddof: float,
    alone: Sequence[Array],
) -> Array:
    """Pool two variances or covariances. A side that is `alone` has one row at most."""
    n, m = weights
    total = gaps * n * (m / (n + m))
    for weight, moment, single in zip(weights, moments, alone, strict=True):
        total = total + np.where(single | (weight == 0), 0, moment * (weight - ddof))
    return np.where(n + m > ddof, total / (n + m - ddof), np.nan)


def _mean_std(one: Arrays, two: Arrays, like: xarray.Dataset) -> Arrays:
    weight, sides = "weight" if "weight" in one else "count", (one, two)
    mean, gap = _pool(one, two, weight, "mean")
    variance = _second_moment(
        [side[weight] for side in sides],
        [side["std"] ** 2 for side in sides],
        gap * gap,
        like.attrs["ddof"],
        [side["count"] == 1 for side in sides],
    )
    return {
        "mean": mean,
        "std": np.sqrt(variance),
        **{n: one[n] + two[n] for n in {weight, "count"}},
    }


def _covariance(one: Arrays, two: Arrays, like: xarray.Dataset) -> Arrays:
    (mean, gap), (other, other_gap) = (_pool(one, two, "count", n) for n in ("mean", "other_mean"))
    counts = [one["count"], two["count"]]
    covariance = _second_moment(
        counts,
        [one["covariance"], two["covariance"]],
        gap * other_gap,
        like.attrs["ddof"],
        [(count == 1) & (count.dtype.kind == "i") for count in counts],
    )
    return {"covariance": covariance, "count": np.add(*counts), "mean": mean, "other_mean": other}


def _ratio(one: Arrays, two: Arrays, like: xarray.Dataset) -> Arrays:
    merge_ratios(one, two)
    return finish_ratios({name: one[name] for name in RATIO_STATE})


def _collect(one: Arrays, two: Arrays, like: xarray.Dataset, axis: int = 0) -> Arrays:
    return {name: np.concatenate(_alike(one[name], two[name]), axis) for name in one}


def _top(one: Arrays, two: Arrays, like: xarray.Dataset) -> Arrays:
    axis = one["key"].ndim - 1
    both = _collect(one, two, like, axis)
    used = min((~np.isnan(both["key"])).sum(axis).max(initial=0), like.attrs["k"])
    order = np.argsort(-both["key"], axis, kind="stable")[..., :used]
    fields_unknown = np.isnan(np.take_along_axis(both["key"], order, axis))
    arrays = {}
    for name, array in both.items():
        wide = (..., *(None,) * (array.ndim - order.ndim))
        arrays[name] = with_gaps(np.take_along_axis(array, order[wide], axis), fields_unknown[wide])
    return arrays


# For each reducer, how its outputs merge, and which they are.
_RULES: dict[str, tuple[Callable[[Arrays, Arrays, Any], Arrays], str]] = {
    "Sum": (_add, "sum count"),
    "Count": (_add, "count"),
    "Histogram": (_add, "count"),
    "Min": (functools.partial(_extreme, "min"), "min count"),
    "Max": (functools.partial(_extreme, "max"), "max count"),
    "MeanStd": (_mean_std, "mean std count"),
    "Covariance": (_covariance, "covariance count mean other_mean"),
    "Ratio": (_ratio, " ".join(["ratio error", *RATIO_STATE])),
    "Collect": (_collect, "value"),
    "TopK": (_top, "value key"),
}


def _add_provenance(old: dict[Any, Any], new: dict[Any, Any]) -> dict[str, str]:
    files = {path for attrs in (old, new) for path in json.loads(attrs["files"])}
    versions = json.loads(old["versions"])
    for name, version in json.loads(new["versions"]).items():
        seen = f"{versions.get(name, version)}, {version}".split(", ")
        versions[name] = ", ".join(dict.fromkeys(seen))
    return {
        "files": json.dumps(sorted(files)),
        "selection": f"{old['selection']} + {new['selection']}",
        "versions": json.dumps(versions),
    }


def _add_reports(old: Report, new: Report) -> Report:
    """Counts and times add up, and lists are joined."""
    values = {}
    for field in dataclasses.fields(Report):
        a, b = getattr(old, field.name), getattr(new, field.name)
        if isinstance(a, dict):
            added = {k: a[k] + b[k] for k in a.keys() & b.keys() if not isinstance(a[k], str)}
            values[field.name] = a | b | added
        elif isinstance(a, str):
            values[field.name] = ", ".join(dict.fromkeys(f"{a}, {b}".split(", ")))
        elif isinstance(a, int | float | list):
            values[field.name] = a + b
    done = old.coverage * old.trains + new.coverage * new.trains
    values["coverage"] = done / values["trains"] if values["trains"] else 1.0
    values["workers"] = max(old.workers, new.workers)
    return Report(**values)
