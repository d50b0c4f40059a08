"""Finding the frames that hit something."""

from __future__ import annotations

import dataclasses
import functools
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ...results.analyses.hits import judge
from ..pixels import Name, finite
from ..steps.lit import LitPixels
from ..units import InPhotons, checked_energy, one_photon, refuse_whole_trains
from .analysis import (
    Analysis,
    Reducers,
    apply_for_all,
    attributes,
    with_more,
)

# In keV, five times its noise of 0.32. Telling lit pixels from dark ones needs no photon energy.
_ABOVE_JUNGFRAUS_NOISE = 1.6
USUAL_THRESHOLD = InPhotons(0.7)


@suggests_options(tm.ReduceOptions)
def find_hits(
    source: object,
    threshold: float = USUAL_THRESHOLD,
    *,
    photon_energy: float | None = None,
    sigmas: float = 4.0,
    window: int = 200,
    by: object = None,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
    also: Reducers | None = None,
    **options: Unpack[tm.ReduceOptions],
) -> tm.Result:
    """Count each frame's lit pixels, and flag the frames that stand out from their neighbours.

    The count is scaled by all pixels over good pixels. ``source.frames(result["hits"]["hit"])``
    then reads the hits alone.

    Parameters
    ----------
    source
        Corrected frames, or anything that `tm.trains` takes.
    threshold
        A pixel is lit above this value, in the units of the data. By default it is 0.7 photons,
        or 1.6 keV for JUNGFRAU's corrected files if neither they nor you state units or an energy.
    photon_energy
        In keV. It converts frames that are in keV or eV, or that state no units.
    sigmas, window
        A hit exceeds the median of the blank frames among the `window` around it by `sigmas`
        standard deviations. One of those is their interquartile range over 1.349, but at least one
        pixel. Up to nine frames in ten may be hits.
    by
        Labels to add to each frame as coordinates, such as ``"run"``: a field's name, `tm.Bins`,
        `tm.Steps`, `tm.Pattern`, or a list of these. Frames without a label are left out.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits of the stored ``mask`` that make a pixel bad: by default all, and 0 to leave it
        unread.
    also
        Further reducers to run in the same pass, such as ``{"mean": tm.MeanStd()}``.
    **options
        How to run, such as ``workers``, ``backend``, ``on_error`` and ``checkpoint``.

    Returns
    -------
    Result
        Its dataset ``"hits"`` has ``lit``, ``limit`` and ``hit`` for each frame, labelled as
        `tm.Collect` does, and their share as ``rate``. Under MPI, ranks other than 0 get None.

    Examples
    --------
    >>> frames = np.zeros((200, 8, 8))
    >>> frames[[20, 150]] = 1
    >>> hits = kernels.find_hits(frames)["hits"]
    >>> hits["trainId"].values[hits["hit"]], float(hits["rate"])
    (array([ 20, 150]), 0.01)
    """
    source = tm.trains(source)
    threshold = in_units_of(source.fields[source.resolve(field)], threshold, photon_energy)
    step = LitPixels(threshold, scaled=True, field=field, mask=mask, mask_bits=mask_bits)
    analysis = hits_analysis(source, step, sigmas, window, by=by, also=also)
    return analysis.run(**options)


def in_units_of(frames: tm.Field, threshold: float, photon_energy: float | None) -> float:
    """The threshold of `find_hits` for these frames."""
    refuse_whole_trains(frames, "find_hits")
    photon_energy = checked_energy(photon_energy, "threshold", threshold)
    if not isinstance(threshold, InPhotons):
        return threshold
    is_jungfrau = frames.units is None and frames.usual_units is not None
    if is_jungfrau and photon_energy is None and frames.photon_energy is None:
        return _ABOVE_JUNGFRAUS_NOISE
    return threshold * one_photon(frames, photon_energy, "find_hits", "a threshold")


def hits_analysis(
    source: tm.Functor,
    step: LitPixels,
    sigmas: float,
    window: int,
    *,
    by: object = None,
    also: Reducers | None = None,
) -> Analysis:
    """`find_hits` before it has run."""
    if not (finite(sigmas, "sigmas") > 0 and 4 <= window < np.inf and window == int(window)):
        raise ValueError(f"sigmas must be positive and window 4 or more: {sigmas}, {window}.")
    reducers = with_more({"hits": tm.Collect("lit", by)}, also)
    finish = functools.partial(_finish, step.threshold, float(sigmas), int(window))
    return Analysis(reducers, apply_for_all(source, step, also), finish)


def _finish(threshold: float, sigmas: float, window: int, result: tm.Result) -> tm.Result:
    collected = result["hits"]
    places = collected["frame"].values if "frame" in collected.coords else None
    judged = judge(collected["value"].values, places, sigmas, window)
    hits = collected.rename(value="lit").assign(
        limit=("trainId", judged["limit"], {"units": "pixels"}),
        hit=("trainId", judged["hit"]),
        rate=judged["rate"],
    )
    settings = {"threshold": threshold, "sigmas": sigmas, "window": window}
    parameters = ", ".join(f"{name}={value}" for name, value in settings.items())
    groups = [collected.attrs["groups"]]
    hits.attrs = {**attributes(collected, "find_hits", parameters, groups), **settings}
    counted = dict(result.report.counted)
    if unjudged := int(np.isnan(judged["limit"]).sum()):
        counted["frames without a good pixel"] = unjudged
    report = dataclasses.replace(result.report, counted=counted)
    return tm.Result({**result, "hits": hits}, report)
