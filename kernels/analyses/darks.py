"""Constants from dark runs."""

from __future__ import annotations

import dataclasses
import os
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.columns.field import as_index, position_in_detector
from ...functors.runtime.public import suggests_options
from ..constants.constants import BadPixel, Constants
from ..constants.layout import STAGES, Layout
from ..pixels import Array, Name, shown
from ..steps.fitting import numbers_in_sources
from .dark_run import DarkRun

Limits = tuple[ArrayLike, ArrayLike] | None

# This many pixels give a module's median and spread to about two percent of that spread.
_SAMPLE = 4096
_MAD_TO_SIGMA = 1.4826
# Two gain levels must be this many times the sum of their deviations apart.
_LEAST_SEPARATION = 2


@suggests_options(tm.ReduceOptions)
def darks(
    runs: object,
    *,
    layout: Layout | str | None = None,
    gain: ArrayLike | None = None,
    sigmas: float = 5.0,
    offset_limits: Limits = None,
    noise_limits: Limits = None,
    field: Name | None = None,
    **options: Unpack[tm.ReduceOptions],
) -> Constants:
    """Measure the offset (median), noise and bad pixels of each gain stage and memory cell.

    Parameters
    ----------
    runs
        The raw frames of a dark run, such as ``AGIPD1M(run)``, or a list with one run for each
        gain stage, from the most sensitive on. Three AGIPD runs also give the thresholds. One
        run of ``LPD1M(run, parallel_gain=True)`` gives all three stages.
    layout
        A `Layout` or its name. By default it is that of the AGIPD, LPD, DSSC or JUNGFRAU that
        the frames are from, and ``"plain"`` for other frames.
    gain
        The ADU for each photon, which darks cannot measure: a number, one for each stage, or an
        array of (stage, cell, *frame).
    sigmas
        A pixel is bad if its offset or noise is this many robust standard deviations from the
        median of its module and cell.
    offset_limits, noise_limits
        ``(lowest, highest)`` for a good pixel, each a number or one for each stage.
    field
        The field with the frames.
    **options
        How to run, such as ``workers=``, ``backend=``, ``memory=`` and ``on_error=``. Each pass has
        its own checkpoint, whose name extends ``checkpoint=``.

    Returns
    -------
    Constants
        Under MPI, ranks other than 0 get None.

    Examples
    --------
    >>> frames = np.random.default_rng(0).normal(100, 2, (200, 8, 8))
    >>> frames[:, 3, 4] += 50
    >>> constants = kernels.darks(frames)
    >>> np.argwhere(constants.mask[0, 0] == kernels.BadPixel.OFFSET)
    array([[3, 4]])
    """
    given = runs if isinstance(runs, list | tuple) else [runs]
    if not 0 < len(given) <= STAGES:
        raise ValueError(f"darks() takes a run for each of 1 to 3 stages, not {len(given)} runs.")
    if not sigmas > 0:
        raise ValueError(f"sigmas must be positive, not {sigmas}.")
    dark_runs = [DarkRun.of(tm.trains(run), field, layout) for run in given]
    _check_alike(dark_runs)
    first = dark_runs[0]
    stages = len(dark_runs) if first.stage is None else STAGES
    offset_bounds = _for_stages(offset_limits, stages)
    noise_bounds = _for_stages(noise_limits, stages)
    # Constants with one cell are enough to refuse an unusable gain before the work.
    if gain is not None and np.ndim(gain) <= 1:
        Constants(np.zeros((stages, 1, 1)), gain=gain)

    measured = _measure(dark_runs, options)
    if measured is None:
        return None  # type: ignore[return-value]  # Only the MPI ranks that have no use for it.
    found, report = measured
    offset, noise, modules = found["offset"], found["noise"], first.pixels.modules

    mask = _unmeasured(offset, noise, found["few"])
    for module in np.ndindex(offset.shape[: 2 if modules is None else 3]):
        stage = module[0]
        far = _outliers(offset[module], sigmas, *offset_bounds[:, stage])
        _flag(mask[module], far, BadPixel.OFFSET)
        far = _outliers(noise[module], sigmas, *noise_bounds[:, stage])
        _flag(mask[module], far, BadPixel.NOISE)
    thresholds = None
    if "level" in found:
        thresholds = _thresholds(found["level"], found["level_noise"], mask)
    if "code" in found:
        _check_codes(found["code"], first.layout, mask)

    # Constants of whole frames describe them as they were recorded, also if these were flipped.
    uncut, region = position_in_detector(first.pixels) or (None, ())
    if uncut is not None and uncut.shape == first.pixels.shape:
        back = (..., *as_index(region))
        offset, noise, mask = offset[back], noise[back], mask[back]
        thresholds = None if thresholds is None else thresholds[back]

    is_unknown = layout is None and first.layout == Layout()
    return Constants(
        offset,
        gain=gain,
        noise=noise,
        mask=mask,
        thresholds=thresholds,
        cells=found.get("cells"),
        modules=numbers_in_sources(first.pixels),
        layout=None if is_unknown else first.layout,
        report=report,
    )


def _measure(
    runs: list[DarkRun], options: tm.ReduceOptions
) -> tuple[dict[str, Array], tm.Report] | None:
    """The arrays of all runs as (stage, cell, *frame), the ``cells``, and one report."""
    reports: list[tm.Report] = []
    of_runs = []
    for stage, run in enumerate(runs):
        arrays: dict[str, Array] = {}
        for number, (reducers, source) in enumerate(run.passes(len(runs))):
            own = options.copy()
            if (checkpoint := options.get("checkpoint")) is not None:
                own["checkpoint"] = f"{os.fspath(checkpoint)}.{stage}-{number}"
            result = tm.reduce(reducers, source, **own)
            if result is None:
                continue
            arrays |= run.arrays(result)
            if number == 0:
                reports.append(result.report)
            elif result.report.skipped:  # The trains of a run count once, however often it is read.
                skipped = reports[-1].skipped | result.report.skipped
                reports[-1] = dataclasses.replace(reports[-1], skipped=skipped)
        of_runs.append(arrays)
    if not reports:
        return None

    found = {}
    cells = [arrays.pop("cells") for arrays in of_runs if "cells" in arrays]
    for stage, own_cells in enumerate(cells):
        if not np.array_equal(own_cells, cells[0]):
            raise tm.DataError(_other_cells(stage, own_cells, cells[0]))
        found["cells"] = own_cells
    for name in list(of_runs[0]):  # Each array is freed once it has been copied.
        found[name] = np.concatenate([arrays.pop(name) for arrays in of_runs])
    return found, sum(reports[1:], reports[0])


def _check_alike(runs: list[DarkRun]) -> None:
    """Refuse runs that cannot be the gain stages of one detector."""
    first = runs[0]
    if len(runs) > 1 and any(run.stage is not None for run in runs):
        raise ValueError(
            "A run in parallel gain holds all three stages. Pass one, or join several with "
            "tm.concat()."
        )
    if first.layout.gain == "plane" and len(runs) == 2:
        raise ValueError("AGIPD needs one dark run, or one for each of its three stages.")
    if len(runs) > (1 if first.layout.gain == "none" else len(first.layout.codes)):
        raise ValueError(
            f"{len(runs)} runs stand for as many gain stages, which {first.layout} does not "
            "have. State the layout=, or join runs of one stage with tm.concat()."
        )
    for stage, run in enumerate(runs[1:], 1):
        same_frames = shown(run.pixels) == shown(first.pixels) and run.layout == first.layout
        if not same_frames or (run.cell is None) != (first.cell is None):
            raise tm.DataError(
                f"The dark of stage {stage} has {shown(run.pixels)}, but that of stage 0 has "
                f"{shown(first.pixels)}. Use runs of the same detector and modules."
            )
        own, theirs = run.cells(), first.cells()
        if own is not None and theirs is not None and not np.array_equal(own, theirs):
            raise tm.DataError(_other_cells(stage, own, theirs))


def _other_cells(stage: int, own: Array, first: Array) -> str:
    return (
        f"The dark of stage {stage} has the cells {own.tolist()}, but that of stage 0 has "
        f"{first.tolist()}. Keep the same ones in each with frames()."
    )


def _for_stages(limits: Limits, stages: int) -> Array:
    """The lowest and the highest value for each stage, as (2, stage)."""
    pair = (-np.inf, np.inf) if limits is None else limits
    if len(pair) != 2 or any(np.shape(each) not in ((), (stages,)) for each in pair):
        raise ValueError(f"Limits are (lowest, highest), each a number or {stages}: {limits!r}.")
    return np.array([np.broadcast_to(each, stages) for each in pair], float)


def _flag(mask: Array, where: Array, bits: int) -> None:
    np.bitwise_or(mask, np.uint32(bits), out=mask, where=where)


def _unmeasured(offset: Array, noise: Array, few: Array) -> Array:
    """A mask with the pixels whose darks show nothing. `few` has those with under two frames."""
    if few.all():
        raise tm.DataError("No pixel has two dark frames in a cell, so there is no noise to see.")
    mask = np.zeros(offset.shape, np.uint32)
    _flag(mask, few, BadPixel.NO_DARK_DATA)
    _flag(mask, ~few & ~np.isfinite(offset + noise), BadPixel.EVALUATION_ERROR)
    _flag(mask, ~few & (noise == 0), BadPixel.ZERO_DEVIATION | BadPixel.NOISE)
    return mask


def _outliers(values: Array, sigmas: float, lowest: float, highest: float) -> Array:
    """The pixels of one module and cell that lie outside the limits, or far from the others."""
    # An odd step samples every column of a module whose width is a power of two.
    sample = values.reshape(-1)[:: values.size // _SAMPLE | 1]
    sample = sample[np.isfinite(sample)]
    if len(sample):
        centre = np.median(sample)
        # Whole-numbered offsets can be mostly equal. One that is a single step off is not bad.
        step = float((sample * 2 == np.rint(sample * 2)).all())
        sigma = _MAD_TO_SIGMA * np.median(np.abs(sample - centre))
        if not sigma:
            sigma = min(sample.std(), step or np.inf)
        reach = max(sigmas * sigma, step)
        lowest, highest = max(lowest, centre - reach), min(highest, centre + reach)
    return (values < lowest) | (values > highest)


def _thresholds(level: Array, noise: Array, mask: Array) -> Array:
    """The midpoints. A pixel whose levels overlap cannot tell its stage, in any stage."""
    gap = np.diff(level, axis=0)
    unclear = ~(gap > _LEAST_SEPARATION * (noise[:-1] + noise[1:])) & ~np.isnan(gap)
    mostly_unclear = (
        pixels.sum() > np.isfinite(gaps).sum() / 2
        for pixels, gaps in zip(unclear, gap, strict=True)
    )
    if any(mostly_unclear):
        typical = ", ".join(f"{np.nanmean(each):.0f}" for each in level)
        raise tm.DataError(
            f"The gain levels of the three darks are {typical}, which do not rise clearly. Give "
            "the runs in the order high, medium, low gain."
        )
    _flag(mask, unclear.any(axis=0), BadPixel.GAIN_THRESHOLDING)
    return np.asarray((level[:-1] + level[1:]) / 2)


def _check_codes(mean: Array, layout: Layout, mask: Array) -> None:
    """Flag the pixels whose mean gain code is not that of their run's stage."""
    for stage, code in enumerate(layout.codes[: len(mean)]):
        there = np.isfinite(mean[stage])
        wrong = there & (mean[stage] != code)
        if (there & (np.abs(mean[stage] - code) > 0.5)).sum() > there.sum() / 2:
            raise tm.DataError(
                f"The dark of stage {stage} should have the gain code {code}, but most pixels "
                f"have {np.nanmedian(mean[stage]):.0f}. Give the runs in the order of the stages."
            )
        _flag(mask[stage], wrong, BadPixel.WRONG_GAIN)
