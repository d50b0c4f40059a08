"""The photon energy that a NeXus or CXI file states."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..runtime.arrays import Array
from .names import text

if TYPE_CHECKING:
    import h5py

EV_METRES = 1.2398419843320026e-6
"""A photon's energy in eV times its wavelength in metres."""

# Units are looked up in lower case, and without the s of a plural.
LENGTHS = {
    **dict.fromkeys(["m", "meter", "metre"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 1e-2),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1e-3),
    **dict.fromkeys(["um", "µm", "μm", "micron", "micrometer", "micrometre"], 1e-6),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-9),
    **dict.fromkeys(["a", "å", "angstrom", "angstroem", "ångström"], 1e-10),
}
ENERGIES = {"ev": 1.0, "kev": 1e3, **dict.fromkeys(["j", "joule"], 1 / 1.602176634e-19)}

_PLAUSIBLE_KEV = (0.014, 300)  # From an XUV laser to the hardest photons of a synchrotron.
_MOST_SPREAD = 0.02  # The jitter of a SASE beam is less, and a scan of the energy is more.
_MOST_READINGS = 1 << 22


def groups_of_class(parent: h5py.Group, kind: str) -> list[h5py.Group]:
    """The children of a class, or else the one named like it, such as ``beam`` for NXbeam."""
    import h5py

    children = {name: item for name, item in parent.items() if isinstance(item, h5py.Group)}
    found = [item for item in children.values() if text(item.attrs.get("NX_class")) == kind]
    return found or [item for name, item in children.items() if name == kind.removeprefix("NX")]


def first_dataset(group: h5py.Group, *names: str) -> h5py.Dataset | None:
    """The first of these datasets that the group has."""
    import h5py

    found = (group.get(name) for name in names)
    return next((item for item in found if isinstance(item, h5py.Dataset)), None)


def beam_datasets(
    instrument: h5py.Group, detectors: Sequence[h5py.Group]
) -> Iterator[h5py.Dataset | None]:
    """The places where NeXus files keep a wavelength or an energy, with the most usual first."""
    for parent in (instrument, *groups_of_class(instrument.parent, "NXsample")):
        for beam in groups_of_class(parent, "NXbeam"):
            yield first_dataset(beam, "incident_wavelength", "incident_energy")
    for monochromator in groups_of_class(instrument, "NXmonochromator"):
        yield first_dataset(monochromator, "wavelength", "energy")
    for detector in detectors:
        yield first_dataset(detector, "detectorSpecific/photon_energy")


def stated_energy(file: h5py.File, name: str) -> float | None:
    """The photon energy in keV for the frames at this path, if their entry states a single one."""
    entry = file.get(name.strip("/").partition("/")[0])
    if not hasattr(entry, "keys"):
        return None
    found = [(first_dataset(entry, "instrument_1/source_1/energy"), "J")]  # CXI's units are SI.
    for instrument in groups_of_class(entry, "NXinstrument"):
        detectors = groups_of_class(instrument, "NXdetector")
        found += [(each, "") for each in beam_datasets(instrument, detectors)]
    for dataset, usual_unit in found:
        if dataset is not None and dataset.dtype.kind in "iuf":
            return _in_kev(dataset, text(dataset.attrs.get("units")) or usual_unit)
    return None


def _in_kev(dataset: h5py.Dataset, unit: str) -> float | None:
    if not 0 < (dataset.size or 0) <= _MOST_READINGS:
        return None
    readings, unit = np.ravel(dataset[()]).astype(float), unit.strip().lower().removesuffix("s")
    if unit in LENGTHS:
        return energy_of_wavelengths(readings * LENGTHS[unit])
    return one_energy((readings * ENERGIES[unit] / 1e3).tolist()) if unit in ENERGIES else None


def energy_of_wavelengths(metres: Array) -> float | None:
    return one_energy((EV_METRES / 1e3 / metres[metres > 0]).tolist())


def one_energy(readings: Sequence[float | None]) -> float | None:
    """The first of some energies in keV, unless one is unknown or they differ. 0 is no reading."""
    if None in readings:
        return None
    energies = np.array([each for each in readings if each and each > 0])
    if not len(energies) or np.ptp(energies) > _MOST_SPREAD * energies[0]:
        return None
    return float(energies[0]) if _PLAUSIBLE_KEV[0] <= energies[0] <= _PLAUSIBLE_KEV[1] else None
