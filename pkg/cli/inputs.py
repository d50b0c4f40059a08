"""From paths and options to a functor."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import trainmap as tm

from ..functors.columns.column import walk
from ..functors.h5.files import opened
from ..functors.sources.hdf5 import _paths
from .errors import Failure, UsageError
from .euxfel import Run
from .invocation import Invocation


class Input:
    """What some paths hold.

    Attributes
    ----------
    kind
        ``"run"``, ``"hdf5"``, ``"zarr"`` or ``"chunks"``.
    files
        The files, or the one store.
    """

    def __init__(self, call: Invocation, paths: Sequence[str]) -> None:
        self.call = call
        for path in paths:
            if not os.path.exists(path) and not glob.has_magic(path):
                raise Failure(f"{path} does not exist.")
        folders = [path for path in paths if os.path.isdir(path)]
        if folders and len(paths) > 1:
            hint = " Give the other stages as --medium and --low." * (call.command == "dark")
            raise UsageError(f"Give one folder, or files, but not {folders[0]} with more.{hint}")
        self.kind, self.files = _in_folder(Path(folders[0])) if folders else ("", _paths(paths))
        call.outputs.protect(self.files)
        if self.kind in ("run", ""):
            plain = call.dataset is not None or not (self.kind or _is_euxfel(self.files[0]))
            self.kind = "hdf5" if plain else "run"

    @functools.cached_property
    def run(self) -> Run:
        call = self.call
        return Run(
            self.files,
            call.cleanup,
            lenient=call.on_error != "raise",
            parallel=call.backend != "mpi",
            modules=call.modules,
            parallel_gain=bool(call.parallel_gain),
        )

    def main(self) -> tm.Functor:
        """The data to work on, whole."""
        call = self.call
        unused = ("id_dataset", "rows_per_train") if self.kind == "run" else ("source", "modules")
        for name in unused:
            if getattr(call, name) is not None:
                fits = "--dataset" if self.kind == "run" else "European XFEL runs, not --dataset"
                raise UsageError(f"--{name.replace('_', '-')} goes with {fits}.")
        if call.parallel_gain and self.kind != "run":
            raise UsageError("--parallel-gain goes with European XFEL runs, not --dataset.")
        if self.kind == "run":
            return self._guarded(self.run.frames(call.source, call.modules))
        if self.kind == "chunks":
            whole = tm.chunks(self.files[0])
            return whole if call.dataset is None else whole.select(call.dataset)
        return self._guarded(self._datasets(call.dataset))

    def beside(self, wanted: str, flag: str, among: Sequence[str] = ()) -> tm.Functor:
        """Another key or dataset, over the same trains."""
        if self.kind == "run":
            return self._guarded(self.run.key(wanted, flag, among))
        if self.kind == "chunks":
            return tm.chunks(self.files[0]).select(wanted)
        if self.kind == "zarr":
            return self._datasets(wanted)
        # Opened with the frames, so that it is checked to have a row for each frame or train.
        both = self._datasets({"frames": self.call.dataset or "/", "data": wanted})
        return self._guarded(both.select("data"))

    def _datasets(self, names: Any) -> tm.Functor:
        trains = {"train_ids": self.call.id_dataset, "rows_per_train": self.call.rows_per_train}
        if self.kind == "zarr":
            return tm.zarr(self.files[0], names, **trains)
        return tm.hdf5(self.files, names, **trains)

    def _guarded(self, source: tm.Functor) -> tm.Functor:
        """Links and virtual datasets lead to further files that no output may replace."""
        columns = walk(source._bind().columns.values())
        self.call.outputs.protect({path for c in columns for path in c.files()} - set(self.files))
        return source

    @functools.cached_property
    def aux(self) -> Input:
        """Where the slow sources are."""
        if self.call.aux is None:
            return self
        found = Input(self.call, [self.call.aux])
        if found.kind != "run" or self.kind != "run":
            raise UsageError("--aux joins two European XFEL runs, and does not go with --dataset.")
        return found


def _in_folder(folder: Path) -> tuple[str, list[str]]:
    names = sorted(os.listdir(folder))
    if {"zarr.json", ".zarray", ".zgroup"} & set(names):
        return "zarr", [str(folder)]
    files = [n for n in names if n.endswith(".h5") and n[0] != "." and n.lower() != "overview.h5"]
    paths = [str(folder.absolute() / name) for name in files]
    if any(_is_euxfel(path, lenient=True) for path in paths):
        return "run", paths
    if paths:  # A master file and its data files would be counted twice.
        raise UsageError(
            f"{folder} holds no readable European XFEL run. Name other HDF5 files themselves, or "
            f"by a pattern such as '{folder}/*.h5'."
        )
    if any(folder.glob("*.npz")) or any(folder.glob("*/cache.npz")):
        return "chunks", [str(folder)]
    raise Failure(f"{folder} holds no .h5 files, and is no Zarr or chunk store.")


def _is_euxfel(path: str, lenient: bool = False) -> bool:
    try:
        with opened(path) as file:
            return "INDEX/trainId" in file and "METADATA" in file
    except tm.DataError:
        if lenient:
            return False
        raise


def described(source: tm.Functor) -> tm.Field:
    """The description of a source's frames."""
    return source._bind().column("data").field


def choose_trains(call: Invocation, source: tm.Functor) -> tm.Functor:
    """Follow ``--trains``, ``--train-ids`` and the choices of frames."""
    ids = source.train_ids
    if call.train_ids is not None:
        source = source.by_id(call.train_ids)
    if call.trains is not None:
        try:
            source = source[call.trains]
        except IndexError:
            source = source[:0]
    if not len(ids):
        raise Failure(f"{call.paths[0]} has no trains.")
    if not len(source):
        raise UsageError(
            f"The choice of trains does not fit the {len(ids):,} that there are. --trains takes "
            f"positions from 0, and --train-ids takes IDs, here from {ids[0]} to {ids[-1]}."
        )
    for path, wanted in ((call.only_hits, True), (call.skip_hits, False)):
        if path is not None:
            source = source.frames(_hits_in(path) == wanted)
    if call.frames is not None:
        source = source.frames(call.frames)
    return source if call.pulses is None else source.pulses(call.pulses)


def _hits_in(path: str) -> Any:
    hits = tm.load(path).get("hits")
    if hits is None or "hit" not in hits:
        raise Failure(f"{path} is no result of 'trainmap hits'.")
    return hits["hit"]


def prepare(call: Invocation, source: tm.Functor, *, masked: bool = False) -> tm.Functor:
    """Correct, mask and narrow the frames. With `masked`, a stored mask counts by default."""
    from trainmap import kernels
    from trainmap.kernels.analysis import beside, resolve

    masked = masked and beside(source, resolve(source, None)[0], "mask") is not None
    masks = {"mask": _mask_in(call.mask), "mask_bits": call.mask_bits}
    narrow_first = call.constants is None and call.mask is None
    if call.roi is not None and narrow_first:
        source = source.roi(call.roi)
    if call.constants is not None:
        constants = kernels.Constants.load(call.constants)
        if call.gain is not None:
            constants = constants.replace(gain=call.gain)
        source = source.apply_frames(kernels.Correct(constants, stage=call.stage, **masks))
    elif call.command != "dark" and (call.gain is not None or call.stage is not None):
        raise UsageError("--gain and --stage go with --constants.")
    elif call.mask is not None or call.mask_bits or (masked and call.mask_bits is None):
        source = source.apply_frames(kernels.Mask(**masks))
    return source if call.roi is None or narrow_first else source.roi(call.roi)


def _mask_in(path: str | None) -> Any:
    if path is None:
        return None
    try:
        return np.lib.format.open_memmap(path, "r") != 0
    except (ValueError, TypeError, EOFError):
        raise Failure(f"--mask {path} is no array of numbers from numpy.save.") from None


def _joined(call: Invocation, found: Input, source: tm.Functor) -> tm.Functor:
    """Add the fields of ``--join``. Those of the source keep their names."""
    if not call.join:
        return source
    own = [name for name in source.fields if isinstance(name, str)]
    names = [name for name, _ in call.join]
    for name in names:
        if name in (*own, "data") or names.count(name) > 1:
            raise UsageError(f"--join {name}=...: that name is taken. Choose another.")
    sides = {name: found.aux.beside(wanted, "--join") for name, wanted in call.join}
    both = tm.trains({"data": source, **sides})
    return both.rename({f"data.{name}": name for name in own if f"data.{name}" in both.fields})


def open_source(found: Input) -> tm.Functor:
    """The source that all the input options describe."""
    call = found.call
    return _joined(call, found, prepare(call, choose_trains(call, found.main())))
