"""Telling photons from raw words, ADU and keV."""

from __future__ import annotations

import trainmap as tm

from .pixels import finite

_IN_ONE_KEV = {"kev": 1.0, "ev": 1000.0}
_UNCALIBRATED = ("adu", "adus", "dn")
# The lowest dark level is DSSC's, near 40 ADU. A threshold under this cannot be meant in ADU.
_BELOW_ANY_DARK_LEVEL = 16


class InPhotons(float):
    """The default of an argument, which is in photons. A user's value is in the data's units."""


def refuse_raw(field: tm.Field, who: str) -> None:
    """It is a DataError if the frames still have their offsets and gain stages."""
    if field.raw is not None:
        planes = " For work in ADU, roi(0) keeps the signal." if has_gain_plane(field) else ""
        raise tm.DataError(
            f"{who} needs corrected frames, but these are raw {field.raw.upper()} data. Open the "
            "corrected files, or apply kernels.Correct first (--constants on the command line)."
            + planes
        )


def refuse_whole_trains(field: tm.Field, who: str) -> None:
    """It is a DataError if each row is all the frames of a train, as in JUNGFRAU's bare key."""
    is_bare_key = field.detector == "jungfrau" and field.modules is None
    if is_bare_key and len(field.shape) == 3 and field.shape[0] > 1:
        raise tm.DataError(
            f"{who} would take the {field.shape[0]} memory cells of a train for one frame. Open "
            "the detector as extra_data.components.JUNGFRAU(run), even for one module."
        )


def has_gain_plane(field: tm.Field) -> bool:
    """Whether half of the values are AGIPD's gain levels, and no signal."""
    return field.raw == "agipd" and field.shape[field.modules is not None :][-3:-2] == (2,)


def check_raw_threshold(field: tm.Field, threshold: float, who: str) -> None:
    """Raw frames may be compared with a threshold in ADU, but not with one in photons."""
    if has_gain_plane(field) or threshold < _BELOW_ANY_DARK_LEVEL:
        refuse_raw(field, who)


def checked_energy(photon_energy: float | None, name: str, value: float | None) -> float | None:
    """A ``photon_energy=``, which serves to convert the default of the argument `name`."""
    if photon_energy is None:
        return None
    if not isinstance(value, InPhotons):
        raise ValueError(f"{name} is in the units of the data, so give it or the photon energy.")
    if not 0 < finite(photon_energy, "photon_energy") < 1000:
        raise ValueError(f"The photon energy is in keV, such as 9.3, and not {photon_energy}.")
    return float(photon_energy)


def one_photon(field: tm.Field, photon_energy: float | None, who: str, argument: str) -> float:
    """The signal of a photon in the field's units. `argument` would make that needless."""
    refuse_raw(field, who)
    stated = field.units or field.usual_units
    units = (stated or "").strip().lower()
    if photon_energy is None and units in _IN_ONE_KEV:
        photon_energy = field.photon_energy
    if units in _UNCALIBRATED:
        raise tm.DataError(
            f"{who} counts in photons, but the frames are in {field.units}. Give the constants a "
            f"gain, or give {argument} in {field.units}."
        )
    if photon_energy is None:
        if units in _IN_ONE_KEV:
            raise tm.DataError(
                f"{who} counts in photons, but the frames are in {stated}. Give the photon_energy= "
                f"in keV (--energy on the command line), or {argument} in {stated}."
            )
        return 1.0
    if units in ("photon", "photons"):
        return 1.0
    if units and units not in _IN_ONE_KEV:
        raise tm.DataError(f"A photon energy cannot convert {field.units}. Give {argument}.")
    # The facility's files in keV need not say so.
    return photon_energy * _IN_ONE_KEV[units or "kev"]
