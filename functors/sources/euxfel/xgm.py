"""An XGM's keys: their padding, and which of them has the instrument's own pulses."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Mapping

from ...columns.stored import Stored
from ...errors import DataError
from ...pulses.slots import XGM_PADDING
from .run_index import Key

ALL_PULSES = "data.intensityTD"

# SASE1 and SASE3 share a tunnel, so their XGMs see the pulses of both.
_OWN_PULSES = {1: "data.intensitySa1TD", 3: "data.intensitySa3TD"}
# A source's name begins with its topic, which is an instrument or a tunnel.
_INSTRUMENTS = {"FXE": 1, "SPB": 1, "HED": 2, "MID": 2, "SCS": 3, "SQS": 3, "SXP": 3}
_TUNNELS = {"SA1": 1, "SA2": 2, "SA3": 3}


def keys_beside(keys: Container[str] | None) -> list[str]:
    """The further keys that `with_slots_described` needs, where a source has them."""
    if keys is None or ALL_PULSES not in keys:
        return []
    return [key for key in _OWN_PULSES.values() if key not in keys]


def with_slots_described(found: Mapping[str, Key], asked: Container[str] | None) -> dict[str, Key]:
    """A source's keys, of which an XGM's energies know their padding and their beamlines."""
    beamlines = {key: found[key].column for key in _OWN_PULSES.values() if key in found}
    described = {key: one for key, one in found.items() if key not in keys_beside(asked)}
    for key in {ALL_PULSES, *beamlines} & set(described):
        column = found[key].column
        is_mixed = key == ALL_PULSES and len(beamlines) > 1
        field = dataclasses.replace(
            column.field, padding=XGM_PADDING, beamlines=beamlines if is_mixed else {}
        )
        column = Stored(column.store, field, column.first, column.counts)
        described[key] = found[key]._replace(column=column)
    return described


def own_pulses_key(xgm: str, keys: Container[str], sources: Iterable[str] = ()) -> str:
    """The key of an XGM with the energies of the pulses that reached the instrument.

    Parameters
    ----------
    xgm, keys
        The name of the XGM's instrument source, and the keys that it has.
    sources
        The names of the run's other sources, which tell the instrument. Without any of an
        instrument, the beamline is the one that the XGM stands in.
    """
    offered = [key for key in _OWN_PULSES.values() if key in keys]
    if not offered:
        return ALL_PULSES
    beamlines = _beamlines([xgm, *sources], _INSTRUMENTS) or _beamlines([xgm], _TUNNELS)
    if beamlines == {2}:
        return ALL_PULSES
    own = [key for beamline, key in _OWN_PULSES.items() if beamline in beamlines]
    if len(own) != 1 or own[0] not in offered:
        raise DataError(
            f"{xgm} sees the pulses of SASE1 and SASE3, and the run does not tell which of its "
            f"keys has the instrument's own. Name one of {', '.join(offered)}."
        )
    return own[0]


def _beamlines(sources: Iterable[str], topics: dict[str, int]) -> set[int]:
    found = {source.partition("_")[0] for source in sources}
    return {topics[topic] for topic in found if topic in topics}
