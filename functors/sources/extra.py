"""The components of EXtra (``euxfel-EXtra``) as sources. The package itself is never imported."""

from __future__ import annotations

from typing import Any

from ..columns.bundle import Bundle
from ..columns.column import Column
from ..columns.field import Name
from ..columns.foreign import comes_from
from ..columns.labels import FrameTable, row_labels
from ..functor import Functor
from .labelled import frames_bundle, pandas_bundle

_COMPONENTS = ("XGM", "PulsePattern", "DelayLineDetector", "Scan")


def is_component(value: object) -> bool:
    """Whether this is a component of EXtra that `component_bundle` knows, or can explain."""
    return any(comes_from(value, "extra", name) for name in _COMPONENTS)


def component_bundle(component: Any) -> Bundle | Functor:
    if comes_from(component, "extra", "DelayLineDetector"):
        from .delay_line import hits_of

        # Its pulses() would pass over a pattern that the user has given it.
        pattern = getattr(component, "_pulses", None) or component.pulses()
        return hits_of(component, _pattern_bundle(pattern.pulse_ids()))
    if comes_from(component, "extra", "XGM"):
        # The component has chosen the beamline, and its series leaves out the empty slots.
        return pandas_bundle(component.pulse_energy(series=True))
    if comes_from(component, "extra", "PulsePattern"):
        return _pattern_bundle(component.pulse_ids())
    raise TypeError("A Scan is no source. Pass it to a reducer, as tm.Sum(by=scan).")


def _pattern_bundle(pulse_ids: Any) -> Bundle:
    """A row for each pulse: the machine's ``pulseId``, and ``fel`` and ``ppl`` where known."""
    table = FrameTable.of({**row_labels(pulse_ids), "pulseId": pulse_ids.to_numpy()})
    names = [name for name in ("pulseId", "fel", "ppl") if name in table.labels]
    columns: dict[Name, Column] = {name: table.label_column(name) for name in names}
    return frames_bundle(table, columns, "bare" if len(names) == 1 else "dict")
