"""Reading a detector's geometry, and laying it over frames. Steps and pictures both use it."""

from .files import library as library
from .marks import Marks as Marks
from .matching import Geometry as Geometry
from .matching import PixelMap as PixelMap
