"""Rings of pixels between edges of q."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ..functors.columns.recipe import Recorded
from ..functors.runtime.public import suggests_options
from ..geometry import Geometry, Marks
from .pixels import Array


@suggests_options()
class Rings(Recorded):
    """Rings between edges of q, for `xpcs`. A ring holds its lower edge and not its upper one.

    Parameters
    ----------
    integrator, distance, wavelength, modules, unit
        The geometry and the radial unit, as `Azimuthal` takes them.
    edges
        The rising edges of the rings, in `unit`.

    Examples
    --------
    >>> from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    >>> integrator = AzimuthalIntegrator(dist=1, pixel1=1e-3, pixel2=1e-3, wavelength=1e-10)
    >>> frames = tm.trains(np.ones((8, 16, 16)), rows_per_train=4)
    >>> kernels.xpcs(frames, kernels.Rings(integrator, [0, 0.5, 1]))["xpcs"]["q"].values
    array([0.25, 0.75])
    """

    def __init__(
        self,
        integrator: Any,
        edges: ArrayLike,
        *,
        distance: float | None = None,
        wavelength: float | None = None,
        modules: Sequence[int] | None = None,
        unit: str = "q_nm^-1",
    ) -> None:
        self._edges = np.asarray(edges, float)
        if self._edges.ndim != 1 or len(self._edges) < 2 or not (np.diff(self._edges) > 0).all():
            raise ValueError("Rings needs at least two rising edges.")
        self._geometry = Geometry.of(integrator, distance, wavelength, modules)
        self._unit, self._axis, self._symbol = self._geometry.unit(unit)

    def _labels(self, field: tm.Field) -> Array:
        """Each pixel's ring, from 1, or 0 for none."""
        pixels = self._geometry.over(field)
        radial = pixels.radial(self._unit)
        labels = self._edges.searchsorted(radial, "right") % len(self._edges)
        labels[pixels.bad()] = 0
        if not labels.any():
            raise tm.DataError(
                f"The rings run from {self._edges[0]:g} to {self._edges[-1]:g} {self._symbol}, but "
                f"the pixels from {np.nanmin(radial):g} to {np.nanmax(radial):g}."
            )
        return np.asarray(labels)

    def _marks(self, field: tm.Field, mask_bits: int | None) -> Marks | None:
        return self._geometry.over(field).marks(mask_bits)

    def _centres(self, labels: Array) -> dict[str, Any]:
        centres = (self._edges[labels - 1] + self._edges[labels]) / 2
        return {self._axis: ("ring", centres, {"units": self._symbol})}
