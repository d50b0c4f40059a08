"""Which of an XGM's keys holds the pulses of the instrument's own beamline."""

from __future__ import annotations

from collections.abc import Container, Iterable

from ...errors import DataError

ALL_PULSES = "data.intensityTD"

# SASE1 and SASE3 share a tunnel, so their XGMs see the pulses of both.
_OWN_PULSES = {1: "data.intensitySa1TD", 3: "data.intensitySa3TD"}
# A source's name begins with its topic, which is an instrument or a tunnel.
_INSTRUMENTS = {"FXE": 1, "SPB": 1, "HED": 2, "MID": 2, "SCS": 3, "SQS": 3, "SXP": 3}
_TUNNELS = {"SA1": 1, "SA2": 2, "SA3": 3}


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
