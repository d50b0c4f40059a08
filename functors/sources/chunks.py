"""A folder of chunks as a source."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..cache.blocks import caches_in
from ..cache.cache import open_cache
from ..chunks.chunk import NO_SUCCESSOR, ChunkName, open_chunk
from ..columns.bundle import Bundle
from ..columns.column import Column
from ..columns.field import Field, Name, as_index
from ..columns.ids import MOST_TRAINS
from ..columns.recipe import recorded
from ..columns.stored import Store, Stored
from ..errors import DataError
from ..files.commit import PathLike
from ..files.npz import BEST_DEFLATE, Npz
from ..files.paths import refuse_special
from ..functor import Functor
from ..runtime import lru
from ..runtime.arrays import Array, starts
from ..runtime.public import suggests_options, users_stacklevel
from ..runtime.slabs import Box

_TRUSTED_RECORDS = 1 << 16  # A chunk that claims no more is opened only when it is read.


@suggests_options()
@recorded
def chunks(folder: PathLike, *, on_error: str = "raise") -> Functor:
    """A folder of chunks as a source, with a train for each record and a field for each key.

    The chains come in the order in which they were begun. IDs count the records from 0, and leave
    out one number between two chains, so that no window joins them. The folder of a complete
    `Functor.cache` opens too, and gives the cached source.

    Parameters
    ----------
    on_error
        ``"raise"`` gives a `DataError` when a damaged chunk is read. ``"skip"`` checks all chunks
        now and warns of each damaged one, whose records are then reported as missing.

    Examples
    --------
    >>> with tm.ChunkWriter("steps", capacity=4) as writer:
    ...     for step in range(10):
    ...         writer.append({"reward": 0.5 * step})
    >>> float(tm.reduce({"all": tm.Sum("reward")}, tm.chunks("steps"))["all"]["sum"])
    22.5
    """
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    path = Path(folder).absolute()
    refuse_special(path)
    files = os.listdir(path)
    found = _newest(files)
    if caches := caches_in(path, deep=not found):
        if on_error == "skip":
            raise ValueError(f"{path} is a cache, which is opened whole or not at all.")
        bundle, manifest = open_cache(caches)
        cached = Functor._of(bundle, f"{manifest['label']}.cache()")
        cached._present, cached._drops = manifest["present"], manifest["drops"]
        return cached
    if not found and (other := [file for file in files if file.endswith(".npz")]):
        raise DataError(
            f"{path / other[0]} is not named time-id-successor-length.npz, as chunks are."
        )
    chains = _chains(found)
    names = [name for chain in chains for name in chain]
    lengths = _lengths(path, names, on_error)
    fields, whole = _check_all(path, names) if on_error == "skip" else _check_first(path, names)
    chain = np.arange(len(chains)).repeat([len(each) for each in chains]).repeat(lengths)
    rows = np.arange(len(chain))
    counts = whole.repeat(lengths).astype(np.int64)
    columns: dict[Name, Column] = {
        key: Stored(ChunkStore(path, names, lengths, key, fields), field, rows, counts)
        for key, field in fields.items()
    }
    return Functor._of(Bundle(rows + chain, columns, "dict", fields_unknown=not columns), "chunks")


def _newest(files: Iterable[str]) -> dict[str, ChunkName]:
    """The fullest save of each chunk. A writer that was killed may have left an earlier one."""
    names = filter(None, map(ChunkName.parse, files))
    ordered = sorted(names, key=lambda name: (name.length, name.successor != NO_SUCCESSOR, name))
    return {name.id: name for name in ordered if name.length}


def _chains(found: dict[str, ChunkName]) -> list[list[ChunkName]]:
    left = dict(found)
    successors = {name.successor for name in found.values()}
    chains = []
    for head in sorted(found.values(), key=lambda name: (name.id in successors, name)):
        chain, following = [], head.id
        while name := left.pop(following, None):
            chain.append(name)
            following = name.successor
        if chain:
            chains.append(chain)
    return chains


def _lengths(folder: Path, names: list[ChunkName], on_error: str) -> Array:
    """The lengths in the names. One that its file does not bear out must not size any array."""
    lengths = [name.length for name in names]
    for at, name in enumerate(names):
        if name.length <= _TRUSTED_RECORDS:
            continue
        try:
            _check_length(folder, name)
        except DataError:
            if on_error == "raise":
                raise
            lengths[at] = 1
    if sum(lengths) > MOST_TRAINS:
        raise DataError(
            f"{folder} has {sum(lengths):,} records, over the limit of {MOST_TRAINS:,}."
        )
    return np.array(lengths, np.int64)


def _check_length(folder: Path, name: ChunkName) -> None:
    path = folder / str(name)
    if name.length > path.stat().st_size * BEST_DEFLATE:
        raise DataError(f"{path} is damaged: it is too small for {name.length} records.")
    _open(folder, name).close()


def _open(folder: Path, name: ChunkName) -> Npz:
    """The chunk's file, or the longer one that a writer has put in its place since."""
    for _ in range(100):
        try:
            return open_chunk(folder / str(name), name.length)
        except FileNotFoundError:
            later = _newest(file for file in os.listdir(folder) if name.id in file).get(name.id)
            if later is None or later.length < name.length or later == name:
                break
            name = later
    raise DataError(f"The chunk {folder / str(name)} is gone. Open the folder again.")


def _fields(file: Npz) -> dict[str, Field]:
    # Text becomes objects, since its width varies from chunk to chunk.
    return {
        key: Field(
            header.shape[1:], np.dtype(object) if header.dtype.kind in "US" else header.dtype
        )
        for key, header in file.headers.items()
    }


def _compare(path: object, own: dict[str, Field], fields: dict[str, Field]) -> None:
    has, needs = (
        {key: f"{field.dtype} {field.shape}" for key, field in each.items()}
        for each in (own, fields)
    )
    if has != needs:
        raise DataError(
            f"{path} holds {has}, but the folder's first chunk holds {needs}. Keep different "
            "kinds of record in different folders."
        )


def _check_first(folder: Path, names: list[ChunkName]) -> tuple[dict[str, Field], Array]:
    if not names:
        return {}, np.ones(0, bool)
    with _open(folder, names[0]) as file:
        return _fields(file), np.ones(len(names), bool)


def _check_all(folder: Path, names: list[ChunkName]) -> tuple[dict[str, Field], Array]:
    """The fields of the first whole chunk, and which chunks are whole."""

    def check(name: ChunkName) -> dict[str, Field] | str:
        try:
            with _open(folder, name) as file:
                for key in file.headers:
                    file.read(key)
                return _fields(file)
        except DataError as error:
            return str(error)

    with concurrent.futures.ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = list(pool.map(check, names))
    fields = next((result for result in results if not isinstance(result, str)), {})
    for name, result in zip(names, results, strict=True):
        if isinstance(result, str):
            warnings.warn(
                f"Skipping {name.length} records: {result}", stacklevel=users_stacklevel()
            )
        else:
            _compare(folder / str(name), result, fields)
    return fields, np.array([not isinstance(result, str) for result in results], bool)


class ChunkStore(Store):
    """One key of all the chunks, end to end."""

    multi_row_chunks = True

    def __init__(
        self,
        folder: Path,
        names: list[ChunkName],
        lengths: Array,
        key: str,
        fields: dict[str, Field],
    ) -> None:
        self.folder = folder
        self.key = key
        self.first = starts(lengths)
        self.chunk_rows = int(lengths.max())
        self._names = names
        self._fields = fields

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return (self.chunk_rows, *self._fields[self.key].shape)

    def files(self) -> tuple[str, ...]:
        return tuple(os.path.join(self.folder, str(name)) for name in self._names)

    def read(self, rows: Array, box: Box, out: Array) -> None:
        field = self._fields[self.key]
        row_fraction = math.prod(map(len, box)) / max(field.size, 1)
        for number, entries in lru.by_chunk(self.first, rows):
            length = self._names[number].length
            array = lru.fetch(
                (self, number),
                functools.partial(self._load, number),
                nbytes=length * field.nbytes,
                used=row_fraction * len(entries) / length,
            )
            out[entries] = array[(slice(None), *as_index(box))][rows[entries] - self.first[number]]
            del array  # So that its memory is free before the next is decoded.

    def _load(self, number: int) -> tuple[Array, int]:
        with _open(self.folder, self._names[number]) as file:
            _compare(file.path, _fields(file), self._fields)
            array = file.read(self.key)
        return array, array.nbytes
