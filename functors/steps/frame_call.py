"""The columns that call a function on blocks of rows, on whole frames or on a region of them."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.align import beside, buffer_beside, check_pair
from ..columns.column import Column, Rerouted, Selection, Values, crop, shared
from ..columns.field import Field, Name, Region, compose, narrowed, whole
from ..columns.objects import conform
from ..columns.program import Buffer, Program
from ..columns.traits import Traits
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.buffers import private_copy
from ..runtime.workspace import current
from .absent import KeepsAbsent
from .mixed_rows import RowTrials, Trials
from .outputs import ModuleTotals, Outputs, Results, checked
from .regions import Cutting, Function, is_built_in
from .step import Step, emit_call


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
        totals, block = ModuleTotals(rows), slice(0, rows)
        for module, region in enumerate(regions):
            own = arrays if len(regions) == 1 else self._one_module(arrays, module)
            totals.add(module, block, self.call(self.function_for(region), own))
        return self.finished(self.cutting.after_adding(totals.of(block)), rows)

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

    def call(
        self, function: Function, arrays: Mapping[Name, Array], *, private: bool = False
    ) -> object:
        """What the function returns for these rows. If they are `private`, no one else has them."""
        if self.is_plain_function:
            self._try_for_mixing(function, arrays)
        return self._call(function, arrays, private)

    def _try_for_mixing(self, function: Function, arrays: Mapping[Name, Array]) -> None:
        def on_pair(pair: Mapping[Name, Array]) -> Results:
            return checked(self._call(function, pair, True), len(pair[self.main]))

        trials = current.memos[Trials]
        if self.cutting not in trials:
            trials[self.cutting] = RowTrials()
        trials[self.cutting].see(arrays, on_pair, self.cutting.function)

    def _call(self, function: Function, arrays: Mapping[Name, Array], private: bool) -> object:
        data: Any = arrays[self.main]
        if self.as_dict:
            data = {name: arrays[name] for name in self.names}
        if self.is_plain_function and not private:  # It may change its rows.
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

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        """The buffer has the `Results` of a block."""
        if self.adds_up and program.after_modules:
            sums = _SumsOverModules(self, selection)
            program.awaited.append(sums)
            return program.compute(sums.finished)
        if self.adds_up:
            inputs = self._inputs_in(program, selection)
            return program.compute(lambda block: self._on_whole_rows(_rows_of(inputs)))
        value = self.emit_function(program, selection)
        return program.compute(lambda block: self.finished(value.rows, block.stop - block.start))

    def emit_function(self, program: Program, selection: Selection) -> Buffer:
        """Add the op that calls this region's function. The buffer has what that returns."""
        inputs = self._inputs_in(program, selection)
        function = self.function_for(self.region, selection)
        if self.as_dict or self.is_plain_function:

            def call(block: slice) -> object:
                private = all(inputs[name].is_private for name in self.names)
                return self.call(function, _rows_of(inputs), private=private)

            return program.compute(call)
        beside = {key: inputs[name] if name else None for key, name in self.keywords.items()}
        # A user's subclass of a built-in step may have a `__call__` of its own.
        if isinstance(function, Step) and is_built_in(type(function)):
            return function._emit(program, inputs[self.main], **beside)
        return emit_call(program, function, inputs[self.main], beside)

    def _inputs_in(self, program: Program, selection: Selection) -> dict[Name, Buffer]:
        return {
            name: buffer_beside(program, selection, column, self.ids, (self.main, name))
            for name, column in self.named.items()
        }


def _rows_of(buffers: Mapping[Name, Buffer]) -> dict[Name, Array]:
    return {name: buffer.rows for name, buffer in buffers.items()}


class _SumsOverModules:
    """What a step returns for some rows, added up as the modules take their turns."""

    def __init__(self, call: FrameCall, selection: Selection) -> None:
        self._call = call
        self._selection = selection
        self._regions = call.cutting.modules(whole(call.named[call.names[0]].field.shape))
        self._totals = ModuleTotals(len(selection))

    @property
    def modules(self) -> int:
        return len(self._regions)

    def advise(self, module: int) -> None:
        self._call.within(self._regions[module]).advise(self._selection)

    def emit_module(self, program: Program, module: int) -> None:
        sums = self._call.within(self._regions[module]).emit_function(program, self._selection)
        program.add(lambda block: self._totals.add(module, block, sums.rows))

    def finished(self, block: slice) -> Results:
        outputs = self._call.cutting.after_adding(self._totals.of(block))
        return self._call.finished(outputs, block.stop - block.start)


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

    def _emit(self, program: Program, selection: Selection) -> Buffer:
        call, key, field = self.call, self.key, self.field
        if key is None and not call.adds_up and is_built_in(type(call.cutting.function)):
            return call.emit_function(program, selection)  # Such an image needs no checks.
        results = call.buffer_in(program, selection)

        def pick(block: slice) -> Array:
            array: Array = results.rows[key]
            if array.dtype == field.dtype and array.shape[1:] == field.shape:
                return array
            return self._conformed(array)

        return program.compute(pick)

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
    if wanted == made:
        return range(len(made))
    return range(wanted.start - made.start, wanted.stop - made.start, wanted.step)


def step_output(step: Step, name: Name, frames: Column, ids: Array) -> Output:
    """The column that a built-in step makes of these frames, with no field beside them."""
    given = frames.field
    made = step(np.empty((0, *given.shape), given.dtype))  # This also compiles its loops.
    field = Field(made.shape[1:], made.dtype, given.framed)
    cutting, region = Cutting.of(step, given), whole(given.shape)
    call = FrameCall(cutting, region, ids, {name: frames}, [name], False, {}, {None: field})
    return Output(call, None, field, frames.sweep)
