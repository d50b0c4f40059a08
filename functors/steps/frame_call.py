"""The columns that call a function on blocks of rows, on whole frames or on a region of them."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.align import beside, check_pair
from ..columns.column import Column, Rerouted, Selection, Values, crop, shared
from ..columns.field import Field, Name, Region, compose, narrowed, whole
from ..columns.fusion import CannotFuseError, Fusion
from ..columns.objects import as_array, conform
from ..columns.stages import Stages
from ..columns.traits import Traits
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import private_copy
from .absent import KeepsAbsent
from .regions import Cutting, Function, is_built_in
from .step import Step

# By name. None stands for a bare value, which replaces the field.
Outputs = dict[Name | None, Field]
Results = dict[Name | None, Array]


class FrameCall(Column):
    """Runs the function once for each selection, for all its outputs.

    Attributes
    ----------
    named
        The columns that the function gets, by their names in the source.
    names, as_dict
        Which of them are its first argument, and whether they come as a dict.
    keywords
        For each keyword argument, its column's name, or None for a wanted one that is absent.
    main
        The name of the column whose rows the others are lined up with.
    region
        The part of the frames, as the step knows them, that the columns hold.
    outputs
        The fields that the function returns for whole frames, once they are known.
    """

    def __init__(
        self,
        cutting: Cutting,
        region: Region,
        ids: Array,
        named: Mapping[Name, Column],
        names: list[Name],
        as_dict: bool,
        keywords: Mapping[str, Name | None],
        outputs: Outputs | None = None,
    ) -> None:
        self.named = dict(named)
        self.main = next((name for name in names if named[name].field.framed), names[0])
        main = named[self.main]
        for name, column in named.items():
            check_pair(main, column, ids, (self.main, name))
        known = all(column.counts is not None for column in named.values())
        own = Traits(computes=True, opaque=not isinstance(cutting.function, Step))
        super().__init__(main.field, main.counts if known else None, named.values(), own)
        self.cutting = cutting
        self.region = region
        self.ids = ids
        self.names = names
        self.as_dict = as_dict
        self.keywords = dict(keywords)
        self.outputs = outputs

    @property
    def adds_up(self) -> bool:
        return self.cutting.adds_up

    @property
    def is_plain_function(self) -> bool:
        """Whether it is no `Step`, and so has promised nothing."""
        return not isinstance(self.cutting.function, Step)

    def within(self, region: Region) -> FrameCall:
        """The call on a region of its own rows."""
        if region == whole(self._frame_shape):
            return self
        return shared((self, region), functools.partial(self._narrowed, region))

    def _narrowed(self, region: Region) -> FrameCall:
        call = copy.copy(self)
        vars(call).pop("_input_reads", None)
        call.named = {name: self._cut(column, region) for name, column in self.named.items()}
        call.region = compose(self.region, region)
        own = Traits(computes=True)
        Column.__init__(call, call.named[self.main].field, self.counts, call.named.values(), own)
        return call

    def _cut(self, column: Column, region: Region) -> Column:
        """A field with the frames' pixels or modules is cut with them. Others stay whole."""
        if column.field.shape == self._frame_shape:
            return crop(column, region)
        alike = self.own_cutting.output_region(column.field, region)
        return column if alike is None else crop(column, alike)

    @property
    def own_cutting(self) -> Cutting:
        """The `cutting` in terms of the call's own rows, which may be a region already."""
        return dataclasses.replace(self.cutting, field=narrowed(self.cutting.field, self.region))

    @property
    def _frame_shape(self) -> tuple[int, ...]:
        return self.named[self.names[0]].field.shape

    def results(self, selection: Selection) -> tuple[Results, Array]:
        """The outputs, which are empty if there are no rows, and the counts."""
        return selection.once((self, "results"), self._run)

    def _run(self, selection: Selection) -> tuple[Results, Array]:
        array, counts = selection.get(self.named[self.main])
        if not len(array):
            return {}, counts
        arrays = {
            name: beside(selection, counts, column, self.ids, (self.main, name))
            for name, column in self.named.items()
        }
        return self._on_whole_rows(arrays), counts

    def _on_whole_rows(self, arrays: Mapping[Name, Array]) -> Results:
        rows = len(arrays[self.main])
        if not self.adds_up:
            return self.finished(self.call(self.function_for(self.region), arrays), rows)
        regions = self.cutting.modules(self.region)
        totals: Results = {}
        for module, region in enumerate(regions):
            own = arrays if len(regions) == 1 else self._one_module(arrays, module)
            sums = checked(self.call(self.function_for(region), own), rows)
            # A step may fill the same array again for the next module.
            totals = {
                name: totals[name] + sums[name] if module else sums[name].copy() for name in sums
            }
        return self.finished(self.cutting.after_adding(totals.get(None, totals)), rows)

    def _one_module(self, arrays: Mapping[Name, Array], module: int) -> dict[Name, Array]:
        own = dict(arrays)
        for name, column in self.named.items():
            field = column.field
            if field.shape == self._frame_shape or field.modules == self.field.modules:
                own[name] = arrays[name][:, module : module + 1]
        return own

    def function_for(self, region: Region, selection: Selection | None = None) -> Function:
        """The function for a region, and for the selected rows or else for any."""

        def stored(key: str) -> Array | None:
            name = self.keywords.get(key)
            if name is None or not self.named[name].traits.slight:
                return None
            rows = Selection(np.arange(len(self.ids))) if selection is None else selection
            try:
                return rows.get(self.named[name]).array
            except DataError:  # Left to the train that it belongs to, which the caller may skip.
                return None

        function = self.cutting.for_region(region, stored, all_rows=selection is None)
        if self.field.modules is None or is_built_in(type(self.cutting.function)):
            return function
        return KeepsAbsent(function, self.main, self.adds_up)

    def call(self, function: Function, arrays: Mapping[Name, Array]) -> object:
        """What the function returns for these rows of the named columns."""
        data: Any = arrays[self.main]
        if self.as_dict:
            data = {name: arrays[name] for name in self.names}
        if self.is_plain_function:  # It may change its rows.
            data = private_copy(data)
        keywords = {key: name and arrays[name] for key, name in self.keywords.items()}
        return function(data, **keywords)

    def finished(self, value: object, rows: int) -> Results:
        """The outputs by name, which must be those of the first rows."""
        results = checked(value, rows)
        if self.outputs is not None and results.keys() != self.outputs.keys():
            raise DataError(
                f"The function returned the fields {list(results)}, but {list(self.outputs)} for "
                "the first rows. It must always return the same ones."
            )
        return results

    def stage(self, selection: Selection, stages: Stages) -> int:
        """The stage gives the `Results` of a block."""
        if self.adds_up and stages.sums is not None:
            sums = _ModuleSums(self, selection)
            stages.sums.append(sums)
            return stages.add(sums.finished)
        if not self.adds_up:
            return self.stage_function(selection, stages, self.outputs)
        places = {name: self._staged(name, selection, stages) for name in self.named}
        return stages.add(
            lambda rows, made: self._on_whole_rows({name: made[at] for name, at in places.items()})
        )

    def stage_function(self, selection: Selection, stages: Stages, outputs: Outputs | None) -> int:
        """Add the stage that calls this region's function. With `outputs` it must return those."""
        places = {name: self._staged(name, selection, stages) for name in self.named}
        function = self.function_for(self.region, selection)
        finish = checked if outputs is None else self.finished
        if self.as_dict or self.is_plain_function:
            return stages.add(
                lambda rows, made: finish(
                    self.call(function, {name: made[at] for name, at in places.items()}),
                    rows.stop - rows.start,
                )
            )
        # This is `call` for a step with one field, with all that it looks up done beforehand.
        main = places[self.main]
        absent = {key: None for key, name in self.keywords.items() if name is None}
        given = [(key, places[name]) for key, name in self.keywords.items() if name is not None]
        expected = None if outputs is None else outputs.keys()
        gives_image = expected == {None} and is_built_in(type(self.cutting.function))

        def run(rows: slice, made: list[Any]) -> Results:
            keywords = absent.copy()
            for key, at in given:
                keywords[key] = made[at]
            value = function(made[main], **keywords)
            count = rows.stop - rows.start
            # An image from a built-in step is right as it is, and this is asked for every block.
            if gives_image and type(value) is np.ndarray and len(value) == count:
                return {None: value}
            results = checked(value, count)
            if expected is not None and results.keys() != expected:
                self.finished(value, count)
            return results

        return stages.add(run)

    def fuse(self, selection: Selection, fusion: Fusion) -> Any:
        """The buffer of the image that the step makes."""
        if self.adds_up or self.outputs is None or self.outputs.keys() != {None}:
            raise CannotFuseError
        return self.fuse_function(selection, fusion)

    def fuse_function(self, selection: Selection, fusion: Fusion) -> Any:
        """Add the tile loop of this region's step. Only the project's own steps have one."""
        kind = type(self.cutting.function)
        if self.as_dict or not is_built_in(kind) or "_fuse" not in vars(kind):
            raise CannotFuseError
        if not all(column.has_rows(selection) for column in self.named.values()):
            raise CannotFuseError
        arrays = {name: selection.fused(column, fusion) for name, column in self.named.items()}
        keywords = {key: name and arrays[name] for key, name in self.keywords.items()}
        step: Any = self.function_for(self.region, selection)
        pixels = self.field.size
        return step._fuse(fusion, len(selection), pixels, arrays[self.main], **keywords)

    def _staged(self, name: Name, selection: Selection, stages: Stages) -> int:
        return staged_beside(selection, self.named[name], stages, self.ids, (self.main, name))


def staged_beside(
    selection: Selection, column: Column, stages: Stages, ids: Array, names: tuple[object, object]
) -> int:
    """`beside` as a stage: a row of the column for each selected row, blank where it has none."""
    if column.has_rows(selection):
        return selection.staged(column, stages)

    def lined_up(rows: Selection) -> Array:
        return beside(rows, np.ones(len(rows), np.int64), column, ids, names)

    if not column.traits.slight:
        return selection.pulled(stages, lined_up)
    with_blanks = lined_up(selection)
    return stages.add(lambda rows, made: with_blanks[rows])


def checked(value: Any, rows: int) -> Results:
    """What a function returned, as arrays by name that each have a row for each row."""
    # The test for a mapping is a Python call, so the two usual types are tried first.
    if not isinstance(value, dict) and (
        type(value) is np.ndarray or not isinstance(value, Mapping)
    ):
        value = {None: value}
    results = {}
    for name, item in value.items():
        ready = type(item) is np.ndarray and item.dtype.kind not in "US"
        results[name] = array = item if ready else as_array(item)
        if array.shape[:1] != (rows,):
            what = "None" if item is None else f"shape {array.shape}"
            raise DataError(
                f"apply_frames() gave its function {rows} rows, and got back {what}"
                f"{'' if name is None else f' for {name!r}'}. It must return one row for each."
            )
    return results


class _ModuleSums:
    """What a step returns for some rows, added up as the modules take their turns."""

    def __init__(self, call: FrameCall, selection: Selection) -> None:
        self._call = call
        self._selection = selection
        self._regions = call.cutting.modules(whole(call.named[call.names[0]].field.shape))
        self._totals: Results = {}

    @property
    def modules(self) -> int:
        return len(self._regions)

    def advise(self, module: int) -> None:
        self._call.within(self._regions[module]).advise(self._selection)

    def add_module(self, module: int, stages: Stages) -> None:
        call = self._call.within(self._regions[module])
        place = call.stage_function(self._selection, stages, None)
        stages.add(lambda rows, made: self._add(module, rows, made[place]))

    def fuse_module(self, module: int, fusion: Fusion) -> None:
        results = self._call.within(self._regions[module]).fuse_function(self._selection, fusion)
        fusion.at_end(lambda: self._add(module, slice(None), results))

    def _add(self, module: int, rows: slice, results: Results) -> None:
        totals = self._totals
        for name, sums in results.items():
            if module:
                totals[name][rows] += sums
                continue
            if name not in totals:
                totals[name] = np.empty((len(self._selection), *sums.shape[1:]), sums.dtype)
            if type(sums) is not np.ndarray or sums.dtype != totals[name].dtype:
                totals[name] = _widened(totals[name], sums)
            totals[name][rows] = sums

    def finished(self, rows: slice, made: list[Any]) -> Results:
        totals = {name: total[rows] for name, total in self._totals.items()}
        outputs = self._call.cutting.after_adding(totals.get(None, totals))
        return self._call.finished(outputs, rows.stop - rows.start)


def _widened(totals: Array, sums: Array) -> Array:
    """The totals in a form that holds these sums too, with their mask if they have one."""
    totals = totals.astype(np.result_type(totals, sums), copy=False)
    return np.ma.asarray(totals) if isinstance(sums, np.ma.MaskedArray) else totals


class Output(Column):
    """One of the fields that a call returns."""

    def __init__(
        self, call: FrameCall, key: Name | None, field: Field, sweep: Column | None
    ) -> None:
        super().__init__(field, call.counts, [call])
        self.call = call
        self.key = key
        self.sweep = sweep

    def read(self, selection: Selection) -> Values:
        results, counts = self.call.results(selection)
        return Values(self._conformed(results.get(self.key, np.empty(0))), counts)

    def _conformed(self, rows: Array) -> Array:
        return conform(
            rows, self.field, f"Field {self.key or self.call.main!r} from apply_frames()"
        )

    def stage(self, selection: Selection, stages: Stages) -> int:
        place = selection.staged(self.call, stages)
        key, shape, dtype = self.key, self.field.shape, self.field.dtype

        def pick(rows: slice, made: list[Any]) -> Array:
            array: Array = made[place][key]
            if array.dtype == dtype and array.shape[1:] == shape:
                return array
            return self._conformed(array)

        return stages.add(pick)

    def fuse(self, selection: Selection, fusion: Fusion) -> Any:
        return selection.fused(self.call, fusion)

    def narrow(self, region: Region) -> Column:
        """Run the step on as little of its input as its declaration allows."""
        call, local = self.call, self.call.own_cutting
        ranges = tuple(range(part, part + 1) if isinstance(part, int) else part for part in region)
        needed = local.input_region(self.field, ranges) if all(ranges) else None
        if needed is None or needed == whole(local.field.shape):
            return super().narrow(region)
        made = local.output_region(self.field, needed)
        assert made is not None
        part = shared(
            (self, "part", made),
            lambda: Output(call.within(needed), self.key, narrowed(self.field, made), self.sweep),
        )
        rest = tuple(_within(wanted, given) for wanted, given in zip(region, made, strict=True))
        shortcut = part if rest == whole(part.field.shape) else Column.narrow(part, rest)
        return Rerouted(self, region, shortcut)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.call.named[self.call.main].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.call.named[self.call.main].most_rows()


def _within(wanted: int | range, made: int | range) -> int | range:
    """Where a wanted part of an axis lies in what was made, which is that part or all the axis."""
    assert isinstance(made, range)
    if isinstance(wanted, int):
        return made.index(wanted)
    return range(len(made)) if wanted == made else wanted
