"""Results of earlier releases, in the form that today's rules for combining expect.

Their errors took each frame as independent, and the sums of their trains are gone. So each of their
frames stands for a train, and their errors stay what they were.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..functors.runtime.arrays import Array
from ..results.analyses.scan import curve_of
from ..results.analyses.scatter import scatter_places, terms_of
from ..results.result import Result

if TYPE_CHECKING:
    import xarray


def upgraded(result: Result) -> Result:
    """The same result, with the outputs and attributes that have been added since."""
    datasets = {}
    for name, dataset in result.items():
        if "train_ids" not in dataset.attrs:
            rule = dataset.attrs.get("combines_as", dataset.attrs.get("reducer"))
            if rule in _UPGRADES:
                dataset = _UPGRADES[rule](dataset)
            dataset = dataset.assign_attrs(train_ids="[]", settings="null")
        datasets[name] = dataset
    return Result(datasets, result.report)


def _ratio(old: xarray.Dataset) -> xarray.Dataset:
    return old.assign(trains=old["count"])


def _mean_std(old: xarray.Dataset) -> xarray.Dataset:
    if "weight" not in old or not old.attrs["ddof"]:
        return old
    scatter = old["std"] ** 2 * (old["weight"] - old.attrs["ddof"])
    return old.assign(scatter=scatter.where(old["count"] != 1, 0).drop_attrs(deep=False))


def _covariance(old: xarray.Dataset) -> xarray.Dataset:
    if old["count"].dtype.kind != "f" or not old.attrs["ddof"]:
        return old
    scatter = old["covariance"] * (old["count"] - old.attrs["ddof"])
    return old.assign(scatter=scatter.drop_attrs(deep=False))


def _profile(old: xarray.Dataset) -> xarray.Dataset:
    """A profile had no error, so none is known of any profile that it is pooled into."""
    dims, shape = old["signal"].dims, old["signal"].shape
    unknown = {name: (dims, np.full(shape, np.nan)) for name in ("slope", "squares", "residual")}
    counts = {name: (dims, np.zeros(shape, np.int64)) for name in ("count", "trains")}
    error = dims, np.full(shape, np.nan), old["intensity"].attrs
    return old.assign({"error": error, **counts, **unknown})


def _scan(old: xarray.Dataset) -> xarray.Dataset:
    sides = [side for side in ("on", "off", "signal", "dark") if f"{side}_count" in old]
    own = {str(name): variable.values for name, variable in old.data_vars.items()}
    sums: dict[str, Array] = {}
    factor: dict[tuple[str, str], Array] = {}
    with np.errstate(invalid="ignore", divide="ignore"):
        for side in sides:
            count, i0, signal = (f"{side}_{n}" for n in ("count", "denominator", "numerator"))
            if side == "dark":  # Its frames are a side whose I0 is 1.
                mean, variance = np.nan_to_num(own["dark_mean"]), own["dark_std"] ** 2
                own |= {i0: own[count] * 1.0, signal: own[count] * mean, "dark_slope": mean}
                own["dark_squares"] = own[i0]
                own["dark_residual"] = np.nan_to_num(variance * (own[count] - 1))
            sums |= {name: own[name] for name in (count, i0, signal)}
            sums[f"{side}_trains"] = own[count]
            # The least-squares line through the origin is the triangular factor in other words.
            slope = own[f"{side}_slope"]
            along, across = np.sqrt(own[f"{side}_squares"]), np.sqrt(own[f"{side}_residual"])
            factor |= {(i0, i0): along, (i0, signal): slope * along, (signal, signal): across}
            factor[i0, count] = np.where(along > 0, own[i0] / along, 0)
            factor[signal, count] = np.where(
                across > 0, (own[signal] - slope * own[i0]) / across, 0
            )
            rest = own[count] - factor[i0, count] ** 2 - factor[signal, count] ** 2
            factor[count, count] = np.sqrt(rest.clip(min=0))
    terms = terms_of(sides)
    like = old[f"{sides[0]}_count"]
    for entry, (row, column) in enumerate(scatter_places(len(terms))):
        sums[f"scatter_{entry}"] = factor.get((terms[row], terms[column]), np.zeros(like.shape))
    variables = {
        name: (like.dims, array, old[name].attrs if name in old else {})
        for name, array in curve_of(sums, bool(old.attrs["absorption"])).items()
    }
    return old.drop_vars(list(old.data_vars)).assign(variables)


def _xpcs(old: xarray.Dataset) -> xarray.Dataset:
    none = 0 * old["trains"]
    std = old["g2_error"] * np.sqrt(old["trains"])
    return old.assign(g2_std=std, g2_jumps=none.astype(float), g2_pairs=none)


_UPGRADES: dict[str, Callable[[xarray.Dataset], xarray.Dataset]] = {
    "Covariance": _covariance,
    "MeanStd": _mean_std,
    "Ratio": _ratio,
    "kernels.integrate": _profile,
    "kernels.scan": _scan,
    "kernels.xpcs": _xpcs,
}
