"""Reading the labels of pandas and xarray objects: their trains, places and pulse IDs."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..errors import DataError
from ..runtime.arrays import Array
from .column import Column
from .foreign import is_instance
from .identity import Identity, Label
from .ids import as_ids
from .keys import NO_KEY, as_keys
from .stored import array_column

# A pandas Series or DataFrame, or an xarray DataArray or Dataset. Neither library is imported.
Labelled = Any

TRAIN_NAMES = ("trainId", "train")
# EXtra-data's detectors, which say "train", have these words too.
_DETECTOR_WORDS = {"pulse": "pulseId", "cell": "cellId"}
_PLACE_NAMES: tuple[Label, ...] = ("frame", "pulseIndex")


def is_pandas(value: object) -> bool:
    return is_instance(value, "pandas", "Series", "DataFrame")


def is_xarray(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray", "Dataset")


def train_name(names: Collection[object]) -> str | None:
    """Which of an object's levels or coordinates holds the train IDs."""
    return next((name for name in TRAIN_NAMES if name in names), None)


def row_labels(value: Labelled) -> dict[str, Array]:
    """The levels of a pandas index, or the coordinates along an xarray object's trains.

    The train IDs are called ``trainId``. An object without them gives nothing.
    """
    labels: dict[str, Array] = {}
    if is_pandas(value):
        names = [name for name in value.index.names if isinstance(name, str)]
        labels = {name: value.index.get_level_values(name).to_numpy() for name in names}
    elif is_xarray(value) and (train := train_name(value.coords)) and value[train].ndim == 1:
        along = value[train].dims
        for name, coordinate in value.coords.items():
            # A stacked dimension has its levels as coordinates, and itself as a list of tuples.
            if coordinate.dims == along and (name == train or (name,) != along):
                labels[str(name)] = coordinate.values
    train = train_name(labels)
    if train is None:
        return {}
    words = {"train": "trainId", **_DETECTOR_WORDS} if train == "train" else {}
    return {words.get(name, name): values for name, values in labels.items()}


def is_per_frame(labels: Collection[str]) -> bool:
    """Whether these labels tell the rows of one train apart."""
    return any(name in labels for name in (*_PLACE_NAMES, "pulseId", "pulseTime"))


@dataclasses.dataclass(frozen=True)
class FrameTable:
    """Labelled rows, sorted into trains.

    Attributes
    ----------
    order
        The rows in order of train and pulse, or None if they are in that order already.
    labels
        All labels but the train IDs, in that order.
    """

    ids: Array
    counts: Array
    order: Array | None
    labels: Mapping[str, Array]
    labelled_by: Label | None

    @classmethod
    def of(cls, given: Mapping[str, Array]) -> FrameTable:
        labels = dict(given)
        trains = as_ids(labels.pop("trainId"))
        labelled_by = _label_to_go_by(labels)
        order = _order(trains, as_keys(labels[labelled_by]) if labelled_by else None)
        if order is not None:
            trains = trains[order]
            labels = {name: values[order] for name, values in labels.items()}
        is_first = np.ones(len(trains), bool)
        is_first[1:] = trains[1:] != trains[:-1]
        first = is_first.nonzero()[0]
        return cls(trains[first], np.diff(first, append=len(trains)), order, labels, labelled_by)

    def sorted(self, rows: Array) -> Array:
        return rows if self.order is None else rows[self.order]

    def column(self, rows: Array) -> Column:
        """The column of an array that has one entry for each labelled row."""
        return array_column(self.sorted(rows), self.counts)

    def label_column(self, name: str) -> Column:
        return array_column(self.labels[name], self.counts)

    def identity(self) -> Identity:
        places = pulse_ids = None
        if self.labelled_by in _PLACE_NAMES:
            places = array_column(self._places(self.labelled_by), self.counts)
        if "pulseId" in self.labels:
            values = self.labels["pulseId"]
            if values.dtype.kind != "u":
                # Results have -1 for a frame without an ID, and pandas has NaN.
                values = as_keys(values)
                if (lacking := (values == -1) | (values == NO_KEY)).any():
                    values = np.ma.MaskedArray(values, lacking)
            pulse_ids = array_column(values, self.counts)
        return Identity(places, pulse_ids, self.labelled_by)

    def _places(self, name: str) -> Array:
        places = as_keys(self.labels[name])
        if (places < 0).any():
            row = int((places < 0).argmax())
            train_id = self.ids[self.counts.cumsum().searchsorted(row, "right")]
            raise DataError(
                f"Train {train_id} has the {name} {self.labels[name][row]}, which is no place in a "
                "train. Leave out such rows."
            )
        return places


def _label_to_go_by(labels: Mapping[str, Array]) -> Label | None:
    """The place, if there is one: a detector need not count pulse IDs as the machine does."""
    for name in _PLACE_NAMES:
        # A result has the frame -1 for a pulse that only an outer join has added.
        if name in labels and not ("pulseId" in labels and (as_keys(labels[name]) < 0).any()):
            return name
    if "pulseId" in labels:
        return "pulseId"
    if "pulseTime" in labels:
        raise DataError(
            "Rows that are labelled by pulseTime cannot be matched to frames. Ask EXtra for "
            "pulse_dim='pulseId' or pulse_dim='pulseIndex'."
        )
    return None


def _order(trains: Array, pulses: Array | None) -> Array | None:
    later = trains[1:] > trains[:-1]
    same = trains[1:] == trains[:-1]
    if pulses is not None:
        same &= pulses[1:] >= pulses[:-1]
    if (later | same).all():
        return None
    return np.lexsort([trains] if pulses is None else [pulses, trains])


def pulse_axis(axes: Collection[object]) -> Label | None:
    """The name of the axis that runs over pulses, in an array with one entry for each train."""
    names: tuple[Label, ...] = ("pulseIndex", "pulseId")
    return next((name for name in names if name in axes), None)


def flags_of(value: Labelled) -> Array | None:
    """The values of a mask, with false for pandas' NA. None if they are not true and false."""
    dtype = getattr(value, "dtype", None)
    if dtype is None or dtype.kind != "b":
        return None
    flags: Array = value.to_numpy(bool, na_value=False) if is_pandas(value) else value.values
    return flags
