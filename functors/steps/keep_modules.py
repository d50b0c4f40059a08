"""Keeping some modules of a source that exists already, such as corrected frames."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values, crop
from ..columns.field import Region, whole
from ..runtime.arrays import Array, is_masked


def keep_modules(bundle: Bundle, numbers: tuple[int, ...]) -> Bundle:
    """Cut every field that has modules. Steps that allow it then run on those modules alone."""
    columns = dict(bundle.columns)
    by_module = {name: each for name, each in columns.items() if each.field.modules is not None}
    if not by_module and not bundle.fields_unknown:
        raise TypeError("modules= applies to detectors, and no field of this source has modules.")
    for name, column in by_module.items():
        present = column.field.modules or ()
        if not numbers or len(set(numbers)) < len(numbers) or not set(numbers) <= set(present):
            raise ValueError(
                f"modules= must list some of the modules {list(present)} of {name!r}, each once, "
                f"not {list(numbers)}."
            )
        columns[name] = _at_places(column, [present.index(number) for number in numbers])
    return dataclasses.replace(bundle, columns=columns)


def _at_places(column: Column, places: list[int]) -> Column:
    image = whole(column.field.shape[1:])
    neighbours = range(places[0], places[0] + len(places))
    if places == list(neighbours):
        return crop(column, (neighbours, *image))
    return _SideBySide([crop(column, (range(place, place + 1), *image)) for place in places])


class _SideBySide(Column):
    """Columns of one module each, with the same rows, as one column."""

    def __init__(self, modules: Sequence[Column]) -> None:
        first, bad_pixels = modules[0], None
        if first.field.bad_pixels is not None:
            bad_pixels = np.concatenate([np.asarray(each.field.bad_pixels) for each in modules])
        field = dataclasses.replace(
            first.field,
            shape=(len(modules), *first.field.shape[1:]),
            modules=tuple(number for each in modules for number in each.field.modules or ()),
            coords={k: v for k, v in first.field.coords.items() if k != first.field.axes[0]},
            bad_pixels=bad_pixels,
        )
        super().__init__(field, first.counts, modules)
        self.sweep = first.sweep

    def read(self, selection: Selection) -> Values:
        parts = [selection.get(module) for module in self.inputs]
        arrays = [part.array for part in parts]
        join = np.ma.concatenate if any(map(is_masked, arrays)) else np.concatenate
        return Values(join(arrays, axis=1), parts[0].counts)

    def narrow(self, region: Region) -> Column:
        places, *image = region
        if isinstance(places, int):
            return crop(self.inputs[places], (0, *image))
        if not places:
            return super().narrow(region)
        modules = [crop(self.inputs[place], (range(1), *image)) for place in places]
        return modules[0] if len(modules) == 1 else _SideBySide(modules)

    def numbers(self, index: Array, row: Array) -> Array:
        return self.inputs[0].numbers(index, row)

    def most_rows(self) -> Array | None:
        return self.inputs[0].most_rows()
