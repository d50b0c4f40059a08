"""Seeded synthetic runs of a pump-probe scan."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..functors.runtime.arrays import Array, expand
from .camera import CODES, HOT_PHOTONS, MODELS, Module
from .files import VERSIONS, Images, SequenceFile
from .truth import HIT_FACTOR, Truth

_XGM = ("SA1_XTD2_XGM/XGM/DOOCS:output", "data.intensityTD")
_MOTOR = ("SPB_LAS_PPL/MOTOR/DELAY", "actualPosition")
_SLOTS = 1000
_KINDS = ("raw", "corrected", "photons", "dark")


def write_run(
    folder: str | os.PathLike[str],
    detector: str | None = "agipd",
    kind: str = "corrected",
    *,
    trains: int = 12,
    frames: int | Sequence[int] = 4,
    modules: int | Sequence[int] = 1,
    module_shape: tuple[int, int] | None = None,
    gain_stage: int = 0,
    rate: float = 0.005,
    hit_rate: float = 0.12,
    peaks: bool = True,
    steps: int = 4,
    moving: bool = False,
    gaps: bool = False,
    trains_per_file: int | None = None,
    compress: bool | None = None,
    version: str = "1.2",
    first_train: int = 10000,
    run: int = 1,
    seed: int = 0,
) -> Truth:
    """Write a run in the European XFEL format with a detector, an XGM and a delay motor.

    Parameters
    ----------
    folder
        Where to write. It is made if need be, and must hold no ``.h5`` files.
    detector
        ``"agipd"``, ``"jungfrau"``, or None for the XGM and the motor alone.
    kind
        ``"raw"`` (uint16 ADU), ``"dark"`` (raw without light), ``"corrected"`` (float32 photons
        with noise, mask and gain) or ``"photons"`` (int16 counts and mask).
    trains, frames
        The number of trains, and of frames in each or in each in turn.
    modules, module_shape
        The number of modules or their numbers, and a shape other than the real one.
    gain_stage
        For darks: the stage that the detector is held in, from 0 to 2.
    rate, hit_rate, peaks
        The photons per pixel in an ordinary frame, the share of frames that are hits, and whether
        each module of a hit has two peaks that reach the second and the third gain stage.
    steps, moving
        The steps of the scan, and whether the first train of each later step is on its way there.
    gaps
        Leave out data in every way, in a run of 8 trains or more. One train has no frames at all,
        one is not in the first module's index, and the last module's second file is empty. The
        XGM has no row in one train, and another is not in the index of the XGM and the motor.
    trains_per_file
        By default 256, or a quarter of a shorter run with gaps.
    compress
        Whether frames are shuffled and deflated; by default only ``"photons"``. Masks always are.
    version, first_train, run
        The format's version, the first train ID and the run's number.
    seed
        Fixes the detector's constants and bad pixels. With `run` it fixes the light, so runs that
        differ only in `kind` show the same photons.

    Examples
    --------
    >>> truth = tm.testing.write_run("run", kind="photons", module_shape=(16, 8), rate=1)
    >>> import extra_data
    >>> key = extra_data.RunDirectory(truth.folder)[truth.sources[0], truth.key]
    >>> good = truth.mask[0] == 0
    >>> bool((key[0].ndarray() == truth.photons(10000)[:, 0])[:, good].all())
    True
    """
    for name, value, known in [
        ("detector", detector, (*MODELS, None)),
        ("kind", kind, _KINDS),
        ("version", version, VERSIONS),
        ("gain_stage", gain_stage, (0, 1, 2) if kind == "dark" else (0,)),
    ]:
        if value not in known:
            raise ValueError(f"{name} must be one of {known} here, not {value!r}.")
    if trains_per_file is None:
        trains_per_file = min(256, max(1, trains // 4)) if gaps else 256
    if min(trains, trains_per_file, steps, first_train) < 1:
        raise ValueError("trains, trains_per_file, steps and first_train must be at least 1.")
    if not (0 <= rate <= 100 and 0 <= hit_rate <= 1):
        raise ValueError("rate must be from 0 to 100, and hit_rate from 0 to 1.")
    if gaps and (trains < 8 or trains_per_file > trains // 2):
        raise ValueError("gaps=True needs 8 trains or more, and at most half of them in a file.")
    counts = _counts(frames, trains, detector)
    cameras = _cameras(detector, modules, module_shape, seed)
    folder = Path(folder)
    if any(folder.glob("*.h5")):
        raise FileExistsError(f"{folder} holds HDF5 files already. Choose an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)

    light = (0.0, 0.0) if kind == "dark" else (rate, hit_rate)
    jungfrau = detector == "jungfrau"
    places = np.arange(counts.max())
    name = "SPB_IRDA_JF4M/DET/JNGFR{:02}:daqOutput"
    name = name if jungfrau else "SPB_DET_AGIPD1M-1/DET/{}CH0:xtdf"
    truth = Truth(
        folder=folder,
        train_ids=np.arange(first_train, first_train + trains, dtype=np.uint64),
        modules=tuple(camera.number for camera in cameras),
        sources=tuple(name.format(camera.number) for camera in cameras),
        key="data.adc" if jungfrau else "image.data",
        xgm=_XGM,
        motor=_MOTOR,
        frames=counts,
        cell_ids=np.roll(places, jungfrau),
        pulse_ids=places * 4,
        present=(counts > 0)[:, None].repeat(len(cameras), axis=1),
        xgm_present=np.ones(trains, bool),
        motor_present=np.ones(trains, bool),
        _cameras=cameras,
        _peaks=peaks,
        _seed=(seed, 2, run),
        **_scan(np.random.default_rng([seed, 2, run, 1]), counts, steps, moving, *light),
    )
    indexed = np.ones_like(truth.present)
    if gaps:
        truth.present[1] = truth.present[trains_per_file : 2 * trains_per_file, -1:] = False
        truth.present[-3, :1] = indexed[-3, :1] = False
        truth.xgm_present[[0, trains // 2]] = truth.motor_present[trains // 2] = False
    compress = kind == "photons" if compress is None else compress
    writer = _Writer(truth, kind, gain_stage, compress, version, run)
    # Aggregators begin new files at different trains.
    for file, index in writer.files("DA01", truth.motor_present, 2 * trains_per_file + 1):
        writer.beamline(file, index)
    for place, camera in enumerate(cameras):
        aggregator = f"{'JNGFR' if jungfrau else 'AGIPD'}{camera.number:02}"
        for file, index in writer.files(aggregator, indexed[:, place], trains_per_file):
            (writer.jungfrau if jungfrau else writer.agipd)(file, index, place)
    return truth


def _counts(frames: int | Sequence[int], trains: int, detector: str | None) -> Array:
    counts = np.array([frames] * trains if np.ndim(frames) == 0 else frames, np.int64)
    if counts.shape != (trains,) or counts.min() < 0 or not 0 < counts.max() <= _SLOTS:
        raise ValueError(f"frames must be from 1 to {_SLOTS}, or a count for each of the trains.")
    if detector == "jungfrau" and (counts.max() > 16 or len(set(counts[counts > 0])) > 1):
        raise ValueError("JUNGFRAU has the same number of frames in every train, and at most 16.")
    return counts


def _cameras(
    detector: str | None, modules: int | Sequence[int], shape: tuple[int, int] | None, seed: int
) -> tuple[Module, ...]:
    if detector is None:
        return ()
    model = MODELS[detector]
    first = model.numbers[0]
    numbers = range(first, first + modules) if isinstance(modules, int) else sorted(set(modules))
    if not numbers or not set(numbers) <= set(model.numbers):
        raise ValueError(f"The modules of {detector} are numbered {first} to {model.numbers[-1]}.")
    rows, columns = shape or model.shape
    if min(rows, columns) < 2:
        raise ValueError("A module has at least 2 by 2 pixels.")
    return tuple(Module(model, int(number), (rows, columns), seed) for number in numbers)


def _scan(
    rng: np.random.Generator, counts: Array, steps: int, moving: bool, rate: float, hit_rate: float
) -> dict[str, Any]:
    """The motor's path and the light in each frame."""
    places = np.arange(counts.max())
    there = places < counts[:, None]
    step = np.arange(len(counts)) * steps // len(counts)
    delays, curve = np.arange(steps) * 0.5, 1 + np.arange(steps) * 0.1
    position, ratio = delays[step] + rng.uniform(-1e-3, 1e-3, len(counts)), curve[step]
    if moving:
        between = np.diff(step, prepend=0) > 0
        position[between] -= 0.25
        ratio[between] -= 0.05
        step[between] = -1
    i0 = rng.uniform(0.5, 1.5, there.shape).astype(np.float32) * there
    hits = (rng.random(there.shape) < hit_rate) & there
    on = places % 2 == 0
    brightness = rate * np.where(on, ratio[:, None], 1) * np.where(hits, HIT_FACTOR, 1) * i0
    return {
        "on": on,
        "i0": i0,
        "hits": hits,
        "brightness": brightness,
        "delays": delays,
        "curve": curve,
        "step": step,
        "position": position,
    }


@dataclasses.dataclass(frozen=True)
class _Writer:
    truth: Truth
    kind: str
    stage: int
    compress: bool
    version: str
    run: int

    @property
    def raw(self) -> bool:
        return self.kind in ("raw", "dark")

    @property
    def dtype(self) -> str:
        return "u2" if self.raw else "i2" if self.kind == "photons" else "f4"

    def files(
        self, aggregator: str, indexed: Array, length: int
    ) -> Iterator[tuple[SequenceFile, Array]]:
        """Each file of an aggregator, and the positions of the trains in its index."""
        stem = f"{'RAW' if self.raw else 'CORR'}-R{self.run:04}-{aggregator}"
        for sequence, start in enumerate(range(0, len(indexed), length)):
            index = start + indexed[start : start + length].nonzero()[0]
            path, ids = self.truth.folder / f"{stem}-S{sequence:05}.h5", self.truth.train_ids[index]
            if len(index):
                with SequenceFile(path, ids, self.version, self.run, sequence) as file:
                    yield file, index

    def beamline(self, file: SequenceFile, index: Array) -> None:
        truth = self.truth
        file.control(*truth.motor, truth.position[index], "mm")
        there = truth.xgm_present[index]
        path = file.instrument(truth.xgm[0], "data", there.astype(np.int64))
        i0 = truth.i0[index[there]]
        slots = np.ones((len(i0), _SLOTS), np.float32)
        slots[:, : i0.shape[1]] = np.where(i0 > 0, i0, 1)
        file.put(f"{path}/intensityTD", slots, "uJ")

    def frames(self, index: int, camera: Module) -> Iterator[tuple[Array, Array]]:
        """The values and the gain stages of each frame, or AGIPD's raw planes."""
        truth = self.truth
        purpose = 4 + _KINDS.index(self.kind) + self.stage
        rng = np.random.default_rng([*truth._seed, purpose, index, camera.number])
        light = None if self.kind == "dark" else truth._frames(index, camera)
        for cell in truth.cell_ids[: truth.frames[index]].tolist():
            photons = None if light is None else next(light)
            if photons is not None and self.kind == "photons":
                photons[camera.defects[0]] = HOT_PHOTONS
                yield np.minimum(photons, 32767).astype(np.int16), np.zeros(0, np.uint8)
                continue
            values, stages = camera.respond(photons, cell, self.stage, rng, self.raw)
            if camera.model.name == "jungfrau":
                stages[stages == 2] = CODES[2]
            elif self.raw:
                values = np.stack([values, camera.digital(stages, cell, rng)])
            yield values, stages

    def agipd(self, file: SequenceFile, index: Array, place: int) -> None:
        truth, camera = self.truth, self.truth._cameras[place]
        counts = truth.frames[index] * truth.present[index, place]
        path = file.instrument(truth.sources[place], "image", counts, self.raw)
        frame = expand(counts)[1][:, None] if self.raw else expand(counts)[1]
        file.put(f"{path}/cellId", truth.cell_ids[frame].astype(np.uint16))
        file.put(f"{path}/pulseId", truth.pulse_ids[frame].astype(np.uint64))
        shape = (len(frame), *(2,) * self.raw, *camera.shape)
        data = Images(file, f"{path}/data", shape, self.dtype, self.compress)
        mask = None if self.raw else Images(file, f"{path}/mask", shape, "u4", True)
        gain = Images(file, f"{path}/gain", shape, "u1", True) if self.kind == "corrected" else None
        for train in index[counts > 0].tolist():
            for values, stages in self.frames(train, camera):
                for images, row in [(data, values), (mask, camera.mask), (gain, stages)]:
                    if images is not None:
                        images.append(row)

    def jungfrau(self, file: SequenceFile, index: Array, place: int) -> None:
        truth, camera = self.truth, self.truth._cameras[place]
        there = truth.present[index, place]
        path = file.instrument(truth.sources[place], "data", there.astype(np.int64))
        shape = (int(there.sum()), len(truth.cell_ids), *camera.shape)
        file.put(f"{path}/memoryCell", np.tile(truth.cell_ids.astype(np.uint8), (shape[0], 1)))
        data = Images(file, f"{path}/adc", shape, self.dtype, self.compress)
        mask = None if self.raw else Images(file, f"{path}/mask", shape, "u4", True)
        staged = self.kind != "photons"
        gain = Images(file, f"{path}/gain", shape, "u1", not self.raw) if staged else None
        bits = np.tile(camera.mask, shape[1])
        for train in index[there].tolist():
            values, stages = map(np.stack, zip(*self.frames(train, camera), strict=True))
            for images, row in [(data, values), (mask, bits), (gain, stages)]:
                if images is not None:
                    images.append(row)
