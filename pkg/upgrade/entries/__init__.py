"""The entries by which earlier releases recognised a job."""

from . import (
    analyses,
    cache,
    columns,
    detector_steps,
    geometry,
    pulses,
    reducers,
    sources,
    steps,
    write,
)

__all__ = [
    "analyses",
    "cache",
    "columns",
    "detector_steps",
    "geometry",
    "pulses",
    "reducers",
    "sources",
    "steps",
    "write",
]
