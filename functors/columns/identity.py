"""What a bundle notes about a field's frames, where the field itself cannot tell."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Literal

from .column import Column

# "frame" is the place too, but as trainmap's own results give it. EXtra's "pulseIndex" counts the
# machine's pulses, which a detector that has left frames out no longer does.
# "event" marks events, and "frameOfEvent" a frame's value that each of its events has been given.
Label = Literal["frame", "pulseIndex", "pulseId", "event", "frameOfEvent"]
NO_PLACE = -(2**62)


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """Columns with one row for each row of a field. Ask for them through `columns.frames`.

    Attributes
    ----------
    places
        Each row's place in its train as recorded, if `Column.numbers` does not give it. A row
        that a step has made has ``-1 - n``, where ``n`` is its position in the train. One that a
        join has added has `NO_PLACE`.
    pulse_ids
        Each row's pulse ID, if the field ``pulseId`` beside it may be gone or out of step.
    labelled_by
        The label that the rows came with, as those of a pandas or xarray object do. A join pairs
        such rows with frames by that label, and never by position.
    """

    places: Column | None = None
    pulse_ids: Column | None = None
    labelled_by: Label | None = None

    def changed(self, change: Callable[[Column], Column]) -> Identity:
        """The identity after a change of the field's trains or rows."""
        return Identity(
            self.places and change(self.places),
            self.pulse_ids and change(self.pulse_ids),
            self.labelled_by,
        )
