"""The demo's experiment: written with a known truth, analysed, and checked against that truth."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import trainmap as tm
from trainmap import kernels, testing

from ..functors.runtime.arrays import Array
from ..plotting import analyses, curves, figures, images
from .euxfel import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RUNS = ("dark-high", "dark-medium", "dark-low", "scan")
DISTANCE, WAVELENGTH = 0.2, 1.33e-10


@dataclasses.dataclass(frozen=True)
class Size:
    """How much is written. Only whole modules fit EXtra-geom's geometry."""

    modules: int = 16
    module_shape: tuple[int, int] = (512, 128)
    dark_trains: int = 16
    steps: int = 8
    trains_per_step: int = 8
    rate: float = 0.05

    @property
    def nbytes(self) -> int:
        frames = 2 * (3 * self.dark_trains + self.steps * self.trains_per_step)
        return frames * self.modules * 4 * self.module_shape[0] * self.module_shape[1]


SIZE = Size()


class Chapter(NamedTuple):
    """One analysis: how it ran, what it found, and whether that is what was planted."""

    name: str
    report: tm.Report
    finding: str
    passed: bool

    def line(self) -> str:
        mark = "ok" if self.passed else "WRONG"
        return f"  {mark:5} {self.name:15} {self.report.seconds:5.1f} s  {self.finding}"


def has_geometry() -> bool:
    return all(importlib.util.find_spec(name) for name in ("pyFAI", "extra_geom"))


class Story:
    """An AGIPD-1M sees powder rings in a pump-probe scan, after darks in its three gain stages."""

    def __init__(
        self, folder: Path, size: Size, options: dict[str, Any], cleanup: contextlib.ExitStack
    ) -> None:
        self.options = options
        alike: Any = {"frames": 2, "modules": size.modules, "module_shape": size.module_shape}
        for stage, name in enumerate(RUNS[:3]):
            own: Any = {"trains": size.dark_trains, "gain_stage": stage, "run": stage + 1}
            testing.write_run(folder / name, "agipd", "dark", **own, **alike)
        own = {"trains": size.steps * size.trains_per_step, "steps": size.steps, "rate": size.rate}
        self.truth = testing.write_run(folder / RUNS[3], "agipd", "raw", run=4, **own, **alike)
        files = [sorted(map(str, (folder / name).glob("*.h5"))) for name in RUNS]
        runs = [Run(each, cleanup, lenient=False, parallel=False) for each in files]
        *self.darks, self.raw = (run.frames(None, None) for run in runs)
        self.run = runs[3].data
        self.geometry = None
        if has_geometry():
            import extra_geom

            self.geometry = extra_geom.AGIPD_1MGeometry.example()

    def chapters(self) -> Iterator[Chapter]:
        yield self._map()
        yield self._darks()
        yield self._correction()
        yield self._hits()
        if self.geometry is not None:
            yield self._rings()
        yield self._scan()

    def _map(self) -> Chapter:
        truth = self.truth
        total = tm.alloc(len(self.raw), np.int64)

        def kernel(index: int, train_id: int, data: Array) -> None:
            total[index] = data.sum(dtype=np.uint64)

        report = tm.map(kernel, self.raw, **self.options)
        modules = [self.run[source, truth.key] for source in truth.sources]
        expected = sum(m.ndarray().reshape(len(total), -1).sum(1, np.int64) for m in modules)
        right = int((total == expected).sum())
        finding = f"{right} of {len(total)} train sums equal those by EXtra-data"
        return Chapter("map a kernel", report, finding, right == len(total))

    def _darks(self) -> Chapter:
        truth = self.truth
        found = self.constants = kernels.darks(self.darks, gain=truth.gain, **self.options)
        assert found.mask is not None and found.report is not None
        planted, flagged = truth.mask != 0, np.asarray(found.mask.any(axis=(0, 1)))
        off = np.abs(found.offset - truth.offset)[:, :, ~planted].mean()
        caught, wrongly = int(flagged[planted].sum()), flagged[~planted].mean()
        finding = f"offsets within {off:.2f} ADU, {caught} of {planted.sum()} bad pixels found"
        passed = off < truth.noise.mean() / 2 and caught == planted.sum() and wrongly < 1e-3
        return Chapter("darks", found.report, finding, bool(passed))

    def _correction(self) -> Chapter:
        truth = self.truth
        self.frames = self.raw.apply_frames(kernels.Correct(self.constants))
        result = tm.reduce({"image": tm.Sum()}, self.frames, **self.options)
        total, count = (result["image"][name] for name in ("sum", "count"))
        self.image = (total / count.where(count > 0)).assign_attrs(total.attrs)
        index = int(truth.hits.any(axis=1).argmax())  # Hits reach all three gain stages.
        ((_, train_id, corrected),) = self.frames[[index]]
        photons = truth.photons(train_id)
        near = np.abs(corrected - photons) <= 0.5 + 0.1 * photons
        right = near[~np.isnan(corrected)].mean()
        finding = f"{right:.3%} of a train's pixels give the planted photons"
        return Chapter("correct, reduce", result.report, finding, bool(right > 0.999))

    def speed(self) -> tm.Report:
        """The correction and the sum once more, now that their loops are compiled."""
        return tm.reduce({"image": tm.Sum()}, self.frames, **self.options).report

    def _hits(self) -> Chapter:
        result = kernels.find_hits(self.frames, **self.options)
        self.hits = result["hits"]
        found, planted = self.hits["hit"].values, self.truth.hits.ravel()
        caught, wrongly = (found & planted).sum(), (found & ~planted).sum()
        finding = f"{caught} of {planted.sum()} planted hits found, and {wrongly} others"
        return Chapter("hits", result.report, finding, bool((found == planted).all()))

    def _rings(self) -> Chapter:
        step = kernels.Azimuthal(self.geometry, 400, distance=DISTANCE, wavelength=WAVELENGTH)
        result = kernels.integrate(self.frames, step, **self.options)
        self.profile = result["profile"]["intensity"]
        radii = self.truth.ring_spacing * np.arange(1, 6)
        self.rings = 4e-9 * np.pi / WAVELENGTH * np.sin(np.arctan(radii / DISTANCE) / 2)
        reach, worst = np.diff(self.rings).min() / 3, 0.0
        for ring in self.rings:
            peak = self.profile.sel(q=slice(ring - reach, ring + reach))
            weight = (peak - peak.max() / 3).clip(min=0)
            worst = np.maximum(
                worst, abs(float((weight * peak["q"]).sum() / weight.sum()) / ring - 1)
            )
        finding = f"{len(radii)} rings within {worst:.2%} of their planted q"
        return Chapter("azimuthal", result.report, finding, bool(worst < 0.01))

    def _scan(self) -> Chapter:
        truth = self.truth
        ordinary = self.frames.frames(~self.hits["hit"])
        i0, delay = self.run[truth.xgm], self.run[truth.motor]
        result = kernels.scan(ordinary, i0, delay, **self.options)
        self.curve = result["scan"]
        ratio = self.curve["ratio"].values
        worst = np.abs(ratio / truth.curve - 1).max() if len(ratio) == len(truth.curve) else np.inf
        finding = f"{len(ratio)} delays within {worst:.1%} of the planted curve"
        return Chapter("pump-probe", result.report, finding, bool(worst < 0.03))

    def draw(self, figure: Figure) -> None:
        truth, assembled = self.truth, self.geometry is not None
        layout = ["ABC", "ADE"] if assembled else ["BCE"]
        options = {"width_ratios": [2.15, 1, 1]} if assembled else {}
        axes = figure.subplot_mosaic([list(row) for row in layout], **options)
        figure.set_size_inches((14, 6.4) if assembled else (12, 3.8))
        figure.get_layout_engine().set(wspace=0.04, hspace=0.05)

        analyses.noise_histogram(axes["B"], self.constants.to_result()["constants"])
        axes["B"].set_title("Darks: noise in each gain stage")
        analyses.lit_pixels(axes["C"], self.hits)
        if assembled:
            placement = images.Placement(self.geometry)
            images.image(axes["A"], self.image, "mean signal", placement)
            axes["A"].set_title(f"Corrected frames: the mean of {self.hits['hit'].size}")
            top = float(self.profile.max())
            dashed = {"color": figures.GREY, "linewidth": 0.8, "linestyle": "--"}
            axes["D"].vlines(self.rings, 0, 1.03 * top, label="planted rings", **dashed)
            curves.line(axes["D"], self.profile, "intensity")
            axes["D"].set_ylim(0, 1.2 * top)
            axes["D"].legend(loc="upper left")
            axes["D"].set_title("Azimuthal profile")
        axes["E"].plot(truth.delays, truth.curve, "--", color=figures.GREY, lw=0.8, label="planted")
        ratio, error = self.curve["ratio"], self.curve["ratio_error"]
        curves.line(axes["E"], ratio, "on / off", error, linestyle="", label="measured")
        axes["E"].legend()
        axes["E"].set_title("Pump-probe scan, normalised by I0")
