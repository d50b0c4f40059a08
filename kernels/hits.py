"""Finding the frames that hit something."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from .analysis import with_more
from .lit import LitPixels
from .pixels import Array, Name, finite

_IQR_OF_NORMAL = 1.349


def find_hits(
    source: Any,
    threshold: float = 0.7,
    *,
    sigmas: float = 4.0,
    window: int = 200,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
    also: Mapping[Any, tm.Reducer] | None = None,
    **options: Any,
) -> tm.Result:
    """Count each frame's lit pixels, and flag the frames that stand out from their neighbours.

    The count is scaled by all pixels over good pixels. ``source.frames(result["hits"]["hit"])``
    then reads the hits alone.

    Parameters
    ----------
    source
        Corrected frames, or anything that `tm.trains` takes.
    threshold, field, mask, mask_bits
        As for `LitPixels`.
    sigmas, window
        A hit exceeds the median of the `window` frames around it by `sigmas` standard deviations.
        One of those is the interquartile range over 1.349, but at least one pixel.
    also
        Further reducers to run in the same pass, such as ``{"mean": tm.MeanStd()}``.
    **options
        Those of `tm.reduce`.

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
    if not (finite(sigmas, "sigmas") > 0 and window >= 4 and window == int(window)):
        raise ValueError(f"sigmas must be positive and window 4 or more: {sigmas}, {window}.")
    step = LitPixels(threshold, scaled=True, field=field, mask=mask, mask_bits=mask_bits)
    reducers = with_more({"hits": tm.Collect("lit")}, also)
    result = tm.reduce(reducers, tm.trains(source).apply_frames(step), **options)
    if result is None:
        return result
    hits = result["hits"].rename(value="lit")
    lit = hits["lit"].values
    limit = _limit(lit, sigmas, int(window))
    hit, judged = lit > limit, int(np.isfinite(lit).sum())
    hits = hits.assign(
        limit=("trainId", limit, {"units": "pixels"}),
        hit=("trainId", hit),
        rate=hit.sum() / judged if judged else np.nan,
    )
    hits.attrs |= {"threshold": threshold, "sigmas": sigmas, "window": window}
    return tm.Result({**result, "hits": hits}, result.report)


def _limit(lit: Array, sigmas: float, window: int) -> Array:
    import pandas

    limit, there = np.full(len(lit), np.nan), np.isfinite(lit)
    if there.any():
        moving = pandas.Series(lit[there]).rolling(min(window, int(there.sum())), center=True)
        sigma = (moving.quantile(0.75) - moving.quantile(0.25)) / _IQR_OF_NORMAL
        # The frames at either end take the nearest full window.
        limit[there] = (moving.median() + sigmas * sigma.clip(lower=1)).bfill().ffill()
    return limit
