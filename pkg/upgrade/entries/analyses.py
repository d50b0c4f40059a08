"""What earlier releases recorded of the analyses."""

from __future__ import annotations

from ...kernels import rings
from ...kernels.analyses import dark_run, scan_steps, two_time, xpcs
from ...kernels.export import cxi
from ..declared import declare

declare(dark_run._Decode, "Decode", "layout")
declare(dark_run._Cells, "Cells", "found")
declare(scan_steps.Renamed, "Renamed", "rows")
declare(scan_steps.MeanOfImage, "MeanOfImage")
declare(scan_steps.Unpadded, "Unpadded", "padding slots")
declare(scan_steps.Flags, "Flags", "inverted")
declare(scan_steps.SumOfSlots, "SumOfSlots", "padding units")
declare(two_time.TwoTime, "TwoTime", "bounds frames paired", options={"times": None})
declare(rings.Rings, "Rings", "_axis _edges _geometry _symbol _unit")
declare(xpcs._Gather, "Gather", "order", options={"marks": None})
declare(cxi._InPlaces, "CxiPlaces", "numbers rows wants")
declare(cxi._CxiWrite, "CxiWrite", derived="_numbers")
