"""The facility's own record of which frame saw which pulse: the source ``.../REDU/LITFRM``.

Its arrays have a slot for each frame, or for each pulse that some frame saw. The running sum of
``nPulsePerFrame`` leads from the first kind to the second. In a join by pulse it gives the other
sources the detector's pulse IDs, so that all can be paired by those.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from ...columns.bundle import Bundle
from ...columns.column import Column, Mapped, Selection, walk
from ...columns.field import Field, Name
from ...columns.frames import NUMBERS, Places, same_frames, without_drops
from ...columns.identity import Identity
from ...columns.keys import keys_ahead, read_ahead
from ...errors import DataError
from ...pulses.join import has_frames, side_of
from ...pulses.per_pulse import with_pulses_as_rows
from ...pulses.slots import SlotValues, SlotWithId
from ...runtime.arrays import Array

_OF_FRAMES = ("detectorPulseId", "nPulsePerFrame", "dataFramePattern")
_ENERGIES = ("energyPerFrame", "energySigma")
_OF_PULSES = ("masterPulseId", "xgmPulseId")
_NEEDED = ("nFrame", "nPulsePerFrame", "detectorPulseId")
# What the offline finder takes for each pulse of a train that the XGM has missed.
_STAND_IN_ENERGY = 10_000


def is_lit_frames(bundle: Bundle) -> bool:
    return all(f"data.{key}" in bundle.visible for key in _NEEDED)


def by_detector_ids(bundles: Mapping[str, Bundle]) -> dict[str, Bundle]:
    """The sources of a join that includes LITFRM, with rows that go by the detector's IDs."""
    finder = _Finder(next(filter(is_lit_frames, bundles.values())))
    result = {}
    for key, bundle in bundles.items():
        if is_lit_frames(bundle):
            result[key] = _Finder(bundle).frames()
        else:
            result[key] = finder.relabelled(key, bundle)
    return result


@dataclasses.dataclass(frozen=True)
class _Finder:
    bundle: Bundle

    def array(self, key: str) -> Column:
        if f"data.{key}" not in self.bundle.columns:
            raise DataError(f"The join needs data.{key} of LITFRM. Select the whole source.")
        column = self.bundle.columns[f"data.{key}"]
        return without_drops(column) or column

    def at(self, arrays: Column, slots: Column) -> Column:
        return SlotValues(arrays, self.bundle.ids, "LITFRM", slots, slots)

    def frames(self) -> Bundle:
        """A row for each frame. A dark one has no energy and no pulse."""
        counts = np.zeros(len(self.bundle.ids), np.int64)
        for index, (frames,) in keys_ahead([self.array("nFrame")]):
            counts[index[frames.train]] = frames.values
        places, pulses = Places(Column(NUMBERS, counts)), self.array("nPulsePerFrame")
        lit = self.at(Mapped(pulses, _lit_frames, _numbers(pulses)), places)
        first_pulse = self.at(Mapped(pulses, _first_pulses, _numbers(pulses)), places)
        columns: dict[Name, Column] = {}
        for keys, slots in ((_OF_FRAMES, places), (_ENERGIES, lit), (_OF_PULSES, first_pulse)):
            for key in (key for key in keys if f"data.{key}" in self.bundle.visible):
                rows = self.at(self.array(key), slots)
                if key == "energyPerFrame":
                    rows = Mapped(rows, _measured, rows.field)
                columns[f"data.{key}"] = rows
        identity = Identity(places, columns["data.detectorPulseId"], "pulseId")
        return dataclasses.replace(
            self.bundle,
            columns={**self.bundle.columns, **columns},
            identities=dict.fromkeys(columns, identity),
        )

    def relabelled(self, key: str, given: Bundle) -> Bundle:
        """A source of the machine's pulses, each with the ID of the frame that saw it, if any."""
        is_xgm = any(given.columns[name].field.padding is not None for name in given.visible)
        bundle = with_pulses_as_rows(given, is_xgm)
        if not has_frames(bundle):
            return bundle
        side = side_of(key, bundle)
        if side.identity.labelled_by == "pulseId":
            raise DataError(
                f"{key!r} is labelled by pulseId alone, which may be the machine's or the "
                "detector's. Label it by pulseIndex to join it with LITFRM."
            )
        if side.identity.labelled_by != "pulseIndex":
            return bundle  # A detector, or a result of one.
        own, listed = side.identity.pulse_ids, "masterPulseId"
        if own is None:
            own, listed = side.places, "xgmPulseId"
            if not any(column.field.beamlines for column in walk([bundle.column(side.name)])):
                self._check_slots_are_pulses(key)
        pulses, lists = self.array("nPulsePerFrame"), self.array(listed)
        frames = functools.partial(_frames_of_pulses, lists.field.size)
        frame_of_pulse = Mapped(pulses, frames, _numbers(lists))
        frame = self.at(frame_of_pulse, SlotWithId(side.places, own, lists, bundle.ids))
        identity = Identity(side.places, self.at(self.array("detectorPulseId"), frame), "pulseId")
        names = [name for name, each in bundle.columns.items() if same_frames(each, side.counts)]
        identities = {**bundle.identities, **dict.fromkeys([side.name, *names], identity)}
        return dataclasses.replace(bundle, identities=identities)

    def _check_slots_are_pulses(self, key: str) -> None:
        """``xgmPulseId`` counts the pulses of both beamlines, and ``pulseIndex`` only our own."""
        slots = self.array("xgmPulseId")

        def skips_slots(selection: Selection) -> bool:
            values = selection.get(slots).array
            return bool(((values > 0) & (values != np.arange(values.shape[1]))).any())

        blocks = read_ahead([slots], np.ones(len(self.bundle.ids), np.int64), skips_slots)
        if any(found is True for _, found in blocks):
            raise DataError(
                f"LITFRM passes over some of the XGM's slots, so the pulses of {key!r} cannot be "
                "found by their places. Take LITFRM's data.energyPerFrame, or first give them the "
                "machine's IDs by a join with XrayPulses."
            )


def _numbers(arrays: Column) -> Field:
    return Field(arrays.field.shape, np.dtype(np.int64))


def _lit_frames(pulses: Array) -> Array:
    return np.where(pulses > 0, np.arange(pulses.shape[1]), -1)


def _first_pulses(pulses: Array) -> Array:
    return np.where(pulses > 0, pulses.cumsum(axis=1, dtype=np.int64) - pulses, -1)


def _frames_of_pulses(slots: int, pulses: Array) -> Array:
    """For each train, the frame of each pulse that was seen, and then -1."""
    frames = np.full((len(pulses), slots), -1)
    for row, counts in zip(frames, pulses, strict=True):
        seen = np.arange(len(counts)).repeat(counts.astype(np.int64))[:slots]
        row[: len(seen)] = seen
    return frames


def _measured(energies: Array) -> Array:
    is_stand_in = (energies > 0) & (energies % _STAND_IN_ENERGY == 0)
    return np.where(is_stand_in, np.nan, energies).astype(energies.dtype)
