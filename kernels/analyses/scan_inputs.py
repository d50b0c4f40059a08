"""The inputs of a scan, each of which is a source of its own or a field beside the signal."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

import trainmap as tm

from ...functors.pulses.slots import check_one_beamline
from ..pixels import Name
from .analysis import one_row_a_train

_DETECTOR = "det"  # The key of the signal's source in the join.


class ScanInputs:
    """The inputs by their roles, such as ``"i0"``, until they are joined.

    A field stays in its source. As a source of its own it would run that source's steps again.
    """

    def __init__(self, source: tm.Functor, signal: Name) -> None:
        self._source = source
        self._fields: dict[str, Name] = {"signal": signal}
        self._others: dict[str, tm.Functor] = {}

    def __contains__(self, role: str) -> bool:
        return role in self._fields or role in self._others

    def add(self, role: str, given: object) -> None:
        """Take a field's name, or anything that `tm.trains` takes, for a role."""
        self._fields.pop(role, None)
        if (name := self._field_called(given)) is not None:
            self._fields[role] = name
            return
        source = tm.trains(_as_slots(given))
        try:
            self._others[role] = source.select("data")
        except KeyError:
            raise ValueError(f"{role} must be a single key, such as run[source, key].") from None

    def _field_called(self, given: object) -> Name | None:
        is_pair = isinstance(given, tuple) and [type(part) for part in given] == [str, str]
        if not (isinstance(given, str) or is_pair):
            return None
        name: Name = given  # type: ignore[assignment]
        try:
            return self._source.resolve(name)
        except KeyError:
            if isinstance(name, str) and (os.path.exists(name) or set(name) & set("~*?[")):
                return None  # It is a path, or a pattern of them.
            raise

    def alone(self, role: str) -> tm.Functor:
        """A source with just this input."""
        if role in self._others:
            return self._others[role]
        return self._source.select(self._fields[role])

    def field(self, role: str) -> tm.Field:
        """The description of an input's rows."""
        source = self.alone(role)
        return source.fields[source.resolve(None)]

    def has_slots(self, role: str) -> bool:
        """Whether an input has one array a train, with a slot for each pulse."""
        return role in self and self.field(role).size > 1 and not self.field(role).framed

    def has_pulses(self, role: str) -> bool:
        """Whether an input may have several rows in a train."""
        return role in self and not one_row_a_train(self.alone(role))

    def check_one_beamline(self, role: str) -> None:
        """Refuse an XGM's slots if they mix the pulses of two beamlines."""
        check_one_beamline(self.alone(role)._bound().column(None), role)

    def apply(self, role: str, step: tm.Step) -> None:
        """Replace an input by what a step makes of it."""
        if role in self._others:
            self._others[role] = self._others[role].apply_frames(step)
        else:
            self._source = self._source.apply_frames(step, field=self._fields[role])

    def join(self) -> tuple[tm.Functor, dict[str, Name]]:
        """All the inputs as one source, and the field of each role."""
        names = {role: self.name_in_join(name) for role, name in self._fields.items()}
        names |= {role: role for role in self._others}
        if not self._others:
            return self._source, names
        sides = {_DETECTOR: self._source, **self._others}
        ids = self._source.train_ids
        # IDs recur in runs that were put end to end. Sources with the very same IDs still pair up.
        if len(np.unique(ids)) < len(ids) and all(
            np.array_equal(ids, other.train_ids) for other in self._others.values()
        ):
            return tm.zip(sides), names
        return tm.trains(sides), names

    def name_in_join(self, name: Name) -> Name:
        """What `join` calls a field of the signal's source. Any other name stays as it is."""
        if not self._others or name not in self._source.fields:
            return name
        return ".".join([_DETECTOR, name] if isinstance(name, str) else [_DETECTOR, *name])


def comes_from_extra(given: object, kind: str) -> bool:
    """Whether this is such a component of EXtra, which it cannot be unless EXtra is imported."""
    components = sys.modules.get("extra.components")
    return components is not None and isinstance(given, getattr(components, kind))


def _as_slots(given: Any) -> object:
    """EXtra's XGM or pump pattern, as an array for each train with a slot for each X-ray pulse.

    Slots, unlike rows that are joined by their places, can pass over dark frames.
    """
    if comes_from_extra(given, "XGM"):
        energies = given.pulse_energy()
        return energies.drop_vars("pulseIndex", errors="ignore").rename(pulseIndex="slot")
    if comes_from_extra(given, "PumpProbePulses"):
        pulses = given.pulse_ids().index.to_frame(index=False).query("fel")
        pulses = pulses.assign(slot=pulses.groupby("trainId").cumcount())
        flags = pulses.set_index(["trainId", "slot"])["ppl"].astype(float).unstack()
        return tm.trains(flags.to_numpy(), train_ids=flags.index.to_numpy())
    return given
