"""Detector analyses, written on trainmap's public API and a few private helpers.

The classes are steps for ``apply_frames``, which chain in one pass. The functions `darks`,
`find_hits`, `integrate`, `scan`, `xpcs` and `write_cxi` each run a whole analysis.
"""

from .analyses.darks import darks
from .analyses.hits import find_hits
from .analyses.profile import integrate
from .analyses.scan import scan
from .analyses.xpcs import xpcs
from .constants.constants import BadPixel, Constants
from .constants.layout import Layout
from .export.cxi import write_cxi
from .export.emc import write_emc
from .rings import Rings
from .steps.azimuthal import Azimuthal
from .steps.common_mode import CommonMode
from .steps.correct import Correct
from .steps.digitizer import Digitizer
from .steps.droplets import droplets
from .steps.lit import LitPixels
from .steps.mask import Mask
from .steps.peaks import peaks
from .steps.photon_list import photon_list, to_frames
from .steps.photons import Photons
from .steps.regions import CentreOfMass, RoiSums

__all__ = [
    "Azimuthal",
    "BadPixel",
    "CentreOfMass",
    "CommonMode",
    "Constants",
    "Correct",
    "Digitizer",
    "Layout",
    "LitPixels",
    "Mask",
    "Photons",
    "Rings",
    "RoiSums",
    "darks",
    "droplets",
    "find_hits",
    "integrate",
    "peaks",
    "photon_list",
    "scan",
    "to_frames",
    "write_cxi",
    "write_emc",
    "xpcs",
]
