"""Streaming rows to disk from all workers at once."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from ..engine.sink import OpenSink, Sink
from ..functors.columns.column import Column, walk
from ..functors.columns.events import FRAMES
from ..functors.columns.field import Field, Name
from ..functors.files.commit import PathLike, check_writable
from ..functors.files.lock import exclusive
from ..functors.pulses.slots import standalone_field
from ..functors.runtime.public import suggests_options
from ..functors.sources.written import PLACES_ASIDE
from .parts import Parts
from .publish import Destination, OpenWrite, parts_folder
from .table import Storage

if TYPE_CHECKING:
    import h5py

    from ..planning.inputs import Feed

_GZIP_LEVEL = 2  # zlib-ng's level 1 has fixed codes, and makes noise larger.
_OWN_GROUPS = ("index", "masks")
_LABELS = ("trainId", "frame", "pulseId")
_MOST_LEVELS = 32  # Of groups in the path of a dataset.
_FEWEST_SHARES = 16  # So that a plan of few shares does not hand large ones back to the caller.


@suggests_options()
class Write(Sink):
    """Stream rows to an HDF5 file, in the source's order, without holding them in memory.

    The output is one file, with a dataset for each field beside ``trainId``, ``frame`` and
    ``pulseId``. It appears only once it is complete. Until then, the workers' compressed rows pass
    through the folder ``<path>.parts``. Events open again as events, with their empty frames.

    The result holds ``rows``, the number of rows written for each train that has any, and, once
    it is complete, the attribute ``path``.

    Parameters
    ----------
    path
        The file to make. All workers must see its folder.
    field
        The field to write, as the dataset ``data``. Or a list of fields, or a dict from dataset
        names to fields: the first decides the rows, and a train's single value is repeated. A
        name with slashes, such as ``"entry_1/data_1/data"``, makes groups.
    where
        A field that is true for the rows to write, or for the pixels if it has the rows' shape.
    compression
        ``"gzip"``, a gzip level from 1 to 9, or None.
    overwrite
        Whether to replace an existing file. It stays as it is until the new one is complete, which
        gets its mode and group.
    single_file
        It has no effect, as every output is a single file.

    Examples
    --------
    >>> frames = tm.trains(np.arange(12).reshape(6, 2), rows_per_train=2, train_ids=[7, 8, 9])
    >>> tm.reduce({"out": tm.Write("frames.h5")}, frames)["out"]["rows"].values
    array([2, 2, 2])
    >>> import h5py
    >>> with h5py.File("frames.h5") as file:
    ...     print(file["data"][-1], file["trainId"][:])
    [10 11] [7 7 8 8 9 9]
    """

    wants = ("pulseId", FRAMES)

    def __init__(
        self,
        path: PathLike,
        field: Name | list[Name] | Mapping[str, Name] = "data",
        *,
        where: Name | None = None,
        compression: Literal["gzip"] | int | None = "gzip",
        overwrite: bool = False,
        single_file: bool = False,
    ) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.fields = _datasets(field)
        first, *others = self.fields.values()
        super().__init__(first, where=where)
        self.needs = tuple(others)
        self.compression = _gzip_level(compression)
        self._storage = Storage(self.compression)
        self._overwrite = overwrite

    def _with_sizes(self, **sizes: Any) -> Self:
        """A copy with other sizes in its `Storage`, with which a test needs little data."""
        changed = copy.copy(self)
        changed._storage = dataclasses.replace(self._storage, **sizes)
        return changed

    def complete(self, file: h5py.File) -> None:
        """For a subclass: add what its format needs besides the rows, such as links.

        It runs in the caller, once the file has all its rows and before it gets its name.
        """

    @contextlib.contextmanager
    def open(self, feed: Feed, shares: int, resumable: bool) -> Iterator[OpenSink]:
        import h5py  # noqa: F401  Once, before the workers are forked.

        path, lead = Path(self.path), feed.values.field
        fields = {}
        for number, (name, source) in enumerate(self.fields.items()):
            column = feed.others[source] if number else feed.values
            _check_storable(source, column.field)
            fields[name] = source, standalone_field(column)
        labels = ["trainId"]
        if lead.framed:
            labels.append(PLACES_ASIDE if "frame" in fields else "frame")
            if "pulseId" in feed.others:
                labels.append("pulseId")
        _check_path(path, feed.columns)
        parts = Parts(
            parts_folder(path),
            fields,
            feed.ids,
            tuple(name for name in labels if name not in fields),
            dataclasses.replace(self._storage, of_events=feed.behind is not None),
            self._storage.small_shares // max(shares, _FEWEST_SHARES),
            resumable,
            self._about_events(feed),
        )
        destination = Destination(path, self._overwrite, self.complete)
        busy = FileExistsError(f"Another reducer or call is writing {path}. Choose another path.")
        with exclusive(path, busy), OpenWrite(destination, parts) as output:
            yield output

    def _about_events(self, feed: Feed) -> dict[str, object] | None:
        if feed.behind is None:
            return None
        frames, of_frames = feed.behind.places.field, feed.behind.of_frames
        return {
            "bad_pixels": feed.behind.bad_pixels is not None,
            "shape": frames.coords["shape"].tolist(),
            "modules": frames.coords["modules"].tolist() if "modules" in frames.coords else None,
            "framed": frames.framed,
            "labelled_by": feed.behind.identity.labelled_by,
            "of_frames": [name for name, source in self.fields.items() if source in of_frames],
        }


def _gzip_level(compression: object) -> int | None:
    if compression is None:
        return None
    if compression == "gzip":
        return _GZIP_LEVEL
    if type(compression) is int and 1 <= compression <= 9:
        return compression
    raise ValueError(
        f"compression must be 'gzip', a level from 1 to 9 or None, not {compression!r}."
    )


def _datasets(field: Name | list[Name] | Mapping[str, Name]) -> dict[str, Name]:
    """The field of each dataset, by the dataset's path in the file."""
    pairs: Sequence[tuple[str | None, Name]]
    if isinstance(field, Mapping):
        pairs = list(field.items())
    elif isinstance(field, list):
        pairs = [(None, each) for each in field]
    else:
        pairs = [("data", field)]
    if not pairs or not all(isinstance(source, str | tuple) for _, source in pairs):
        raise TypeError(
            "tm.Write takes a path, and then a field's name, or a list or dict of them."
        )
    datasets: dict[str, Name] = {}
    for name, source in pairs:
        if name is None:
            name = (source if isinstance(source, str) else ".".join(source)).replace("/", "_")
        if not isinstance(name, str) or not _is_free(name.removeprefix("/"), datasets):
            raise ValueError(
                f"{name!r} cannot be the name of a dataset, or is taken. Give it another with a "
                f"dict, such as {{'values': {source!r}}}. A path has at most {_MOST_LEVELS} parts, "
                f"and does not begin with {', '.join(_OWN_GROUPS)} or another dataset."
            )
        datasets[name.removeprefix("/")] = source
    return datasets


def _is_free(path: str, taken: Iterable[str]) -> bool:
    """Whether a dataset can have this path beside the others, and beside those of the format."""
    names = path.split("/")
    if len(names) > _MOST_LEVELS or "\0" in path or {"", "."} & set(names):
        return False
    if names[0] in _OWN_GROUPS or (names[0] in _LABELS and len(names) > 1):
        return False
    # A dataset cannot be a group as well.
    return not any(f"{path}/".startswith(f"{o}/") or o.startswith(f"{path}/") for o in taken)


def _check_path(path: Path, columns: Iterable[Column]) -> None:
    if path.exists():
        inputs = {os.path.realpath(file) for column in walk(columns) for file in column.files()}
        if os.path.realpath(path) in inputs:
            raise ValueError(f"tm.Write would replace {path}, which it reads. Choose another path.")
        if not (path.is_file() or path.is_dir()):
            raise FileExistsError(
                f"{path} is no ordinary file, but a pipe or a device. Choose another path."
            )
    check_writable(path)


def _check_storable(name: Name, field: Field) -> None:
    if not field.nbytes:
        raise ValueError(f"tm.Write cannot store {name!r}, whose rows of {field.shape} are empty.")
    if field.dtype.kind != "U" and not _plain_type(field.dtype):
        raise TypeError(
            f"tm.Write cannot store {name!r}, which holds {field.dtype}. Turn it into numbers or "
            "text of a fixed width in a step, or use tm.Collect."
        )


def _plain_type(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_plain_type(dtype[name].base) for name in dtype.names)
    return dtype.kind in "biufcS"
