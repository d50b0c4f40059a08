"""Seeded synthetic runs of a pump-probe scan: what is planted. `recorder` writes the files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..functors.runtime.arrays import Array
from ..functors.runtime.public import suggests_options
from .camera import MODELS, Module
from .files import VERSIONS
from .recorder import BEAMLINES, KINDS, TABLE_LENGTH, XGM_SLOTS, Recorder
from .truth import HIT_FACTOR, Truth

_PULSE_SPACING = 4
_JUNGFRAU_CELLS = 16


@suggests_options()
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
    parallel_gain: bool = False,
    vetoes: float = 0.0,
    pumped: float | None = None,
    pulse_patterns: bool = False,
    first_pulse: int = 0,
    shared_tunnel: bool = False,
    holes: bool = False,
    dark_frames: int = 0,
    laser_only: bool = False,
    lit_frames: bool = False,
    flicker: float = 0.0,
) -> Truth:
    """Write a run in the European XFEL format with a detector, an XGM and a delay motor.

    Parameters
    ----------
    folder
        Where to write. It is made if need be, and must hold no ``.h5`` files.
    detector
        ``"agipd"``, ``"jungfrau"``, ``"lpd"``, ``"dssc"``, or None for the XGM and the motor alone.
    kind
        ``"raw"`` (uint16 ADU), ``"dark"`` (raw without light), ``"corrected"`` (float32 photons
        with noise, mask and gain) or ``"photons"`` (int16 counts and mask).
    trains, frames
        The number of trains, and of frames in each or in each in turn.
    modules, module_shape
        The number of modules or their numbers, and a shape other than the real one.
    gain_stage
        For darks: the stage that the detector is held in, from 0 to 2. DSSC has only 0.
    rate, hit_rate, peaks
        The photons per pixel in an ordinary frame, the share of frames that are hits, and whether
        each module of a hit has two peaks that reach the second and the third gain stage. They
        saturate DSSC.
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
    parallel_gain
        For raw LPD and its darks: a train holds all its frames in each of the three stages in
        turn, and only the first third has valid cell and pulse IDs.
    vetoes
        The share of pulses whose frames are not recorded, drawn anew for each train. The other
        frames keep their cell and pulse IDs. Not for JUNGFRAU.
    pumped
        The share of pulses that are pumped, drawn anew for each train. By default every other
        pulse is, from the first on.
    pulse_patterns
        Also write the time server's bunch pattern table and the XGM's slow data, which EXtra's
        ``XrayPulses``, ``PumpProbePulses(run, pulse_offset=0)`` and ``XGM`` need. `vetoes`,
        `pumped`, `first_pulse` and `shared_tunnel` turn this on.
    first_pulse
        The machine's ID of a train's first pulse. The detector counts from 0, and both in fours.
    shared_tunnel
        The XGM also sees two pulses of the other beamline, which come first in
        ``data.intensityTD``. ``truth.xgm`` names the key with the instrument's own.
    holes
        Give uncompressed frames their place in the files, but write none, so that they read as
        zeros. A run of true size then takes seconds, and little room on most file systems.
    dark_frames
        So many frames at the end of each train see no pulse, and the XGM has padding for them.
    laser_only
        The laser also fires between the first two X-ray pulses, where there is no frame. This
        turns on `pulse_patterns`.
    lit_frames
        Also write the facility's match of frames to pulses, as the source ``truth.lit_frames``.
    flicker
        The share of pixels that are bad in one frame alone, drawn anew for each. They hold a wrong
        value, and ``truth.masks(train_id)`` has them. Only for the kinds with a mask.

    Examples
    --------
    >>> truth = tm.testing.write_run("run", kind="photons", module_shape=(16, 8), rate=1)
    >>> import extra_data
    >>> key = extra_data.RunDirectory(truth.folder)[truth.sources[0], truth.key]
    >>> good = truth.mask[0] == 0
    >>> bool((key[0].ndarray() == truth.photons(10000)[:, 0])[:, good].all())
    True
    """
    _check_choice("detector", detector, (*MODELS, None))
    _check_choice("kind", kind, KINDS)
    _check_choice("version", version, VERSIONS)
    model = MODELS[detector or "agipd"]
    held_stages = model.stages if kind == "dark" and not parallel_gain else 1
    _check_choice("gain_stage", gain_stage, tuple(range(held_stages)))
    if trains_per_file is None:
        trains_per_file = min(256, max(1, trains // 4)) if gaps else 256
    if compress is None:
        compress = kind == "photons"
    if min(trains, trains_per_file, steps, first_train) < 1:
        raise ValueError("trains, trains_per_file, steps and first_train must be at least 1.")
    if not (0 <= rate <= 100 and 0 <= hit_rate <= 1):
        raise ValueError("rate must be from 0 to 100, and hit_rate from 0 to 1.")
    if not (0 <= vetoes <= 1 and 0 <= (pumped or 0) <= 1):
        raise ValueError("vetoes and pumped must be from 0 to 1.")
    if gaps and (trains < 8 or trains_per_file > trains // 2):
        raise ValueError("gaps=True needs 8 trains or more, and at most half of them in a file.")
    if parallel_gain and (detector != "lpd" or kind not in ("raw", "dark")):
        raise ValueError("parallel_gain=True needs detector='lpd', and kind='raw' or 'dark'.")
    if vetoes and detector == "jungfrau":
        raise ValueError("JUNGFRAU has the same frames in every train, so it has no vetoes.")
    if not 0 <= flicker <= 1 or (flicker and kind in ("raw", "dark")):
        raise ValueError("flicker must be from 0 to 1, and needs kind='corrected' or 'photons'.")
    if holes and compress:
        raise ValueError("Compressed frames cannot be holes. Pass compress=False.")
    counts = _counts(frames, trains, detector)
    if not 0 <= dark_frames < counts.max():
        raise ValueError(f"dark_frames must be from 0 to {counts.max() - 1}, not {dark_frames}.")
    places = np.arange(counts.max())
    pulse_ids = places * _PULSE_SPACING
    if vetoes or pumped is not None or first_pulse or shared_tunnel or laser_only:
        pulse_patterns = True
    if pulse_patterns and not 0 <= first_pulse < TABLE_LENGTH - pulse_ids[-1]:
        raise ValueError(
            f"The machine's pulse IDs run from 0 to {TABLE_LENGTH - 1}, and {len(places)} pulses "
            f"from first_pulse={first_pulse} on do not fit."
        )
    cameras = _cameras(detector, modules, module_shape, seed)
    folder = Path(folder)
    if any(folder.glob("*.h5")):
        raise FileExistsError(f"{folder} holds HDF5 files already. Choose an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)

    # The order of the draws fixes the files, so each newer option draws from its own generator.
    rng = np.random.default_rng([seed, 2, run, 1])
    there = places < counts[:, None]
    delays, curve = np.arange(steps) * 0.5, 1 + np.arange(steps) * 0.1
    step, position, ratio = _motor_path(rng, trains, delays, curve, moving)
    if kind == "dark":
        rate = hit_rate = 0.0
    lit = places < counts[:, None] - dark_frames
    i0 = rng.uniform(0.5, 1.5, there.shape).astype(np.float32) * lit
    hits = (rng.random(there.shape) < hit_rate) & lit
    is_pumped = np.broadcast_to(places % 2 == 0, there.shape)
    if pumped is not None:
        is_pumped = np.random.default_rng([seed, 2, run, 2]).random(there.shape) < pumped
    vetoed = np.random.default_rng([seed, 2, run, 8]).random(there.shape) < vetoes
    kept = there & ~vetoed
    brightness = rate * np.where(is_pumped, ratio[:, None], 1) * np.where(hits, HIT_FACTOR, 1) * i0

    beamline = BEAMLINES[model.source.partition("_")[0]]
    jungfrau = detector == "jungfrau"
    truth = Truth(
        folder=folder,
        train_ids=np.arange(first_train, first_train + trains, dtype=np.uint64),
        modules=tuple(camera.number for camera in cameras),
        sources=tuple(model.source.format(camera.number) for camera in cameras),
        key="data.adc" if jungfrau else "image.data",
        xgm=(f"{beamline.xgm}:output", beamline.own_key if shared_tunnel else "data.intensityTD"),
        motor=(beamline.motor, "actualPosition"),
        lit_frames=beamline.finder if lit_frames else None,
        frames=counts,
        cell_ids=np.roll(places, 1) if jungfrau else places,
        pulse_ids=pulse_ids,
        machine_pulse_ids=first_pulse + pulse_ids,
        on=np.asarray(is_pumped.all(axis=0)),
        pumped=is_pumped & lit,
        kept=kept,
        i0=i0,
        hits=hits,
        brightness=brightness,
        delays=delays,
        curve=curve,
        step=step,
        position=position,
        present=np.asarray(kept.any(axis=1))[:, None].repeat(len(cameras), axis=1),
        xgm_present=np.ones(trains, bool),
        motor_present=np.ones(trains, bool),
        _cameras=cameras,
        _peaks=peaks,
        _seed=(seed, 2, run),
        _flicker=flicker,
    )
    indexed = _leave_gaps(truth, trains_per_file) if gaps else np.ones_like(truth.present)
    recorder = Recorder(
        truth=truth,
        beamline=beamline,
        kind=kind,
        stage=gain_stage,
        compress=compress,
        version=version,
        run=run,
        parallel_gain=parallel_gain,
        pulse_patterns=pulse_patterns,
        shared_tunnel=shared_tunnel,
        holes=holes,
        laser_only=laser_only,
    )
    recorder.write(indexed, trains_per_file)
    return truth


def _check_choice(name: str, value: object, known: tuple[object, ...]) -> None:
    if value not in known:
        raise ValueError(f"{name} must be one of {known} here, not {value!r}.")


def _counts(frames: int | Sequence[int], trains: int, detector: str | None) -> Array:
    """The pulses in each train."""
    counts = np.array([frames] * trains if np.ndim(frames) == 0 else frames, np.int64)
    if counts.shape != (trains,) or counts.min() < 0 or not 0 < counts.max() <= XGM_SLOTS:
        raise ValueError(
            f"frames must be from 1 to {XGM_SLOTS}, or a count for each of the trains."
        )
    varies = len(set(counts[counts > 0])) > 1
    if detector == "jungfrau" and (counts.max() > _JUNGFRAU_CELLS or varies):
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


def _motor_path(
    rng: np.random.Generator, trains: int, delays: Array, curve: Array, moving: bool
) -> tuple[Array, Array, Array]:
    """For each train: its step or -1, the motor's reading, and the ratio of on to off."""
    step = np.arange(trains) * len(delays) // trains
    position = delays[step] + rng.uniform(-1e-3, 1e-3, trains)
    ratio = curve[step]
    if moving:
        between = np.diff(step, prepend=0) > 0
        position[between] -= 0.25
        ratio[between] -= 0.05
        step[between] = -1
    return step, position, ratio


def _leave_gaps(truth: Truth, trains_per_file: int) -> Array:
    """Mark data as absent in the truth. Gives the trains that each module's index still lists."""
    indexed = np.ones_like(truth.present)
    middle = len(truth.train_ids) // 2
    truth.present[1] = False
    truth.present[trains_per_file : 2 * trains_per_file, -1:] = False
    truth.present[-3, :1] = indexed[-3, :1] = False
    truth.xgm_present[[0, middle]] = False
    truth.motor_present[middle] = False
    return indexed
