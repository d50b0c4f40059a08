"""Detector analyses, written on trainmap's public API alone.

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
from .geometry.rings import Rings
from .steps.azimuthal import Azimuthal
from .steps.common_mode import CommonMode
from .steps.correct import Correct
from .steps.digitizer import Digitizer
from .steps.lit import LitPixels
from .steps.mask import Mask
from .steps.photons import Photons, photon_list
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
    "find_hits",
    "integrate",
    "photon_list",
    "scan",
    "write_cxi",
    "xpcs",
]
