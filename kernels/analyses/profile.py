"""The azimuthal profile of a whole run."""

from __future__ import annotations

import functools
from typing import Unpack

import numpy as np

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name
from ..steps.azimuthal import Azimuthal
from .analysis import Analysis, AnalysisRule, Arrays, Attributes, Reducers, attributes, with_more


@suggests_options(tm.ReduceOptions)
def integrate(
    source: object,
    azimuthal: Azimuthal,
    *,
    by: object = None,
    where: Name | None = None,
    per_frame: bool = False,
    also: Reducers | None = None,
    **options: Unpack[tm.ReduceOptions],
) -> tm.Result:
    """The pooled azimuthal profile of a run: its summed signal over its summed normalisation.

    Parameters
    ----------
    source
        Corrected frames, or anything that `tm.trains` takes.
    azimuthal
        The `Azimuthal` step.
    by
        What to group the frames by, for a profile of each group: a field's name, `tm.Bins`,
        `tm.Steps`, `tm.Pattern`, or a list of these.
    where
        A field that is true for the frames or trains to use.
    per_frame
        Whether to keep each frame's intensity too, as ``result["frames"]["intensity"]``.
    also
        Further reducers to run in the same pass.
    **options
        How to run, such as ``workers``, ``backend``, ``on_error`` and ``checkpoint``.

    Returns
    -------
    Result
        Its dataset ``"profile"`` has ``signal``, ``norm`` and ``intensity``. Under MPI, ranks
        other than 0 get None.

    Examples
    --------
    >>> from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    >>> integrator = AzimuthalIntegrator(dist=1, pixel1=1e-4, pixel2=1e-4, wavelength=1e-10)
    >>> result = kernels.integrate(np.ones((5, 32, 32)), kernels.Azimuthal(integrator, 3))
    >>> result["profile"]["intensity"].values.round(3), result["profile"]["q"].units
    (array([1., 1., 1.]), 'nm^-1')
    """
    analysis = profile_analysis(
        tm.trains(source), azimuthal, by=by, where=where, per_frame=per_frame, also=also
    )
    return analysis.run(**options)


def profile_analysis(
    source: tm.Functor,
    azimuthal: Azimuthal,
    *,
    by: object = None,
    where: Name | None = None,
    per_frame: bool = False,
    also: Reducers | None = None,
) -> Analysis:
    """`integrate` before it has run."""
    if not isinstance(azimuthal, Azimuthal):
        raise TypeError("integrate() takes a step, such as kernels.Azimuthal(integrator, 500).")
    own: dict[str, tm.Reducer] = {}
    for name in ("signal", "norm"):
        own[name] = tm.Sum(name, by, where=where)
    if per_frame:
        own["frames"] = tm.Collect("intensity", where=where)
    finish = functools.partial(_finish, azimuthal, per_frame)
    return Analysis(with_more(own, also, "profile"), source.apply_frames(azimuthal), finish)


def _finish(azimuthal: Azimuthal, per_frame: bool, result: tm.Result) -> tm.Result:
    others = dict(result)
    summed = others.pop("signal")
    signal, norm = summed["sum"], others.pop("norm")["sum"]
    intensity = (signal.dims, _intensity(signal.values, norm.values), signal.attrs)
    profile = signal.to_dataset(name="signal").assign(norm=norm, intensity=intensity)
    profile.attrs = attributes(summed, "integrate", summed.attrs["parameters"], signal.dims[:-1])
    made = {"profile": profile}
    if per_frame:
        frames = others.pop("frames").rename(value="intensity")
        made["frames"] = frames.assign_attrs(combines_as="kernels.integrate.frames")
    for name, dataset in made.items():
        axis = dataset[azimuthal.axis].assign_attrs(units=azimuthal.axis_units)
        made[name] = dataset.assign_coords({azimuthal.axis: axis})
    return tm.Result(made | others, result.report)


def _intensity(signal: Array, norm: Array) -> Array:
    return signal / np.where(norm > 0, norm, np.nan)


def _combine(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    signal, norm = first["signal"] + second["signal"], first["norm"] + second["norm"]
    return {"signal": signal, "norm": norm, "intensity": _intensity(signal, norm)}


RULE = AnalysisRule(_combine, ("signal", "norm", "intensity"))
FRAMES_RULE = AnalysisRule(tm.Collect.combine_outputs, ("intensity",), per_row=True)
