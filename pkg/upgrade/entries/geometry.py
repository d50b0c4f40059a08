"""What earlier releases recorded of the geometry."""

from __future__ import annotations

from ...geometry import matching
from ...kernels.steps import azimuthal
from ..declared import OMITTED, declare
from .detector_steps import once_bound

declare(
    matching.Geometry,
    "Geometry",
    "integrator module_shape numbers places",
    options={"panels": None, "has_distance": True},
)
declare(
    azimuthal.Azimuthal,
    "Azimuthal",
    "axis axis_units dummy geometry grain mask npt polarization_factor radial ranges "
    "solid_angle split tables unit",
    found={
        "dummy": once_bound(lambda step: step.binding.prepared.dummy),
        "grain": once_bound(lambda step: getattr(step.binding.prepared.bins, "grain", OMITTED)),
        "radial": once_bound(lambda step: step.binding.prepared.radial),
        "tables": once_bound(lambda step: step.binding.prepared.bins.as_entry()),
    },
    options={"sectors": None, "prefix": ""},
)
