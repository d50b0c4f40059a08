"""Writing a planted truth into the files of a run, as the facility's recorders would."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from ..functors.runtime.arrays import Array
from .camera import CODES, HOT_PHOTONS, Module
from .files import ImageDataset, SequenceFile
from .truth import FLICKER_BITS, Truth

KINDS = ("raw", "corrected", "photons", "dark")
XGM_SLOTS = 1000
TABLE_LENGTH = 2700

# Bits of the bunch pattern table, as the package euxfel_bunch_pattern defines them.
_TO_SASE_1_AND_3 = 4 << 18
_KICKED_TO_SASE_3 = 1 << 27

_LASER_ONLY_ID = 2
_FINDER_FRAMES = 352
_OTHER_PULSES = 2
_OTHER_ENERGY = 30.0
_WAVELENGTH_NM = 0.13
_JUNK_ID = 7777


@dataclasses.dataclass(frozen=True)
class Beamline:
    """An instrument's undulator, its XGM, and its laser's bit in the bunch pattern table."""

    instrument: str
    sase: int
    xgm: str
    laser_bit: int

    @property
    def motor(self) -> str:
        return f"{self.instrument}_LAS_PPL/MOTOR/DELAY"

    @property
    def time_server(self) -> str:
        return f"{self.instrument}_RR_SYS/TSYS/TIMESERVER:outputBunchPattern"

    @property
    def finder(self) -> str:
        return f"{self.instrument}_IRU_AGIPD1M1/REDU/LITFRM:output"

    @property
    def own_key(self) -> str:
        return f"data.intensitySa{self.sase}TD"

    @property
    def other_sase(self) -> int:
        return 3 if self.sase == 1 else 1


BEAMLINES = {
    "SPB": Beamline("SPB", 1, "SA1_XTD2_XGM/XGM/DOOCS", 1 << 10),
    "FXE": Beamline("FXE", 1, "SA1_XTD2_XGM/XGM/DOOCS", 1 << 11),
    "SCS": Beamline("SCS", 3, "SA3_XTD10_XGM/XGM/DOOCS", 1 << 13),
}


@dataclasses.dataclass(frozen=True)
class Recorder:
    """Writes a truth. The settings are `write_run`'s, and `index` holds positions of trains."""

    truth: Truth
    beamline: Beamline
    kind: str
    stage: int
    compress: bool
    version: str
    run: int
    parallel_gain: bool
    pulse_patterns: bool
    shared_tunnel: bool
    holes: bool
    laser_only: bool

    @property
    def raw(self) -> bool:
        return self.kind in ("raw", "dark")

    @property
    def dtype(self) -> str:
        return {"photons": "i2", "corrected": "f4"}.get(self.kind, "u2")

    def write(self, indexed: Array, trains_per_file: int) -> None:
        """Write all files. `indexed` flags the trains that each module's index lists."""
        # Aggregators begin new files at different trains.
        for file, index in self._files("DA01", self.truth.motor_present, 2 * trains_per_file + 1):
            file.control(*self.truth.motor, self.truth.position[index], "mm")
            self._xgm(file, index)
            if self.pulse_patterns:
                self._slow_xgm(file, index)
                self._bunch_pattern(file, index)
            if self.truth.lit_frames:
                self._lit_frames(file, index)
        for place, camera in enumerate(self.truth._cameras):
            aggregator = camera.model.aggregator.format(camera.number)
            for file, index in self._files(aggregator, indexed[:, place], trains_per_file):
                if camera.model.name == "jungfrau":
                    self._train_rows(file, index, place)
                else:
                    self._frame_rows(file, index, place)

    def _files(
        self, aggregator: str, indexed: Array, length: int
    ) -> Iterator[tuple[SequenceFile, Array]]:
        """Each file of an aggregator, and the positions of the trains in its index."""
        stem = f"{'RAW' if self.raw else 'CORR'}-R{self.run:04}-{aggregator}"
        for sequence, start in enumerate(range(0, len(indexed), length)):
            index = start + indexed[start : start + length].nonzero()[0]
            path = self.truth.folder / f"{stem}-S{sequence:05}.h5"
            ids = self.truth.train_ids[index]
            if len(index):
                with SequenceFile(path, ids, self.version, self.run, sequence) as file:
                    yield file, index

    def _xgm(self, file: SequenceFile, index: Array) -> None:
        there = self.truth.xgm_present[index]
        path = file.instrument(self.truth.xgm[0], "data", there.astype(np.int64))
        own = self.truth.i0[index[there]]
        if not self.shared_tunnel:
            file.put(f"{path}/intensityTD", _in_slots(own), "uJ")
            return
        other = np.full((len(own), _OTHER_PULSES), _OTHER_ENERGY)
        file.put(f"{path}/intensityTD", _in_slots(np.hstack([other, own])), "uJ")
        file.put(f"{path}/intensitySa{self.beamline.sase}TD", _in_slots(own), "uJ")
        file.put(f"{path}/intensitySa{self.beamline.other_sase}TD", _in_slots(other), "uJ")

    def _slow_xgm(self, file: SequenceFile, index: Array) -> None:
        xgm = self.beamline.xgm
        own = (self.truth.i0[index] > 0).sum(axis=1).astype(np.float32)
        other = np.full_like(own, _OTHER_PULSES if self.shared_tunnel else 0)
        file.control(xgm, "pulseEnergy/wavelengthUsed", np.full_like(own, _WAVELENGTH_NM), "nm")
        file.control(xgm, "pulseEnergy/numberOfBunchesActual", own + other)
        if self.shared_tunnel:
            for sase, counts in [(self.beamline.sase, own), (self.beamline.other_sase, other)]:
                file.control(xgm, f"pulseEnergy/numberOfSa{sase}BunchesActual", counts)

    def _bunch_pattern(self, file: SequenceFile, index: Array) -> None:
        truth = self.truth
        x_rays = _TO_SASE_1_AND_3
        if self.beamline.sase == 3:
            x_rays |= _KICKED_TO_SASE_3
        table = np.zeros((len(index), TABLE_LENGTH), np.uint32)
        table[:, truth.machine_pulse_ids] = np.where(truth.i0[index] > 0, x_rays, 0)
        # The table counts a laser's pulses from 0, wherever the X-rays begin.
        laser = np.where(truth.pumped[index], self.beamline.laser_bit, 0)
        table[:, truth.pulse_ids] |= laser.astype(np.uint32)
        if self.laser_only:
            table[:, _LASER_ONLY_ID] |= self.beamline.laser_bit
        path = file.instrument(self.beamline.time_server, "data", np.ones(len(index), np.int64))
        file.put(f"{path}/bunchPatternTable", table)

    def _lit_frames(self, file: SequenceFile, index: Array) -> None:
        truth = self.truth
        path = file.instrument(self.beamline.finder, "data", np.ones(len(index), np.int64))
        file.put(f"{path}/nFrame", truth.frames[index].astype(np.uint16))
        places = np.arange(len(truth.pulse_ids))
        there, lit = places < truth.frames[index, None], truth.i0[index] > 0
        energies = np.where(truth.xgm_present[index, None], truth.i0[index], 10_000)
        frames = max(_FINDER_FRAMES, len(places))
        for key, values, length, dtype in [
            ("detectorPulseId", truth.pulse_ids * there, frames, "u2"),
            ("nPulsePerFrame", lit, frames, "u2"),
            ("energyPerFrame", energies * lit, frames, "f4"),
            ("masterPulseId", truth.machine_pulse_ids * lit, TABLE_LENGTH, "u2"),
            ("xgmPulseId", (places + _OTHER_PULSES * self.shared_tunnel) * lit, TABLE_LENGTH, "u2"),
        ]:
            slots = np.zeros((len(index), length), dtype)
            slots[:, : len(places)] = values
            file.put(f"{path}/{key}", slots)

    def _masked_frames(self, train: int, camera: Module) -> Iterator[tuple[Array, Array, Array]]:
        """`_frames`, with each one's mask between its values and its stages."""
        pulses = itertools.cycle(self.truth.kept[train].nonzero()[0].tolist())
        for (values, stages), pulse in zip(self._frames(train, camera), pulses, strict=False):
            mask = self.truth._frame_mask(train, pulse, camera)
            if mask is not camera.mask:
                values[mask & FLICKER_BITS != 0] = HOT_PHOTONS
            yield values, mask, stages

    def _frames(self, train: int, camera: Module) -> Iterator[tuple[Array, Array]]:
        """The stored values and the gain stages of each recorded frame of a train."""
        if self.parallel_gain:
            for stage in range(camera.model.stages):
                yield from self._frames_from_stage(train, camera, stage)
        else:
            yield from self._frames_from_stage(train, camera, self.stage)

    def _frames_from_stage(
        self, train: int, camera: Module, stage: int
    ) -> Iterator[tuple[Array, Array]]:
        truth = self.truth
        purpose = 4 + KINDS.index(self.kind) + stage
        rng = np.random.default_rng([*truth._seed, purpose, train, camera.number])
        light = None if self.kind == "dark" else truth._frames(train, camera)
        for pulse, cell in enumerate(truth.cell_ids[: truth.frames[train]].tolist()):
            photons = None if light is None else next(light)
            if not truth.kept[train, pulse]:
                continue
            if photons is not None and self.kind == "photons":
                photons[camera.defects[0]] = HOT_PHOTONS
                yield np.minimum(photons, 32767).astype(np.int16), np.zeros(0, np.uint8)
                continue
            values, stages = camera.respond(
                photons, cell, stage, rng, raw=self.raw, held=self.parallel_gain
            )
            if self.raw:
                values = camera.encode(values, stages, cell, rng)
            if camera.model.name == "jungfrau":
                stages[stages == 2] = CODES[2]
            yield values, stages

    def _frame_rows(self, file: SequenceFile, index: Array, place: int) -> None:
        """A module of AGIPD, LPD or DSSC, whose datasets have a row for each frame."""
        truth, camera = self.truth, self.truth._cameras[place]
        repeats = camera.model.stages if self.parallel_gain else 1
        recorded = truth.kept[index] & truth.present[index, place, None]
        _, repeat, pulse = recorded[:, None].repeat(repeats, axis=1).nonzero()
        counts = recorded.sum(axis=1) * repeats
        path = file.instrument(truth.sources[place], "image", counts, self.raw)
        for name, ids, dtype in [
            ("cellId", truth.cell_ids, "u2"),
            ("pulseId", truth.pulse_ids, "u8"),
        ]:
            labels = np.where(repeat == 0, ids[pulse], _JUNK_ID).astype(dtype)
            file.put(f"{path}/{name}", labels[:, None] if self.raw else labels)

        shape: tuple[int, ...] = (len(pulse), *camera.shape)
        if self.raw:
            planes = 2 if camera.model.name == "agipd" else 1
            shape = (len(pulse), planes, *camera.shape)
        images = self._images(file, path, "data", shape, with_gain=self.kind == "corrected")
        for train in index[counts > 0].tolist() if images else ():
            for values, mask, stages in self._masked_frames(train, camera):
                _append(images, {"data": values, "mask": mask, "gain": stages})

    def _train_rows(self, file: SequenceFile, index: Array, place: int) -> None:
        """A module of JUNGFRAU, whose datasets have a row for each train."""
        truth, camera = self.truth, self.truth._cameras[place]
        there = truth.present[index, place]
        path = file.instrument(truth.sources[place], "data", there.astype(np.int64))
        trains, cells = int(there.sum()), len(truth.cell_ids)
        file.put(f"{path}/memoryCell", np.tile(truth.cell_ids.astype(np.uint8), (trains, 1)))
        shape = (trains, cells, *camera.shape)
        images = self._images(file, path, "adc", shape, with_gain=self.kind != "photons")
        if not self.raw:  # Without units, they would be taken for keV as the facility's are.
            file.file[f"{path}/adc"].attrs["unitSymbol"] = "photons"
        for train in index[there].tolist() if images else ():
            values, mask, stages = map(
                np.stack, zip(*self._masked_frames(train, camera), strict=True)
            )
            _append(images, {"adc": values, "mask": mask, "gain": stages})

    def _images(
        self, file: SequenceFile, path: str, main: str, shape: tuple[int, ...], *, with_gain: bool
    ) -> dict[str, ImageDataset]:
        """Create the datasets of the frames, and give those that are to be filled."""
        wanted = [(main, self.dtype, self.compress)]
        if not self.raw:
            wanted.append(("mask", "u4", True))
        if with_gain:
            wanted.append(("gain", "u1", not self.raw))
        if self.holes:
            for name, dtype, _ in wanted:
                file.holes(f"{path}/{name}", shape, dtype)
            return {}
        return {
            name: ImageDataset(file, f"{path}/{name}", shape, dtype, deflate)
            for name, dtype, deflate in wanted
        }


def _append(images: dict[str, ImageDataset], rows: dict[str, Array]) -> None:
    for name, dataset in images.items():
        dataset.append(rows[name])


def _in_slots(energies: Array) -> Array:
    """Pulse energies as an XGM files them, with 1 in each slot that has no pulse."""
    slots = np.ones((len(energies), XGM_SLOTS), np.float32)
    slots[:, : energies.shape[1]] = np.where(energies > 0, energies, 1)
    return slots
