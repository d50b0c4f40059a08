"""Putting together the results of the same reducers over different data."""

from __future__ import annotations

import functools
import itertools
import json
import numbers
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.runtime.arrays import Array
from ..functors.runtime.public import suggests_options, upgrade
from ..reducers.base import Attributes
from .datasets import GroupedDataset, difference, pooled, side_by_side, why_no_rule
from .overlap import find_shared, trains_in
from .report import Report, join_words, total_of
from .result import Result

if TYPE_CHECKING:
    import xarray

_NEEDS_RESULTS = "tm.combine takes a list of results, from tm.reduce or tm.load."
_NEEDS_ONE = "tm.combine needs at least one result."


@suggests_options()
def combine(
    results: Iterable[Result] | Mapping[Any, Result], *, label: str | None = None
) -> Result:
    """The results of several runs, pooled into one or laid side by side.

    Pooling gives the result over all their data. They must come from the same reducers, regions and
    settings, and share no train. Groups are united by equal labels, and the steps of a motor within
    its jitter. `Median` and `Quantile` cannot be pooled, nor can a reducer of your own that has no
    `Reducer.combine_outputs`.

    Parameters
    ----------
    results
        From `reduce`, `load` or an analysis such as ``kernels.scan``. Pooling takes one at a time,
        so a generator saves memory. With `label`, it may be a dict from numbers or strings.
    label
        Lay the results side by side, along a new dimension of this name. It holds their keys in the
        dict, or their positions in the list. Rows, such as `Collect`'s, get it as a coordinate.

    Examples
    --------
    >>> a, b = (tm.reduce({"x": tm.MeanStd()}, run) for run in (np.array([1, 3]), np.array([8])))
    >>> both = tm.combine([a, b])["x"]
    >>> float(both["mean"]), int(both["count"])
    (4.0, 3)
    >>> tm.combine({42: a, 43: b}, label="run")["x"]["mean"].to_series().to_dict()
    {42: 2.0, 43: 8.0}
    """
    if isinstance(results, Result):
        raise TypeError(_NEEDS_RESULTS)
    if label is None:
        if isinstance(results, Mapping):
            raise TypeError(
                "To lay a dict of results side by side, pass label='run'. To pool them, pass its "
                "values()."
            )
        return _pool(results)
    if not isinstance(label, str):
        raise TypeError(f"label= is the name of a dimension, such as 'run', not {label!r}.")
    return _lay_out(results if isinstance(results, Mapping) else dict(enumerate(results)), label)


def _checked(results: Iterable[Result], titles: Iterable[str]) -> Iterator[tuple[str, Result]]:
    """The results in today's form, each with what a message calls it."""
    names = None
    for title, result in zip(titles, results, strict=False):
        if not isinstance(result, Result):
            raise TypeError(_NEEDS_RESULTS)
        names = list(result) if names is None else names
        if set(result) != set(names):
            raise ValueError(f"The names of {title} are {list(result)}, but the first has {names}.")
        if any("train_ids" not in dataset.attrs for dataset in result.values()):
            result = upgrade("results").upgraded(result)
        yield title, result
    if names is None:
        raise ValueError(_NEEDS_ONE)


class _Pile:
    """The datasets of one name so far.

    Where they grow as they are pooled, pooling each into one total would copy that again and again.
    So a dataset waits until the one on top of it is about as large.
    """

    def __init__(self, name: Hashable) -> None:
        self.name = name
        self.attributes: list[Attributes] = []
        self._waiting: list[GroupedDataset] = []

    def add(self, dataset: xarray.Dataset, title: str) -> None:
        new = GroupedDataset.of(self.name, dataset)
        if new.rule is None:
            raise ValueError(why_no_rule(self.name, dataset))
        if self._waiting and (why := difference(self._waiting[0], new, pooling=True)):
            raise ValueError(f"{self.name!r} of {title} cannot be combined: {why}.")
        self.attributes.append(dataset.attrs)
        while self._waiting and self._waiting[-1].dataset.nbytes < 2 * new.dataset.nbytes:
            new = pooled(self._waiting.pop(), new)
        self._waiting.append(new)

    def total(self) -> xarray.Dataset:
        total = functools.reduce(lambda new, old: pooled(old, new), reversed(self._waiting))
        return total.dataset


def _pool(results: Iterable[Result]) -> Result:
    piles: dict[Hashable, _Pile] = {}
    reports = []
    for title, result in _checked(results, (f"result {n}" for n in itertools.count())):
        reports.append(result.report)
        for name, dataset in result.items():
            piles.setdefault(name, _Pile(name)).add(dataset, title)
    datasets = {}
    for name, pile in piles.items():
        _check_settings(name, pile.attributes)
        _check_trains(name, pile.attributes, reports)
        datasets[name] = pile.total().assign_attrs(_provenance(pile.attributes, reports))
    return Result(datasets, total_of(reports))


def _known_settings(attributes: Sequence[Attributes]) -> dict[int, list[str]]:
    """By the number of the result."""
    settings = (json.loads(own["settings"]) for own in attributes)
    return {number: lines for number, lines in enumerate(settings) if lines is not None}


def _check_settings(name: Hashable, attributes: Sequence[Attributes]) -> None:
    """A result whose ``settings`` are null does not know them, and is taken on trust."""
    known = _known_settings(attributes)
    for (before, expected), (number, found) in itertools.pairwise(known.items()):
        if found != expected:
            own = [each for each in found if each not in expected] or found
            theirs = [each for each in expected if each not in found] or expected
            raise ValueError(
                f"{name!r} of result {number} cannot be combined: it comes from another region or "
                f"other settings. It has {own}, but result {before} has {theirs}. Lay them side by "
                "side with label=, or reduce tm.concat([...]) of the sources to pool them anyway."
            )


def _check_trains(
    name: Hashable, attributes: Sequence[Attributes], reports: Sequence[Report]
) -> None:
    if shared := find_shared(_trains(attributes, reports)):
        first, second, train_id = shared
        raise ValueError(
            f"{name!r} cannot be combined: results {first} and {second} both hold train "
            f"{train_id}, which would count twice. Pool results of different trains, or lay them "
            "side by side with label=. If their IDs only happen to be equal, reduce "
            "tm.concat([...]) of the sources."
        )


def _trains(attributes: Sequence[Attributes], reports: Sequence[Report]) -> list[list[Any]]:
    pairs = zip(attributes, reports, strict=True)
    return [trains_in(own["train_ids"], report) for own, report in pairs]


def _provenance(attributes: Sequence[Attributes], reports: Sequence[Report]) -> dict[str, str]:
    """The attributes that tell where all these datasets came from."""
    versions: dict[str, str] = {}
    for own in attributes:
        for library, version in json.loads(own["versions"]).items():
            versions[library] = join_words(versions.get(library, version), version)
    distinct = dict.fromkeys(map(tuple, _known_settings(attributes).values()))
    return {
        "files": json.dumps(sorted({f for own in attributes for f in json.loads(own["files"])})),
        "selection": " + ".join(own["selection"] for own in attributes),
        "settings": json.dumps(list(itertools.chain(*distinct)) if distinct else None),
        "train_ids": json.dumps(list(itertools.chain(*_trains(attributes, reports)))),
        "versions": json.dumps(versions),
    }


def _lay_out(results: Mapping[Any, Result], label: str) -> Result:
    keys = _as_labels(list(results))
    checked = dict(_checked(results.values(), [f"{label} {key}" for key in results]))
    reports = [result.report for result in checked.values()]
    laid_out = {}
    for name in next(iter(checked.values())):
        datasets = {title: result[name] for title, result in checked.items()}
        attributes = [dataset.attrs for dataset in datasets.values()]
        dataset = _along(name, datasets, label, keys)
        parameters = " + ".join(dict.fromkeys(own["parameters"] for own in attributes))
        laid_out[name] = dataset.assign_attrs(
            _provenance(attributes, reports), parameters=parameters
        )
    return Result(laid_out, total_of(reports))


def _as_labels(keys: Sequence[object]) -> Array:
    """NumPy would turn a mixture into text."""
    if not any(all(isinstance(key, kind) for key in keys) for kind in (str, numbers.Real)):
        raise TypeError(f"The keys must be all numbers or all strings, not {keys}.")
    return np.array(keys)


def _along(
    name: Hashable, datasets: Mapping[str, xarray.Dataset], label: str, keys: Array
) -> xarray.Dataset:
    parts = {title: GroupedDataset.of(name, dataset) for title, dataset in datasets.items()}
    first = next(iter(parts.values()))
    if label in first.dataset.variables or label in first.dataset.dims:
        raise ValueError(f"{name!r} has {label!r} already. Give label= another name.")
    if first.rule is not None and first.rule.per_row:
        pile, rows = _Pile(name), first.joined
        for key, (title, dataset) in zip(keys, datasets.items(), strict=True):
            labels = rows, np.full(dataset.sizes[rows], key)
            pile.add(dataset.assign_coords({label: labels}), title)
        return pile.total()
    for title, part in parts.items():
        if why := difference(first, part, pooling=False):
            raise ValueError(f"{name!r} of {title} cannot be combined: {why}.")
    return side_by_side(list(parts.values()), label, keys)
