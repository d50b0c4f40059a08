"""A function on blocks of rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.align import beside, check_pair
from ..columns.bundle import Bundle, Prober
from ..columns.column import Column, Selection, Values
from ..columns.field import Field, Name
from ..columns.objects import as_array, conform
from ..columns.stored import array_column
from ..columns.traits import Traits
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import private_copy
from ..runtime.declared import fingerprinted
from .apply import with_fields
from .roi import field_names
from .step import Step

_Outputs = dict[Name | None, Field]


@fingerprinted("Call", "as_dict function ids keywords lead named names outputs")
class _Call(Column):
    """Runs the function once for each selection, for all its outputs."""

    def __init__(
        self,
        bundle: Bundle,
        function: Callable[..., Any],
        names: list[Name],
        as_dict: bool,
        keywords: Mapping[str, Name | None],
        outputs: _Outputs | None = None,
    ) -> None:
        self.named = {name: bundle.column(name) for name in (*names, *keywords.values()) if name}
        self.lead = next((name for name in names if self.named[name].field.framed), names[0])
        lead = self.named[self.lead]
        for name, column in self.named.items():
            check_pair(lead, column, bundle.ids, (self.lead, name))
        known = all(column.counts is not None for column in self.named.values())
        own = Traits(computes=True, opaque=not isinstance(function, Step))
        super().__init__(lead.field, lead.counts if known else None, self.named.values(), own)
        self.ids = bundle.ids
        self.function = function
        self.names = names
        self.as_dict = as_dict
        self.keywords = dict(keywords)
        self.outputs = outputs

    def results(self, selection: Selection) -> tuple[dict[Name | None, Array], Array]:
        """The outputs, which are empty if there are no rows, and the counts."""
        return selection.once((self, "results"), self._run)

    def _run(self, selection: Selection) -> tuple[dict[Name | None, Array], Array]:
        array, counts = selection.get(self.named[self.lead])
        if not len(array):
            return {}, counts
        arrays = {
            name: beside(selection, counts, column, self.ids, (self.lead, name))
            for name, column in self.named.items()
        }
        return self.call(arrays), counts

    def call(self, arrays: Mapping[Name, Array]) -> dict[Name | None, Array]:
        data: Any = {name: arrays[name] for name in self.names}
        if self.traits.opaque:
            data = private_copy(data)
        keywords = {key: name and arrays[name] for key, name in self.keywords.items()}
        value = self.function(data if self.as_dict else data[self.lead], **keywords)
        rows = len(arrays[self.lead])
        results = {}
        for name, item in (value if isinstance(value, Mapping) else {None: value}).items():
            results[name] = array = as_array(item)
            if array.shape[:1] != (rows,):
                what = "None" if item is None else f"shape {array.shape}"
                raise DataError(
                    f"apply_frames() gave its function {rows} rows, and got back {what}"
                    f"{'' if name is None else f' for {name!r}'}. It must return one row for each."
                )
        if self.outputs is not None and results.keys() != self.outputs.keys():
            raise DataError(
                f"The function returned the fields {list(results)}, but {list(self.outputs)} for "
                "the first rows. It must always return the same ones."
            )
        return results

    def learn(self, selection: Selection) -> _Outputs | None:
        if self.counts is not None:  # One row tells as much as a train of them.
            selection = selection.inner(slice(None), selection.index, np.zeros(1, np.int64))
        results, counts = self.results(selection)
        return self.describe(results) if counts.any() else None

    def describe(self, results: Mapping[Name | None, Array]) -> _Outputs:
        outputs = {}
        for name, array in results.items():
            field = Field(array.shape[1:], array.dtype, self.field.framed)
            modules = self.field.modules
            if field.shape == self.field.shape:
                field = dataclasses.replace(self.field, dtype=array.dtype, units=None)
            elif modules is not None and len(field.shape) > 2 and field.shape[0] == len(modules):
                field = dataclasses.replace(field, modules=modules)
            if isinstance(self.function, Step):
                field = self.function.describe(name and str(name), field)
            outputs[name] = field
        return outputs


@fingerprinted("Output", "call key sweep")
class _Output(Column):
    def __init__(self, call: _Call, key: Name | None, field: Field, sweep: Column | None) -> None:
        super().__init__(field, call.counts, [call])
        self.call = call
        self.key = key
        self.sweep = sweep

    def read(self, selection: Selection) -> Values:
        results, counts = self.call.results(selection)
        what = f"Field {self.key or self.call.lead!r} from apply_frames()"
        return Values(conform(results.get(self.key, np.empty(0)), self.field, what), counts)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.call.named[self.call.lead].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.call.named[self.call.lead].most_rows()


@fingerprinted("apply_frames", "field function probe")
def apply_frames(
    bundle: Bundle,
    function: Callable[..., Any],
    field: Name | Sequence[Name] | None,
    probe: Prober | None,
) -> Bundle:
    if field is None and isinstance(function, Step):
        field = function.field
    names = field_names(bundle, field)
    if any(name not in bundle.columns for name in names):  # An earlier step gave no values.
        return bundle
    as_dict = isinstance(field, list) or len(names) > 1
    keywords: dict[str, Name | None] = {}
    inputs, sweep = bundle, bundle.columns[names[0]].sweep
    if isinstance(function, Step):
        loaded: dict[Name, Column] = {}
        stored = functools.partial(_stored, bundle, names[0], loaded)
        function = function.bind(bundle.columns[names[0]].field, stored)
        inputs = dataclasses.replace(bundle, columns={**bundle.columns, **loaded})
        keywords = _keywords(bundle, names[0], function)
        if function.sweep is not None and keywords.get(function.sweep):
            sweep = inputs.column(keywords[function.sweep])
    trial = _Call(inputs, function, names, as_dict, keywords)
    outputs: _Outputs | None
    if probe is None:
        fields = {name: column.field for name, column in trial.named.items()}
        empty = {name: np.empty((0, *each.shape), each.dtype) for name, each in fields.items()}
        outputs = trial.describe(trial.call(empty))
    else:
        there = bundle.present() if trial.counts is None else trial.counts > 0
        outputs = probe(trial.learn, bundle, there.nonzero()[0])
    if outputs is None:
        return dataclasses.replace(bundle, fields_unknown=True)
    if None in outputs and len(names) > 1:
        raise DataError("A function of several fields must return a dict that names its outputs.")
    call = _Call(inputs, function, names, as_dict, keywords, outputs)
    added = {key or call.lead: _Output(call, key, each, sweep) for key, each in outputs.items()}
    return with_fields(bundle, added)


def _keywords(bundle: Bundle, name: Name, step: Step) -> dict[str, Name | None]:
    keywords = {key: bundle.sibling(name, key) for key in (*step.needs, *step.wants)}
    for key in step.needs:
        if keywords[key] is None:
            raise DataError(
                f"{type(step).__name__} needs a field {key!r} beside {name!r}. Join one in, as "
                f"tm.trains({{'data': ..., {key!r}: ...}})."
            )
    return keywords


def _stored(bundle: Bundle, name: Name, loaded: dict[Name, Column], key: str) -> Array | None:
    """All rows of a field. They go into `loaded` too, so that no block need read them again."""
    found = bundle.sibling(name, key)
    if found is None or bundle.columns[found].traits.computes:
        return None
    try:
        array, counts = bundle.columns[found].read(Selection(np.arange(len(bundle.ids))))
    except DataError:  # Left to the train that it belongs to, which the caller may skip.
        return None
    if found != name:  # A loaded column would forget its frames' places.
        loaded[found] = array_column(array, counts, bundle.columns[found].field)
    return array
