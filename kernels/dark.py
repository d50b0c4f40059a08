"""Constants from dark runs."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ..functors.runtime.declared import fingerprinted
from .analysis import beside, in_turn, resolve
from .constants import BadPixel, Constants
from .layout import STAGES, Layout, as_layout, codes_of, planes, values_of, without_planes
from .pixels import Array, Name, plain, shown

Limits = tuple[ArrayLike, ArrayLike] | None

# This many pixels give a module's median and spread to about two percent of that spread.
_SAMPLE = 4096
_MAD_TO_SIGMA = 1.4826
_LEAST_SEPARATION = 2


def darks(
    runs: Any,
    *,
    layout: Layout | str | None = None,
    gain: ArrayLike | None = None,
    sigmas: float = 5.0,
    offset_limits: Limits = None,
    noise_limits: Limits = None,
    field: Name | None = None,
    **options: Any,
) -> Constants:
    """Measure the offset (median), noise and bad pixels of each gain stage and memory cell.

    Parameters
    ----------
    runs
        The raw frames of a dark run, such as ``AGIPD1M(run)``, or a list with one run for each
        gain stage, from the most sensitive on. Three AGIPD runs also give the thresholds.
    layout
        A `Layout` or its name. AGIPD and JUNGFRAU are recognised, and plain images by default.
    gain
        Passed on to `Constants`, since darks cannot measure it.
    sigmas
        A pixel is bad if its offset or noise is this many robust standard deviations from the
        median of its module and cell.
    offset_limits, noise_limits
        ``(lowest, highest)`` for a good pixel, each a number or one for each stage.
    field
        The field with the frames.
    **options
        Those of `tm.reduce`. Each pass has its own checkpoint, whose name extends `checkpoint`.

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
    limits = [_for_stages(each, len(given)) for each in (offset_limits, noise_limits)]
    stages = [_Dark.of(tm.trains(run), field, layout) for run in given]
    first = stages[0]
    _check_alike(stages)
    # Constants with one cell are enough to refuse an unusable gain before the work.
    if gain is not None and np.ndim(gain) <= 1:
        Constants(np.zeros((len(stages), 1, 1)), gain=gain)

    reports, measured = [], []
    for stage, dark in enumerate(stages):
        found: dict[str, Array] = {}
        for number, (reducers, source) in enumerate(dark.passes(len(stages))):
            own = dict(options)
            if own.get("checkpoint") is not None:
                own["checkpoint"] = f"{os.fspath(own['checkpoint'])}.{stage}-{number}"
            if (result := tm.reduce(reducers, source, **own)) is not None:
                found |= dark.arrays(result)
                if number == 0:
                    reports.append(result.report)
                elif result.report.skipped:
                    skipped = reports[-1].skipped | result.report.skipped
                    reports[-1] = dataclasses.replace(reports[-1], skipped=skipped)
        measured.append(found)
    if not reports:
        return None  # type: ignore[return-value]

    def stacked(name: str) -> Array:
        return np.stack([found.pop(name) for found in measured])

    for stage, found in enumerate(measured):
        if not np.array_equal(found.get("cells", ()), measured[0].get("cells", ())):
            raise tm.DataError(_other_cells(stage, found["cells"], measured[0]["cells"]))
    offset, noise, few = stacked("offset"), stacked("noise"), stacked("few")
    if few.all():
        raise tm.DataError("No pixel has two dark frames in a cell, so there is no noise to see.")
    mask = np.zeros(offset.shape, np.uint32)
    _flag(mask, few, BadPixel.NO_DARK_DATA)
    _flag(mask, ~few & ~np.isfinite(offset + noise), BadPixel.EVALUATION_ERROR)
    _flag(mask, ~few & (noise == 0), BadPixel.ZERO_DEVIATION | BadPixel.NOISE)
    modules = first.pixels.modules
    for values, bit, bounds in zip(
        (offset, noise), (BadPixel.OFFSET, BadPixel.NOISE), limits, strict=True
    ):
        for at in np.ndindex(offset.shape[: 2 + (modules is not None)]):
            _flag(mask[at], _outliers(values[at], sigmas, *bounds[:, at[0]]), bit)
    thresholds = None
    if "level" in measured[0]:
        thresholds = _thresholds(stacked("level"), stacked("level_noise"), mask)
    if "code" in measured[0]:
        _check_codes(stacked("code"), first.layout, mask)
    return Constants(
        offset,
        gain=gain,
        noise=noise,
        mask=mask,
        thresholds=thresholds,
        cells=measured[0].get("cells"),
        modules=modules,
        layout=first.layout,
        report=in_turn(reports),
    )


@fingerprinted("Decode", "layout")
class _Decode(tm.Step):
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def __call__(self, data: Array) -> dict[str, Array]:
        found = {"dark_value": values_of(self.layout, data)}
        return found | (
            {"dark_code": codes_of(self.layout, data)} if self.layout.gain == "bits" else {}
        )


@fingerprinted("Cells", "found")
class _Cells(tm.Step):
    """Reads the cell IDs when it is added."""

    found: Array | None = None

    def bind(self, field: tm.Field, stored: Any) -> tm.Step:
        self.found = stored("cellId")
        return self

    def __call__(self, data: Array) -> Array:
        return data

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field)


@dataclasses.dataclass(frozen=True)
class _Dark:
    source: tm.Functor
    name: Name
    cell: Name | None
    code: Name | None
    layout: Layout
    planes: int
    pixels: tm.Field

    @classmethod
    def of(cls, source: tm.Functor, name: Name | None, stated: Layout | str | None) -> _Dark:
        name, field = resolve(source, name)
        cell, code = (beside(source, name, key) for key in ("cellId", "gain"))
        if stated is None:
            stated, inner = "plain", field.shape[field.modules is not None :]
            if field.dtype == np.uint16 and cell is not None:
                stated = "jungfrau" if code is not None else "plain"
                if len(inner) == 3 and inner[0] == 2:
                    stated = "agipd"
                elif len(inner) == 3 and inner[0] == 1:
                    raise ValueError("This looks like raw LPD or DSSC data. State its layout=.")
        layout = as_layout(stated)
        if layout.gain == "field" and code is None:
            raise tm.DataError(f"There is no field gain beside {name!r}. Pass JUNGFRAU(run).")
        count = planes(layout, field)
        pixels = without_planes(field) if count else field
        return cls(
            source, name, cell, code if layout.gain == "field" else None, layout, count, pixels
        )

    def cells(self) -> Array | None:
        step = _Cells()
        self.source.apply_frames(step, field=self.name)
        return None if step.found is None else np.unique(step.found)

    def passes(self, stages: int) -> list[tuple[dict[str, tm.Reducer], tm.Functor]]:
        """AGIPD's planes are read in turn, so the median need not keep the gain plane."""
        source, name, code = self._plane(0), self.name, self.code
        if self.layout.decodes:
            source, name = source.apply_frames(_Decode(self.layout), field=name), "dark_value"
            code = "dark_code" if self.layout.gain == "bits" else code
        reducers = {"offset": tm.Median(name, self.cell), "noise": tm.MeanStd(name, self.cell)}
        if code is not None:
            reducers["code"] = tm.MeanStd(code, self.cell)
        found = [(reducers, source)]
        if self.layout.gain == "plane" and stages == STAGES:
            found.append(({"level": tm.MeanStd(self.name, self.cell)}, self._plane(1)))
        return found

    def _plane(self, plane: int) -> tm.Functor:
        return (
            self.source.roi(np.s_[..., plane, :, :], field=self.name)
            if self.planes
            else self.source
        )

    def arrays(self, result: tm.Result) -> dict[str, Array]:
        """What a pass found, as (cell, *frame)."""

        def array(name: str, output: str) -> Array:
            return np.asarray(result[name][output], np.float32).reshape(-1, *self.pixels.shape)

        if "level" in result:
            return {"level": array("level", "mean"), "level_noise": array("level", "std")}
        found = {"offset": array("offset", "median"), "noise": array("noise", "std")}
        found["few"] = array("noise", "count") < 2
        if "code" in result:
            found["code"] = array("code", "mean")
        if self.cell is not None:
            count = result["noise"]["count"]
            found["cells"] = count[count.dims[0]].values.astype(np.int64)
        return found


def _check_alike(stages: list[_Dark]) -> None:
    first = stages[0]
    if first.layout.gain == "plane" and len(stages) == 2:
        raise ValueError("AGIPD needs one dark run, or one for each of its three stages.")
    if len(stages) > (1 if first.layout.gain == "none" else len(first.layout.codes)):
        raise ValueError(
            f"{len(stages)} runs stand for as many gain stages, which {first.layout} does not "
            "have. State the layout=, or join runs of one stage with tm.concat()."
        )
    for stage, dark in enumerate(stages[1:], 1):
        if (shown(dark.pixels), dark.layout, dark.cell is None) != (
            shown(first.pixels),
            first.layout,
            first.cell is None,
        ):
            raise tm.DataError(
                f"The dark of stage {stage} has {shown(dark.pixels)}, but that of stage 0 has "
                f"{shown(first.pixels)}. Use runs of the same detector and modules."
            )
        own, theirs = dark.cells(), first.cells()
        if own is not None and theirs is not None and not np.array_equal(own, theirs):
            raise tm.DataError(_other_cells(stage, own, theirs))


def _other_cells(stage: int, own: Array, first: Array) -> str:
    return (
        f"The dark of stage {stage} has the cells {own.tolist()}, but that of stage 0 has "
        f"{first.tolist()}. Keep the same ones in each with frames()."
    )


def _for_stages(limits: Limits, stages: int) -> Array:
    pair = (-np.inf, np.inf) if limits is None else limits
    if len(pair) != 2 or any(np.shape(each) not in ((), (stages,)) for each in pair):
        raise ValueError(f"Limits are (lowest, highest), each a number or {stages}: {limits!r}.")
    return np.array([np.broadcast_to(each, stages) for each in pair], float)


def _flag(mask: Array, where: Array, bits: int) -> None:
    np.bitwise_or(mask, np.uint32(bits), out=mask, where=where)


def _outliers(values: Array, sigmas: float, lowest: float, highest: float) -> Array:
    sample = values.reshape(-1)[:: values.size // _SAMPLE | 1]
    sample = sample[np.isfinite(sample)]
    if len(sample):
        centre = np.median(sample)
        # Whole-numbered offsets can be mostly equal. One that is a single step off is not bad.
        step = float((sample * 2 == np.rint(sample * 2)).all())
        sigma = _MAD_TO_SIGMA * np.median(np.abs(sample - centre)) or min(
            sample.std(), step or np.inf
        )
        reach = max(sigmas * sigma, step)
        lowest, highest = max(lowest, centre - reach), min(highest, centre + reach)
    return (values < lowest) | (values > highest)


def _thresholds(level: Array, noise: Array, mask: Array) -> Array:
    """The midpoints. A pixel whose levels overlap cannot tell its stage, in any stage."""
    gap = np.diff(level, axis=0)
    unclear = ~(gap > _LEAST_SEPARATION * (noise[:-1] + noise[1:])) & ~np.isnan(gap)
    if any(
        each.sum() > np.isfinite(step).sum() / 2 for each, step in zip(unclear, gap, strict=True)
    ):
        typical = ", ".join(f"{np.nanmean(each):.0f}" for each in level)
        raise tm.DataError(
            f"The gain levels of the three darks are {typical}, which do not rise clearly. Give "
            "the runs in the order high, medium, low gain."
        )
    _flag(mask, unclear.any(axis=0), BadPixel.GAIN_THRESHOLDING)
    return np.asarray((level[:-1] + level[1:]) / 2)


def _check_codes(mean: Array, layout: Layout, mask: Array) -> None:
    for stage, code in enumerate(layout.codes[: len(mean)]):
        there = np.isfinite(mean[stage])
        wrong = there & (mean[stage] != code)
        if (there & (np.abs(mean[stage] - code) > 0.5)).sum() > there.sum() / 2:
            raise tm.DataError(
                f"The dark of stage {stage} should have the gain code {code}, but most pixels "
                f"have {np.nanmedian(mean[stage]):.0f}. Give the runs in the order of the stages."
            )
        _flag(mask[stage], wrong, BadPixel.WRONG_GAIN)
