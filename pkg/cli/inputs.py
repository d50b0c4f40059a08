"""What the paths on the command line hold, and opening it."""

from __future__ import annotations

import functools
import glob
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import trainmap as tm

from ..functors.columns.column import walk
from ..functors.h5.files import opened
from ..functors.sources.hdf5.paths import matching_files
from ..functors.sources.swissfel import is_channel
from .errors import Failure, UsageError
from .euxfel import Run
from .invocation import Invocation
from .shared_flags import Auxiliary, Choosing, Correcting

T = TypeVar("T")

RUN = "run"  # The field that tells several runs apart.
_RUN_FOLDER = re.compile(r"r(\d{1,9})")


def inputs_of(flags: Choosing, call: Invocation) -> list[Input]:
    """An input for each folder if the command names several, or else one for all its paths."""
    paths = flags.paths
    aux = (flags.aux or []) if isinstance(flags, Auxiliary) else []
    if len(paths) == 1 or not all(os.path.isdir(path) for path in paths):
        return [Input(flags, call, paths, aux=aux)]
    real_paths = [os.path.realpath(path) for path in paths]
    for path, real_path in zip(paths, real_paths, strict=True):
        if real_paths.count(real_path) > 1:
            raise UsageError(f"{path} is given twice, and would count twice.")
    if aux and len(aux) != len(paths):
        raise UsageError(f"Give an --aux for each of the {len(paths)} runs, in their order.")
    return [
        Input(flags, call, [paths[at]], label=label, aux=aux[at : at + 1])
        for at, label in enumerate(_labels(paths))
    ]


def for_each(inputs: Sequence[Input], function: Callable[[Input], T]) -> list[T]:
    """The function's value for each input. Where there are several, an error names its run."""
    values = []
    for found in inputs:
        try:
            values.append(function(found))
        except Exception as error:
            if found.one_of_several and found.name not in str(error):
                error.add_note(f"in the run {found.name}")
            raise
    return values


def _labels(paths: Sequence[str]) -> Sequence[int | str]:
    """The numbers of folders such as r0042, or else their names, or else the paths."""
    names = [os.path.basename(os.path.abspath(path)) for path in paths]
    numbers = {int(match[1]): name for name in names if (match := _RUN_FOLDER.fullmatch(name))}
    if len(numbers) == len(paths):
        return list(numbers)
    return names if len(set(names)) == len(paths) else paths


class Input:
    """What some paths hold.

    Attributes
    ----------
    kind
        ``"run"``, ``"hdf5"``, ``"zarr"`` or ``"chunks"``.
    files
        The files, or the one store.
    name, label
        What messages call it, and its value in the field ``run``.
    one_of_several
        Whether the command has further runs, which is so if a `label` is given.
    """

    def __init__(
        self,
        flags: Choosing,
        call: Invocation,
        paths: Sequence[str],
        *,
        label: int | str | None = None,
        aux: Sequence[str] = (),
    ) -> None:
        self.flags = flags
        self.call = call
        self.name = paths[0]
        self.one_of_several = label is not None
        self.label = _labels(paths[:1])[0] if label is None else label
        self._aux = aux
        for path in paths:
            if not os.path.exists(path) and not glob.has_magic(path):
                raise Failure(f"{path} does not exist.")
        folders = [path for path in paths if os.path.isdir(path)]
        if folders and len(paths) > 1:
            raise UsageError(_why_not_together(flags.name, folders[0], paths))
        self.kind, self.files = (
            _in_folder(Path(folders[0])) if folders else ("", matching_files(paths))
        )
        call.outputs.protect(self.files)
        if self.kind in ("run", ""):
            plain = flags.dataset is not None or not (self.kind or _is_euxfel(self.files[0]))
            self.kind = "hdf5" if plain else "run"

    @functools.cached_property
    def run(self) -> Run:
        return Run(
            self.files,
            self.call.cleanup,
            lenient=self.call.options.get("on_error") != "raise",
            parallel=self.call.options.get("backend") != "mpi",
            modules=self.flags.modules,
            parallel_gain=self.flags.parallel_gain,
        )

    def main(self) -> tm.Functor:
        """The data to work on, whole."""
        flags = self.flags
        if self.kind == "run" and (flags.id_dataset or flags.rows_per_train):
            raise UsageError("--id-dataset and --rows-per-train go with --dataset.")
        if self.kind != "run" and (flags.source or flags.modules or flags.parallel_gain):
            raise UsageError(
                "--source, --modules and --parallel-gain go with European XFEL runs, not --dataset."
            )
        if self.kind == "run":
            return self._guarded(
                self.run.frames(flags.source, flags.modules, unfold=flags.unfolds_cells)
            )
        if self.kind == "chunks":
            whole = tm.chunks(self.files[0])
            return whole if flags.dataset is None else whole.select(flags.dataset)
        return self._guarded(self._datasets(flags.dataset))

    def beside(self, wanted: str, flag: str, among: Sequence[str] = ()) -> tm.Functor:
        """Another key or dataset, over the same trains."""
        if self.kind == "run":
            return self._guarded(self.run.key(wanted, flag, among))
        if self.kind == "chunks":
            return tm.chunks(self.files[0]).select(wanted)
        apart = [path for path in self._aux_files if _holds(path, wanted)]
        files = apart or self.files
        if own_ids := self._ids_beside(wanted, files):
            return self._guarded(self._open(files, wanted, own_ids, None))
        if apart:
            raise UsageError(
                f"{flag}: {wanted} in {apart[0]} cannot be joined by ID. Name the frames' IDs with "
                "--id-dataset. Its group needs a dataset of that name too."
            )
        if self.kind == "zarr":
            return self._datasets(wanted)
        # Opened with the frames, so that it is checked to have a row for each frame or train.
        both = self._datasets({"frames": self.flags.dataset or "/", "data": wanted})
        return self._guarded(both.select("data"))

    def _ids_beside(self, dataset: str, files: list[str]) -> str | None:
        """The dataset with another dataset's own train IDs, where it has some.

        At FLASH each channel is a group with its ``value`` and its ``index``, and at SwissFEL
        one with its ``data`` and its ``pulse_id``.
        """
        main_ids = (self.flags.id_dataset or "").strip("/")
        if not main_ids and self.kind == "hdf5" and is_channel(self.files, self.flags.dataset):
            main_ids = "pulse_id"
        if not main_ids:
            return None
        ids = posixpath.join(posixpath.dirname(dataset.strip("/")), posixpath.basename(main_ids))
        if ids == main_ids and files == self.files:
            return None
        if self.kind == "zarr":
            return ids if os.path.isdir(os.path.join(self.files[0], ids)) else None
        return ids if any(_holds(path, ids) for path in files) else None

    def _datasets(self, names: str | Mapping[str, str] | None) -> tm.Functor:
        return self._open(self.files, names, self.flags.id_dataset, self.flags.rows_per_train)

    def _open(
        self,
        files: list[str],
        names: str | Mapping[str, str] | None,
        ids: str | None,
        rows: int | str | None,
    ) -> tm.Functor:
        if self.kind == "zarr":
            assert not isinstance(names, Mapping)
            return tm.zarr(files[0], names, train_ids=ids, rows_per_train=rows)
        bits = None
        if isinstance(self.flags, Correcting) and self.flags.constants is None:
            bits = self.flags.mask_bits  # With constants, they may be meant for those alone.
        return tm.hdf5(files, names, train_ids=ids, rows_per_train=rows, mask_bits=bits)

    def _guarded(self, source: tm.Functor) -> tm.Functor:
        """Links and virtual datasets lead to further files that no output may replace."""
        columns = walk(source._bind().columns.values())
        self.call.outputs.protect({path for c in columns for path in c.files()} - set(self.files))
        return source

    @functools.cached_property
    def aux(self) -> Input:
        """Where the slow sources are."""
        if not self._aux or self.kind == "hdf5":  # Plain files are looked through by `beside`.
            return self
        found = Input(self.flags, self.call, self._aux)
        if found.kind != "run" or self.kind != "run":
            raise UsageError("--aux joins two European XFEL runs, or plain HDF5 files.")
        return found

    @functools.cached_property
    def _aux_files(self) -> list[str]:
        return Input(self.flags, self.call, self._aux).files if self._aux else []


def _holds(path: str, name: str) -> bool:
    with opened(path) as file:
        return name in file


def _why_not_together(command: str, folder: str, paths: Sequence[str]) -> str:
    if command == "dark":
        return (
            f"Give one folder, not {folder} with more. Give the other stages as --medium and --low."
        )
    if all(os.path.isdir(path) for path in paths):
        return f"Give one folder, or files, but not {folder} with more."
    return f"Give folders or files, but not {folder} together with files."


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
