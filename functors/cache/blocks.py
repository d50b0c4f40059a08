"""Where a cache keeps its blocks: in a folder of chunks, or in memory that forks share.

A block is a run of trains, and has one part for each field.
"""

from __future__ import annotations

import fcntl
import functools
import hashlib
import json
import mmap
import os
import pickle
import tempfile
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..chunks.chunk import NO_SUCCESSOR, ChunkName, chunk_id
from ..errors import DataError
from ..files.commit import commit
from ..files.npz import Npz, write_npz
from ..files.values import decode, encode
from ..fingerprint.opened import Opened
from ..runtime import lru
from ..runtime.arrays import Array
from ..runtime.clock import clock
from ..runtime.public import upgrade
from .manifest import Manifest, empty_blocks

MANIFEST = "cache.npz"
_VERSIONS = {"cache": 2, "cache-chunk": 1}
_SIZE_BYTES = 8
_ALIGNMENT = 64


class BlockColumn(NamedTuple):
    """One column of a block.

    Attributes
    ----------
    counts
        How many entries of `rows` each train has.
    rows
        One array, or a list with an object for each train.
    has_value
        Which trains have a value, though it may be of no rows.
    """

    counts: Array
    rows: Array | list[object]
    has_value: Array


class Shelf(Protocol):
    """A place for the blocks of one cache."""

    def complete(self) -> bool:
        """Whether every block is there."""

    def has(self, block: int) -> bool:
        """Whether a block is there."""

    def get(self, block: int, part: int, used: float) -> BlockColumn | None:
        """A part of a block, which must not be changed, or None if the block is not there.

        `used` is the fraction of it that the caller is about to take.
        """

    def put(self, block: int, parts: Sequence[BlockColumn | None]) -> None:
        """Keep a block. Others may put the same one at the same time."""

    def note(self, opened: Mapping[str, str]) -> None:
        """Keep the files that steps opened to compute a block, before the block itself."""

    def opened(self) -> Opened:
        """All the files that were noted."""


def caches_in(folder: Path, deep: bool = True) -> list[Path]:
    """The folder itself if it is a cache, and otherwise the caches directly within it."""
    if (folder / MANIFEST).is_file():
        return [folder]
    return sorted(path.parent for path in folder.glob(f"*/{MANIFEST}")) if deep else []


def save(path: Path, parts: Sequence[object], kind: str, compress: bool = True) -> None:
    arrays: dict[str, Array] = {}
    try:
        coded = [encode(part, arrays) for part in parts]
    except TypeError as error:
        raise TypeError(
            f"A value cannot be cached in {path.parent}, since {error}. Return arrays, numbers, "
            "text, or lists and dicts of them, or use .cache() without a path."
        ) from None
    write_npz(path, arrays, {"parts": coded}, kind=kind, version=_VERSIONS[kind], compress=compress)


def load(path: Path, part: int, kind: str) -> tuple[Any, int]:
    """One part of a file, and about how many bytes it takes."""
    sizes = [4096]

    def read(name: str) -> Array:
        array = file.read(name)
        sizes.append(array.nbytes + 128)
        return array

    with Npz(path, kind=kind, version=_VERSIONS[kind]) as file:
        try:
            coded = file.meta["parts"][part]
            value = decode(coded, read)
            if file.version < _VERSIONS[kind]:
                value = upgrade("caches").todays_manifest(value)
            return value, sum(sizes) + 64 * len(coded)
        except (LookupError, TypeError, RecursionError) as error:
            raise DataError(f"{path} is damaged ({error!r}). Delete it.") from error


def save_manifest(folder: Path, manifest: Manifest) -> None:
    save(folder / MANIFEST, [manifest], "cache")


def load_manifest(folder: Path) -> Manifest:
    manifest: Manifest = load(folder / MANIFEST, 0, "cache")[0]
    return manifest


def opened_for(folder: Path) -> Opened:
    """The files that steps opened to fill the cache in a folder."""
    notes = []
    for path in folder.glob("opened-*.json"):
        try:
            notes.append(dict(json.loads(path.read_bytes())))
        except (ValueError, TypeError) as error:
            raise DataError(f"{path} is damaged ({error!r}). Delete its folder.") from error
    return _united(notes)


def _united(notes: list[Opened]) -> Opened:
    united: Opened = {}
    for path, stamp in (pair for note in notes for pair in note.items()):
        if united.setdefault(path, stamp) != stamp:
            united[path] = "several versions"  # It changed while the cache was filled.
    return united


class BlockFolder:
    """One chain of chunks. Its names follow from the manifest, so all who fill it agree."""

    def __init__(self, folder: Path, manifest: Manifest, compress: bool = True) -> None:
        self.folder = folder
        self.key = manifest["key"]
        self.lengths = np.diff(manifest["bounds"])
        self.compress = compress
        in_manifest = all(column["rows"] is not None for column in manifest["columns"])
        self._needed = ~empty_blocks(manifest) & (not in_manifest)

    def _id(self, block: int) -> str:
        if block == len(self.lengths):
            return NO_SUCCESSOR
        return chunk_id(hashlib.sha256(f"{self.key} {block}".encode()).digest())

    def _name(self, block: int) -> str:
        length = int(self.lengths[block])
        return str(ChunkName(f"{block:012d}", self._id(block), self._id(block + 1), length))

    def absent(self) -> int:
        """The number of trains that are not there yet."""
        files = set(os.listdir(self.folder))
        lacking = [at for at in self._needed.nonzero()[0].tolist() if self._name(at) not in files]
        return int(self.lengths[lacking].sum())

    def complete(self) -> bool:
        return not self.absent()

    def has(self, block: int) -> bool:
        return (self.folder / self._name(block)).exists()

    def get(self, block: int, part: int, used: float) -> BlockColumn | None:
        read = functools.partial(self._load, block, part)
        try:
            return lru.fetch((self, (block, part)), read, used=used)
        except FileNotFoundError:
            return None

    def _load(self, block: int, part: int) -> tuple[BlockColumn, int]:
        start = time.perf_counter()
        values, nbytes = load(self.folder / self._name(block), part, "cache-chunk")
        clock.reading += time.perf_counter() - start
        return BlockColumn(*values), nbytes

    def put(self, block: int, parts: Sequence[BlockColumn | None]) -> None:
        plain = [part and tuple(part) for part in parts]
        save(self.folder / self._name(block), plain, "cache-chunk", self.compress)

    def note(self, opened: Mapping[str, str]) -> None:
        text = json.dumps(opened, sort_keys=True).encode()
        path = self.folder / f"opened-{hashlib.sha256(text).hexdigest()[:16]}.json"
        if opened and not path.exists():
            with commit(path, overwrite=True) as file:  # Another worker may write the same.
                file.write(text)

    def opened(self) -> Opened:
        return opened_for(self.folder)


class Memory:
    """A nameless file in memory, to which every forked worker appends.

    A table in shared memory says where each block starts. An entry is set only once its block is
    whole, so a worker may die at any moment. Arrays are read as views of the file.
    """

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self._table = np.frombuffer(mmap.mmap(-1, 8 * blocks + 8), np.int64)[:blocks]
        self._file, self._notes = self._nameless_file(), self._nameless_file()
        fcntl.fcntl(self._notes, fcntl.F_SETFL, os.O_APPEND)
        self._view = memoryview(b"")

    def _nameless_file(self) -> int:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("trainmap-cache")
        else:
            with tempfile.TemporaryFile(dir="/dev/shm") as file:
                descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def note(self, opened: Mapping[str, str]) -> None:
        if opened:
            os.write(self._notes, json.dumps(opened).encode() + b"\n")

    def opened(self) -> Opened:
        text = os.pread(self._notes, os.fstat(self._notes).st_size, 0)
        return _united([json.loads(line) for line in set(text.splitlines())])

    def __reduce__(self) -> tuple[type[Memory], tuple[int]]:
        return Memory, (self.blocks,)  # Another computer starts with an empty one.

    def complete(self) -> bool:
        return bool(self._table.all())

    def has(self, block: int) -> bool:
        return bool(self._table[block])

    def get(self, block: int, part: int, used: float) -> BlockColumn | None:
        if not self.has(block):
            return None
        read = functools.partial(self._load, block, part)
        return lru.fetch((self, (block, part)), read, used=used)

    def _load(self, block: int, part: int) -> tuple[BlockColumn, int]:
        end = int(self._table[block])
        view = self._view
        if len(view) < end:
            view = self._view = memoryview(mmap.mmap(self._file, 0, access=mmap.ACCESS_READ))
            lru.forget(self)  # Each old mapping holds a descriptor.
        # A block ends with an index of where each part's pieces are, and that index's size.
        index_end = end - _SIZE_BYTES
        index_start = index_end - int.from_bytes(view[index_end:end])
        places = pickle.loads(view[index_start:index_end])[part]
        text, *buffers = (view[start:stop] for start, stop in places)
        return pickle.loads(text, buffers=buffers), 4096 + 8 * len(text)

    def put(self, block: int, parts: Sequence[BlockColumn | None]) -> None:
        places = []
        for part in parts:
            buffers: list[pickle.PickleBuffer] = []
            text = pickle.dumps(part, 5, buffer_callback=buffers.append)
            places.append(self._append([memoryview(text), *(each.raw() for each in buffers)]))
        index = pickle.dumps(places)
        [(_, end)] = self._append([memoryview(index + len(index).to_bytes(_SIZE_BYTES))])
        self._table[block] = end

    def _append(self, pieces: list[memoryview]) -> list[tuple[int, int]]:
        """Add pieces to the file, and return where each starts and stops."""
        sizes = [len(piece) + -len(piece) % _ALIGNMENT for piece in pieces]
        # A description of its own, so the lock excludes threads too, and ends with its holder.
        with open(f"/proc/self/fd/{self._file}", "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                start = os.fstat(self._file).st_size
                file.truncate(start + sum(sizes))
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)
        places = []
        for piece, size in zip(pieces, sizes, strict=True):
            done = 0
            while done < len(piece):
                done += os.pwrite(self._file, piece[done:], start + done)
            places.append((start, start + len(piece)))
            start += size
        return places
