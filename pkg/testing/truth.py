"""What was planted in a synthetic run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..functors.runtime.arrays import Array
from .camera import PATTERN_UNIT, RING_PIXELS, Module

HIT_FACTOR = 10
FLICKER_BITS = np.uint32(1 << 12)  # The facility's bit for a value out of range.
_PEAKS = (200, 3000)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Truth:
    """What `write_run` planted. Arrays over trains follow `train_ids`, gaps included.

    The photons in a pixel are Poisson-distributed around ``brightness * pattern``, where
    ``brightness`` is ``rate * i0``, times ``curve[step]`` in the frames that are `pumped`, times 10
    in `hits`. Hot and dead pixels get none.

    Attributes
    ----------
    folder, train_ids
        Where the run is, and all its trains.
    modules, sources, key
        The module numbers, the source name of each, and the key of their frames.
    xgm, motor
        ``(source, key)`` of the pulse energies and of the motor's position.
    lit_frames
        The name of the LITFRM source, if one was written.
    frames
        The number of pulses in each train. Each has a frame, unless it is vetoed.
    cell_ids, pulse_ids, on
        For each of a train's pulses: its memory cell, the detector's pulse ID, and whether it is
        pumped in every train.
    machine_pulse_ids
        The ID of each of those pulses in the bunch pattern table.
    i0, hits, brightness, pumped, kept
        Of shape (train, pulse), and zero beyond a train's last pulse. `kept` is false for a
        vetoed pulse, whose frame is not in the files.
    delays, curve
        For each step of the scan: the motor's target, and the ratio of on to off.
    step, position
        For each train: its step, or -1 while the motor moves, and the motor's reading.
    present, xgm_present, motor_present
        Whether there is data, of shape (train, module), (train,) and (train,).

    Examples
    --------
    >>> truth = tm.testing.write_run("run", trains=3, frames=2, module_shape=(8, 4))
    >>> truth.photons(truth.train_ids[0]).shape, truth.offset.shape
    ((2, 1, 8, 4), (3, 2, 1, 8, 4))
    """

    folder: Path
    train_ids: Array
    modules: tuple[int, ...]
    sources: tuple[str, ...]
    key: str
    xgm: tuple[str, str]
    motor: tuple[str, str]
    frames: Array
    cell_ids: Array
    pulse_ids: Array
    on: Array
    i0: Array
    hits: Array
    brightness: Array
    delays: Array
    curve: Array
    step: Array
    position: Array
    present: Array
    xgm_present: Array
    motor_present: Array
    _cameras: tuple[Module, ...]
    _peaks: bool
    _seed: tuple[int, ...]
    pumped: Array = dataclasses.field(kw_only=True)
    kept: Array = dataclasses.field(kw_only=True)
    machine_pulse_ids: Array = dataclasses.field(kw_only=True)
    lit_frames: str | None = dataclasses.field(kw_only=True, default=None)
    _flicker: float = dataclasses.field(kw_only=True, default=0.0)

    def __repr__(self) -> str:
        return f"<Truth of {self.folder}: {len(self.train_ids)} trains, modules {self.modules}>"

    def photons(self, train_id: int) -> Array:
        """The photons of one train, of shape (pulse, module, slow scan, fast scan).

        Vetoed pulses are included.
        """
        index = self.train_ids.tolist().index(train_id)
        shape = (self.frames[index], len(self.modules), *self._cameras[0].shape)
        photons = np.zeros(shape, np.int32)
        for place, camera in enumerate(self._cameras):
            for frame, values in enumerate(self._frames(index, camera)):
                photons[frame, place] = values.reshape(camera.shape)
        return photons

    def masks(self, train_id: int) -> Array:
        """The stored mask of each frame of a train, shaped as `photons`."""
        index = self.train_ids.tolist().index(train_id)
        frames = range(self.frames[index])
        rows = [
            [self._frame_mask(index, frame, each) for each in self._cameras] for frame in frames
        ]
        shape = (len(frames), len(self.modules), *self._cameras[0].shape)
        return np.array(rows, np.uint32).reshape(shape)

    def _frame_mask(self, index: int, frame: int, camera: Module) -> Array:
        if not self._flicker:
            return camera.mask
        rng = np.random.default_rng([*self._seed, 9, index, frame, camera.number])
        mask = camera.mask.copy()
        count = rng.binomial(camera.size, self._flicker)
        mask[rng.choice(camera.size, count, replace=False)] |= FLICKER_BITS
        return mask

    def _frames(self, index: int, camera: Module) -> Iterator[Array]:
        rng = np.random.default_rng([*self._seed, 3, index, camera.number])
        lottery = camera.lottery
        for frame in range(self.frames[index]):
            total = rng.poisson(self.brightness[index, frame] * len(lottery) / PATTERN_UNIT)
            photons = np.zeros(camera.size, np.int32)
            np.add.at(photons, lottery[rng.integers(len(lottery), size=total)], np.int32(1))
            if self._peaks and self.hits[index, frame]:
                photons[lottery[rng.integers(len(lottery), size=len(_PEAKS))]] = _PEAKS
            yield photons

    def _pixels(self, rows: list[Array]) -> Array:
        return np.stack(rows).reshape(len(rows), *self._cameras[0].shape)

    def _constant(self, name: str) -> Array:
        camera = self._cameras[0]
        shape = (camera.model.stages, len(self.cell_ids), len(self.modules), *camera.shape)
        values = np.empty(shape, np.float32)
        for stage, cell in np.ndindex(shape[:2]):
            values[stage, cell] = self._pixels(
                [camera.constant(name, stage, cell) for camera in self._cameras]
            )
        return values

    @functools.cached_property
    def offset(self) -> Array:
        """The dark signal in ADU, of shape (stage, cell, module, slow scan, fast scan)."""
        return self._constant("offset")

    @functools.cached_property
    def noise(self) -> Array:
        """The standard deviation of the dark signal in ADU, shaped as `offset`."""
        return self._constant("noise")

    @functools.cached_property
    def gain(self) -> Array:
        """The ADU for each photon, shaped as `offset`."""
        return self._constant("gain")

    @functools.cached_property
    def levels(self) -> Array:
        """The mean of AGIPD's digital gain plane, shaped as `offset`."""
        return self._constant("level")

    @property
    def thresholds(self) -> Array:
        """The two midpoints between the `levels`."""
        return np.asarray((self.levels[:-1] + self.levels[1:]) / 2)

    @property
    def mask(self) -> Array:
        """The bad-pixel bits, of shape (module, slow scan, fast scan)."""
        return self._pixels([camera.mask for camera in self._cameras])

    @property
    def hot(self) -> Array:
        """The pixels that read 50 photons too many, with 8 times the noise."""
        return np.asarray(self.mask & 1 > 0)

    @property
    def dead(self) -> Array:
        """The pixels that give their offset and nothing else."""
        return np.asarray((self.mask > 0) & ~self.hot)

    @property
    def pattern(self) -> Array:
        """The rings, of shape (module, slow scan, fast scan), with a mean near 1."""
        return self._pixels([camera.weights() / PATTERN_UNIT for camera in self._cameras])

    @property
    def positions(self) -> Array:
        """The x, y and z of each pixel in metres, on a last axis.

        For full-size AGIPD modules they are those of EXtra-geom's ``AGIPD_1MGeometry.example()``.
        """
        return np.stack([camera.positions() for camera in self._cameras])

    @property
    def ring_spacing(self) -> float:
        """The rings' radii are the multiples of this length, in metres."""
        return RING_PIXELS * self._cameras[0].model.pixel_size
