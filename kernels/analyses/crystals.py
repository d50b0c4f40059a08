"""Finding the frames that have Bragg peaks, and adding those up to a virtual powder pattern."""

from __future__ import annotations

import functools

import numpy as np

import trainmap as tm

from ...functors.events.beside import with_crowd_flags
from ...results.analyses.hits import hit_rate
from ..steps.images import module_numbers
from .analysis import Analysis, attributes

_AXES = ("module", "slow_scan", "fast_scan")


def crystals_analysis(
    peaks: tm.Functor, frames: tm.Field, min_peaks: int, by: str | None = None
) -> Analysis:
    """From the events of `kernels.peaks` in such frames.

    Its dataset ``"hits"`` has each frame's number of ``peaks``, whether that makes it a ``hit``,
    and the ``rate``. ``"powder"`` has the ``count`` of the hits' peaks in each pixel.
    """
    numbers = module_numbers(frames, "peaks()")
    marked = with_crowd_flags(peaks, "ss", min_peaks, "of_hit")
    source = tm.zip({"peak": marked, "frame": peaks.per_frame()})
    centres = [np.sort(numbers), *map(np.arange, frames.shape[-2:])]
    edges = [np.append(each, each[-1] + 1) - 0.5 for each in centres]
    reducers = {
        "hits": tm.Collect("frame.count", by and f"frame.{by}"),
        "powder": tm.Histogram(["peak.module", "peak.ss", "peak.fs"], edges, where="peak.of_hit"),
    }
    return Analysis(reducers, source, functools.partial(_finish, frames, min_peaks, by))


def _finish(frames: tm.Field, min_peaks: int, by: str | None, result: tm.Result) -> tm.Result:
    import xarray

    collected = result["hits"].rename(value="peaks")
    if by is not None:
        collected = collected.rename({f"frame.{by}": by})
    hit = collected["peaks"] >= min_peaks
    hits = collected.assign(hit=hit, rate=hit_rate(hit.values))
    parameters = f"min_peaks={min_peaks}"
    hits.attrs = attributes(collected, "crystals", parameters, [by] if by else [])
    hits.attrs["min_peaks"] = min_peaks

    in_order = np.argsort(np.argsort(module_numbers(frames, "peaks()")))
    count = result["powder"]["count"].values[in_order].reshape(frames.shape)
    coords = {} if frames.modules is None else {"module": list(frames.modules)}
    powder = xarray.Dataset({"count": (_AXES[-count.ndim :], count)}, coords)
    powder.attrs = attributes(collected, "crystals.powder", parameters, [])
    return tm.Result({"hits": hits, "powder": powder}, result.report)
