"""The groups of flags that several commands have."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import trainmap as tm

from ..plotting.figures import FORMATS
from . import values
from .errors import UsageError
from .flags import Command, flag, switch

if TYPE_CHECKING:
    from ..kernels import Azimuthal, Constants

_BACKENDS = ("processes", "threads", "serial", "mpi", "dask")


@dataclasses.dataclass(frozen=True)
class InputPaths(Command):
    heading = "input"

    paths: list[str] = flag(
        "PATH",
        "the folders of runs, HDF5 files or a quoted pattern, a Zarr store, or a chunk store",
        role="input",
        names=[],
        nargs="+",
    )
    dataset: str | None = flag("NAME", "the dataset of plain HDF5 files, or a Zarr array")
    id_dataset: str | None = flag("NAME", "the dataset with their train IDs")
    rows_per_train: int | str | None = flag("N", "their rows in a train, or auto", values.rows)

    @property
    def title(self) -> str:
        """A short name for the input. For several runs, the first and the last."""
        first, last = (Path(os.path.abspath(self.paths[at])) for at in (0, -1))
        if not first.is_dir():
            return first.stem
        return first.name if first == last else f"{first.name}-{last.name}"


@dataclasses.dataclass(frozen=True)
class Choosing(InputPaths):
    heading = "what to read"
    # Whether a JUNGFRAU module that --source names must come frame by frame.
    unfolds_cells: ClassVar[bool] = False

    source: str | None = flag(
        "NAME",
        "a run's detector or SOURCE,KEY, or a unique part of it (default: the only detector)",
    )
    modules: list[int] | None = flag("LIST", "the detector's modules: 0,3 or 0:4", values.listed)
    parallel_gain: bool = switch("for LPD: a train holds its frames in each gain stage in turn")
    trains: values.Choice = flag("RANGE", "trains by position: 0:100, ::10 or 3,5", values.choice)
    train_ids: values.Choice = flag("RANGE", "trains by ID", values.choice)
    frames: values.Choice = flag("RANGE", "frames by their place in a train", values.choice)
    pulses: values.Choice = flag("RANGE", "frames by pulse ID", values.choice)
    only_hits: str | None = flag("FILE", "the hits in a file from 'trainmap hits'", role="input")
    skip_hits: str | None = flag("FILE", "the other frames in such a file", role="input")
    roi: tuple[Any, ...] | None = flag("INDEX", "part of each module: 0:32,10:20", values.index)


@dataclasses.dataclass(frozen=True)
class Correcting(Choosing):
    heading = "correction"

    constants: str | None = flag("FILE", "correct raw frames, from 'trainmap dark'", role="input")
    gain: list[float] | None = flag("LIST", "ADU for a photon, in each gain stage", values.numbers)
    stage: int | None = flag("N", "the gain stage that the detector was held in", int)
    mask: str | None = flag(
        "FILE", "nonzero at bad pixels: .npy, .edf, .tif, .msk, .h5 or .h5::DATASET", role="input"
    )
    mask_bits: int | None = flag("BITS", "the bits of the stored mask that count", values.bits)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.constants is None and (self.gain is not None or self.stage is not None):
            raise UsageError("--gain and --stage go with --constants.")

    def bits_with(self, geometry: object, frames: tm.Field) -> int | None:
        """``mask_bits`` for a step on masked frames. A .geom file may name further masks."""
        names_masks = str(geometry).lower().endswith(".geom") and frames.detector is None
        return None if names_masks and self.mask_bits is None else 0

    @functools.cached_property
    def loaded_constants(self) -> Constants:
        """Those of ``--constants`` and ``--gain``. They are large, and all runs share them."""
        assert self.constants is not None
        constants = tm.kernels.Constants.load(self.constants)
        return constants if self.gain is None else constants.replace(gain=self.gain)


@dataclasses.dataclass(frozen=True)
class Auxiliary(Correcting):
    heading = "further fields"

    aux: list[str] | None = flag(
        "PATH",
        "another run or file with the slow sources, such as the raw run; repeat it for each",
        role="input",
        action="append",
    )


@dataclasses.dataclass(frozen=True)
class Joining(Auxiliary):
    join: list[tuple[str, str]] | None = flag(
        "NAME=WHAT",
        "add a SOURCE,KEY or a dataset as the field NAME, by train ID; may be repeated",
        values.named,
        action="append",
    )


@dataclasses.dataclass(frozen=True)
class Placing(Command):
    heading = "geometry"

    geometry: str | None = flag(
        "FILE",
        "a CrystFEL .geom, a pyFAI .poni, a NeXus master file, or 'example' for an ideal layout",
        role="input",
    )


@dataclasses.dataclass(frozen=True)
class Integrating(Placing, Correcting):
    heading = "integration"

    distance: float | None = flag("METRES", "unless the geometry has it", values.positive)
    wavelength: float | None = flag("METRES", "unless the geometry has it", values.positive)
    energy: float | None = flag("KEV", "the photon energy, instead", values.positive)
    npt: int = flag("N", "the number of radial bins", values.count, default=500)
    sectors: int | None = flag("N", "make a cake, with so many bins of the azimuth", values.count)
    unit: str = flag("UNIT", "pyFAI's radial unit", default="q_nm^-1")
    radial_range: values.Interval = flag("LOW:HIGH", "in that unit", values.interval)
    polarization: float | None = flag("FACTOR", "pyFAI's polarisation factor", values.number)
    split: str = flag("HOW", "pixel splitting: no, bbox or full", default="no")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.energy is not None and self.wavelength is not None:
            raise UsageError("Give --energy or --wavelength, not both.")

    def integration(self, geometry: object, frames: tm.Field) -> Azimuthal:
        from ..geometry.units import wavelength_of

        if geometry is None:
            raise UsageError("Give the --geometry: a .geom, a .poni or a NeXus master file.")
        wavelength = self.wavelength
        if self.energy is not None:
            wavelength = wavelength_of(self.energy * 1e3, f"--energy {self.energy:g} keV")
        return tm.kernels.Azimuthal(
            geometry,
            self.npt,
            distance=self.distance,
            wavelength=wavelength,
            unit=self.unit,
            radial_range=self.radial_range,
            polarization_factor=self.polarization,
            split=self.split,
            sectors=self.sectors,
            mask_bits=self.bits_with(geometry, frames),
        )


@dataclasses.dataclass(frozen=True)
class Running(Command):
    heading = "workers"

    workers: int | None = flag(
        "N", "how many (default: the cores you may use)", values.count, names=["-j", "--workers"]
    )
    backend: str | None = flag("NAME", ", ".join(_BACKENDS), choices=_BACKENDS)
    scheduler: str | None = flag("WHERE", "Dask's address or scheduler file", role="input")
    memory: str | None = flag("SIZE", "the budget for results and buffers: 8GB", values.size)
    on_error: str = flag(
        "WHAT", "raise, or skip a train that fails", default="raise", choices=("raise", "skip")
    )
    timeout: float | None = flag("SECONDS", "the most that one train may take", values.positive)
    checkpoint: str | None = flag("FILE", "keep the work done, and go on from there", role="output")
    checkpoint_every: float | None = flag("SECONDS", "the time between commits", values.seconds)
    job_version: str | None = flag("TEXT", "stands for the inputs that a checkpoint cannot see")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.checkpoint and (self.checkpoint_every, self.job_version) != (None, None):
            raise UsageError("--checkpoint-every and --job-version need --checkpoint.")
        if self.backend is not None and (self.backend == "dask") != bool(self.scheduler):
            raise UsageError("--backend dask and --scheduler ADDRESS_OR_FILE go together.")


@dataclasses.dataclass(frozen=True)
class Saving(InputPaths):
    heading = "output"
    always_saves: ClassVar[bool] = True
    saves_result: ClassVar[bool] = True

    output: str | None = flag(
        "FILE",
        "an HDF5 or .csv file for the result (the analyses' default: COMMAND-RUN.h5)",
        role="output",
        names=["-o", "--output"],
    )
    plot: str | None = flag(
        "FILE",
        "draw a .png, .pdf or .svg (default: the output's name with .png)",
        role="output",
        nargs="?",
        const="",
    )
    force: bool = switch("replace files that exist")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plot and Path(self.plot).suffix.lower() not in FORMATS:
            raise UsageError(f"--plot {self.plot} must end in {', '.join(FORMATS)}.")
        if self.output is not None and self.saves_result:
            from ..results.files import check_name

            try:
                check_name(self.output)
            except ValueError as error:
                raise UsageError(f"--output {self.output}: {error}") from None

    def forces(self) -> bool:
        return self.force

    @property
    def writes_table(self) -> bool:
        return self.output is not None and self.output.lower().endswith((".csv", ".tsv"))

    def with_default_names(self) -> Self:
        stem = re.sub(r"[*?\[\]]", "", f"{self.name}-{self.title}")
        output, plot = self.output, self.plot
        if output is None and self.always_saves:
            output = f"{stem}.h5"
        if plot == "":
            plot = f"{os.path.splitext(output)[0] if output else stem}.png"
        return dataclasses.replace(self, output=output, plot=plot)
