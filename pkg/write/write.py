"""Streaming rows to disk from all workers at once."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine.sink import Outlet, Sink
from ..functors.columns.column import walk
from ..functors.columns.field import Field, Name
from ..functors.files.commit import PathLike, check_writable
from ..functors.files.lock import exclusive
from ..functors.runtime.declared import fingerprinted
from .parts import Parts
from .publish import Output, parts_folder

if TYPE_CHECKING:
    from ..planning.inputs import Feed

# The rows of small shares stay with the caller, up to this much for all of them together.
_SMALL_BYTES = 16 << 20
_GZIP_LEVEL = 2  # zlib-ng's level 1 has fixed codes, and makes noise larger.
_TAKEN = ("", ".", "index", "masks", "small")


@fingerprinted("Write", derived="needs _level _overwrite")
class Write(Sink):
    """Stream rows to an HDF5 file, in the source's order, without holding them in memory.

    Workers write compressed parts to the folder ``<path>.parts``, and `path` presents them as one
    dataset for each field, beside ``trainId``, ``frame`` and ``pulseId``. Move the file and that
    folder together. `path` appears only once the output is complete.

    The result holds ``rows``, the number of rows written for each train that has any, and, once
    it is complete, the attribute ``path``.

    Parameters
    ----------
    path
        The file to make. All workers must see its folder.
    field
        The field to write, as the dataset ``data``. Or a list of fields, or a dict from dataset
        names to fields: the first decides the rows, and a train's single value is repeated.
    where
        A field that is true for the rows to write, or for the pixels if it has the rows' shape.
    compression
        ``"gzip"``, a gzip level from 1 to 9, or None.
    overwrite
        Whether to replace an existing file. It stays as it is until the new one is complete.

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

    wants = ("pulseId",)

    def __init__(
        self,
        path: PathLike,
        field: Name | list[Name] | Mapping[str, Name] = "data",
        *,
        where: Name | None = None,
        compression: str | int | None = "gzip",
        overwrite: bool = False,
    ) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.fields = _datasets(field)
        first, *others = self.fields.values()
        super().__init__(first, where=where)
        self.needs = tuple(others)
        self.compression = _GZIP_LEVEL if compression == "gzip" else compression
        level = self.compression
        if level is not None and not (type(level) is int and 1 <= level <= 9):
            raise ValueError(
                f"compression must be 'gzip', a level from 1 to 9 or None, not {compression!r}."
            )
        self._level: int | None = level
        self._overwrite = overwrite

    def __fingerprint__(self) -> dict[str, Any]:
        """All but `overwrite`, which may be needed only to go on."""
        names = {"path": self.path, "where": self.where, "compression": self.compression}
        return {**names, "fields": list(self.fields.items())}

    @contextlib.contextmanager
    def outlet(self, feed: Feed, shares: int, resumable: bool) -> Iterator[Outlet]:
        import h5py  # noqa: F401  Once, before the workers are forked.

        path, lead = Path(self.path), feed.lead.field
        fields = {}
        for number, (name, source) in enumerate(self.fields.items()):
            field = feed.others[source].field if number else lead
            _check_storable(source, field)
            fields[name] = source, field
        labels = ["trainId"]
        if lead.framed:
            labels += ["frame", "pulseId"] if "pulseId" in feed.others else ["frame"]
        if path.exists() and any(
            os.path.realpath(file) == os.path.realpath(path)
            for column in walk(feed.columns)
            for file in column.files()
        ):
            raise ValueError(f"tm.Write would replace {path}, which it reads. Choose another path.")
        check_writable(path)
        if path.exists() and not path.is_file():
            raise FileExistsError(f"{path} is no ordinary file. Choose another path.")
        parts = Parts(
            parts_folder(path),
            fields,
            feed.ids,
            tuple(name for name in labels if name not in fields),
            self._level,
            _SMALL_BYTES // max(shares, 16),
        )
        busy = FileExistsError(f"Another reducer or call is writing {path}. Choose another path.")
        with exclusive(path, busy), Output(path, parts, self._overwrite, resumable) as output:
            yield output


def _datasets(field: Any) -> dict[str, Name]:
    """The field of each dataset, by the dataset's name."""
    pairs: Sequence[tuple[Any, Any]] = [("data", field)]
    if isinstance(field, Mapping):
        pairs = list(field.items())
    elif isinstance(field, list):
        pairs = [(None, each) for each in field]
    if not pairs or not all(isinstance(source, str | tuple) for _, source in pairs):
        raise TypeError(
            "tm.Write takes a path, and then a field's name, or a list or dict of them."
        )
    datasets: dict[str, Name] = {}
    for name, source in pairs:
        if name is None:
            name = (source if isinstance(source, str) else ".".join(source)).replace("/", "_")
        if not isinstance(name, str) or name in _TAKEN or name in datasets or {*name} & {*"/\0"}:
            raise ValueError(
                f"{name!r} cannot be the name of a dataset, or is taken. Give it another with a "
                f"dict, such as {{'values': {source!r}}}."
            )
        datasets[name] = source
    return datasets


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
