"""The rows that rank highest."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..functors.columns.field import Field, Name
from ..functors.runtime.arrays import Array, occurrences
from ..functors.runtime.jit import jit
from ..functors.runtime.public import suggests_options
from .base import About, Arrays, Attributes, Batch, Reducer, Slot
from .collect import pulse_ids
from .combining import ExpectedOutputs, join_rows
from .numeric import flat, loop_rows, require_real
from .shaping import changed, floats, native, with_gaps

if TYPE_CHECKING:
    import xarray

MOST_RANKS = 1 << 24
_LANES = 256
_VACANT = np.iinfo(np.int64).max  # The index of a place without a row, which loses every tie.


@jit
def _row_sums(rows: Array, sums: Array) -> None:
    """Each row's sum, or NaN if all of it is. Fixed lanes fix the order of the additions."""
    lanes = np.empty(min(_LANES, rows.shape[1]))
    for i in range(len(rows)):
        lanes[:] = 0.0
        some = False
        for start in range(0, rows.shape[1], _LANES):
            part = rows[i, start : start + _LANES]
            for p in range(len(part)):
                x = np.float64(part[p])
                lanes[p] += x if x == x else 0.0
                some |= x == x
        sums[i] = lanes.sum() if some else np.nan


@suggests_options()
class TopK(Reducer):
    """The `k` rows with the largest keys, as ``value`` and ``key`` along the dimension ``rank``.

    Each has the coordinate ``trainId``. A frame also has ``frame``, its place in the train as
    recorded, and its ``pulseId`` if it has one. Of equal keys the earlier row wins, and rows whose
    key is NaN are left out. ``rank`` is as long as the fullest group needs, and the others end in
    NaN.

    Parameters
    ----------
    k
        How many rows to keep for each group, at most 16,777,216.
    key
        A field with one value for each row or train, compared as float64. By default, a row's sum.
    field
        The field whose rows are reduced. ``"data"`` also stands for a source's only field.
    by
        What to group the rows by: a field, `Bins`, `Steps`, `Pattern`, or a list of these.
    where
        A field that is true for the rows to use, or for the pixels if it has the rows' shape.

    Examples
    --------
    >>> source = tm.trains(np.array([[1, 1], [9, 0], [2, 3]]), train_ids=[10, 11, 12])
    >>> top = tm.reduce({"top": tm.TopK(k=2)}, source)["top"]
    >>> top["trainId"].values.tolist(), top["key"].values
    ([11, 12], array([9., 5.]))
    """

    wants = ("pulseId",)
    _outputs = ExpectedOutputs(("value", "key"), joined_along="rank", blanks={"key": np.nan})

    def __init__(
        self,
        field: Name = "data",
        k: int = 10,
        by: object = None,
        *,
        key: Name | None = None,
        where: Name | None = None,
    ) -> None:
        super().__init__(field, by, where=where)
        if not isinstance(k, numbers.Integral) or k < 1:
            raise ValueError(f"k must be an integer of at least 1, not {k!r}.")
        if k > MOST_RANKS:
            raise ValueError(
                f"TopK keeps at most {MOST_RANKS:,} rows, not {k:,}. Use tm.Collect, or tm.Write."
            )
        if not (key is None or isinstance(key, str | tuple)):
            raise TypeError(
                f"key= takes the name of a field, not a {type(key).__name__}. Compute the key "
                "first, as apply_frames(lambda frames: {'key': ...})."
            )
        self.k: int = int(k)
        self.key: Name | None = key
        self._key_units: str | None = None

    @property
    def needs(self) -> tuple[Name, ...]:  # type: ignore[override]
        return () if self.key is None else (self.key,)

    def bind(self, field: Field, beside: Mapping[Name, Field]) -> Reducer:
        key = field if self.key is None else beside[self.key]
        require_real(self, key)
        if self.key is not None and key.size != 1:
            raise ValueError(
                f"key= needs one value for each row or train, but {self.key!r} has shape "
                f"{key.shape}. Pick one with roi(), or compute one with apply_frames()."
            )
        return changed(self, _key_units=key.units)

    def state(self, field: Field) -> dict[str, Slot]:
        require_real(self, field)
        slots = {
            "value": Slot((self.k, *field.shape), native(field.dtype)),
            "key": Slot((self.k,), np.float64, -np.inf),
            "index": Slot((self.k,), np.int64, _VACANT),
            "frame": Slot((self.k,), np.int64),
            "pulseId": Slot((self.k,), np.int64, -1),
        }
        if field.dtype.kind != "f":
            slots["mask"] = Slot((self.k, *field.shape), bool)
        return slots

    def update(self, state: Arrays, batch: Batch) -> None:
        if self.key is not None:
            key = floats(batch.beside[self.key]).reshape(-1)
        else:
            key = np.empty(len(batch.values))
            _row_sums(loop_rows(batch.values), key)
            if batch.mask is not None:
                key[flat(batch.mask).all(axis=1)] = np.nan
        rows = {
            "value": batch.values,
            "key": key,
            "index": batch.index,
            "frame": batch.frame,
            "pulseId": pulse_ids(batch),
            "mask": np.broadcast_to(
                False if batch.mask is None else batch.mask, batch.values.shape
            ),
        }
        self._admit(state, batch.group, rows)

    def merge(self, state: Arrays, other: Arrays) -> None:
        group = np.arange(len(other["key"])).repeat(self.k)
        rows = {name: a.reshape(len(group), *a.shape[2:]) for name, a in other.items()}
        self._admit(state, group, rows)

    def _admit(self, state: Arrays, group: Array, rows: Arrays) -> None:
        """Put rows in the places of those that they outrank. The places are in no order."""
        touched, inverse = np.unique(group, return_inverse=True)
        lowest_key = state["key"][touched].min(axis=1)
        candidates = (rows["key"] >= lowest_key[inverse]).nonzero()[0]
        if not len(candidates):
            return
        # The contest is between the rows that are held, which come first, and the candidates.
        held = len(touched) * self.k
        owner = np.append(touched.repeat(self.k), group[candidates])
        frame, index, key = (
            np.append(state[name][touched], rows[name][candidates])
            for name in ("frame", "index", "key")
        )
        order = np.lexsort((frame, index, -key, owner))
        stays = occurrences(owner[order]) < self.k
        # Both lists are sorted by group, and each group loses as many rows as it gains.
        leaving, coming = order[~stays & (order < held)], order[stays & (order >= held)]
        for name, array in state.items():
            array[owner[leaving], leaving % self.k] = rows[name][candidates[coming - held]]

    def finish(self, state: Arrays, groups: int) -> Arrays:
        order = np.lexsort((state["frame"], state["index"], -state["key"]))
        return {name: array[np.arange(groups)[:, None], order] for name, array in state.items()}

    def present(self, outputs: Arrays, about: About) -> xarray.Dataset:
        field, groups = about.field, tuple(about.groups)
        used = (outputs["index"] != _VACANT).sum(axis=-1).max(initial=0)
        cut = (*(slice(None) for _ in groups), slice(used))
        outputs = {name: array[cut] for name, array in outputs.items()}
        vacant = outputs["index"] == _VACANT
        labels = {"trainId": about.train_ids[np.where(vacant, 0, outputs["index"])]}
        if field.framed:
            labels["frame"] = outputs["frame"]
            if (outputs["pulseId"] >= 0).any():
                labels["pulseId"] = outputs["pulseId"]
        gaps = vacant.reshape(vacant.shape + (1,) * len(field.shape)) | outputs.get("mask", False)
        dataset = about.dataset(
            {"value": with_gaps(outputs["value"], gaps), "key": with_gaps(outputs["key"], vacant)},
            dims={"value": ("rank", *field.axes), "key": ("rank",)},
            coords={name: ((*groups, "rank"), with_gaps(a, vacant)) for name, a in labels.items()},
            units={"value": field.units, "key": self._key_units},
        )
        return dataset.assign_attrs(k=self.k)

    @classmethod
    def combine_outputs(cls, first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
        rank_axis = first["key"].ndim - 1
        both = join_rows(first, second, rank_axis)
        fullest = (~np.isnan(both["key"])).sum(rank_axis).max(initial=0)
        # NaN sorts last, and of equal keys the first result's row stays ahead.
        order = np.argsort(-both["key"], rank_axis, kind="stable")[..., : min(fullest, attrs["k"])]
        vacant = np.isnan(np.take_along_axis(both["key"], order, rank_axis))
        combined = {}
        for name, array in both.items():
            over_pixels = (..., *(None,) * (array.ndim - order.ndim))
            best = np.take_along_axis(array, order[over_pixels], rank_axis)
            combined[name] = with_gaps(best, vacant[over_pixels])
        return combined
