"""Finding the frames that hit something."""

from __future__ import annotations

import dataclasses
import functools
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name, finite
from ..steps.lit import LitPixels
from .analysis import Analysis, AnalysisRule, Arrays, Attributes, Reducers, attributes, with_more

_IQR_OF_NORMAL = 1.349


@suggests_options(tm.ReduceOptions)
def find_hits(
    source: object,
    threshold: float = 0.7,
    *,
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
        A pixel is lit above this value, in the units of the data. About 0.7 photons is usual.
    sigmas, window
        A hit exceeds the median of the `window` frames around it by `sigmas` standard deviations.
        One of those is the interquartile range over 1.349, but at least one pixel.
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
    step = LitPixels(threshold, scaled=True, field=field, mask=mask, mask_bits=mask_bits)
    analysis = hits_analysis(tm.trains(source), step, sigmas, window, by=by, also=also)
    return analysis.run(**options)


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
    return Analysis(reducers, source.apply_frames(step), finish)


def _finish(threshold: float, sigmas: float, window: int, result: tm.Result) -> tm.Result:
    collected = result["hits"]
    judged = _judge(collected["value"].values, sigmas, window)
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


def _judge(lit: Array, sigmas: float, window: int) -> Arrays:
    """Each frame's limit, whether it is a hit, and the share of hits. NaN counts are not judged."""
    import pandas

    known = np.isfinite(lit)
    limit = np.full(len(lit), np.nan)
    if not known.any():
        return {"limit": limit, "hit": known, "rate": np.array(np.nan)}
    moving = pandas.Series(lit[known]).rolling(min(window, int(known.sum())), center=True)
    sigma = (moving.quantile(0.75) - moving.quantile(0.25)) / _IQR_OF_NORMAL
    # The frames at either end take the nearest full window.
    limit[known] = (moving.median() + sigmas * sigma.clip(lower=1)).bfill().ffill()
    hit = lit > limit
    return {"limit": limit, "hit": hit, "rate": np.array(hit.sum() / known.sum())}


def _combine(first: Arrays, second: Arrays, attrs: Attributes) -> Arrays:
    """The frames are judged again, since the windows now reach from one run into the next."""
    per_frame = {name: array for name, array in first.items() if name != "rate"}
    rows = tm.Collect.combine_outputs(per_frame, second, attrs)
    return rows | _judge(rows["lit"], attrs["sigmas"], attrs["window"])


RULE = AnalysisRule(_combine, ("lit", "limit", "hit", "rate"), per_row=True)
