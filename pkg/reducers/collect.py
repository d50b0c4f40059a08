"""Keeping every row."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..functors.columns.events import HIT_INDEX
from ..functors.columns.field import Field, Name
from ..functors.runtime.arrays import is_masked
from ..functors.runtime.public import suggests_options
from .base import About, Arrays, Attributes, Batch, Reducer, Slot
from .combining import ExpectedOutputs, join_rows
from .shaping import with_gaps

if TYPE_CHECKING:
    import xarray


@suggests_options()
class Collect(Reducer):
    """Every row, as ``value``, in the source's order along the dimension ``trainId``.

    A train may have any number of rows. Where it may have several, the coordinate ``frame`` is
    each row's place in its train as recorded, and ``pulseId`` comes along if the source has it.
    Events have those of their frame, and ``hitIndex``, their number within it.
    Masked integers turn the values into floats with NaN.

    Parameters
    ----------
    field
        The field whose rows are kept. ``"data"`` also stands for a source's only field.
    by
        A field, `Bins`, `Steps`, `Pattern` or a list of these. Its labels become coordinates of
        the rows, and rows without a label are left out.
    where
        A field that is true for the rows to keep.

    Examples
    --------
    >>> source = tm.trains(np.array([5, 6, 7]), train_ids=[10, 11, 13])
    >>> value = tm.reduce({"x": tm.Collect()}, source)["x"]["value"]
    >>> int(value.sel(trainId=13))
    7
    """

    per_row = True
    wants = ("pulseId", HIT_INDEX)
    _of_events = False
    _outputs = ExpectedOutputs(("value",))

    def __init__(self, field: Name = "data", by: Any = None, *, where: Name | None = None) -> None:
        super().__init__(field, by, where=where)

    def bind(self, field: Field, beside: Mapping[Name, Field]) -> Reducer:
        if HIT_INDEX not in beside:
            return self
        bound = copy.copy(self)
        bound._of_events = True
        return bound

    def state(self, field: Field) -> dict[str, Slot]:
        slots = {"value": Slot(field.shape, field.dtype, kept=True)}
        if self._of_events:
            slots[HIT_INDEX] = Slot((), np.int64, kept=True)
        return slots | ({"pulseId": Slot((), np.int64, kept=True)} if field.framed else {})

    def update(self, state: Arrays, batch: Batch) -> Arrays:
        kept = {"value": batch.masked(), "pulseId": pulse_ids(batch)}
        return kept | ({HIT_INDEX: batch.beside[HIT_INDEX]} if self._of_events else {})

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        if about.field.framed and (outputs["frame"] < 0).any():
            # Frames that an outer join has added have no place, so the pulse IDs tell the order.
            order = np.lexsort([outputs["frame"], outputs["pulseId"], outputs["index"]])
            outputs = {name: array[order] for name, array in outputs.items()}
        coords = {"trainId": about.train_ids[outputs["index"]]}
        if about.field.framed:
            coords["frame"] = outputs["frame"]
            if (outputs["pulseId"] >= 0).any():
                coords["pulseId"] = outputs["pulseId"]
        if self._of_events:
            coords[HIT_INDEX] = outputs[HIT_INDEX]
        coords |= {name: labels[outputs["group"]] for name, labels in about.groups.items()}
        value = outputs["value"]
        if is_masked(value):
            value = with_gaps(np.asarray(value), np.ma.getmaskarray(value))
        return About(about.field, {}, about.train_ids).dataset(
            {"value": value},
            dims={"value": ("trainId", *about.field.axes)},
            coords={name: ("trainId", values) for name, values in coords.items()},
            units={"value": about.field.units},
        )

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        return join_rows(first, second)


def pulse_ids(batch: Batch) -> Any:
    """Each row's pulse ID, or -1 where the source has none."""
    found = batch.beside.get("pulseId")
    if found is None or found.size != len(batch.index) or found.dtype.kind not in "iu":
        return np.full(len(batch.index), -1)
    return np.ma.filled(found.reshape(-1).astype(np.int64), -1)
