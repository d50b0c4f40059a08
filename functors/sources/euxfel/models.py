"""Telling the type of a detector from its component, or from the name of a module's source."""

from __future__ import annotations

import re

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
