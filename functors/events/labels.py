"""Fields that tell each event's frame, as a photon list has them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..columns.align import beside
from ..columns.bundle import Bundle
from ..columns.column import Column, Selection, Values
from ..columns.events import FRAMES, Spread
from ..columns.field import Field, Name
from ..columns.frames import NUMBERS
from ..runtime.arrays import expand


class _Positions(Column):
    """Each frame's position among those of its train."""

    def __init__(self, frames: Column) -> None:
        super().__init__(
            Field((), np.dtype(np.int32), frames.field.framed), frames.counts, [frames]
        )

    def read(self, selection: Selection) -> Values:
        if self.counts is not None:
            _, row, counts = self.locate(selection)
        else:
            counts = selection.get(self.inputs[0]).counts
            row = expand(counts)[1]
        return Values(row.astype(np.int32), counts)


class _PulseIds(Column):
    """Each frame's pulse ID, or -1 where it has none."""

    def __init__(self, frames: Column, pulse_ids: Column, bundle: Bundle) -> None:
        known = frames.counts if pulse_ids.counts is not None else None
        super().__init__(NUMBERS, known, [frames, pulse_ids])
        self.ids = bundle.ids

    def read(self, selection: Selection) -> Values:
        counts = selection.get(self.inputs[0]).counts
        values = beside(selection, counts, self.inputs[1], self.ids, ("frames", "pulseId"))
        return Values(np.ma.filled(values.astype(np.int64), -1), counts)


def with_frame_labels(bundle: Bundle, fields: Sequence[Name]) -> Bundle:
    """Events straight from `events`, with ``image``, these fields and ``pulse``."""
    if FRAMES not in bundle.columns:  # An earlier step gave no values.
        return bundle
    frames, identity = bundle.columns[FRAMES], bundle.identities[fields[0]]
    assert isinstance(identity.places, Spread)
    link, pulse_ids = identity.places.link, bundle.identities[FRAMES].pulse_ids
    columns: dict[Name, Column] = {"image": _Positions(frames)}
    if pulse_ids is not None:
        columns["pulse"] = _PulseIds(frames, pulse_ids, bundle)
    labels = {name: Spread(each, link, frames, bundle.ids, name) for name, each in columns.items()}
    shown = {"image": labels["image"], **{name: bundle.columns[name] for name in fields}, **labels}
    hidden = {name: bundle.columns[name] for name in bundle.columns if name in bundle.hidden}
    of_frames = dataclasses.replace(identity, labelled_by="frameOfEvent")
    columns = {**shown, **{name: each for name, each in hidden.items() if name not in shown}}
    identities = {name: each for name, each in bundle.identities.items() if name in columns}
    return dataclasses.replace(
        bundle,
        columns=columns,
        hidden=frozenset(columns) - set(shown),
        identities=identities | dict.fromkeys(labels, of_frames),
    )
