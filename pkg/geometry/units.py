"""The values that a scattering experiment can have. Any other is in the wrong unit."""

from __future__ import annotations

import math

from ..functors.errors import DataError
from ..functors.h5.beam import EV_METRES

_ELECTRON_EV = 510_998.95


def _within(value: float, lowest: float, highest: float, unit: str, what: str) -> float:
    if not lowest <= value <= highest:
        raise DataError(
            f"{what} comes to {value:g} {unit}, but must be from {lowest:g} to {highest:g} {unit}. "
            "Check its unit."
        )
    return value


def checked_distance(metres: float, what: str) -> float:
    """The longest small-angle instruments have about 40 m."""
    return _within(metres, 1e-3, 50, "metres", what)


def checked_wavelength(metres: float, what: str) -> float:
    """From the electrons of a microscope to visible light."""
    return _within(metres, 5e-13, 1e-6, "metres", what)


def checked_pixel_size(metres: float, what: str) -> float:
    return _within(metres, 1e-8, 0.05, "metres", what)


def wavelength_of(electronvolts: float, what: str) -> float:
    """In metres, for photons from those of an XUV laser to the hardest of a synchrotron."""
    return EV_METRES / _within(electronvolts, 14, 300_000, "eV", what)


def electron_wavelength(volts: float, what: str) -> float:
    """In metres, for electrons that this voltage has accelerated."""
    energy = _within(volts, 1000, 1.5e6, "V", what)
    return EV_METRES / math.sqrt(energy * (energy + 2 * _ELECTRON_EV))
