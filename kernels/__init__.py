"""Detector analyses, written on trainmap's public API alone.

The classes are steps for ``apply_frames``, which chain in one pass. The functions `darks`,
`find_hits`, `integrate`, `scan`, `xpcs` and `write_cxi` each run a whole analysis.
"""

from .azimuthal import Azimuthal
from .common_mode import CommonMode
from .constants import BadPixel, Constants
from .correct import Correct
from .cxi import write_cxi
from .dark import darks
from .digitizer import Digitizer
from .hits import find_hits
from .layout import Layout
from .lit import LitPixels
from .mask import Mask
from .photons import Photons, photon_list
from .profile import integrate
from .pump_probe import scan
from .regions import CentreOfMass, RoiSums
from .speckle import Rings, xpcs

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
