"""The azimuthal profile of a whole run."""

from __future__ import annotations

import dataclasses
import functools
from typing import Unpack

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ...results.analyses.profile import NAMES, OUTPUTS, error_of
from ..pixels import Name
from ..steps.azimuthal import Azimuthal
from .analysis import (
    Analysis,
    Reducers,
    apply_for_all,
    attributes,
    with_more,
)


class PooledProfile(tm.Ratio):
    _unchosen_are = "frames for which where is false"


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

    Its standard ``error`` comes from the scatter between trains, since the frames of one train
    drift together. It is NaN in a bin to which fewer than two trains have given a pixel.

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
        Its dataset ``"profile"`` has ``signal``, ``norm``, ``intensity`` and ``error``, and the
        sums of `tm.Ratio` that `tm.combine` needs. ``report.counted`` has the frames that were
        left out, by reason. Under MPI, ranks other than 0 get None.

    Examples
    --------
    >>> from pyFAI.integrator.azimuthal import AzimuthalIntegrator
    >>> integrator = AzimuthalIntegrator(dist=1, pixel1=1e-4, pixel2=1e-4, wavelength=1e-10)
    >>> result = kernels.integrate(np.ones((5, 32, 32)), kernels.Azimuthal(integrator, 3))
    >>> result["profile"]["intensity"].values.round(3), result["profile"]["q"].units
    (array([1., 1., 1.]), 'nm^-1')
    """
    if not isinstance(azimuthal, Azimuthal):
        raise TypeError("integrate() takes a step, such as kernels.Azimuthal(integrator, 500).")
    signal, norm, intensity = (azimuthal.prefix + name for name in NAMES.values())
    own: dict[str, tm.Reducer] = {"profile": PooledProfile(signal, norm, by, where=where)}
    if per_frame:
        own["frames"] = tm.Collect(intensity, where=where)
    # Profiles pool if these are the same, which saved ones have in this form.
    parameters = repr(tm.Sum("signal", by, where=where))
    finish = functools.partial(_finish, azimuthal, per_frame, parameters)
    profiles = apply_for_all(tm.trains(source), azimuthal, also)
    return Analysis(with_more(own, also), profiles, finish).run(**options)


def _finish(azimuthal: Azimuthal, per_frame: bool, parameters: str, result: tm.Result) -> tm.Result:
    others = dict(result)
    ratio = others.pop("profile")
    profile = ratio.rename(NAMES)
    sums = {str(name): ratio[name].values for name in ratio}
    profile["error"] = profile["error"].copy(data=error_of(sums))
    for name in ("intensity", "error"):
        profile[name].attrs = dict(profile["signal"].attrs)
    bin_axes = [azimuthal.axis] if azimuthal.sectors is None else ["chi", azimuthal.axis]
    groups = [dim for dim in profile["signal"].dims if dim not in bin_axes]
    profile.attrs = attributes(ratio, "integrate", parameters, groups)
    made = {"profile": profile[[*OUTPUTS]]}
    if per_frame:
        frames = others.pop("frames").rename(value="intensity")
        made["frames"] = frames.assign_attrs(combines_as="kernels.integrate.frames")
    units = {"chi": "deg", azimuthal.axis: azimuthal.axis_units}
    for name, dataset in made.items():
        axes = {axis: dataset[axis].assign_attrs(units=units[axis]) for axis in bin_axes}
        made[name] = dataset.assign_coords(axes)

    counted = dict(result.report.counted)
    if unlabelled := result.report.unlabelled.get("profile"):
        counted["frames without a label or a value of where"] = unlabelled
    return tm.Result(made | others, dataclasses.replace(result.report, counted=counted))
