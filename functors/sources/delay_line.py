"""The hits of EXtra's ``DelayLineDetector`` as events, read a block of pulses at a time."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.events import HIT_INDEX
from ..columns.ids import look_up
from ..errors import DataError
from ..functor import Functor
from ..runtime.arrays import Array
from ..steps.step import Step
from .euxfel.run import from_extra_data

_HITS = "rec.hits"


class _FilledSlots(Step):
    """A pulse has a fixed number of slots for hits, and NaN in those that it does not use."""

    def __call__(self, data: Array) -> dict[str, Array]:
        names = data.dtype.names or ()
        a_float = next(name for name in names if data.dtype[name].kind == "f")
        pulse, slot = np.isfinite(data[a_float]).nonzero()
        hits = data[pulse, slot]
        return {"frame": pulse, **{name: hits[name] for name in names}, HIT_INDEX: slot}


def hits_of(detector: Any, pulses: Bundle) -> Functor:
    """The events of a detector, whose rows in the file are these `pulses`."""
    stored = from_extra_data(detector.instrument_source[_HITS])
    rows = stored._bound()
    pulses = pulses.take(look_up(rows.ids, pulses.ids, "The pulse pattern"), rows.ids)
    have, need = pulses.columns["pulseId"].counts, rows.column(None).counts
    assert have is not None and need is not None
    if (wrong := (need > 0) & (have != need)).any():
        raise DataError(
            f"Train {rows.ids[wrong][0]} has {need[wrong][0]} rows of {_HITS}, but "
            f"{have[wrong][0]} pulses. Give DelayLineDetector the pulses= that were reconstructed."
        )
    pulses = pulses.take(np.where(need > 0, np.arange(len(need)), -1), rows.ids)
    columns = {"data": rows.column(None), **pulses.columns}
    bundle = dataclasses.replace(
        pulses,
        columns=columns,
        form="bare",
        hidden=frozenset(pulses.columns),
        identities=dict.fromkeys(columns, pulses.identities["pulseId"]),
    )
    source = Functor._of(bundle, f"{detector.detector_name} hits")
    source._learnt, source._damaged = stored._learnt, stored._damaged
    return source.events(_FilledSlots())
