"""A result with one value for each frame, in the form that EXtra gives such data."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..functors.errors import near_matches

if TYPE_CHECKING:
    import pandas
    import xarray


def as_series(dataset: xarray.Dataset, name: object, variable: str | None) -> pandas.Series:
    import pandas

    values = dataset[_variable(dataset, name, variable)]
    if "trainId" not in values.coords or values.dims != values["trainId"].dims or values.ndim != 1:
        raise ValueError(
            f"A Series needs one value for each frame or train, as tm.Collect gives for a field "
            f"of numbers, but {name!r} has the dimensions {values.dims}."
        )
    trains = values["trainId"].values
    index = pandas.Index(trains, name="trainId")
    if "frame" in values.coords:
        places = values["frame"].values
        index = pandas.MultiIndex.from_arrays([trains, places], names=["trainId", "pulseIndex"])
    if "pulseId" in values.coords and (values["pulseId"] >= 0).all():
        pulse_ids = values["pulseId"].values
        by_id = pandas.MultiIndex.from_arrays([trains, pulse_ids], names=["trainId", "pulseId"])
        # LPD's gain stages repeat the IDs in a train, and then only the places tell frames apart.
        if "frame" not in values.coords or by_id.duplicated().sum() <= index.duplicated().sum():
            index = by_id
    series = pandas.Series(values.values, index, name=name, copy=True)
    if "hitIndex" in values.coords:
        levels = [index.get_level_values(level) for level in index.names]
        hits = pandas.Index(values["hitIndex"].values, name="hitIndex")
        series.index = pandas.MultiIndex.from_arrays([*levels, hits])
    if "units" in values.attrs:
        series.attrs["units"] = values.attrs["units"]
    return series


def _variable(dataset: xarray.Dataset, name: object, given: str | None) -> object:
    names = list(dataset.data_vars)
    if given is None and len(names) == 1:
        return names[0]
    if (given or "value") not in names:
        raise ValueError(f"Say which variable of {name!r} to use. {near_matches(given, names)}")
    return given or "value"
