"""Telling the type of a detector from its component, or from the name of a module's source."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import h5py

# These follow the names by which EXtra-data finds each detector's modules.
_SOURCES = {
    "agipd": re.compile(r"[^/]+AGIPD(1M|4M|500K)[^/]*/(DET|CORR)/\d+CH"),
    "dssc": re.compile(r"[^/]+_DSSC1M[^/]*/(DET|CORR)/\d+CH"),
    "lpd": re.compile(r"[^/]+_(LPD1M|LPD_SOLO)[^/]*/(DET|CORR)/\d+CH"),
    "jungfrau": re.compile(
        r"[^/]+_(JNGFR|JF[14]M|JUNGF|JF|JF500K\d?)/(DET|CORR)/(MODULE_|RECEIVER-|JNGFR)\d+"
    ),
}


def frames_key(model: str | None) -> str:
    """The key under which a type of detector files its frames."""
    return "data.adc" if model == "jungfrau" else "image.data"


def model_of_key(source: str, key: str) -> str | None:
    """The type of detector whose frames this key holds, or None if it holds something else."""
    for model, pattern in _SOURCES.items():
        if key == frames_key(model) and pattern.match(source):
            return model
    return None


def model_of_component(component: object) -> str | None:
    """The type of one of EXtra-data's components. Its class tells, whatever its sources' names."""
    for base in type(component).__mro__:
        for model in _SOURCES:
            if base.__name__.startswith(model.upper()):
                return model
    return None


def raw_model(model: str | None, dtype: np.dtype[Any]) -> str | None:
    """`Field.raw` for a detector's frames. Raw words are uint16, and corrected values are not."""
    if model is None or dtype.char != "H":
        return None
    return model.removesuffix("-parallel")


def usual_units(model: str | None, dtype: np.dtype[Any]) -> str | None:
    """`Field.usual_units` for a detector's frames."""
    return "keV" if model == "jungfrau" and dtype.kind == "f" else None


def _model_of_path(path: str) -> str | None:
    """For a dataset of a run's file, or for an array that EXtra-data has named."""
    found = re.search(r"([^/]+/[^/]+/[^/]+)[/.](image|data)[/.](\w+)$", path)
    return found and model_of_key(found[1], f"{found[2]}.{found[3]}")


def usual_units_of_path(path: str, dtype: np.dtype[Any]) -> str | None:
    return usual_units(_model_of_path(path), dtype)


def raw_model_of_path(path: str, dtype: np.dtype[Any]) -> str | None:
    return raw_model(_model_of_path(path), dtype)


def raw_model_of_dataset(dataset: h5py.Dataset) -> str | None:
    """The same for an open dataset. A virtual one, as in a CXI file, goes by its first source."""
    path = dataset.name or ""
    if dataset.dtype.char == "H" and dataset.is_virtual:
        properties = dataset.id.get_create_plist()
        if properties.get_virtual_count():
            path = properties.get_virtual_dsetname(0)
    return raw_model_of_path(path, dataset.dtype)


def number_in_name(source: str) -> int:
    """The number of a JUNGFRAU module in the name of its source, such as 3 in ``JNGFR03``."""
    return int(re.findall(r"\d+", source.partition(":")[0])[-1])
