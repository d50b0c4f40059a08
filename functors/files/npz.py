"""Named arrays and JSON in one ``.npz`` file, written and read without pickle.

``np.load`` opens these files. The archive's comment is ``trainmap <kind> <version>``, and the
member ``meta.json`` holds the metadata, if there is any.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import os
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.lib import format as npy
from zlib_ng import zlib_ng

from ..errors import DataError
from ..runtime.arrays import Array, is_masked
from .commit import commit
from .paths import PathLike, refuse_special

MOST_BYTES = 16 << 30
MOST_META_BYTES = 64 << 20
_META = "meta.json"
_BLOCK = 1 << 20
_MOST_HEADER_BYTES = 1 << 16  # NumPy refuses a header long before that.
BEST_DEFLATE = 1032  # No deflate stream expands by more than this factor.
_DAMAGE: tuple[type[Exception], ...] = (  # type: ignore[assignment]
    *(zipfile.BadZipFile, zlib.error, zlib_ng.error, struct.error, tokenize.TokenError),
    *(EOFError, OSError, ValueError, TypeError, SyntaxError, OverflowError, RuntimeError),
)


class ArrayHeader(NamedTuple):
    """What a file says about one of its arrays. `start` counts from the start of the member."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    fortran: bool
    start: int


def write_npz(
    path: PathLike,
    arrays: Mapping[str, Array],
    meta: Mapping[str, Any] | None = None,
    *,
    kind: str,
    version: int = 1,
    compress: bool = True,
    overwrite: bool = True,
) -> None:
    """Commit arrays and metadata as version `version` of the format `kind`, which is one word.

    Checkpoints and caches renew their own files, so the caller makes sure that `path` is its own.
    """
    for name, array in arrays.items():
        if np.asarray(array).dtype.hasobject or is_masked(array):
            what = "a masked array" if is_masked(array) else "Python objects"
            raise TypeError(f"{name!r} holds {what}, which {path} cannot store without pickle.")
    text = json.dumps(meta).encode() if meta else b""
    if len(text) > MOST_META_BYTES:
        raise ValueError(f"The metadata of {path} is over the limit of {MOST_META_BYTES} bytes.")
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with (
        commit(path, overwrite=overwrite) as file,
        zipfile.ZipFile(file, "w", method, compresslevel=1) as archive,
    ):
        archive.comment = f"trainmap {kind} {version}".encode()
        if text:
            archive.writestr(_META, text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if compress:
                    _use(member, "_compressor", zlib_ng.compressobj(2, zlib.DEFLATED, -15))
                npy.write_array(member, np.asarray(array), allow_pickle=False)


class Npz:
    """An open file of the format `kind`, in any version up to `version`.

    Opening checks every declared size against the file's own and against `limit`, the most bytes
    that all arrays together may hold, before anything is allocated. Reading checks the CRC. Damage
    raises `DataError`, and an absent file `FileNotFoundError`. With `foreign`, a plain ``.npz``
    opens too, as version 0.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        kind: str,
        version: int = 1,
        limit: int = MOST_BYTES,
        foreign: bool = False,
    ) -> None:
        refuse_special(path)
        self.path = os.fspath(path)
        self.headers: dict[str, ArrayHeader] = {}
        self.meta: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            with self._checked():
                self._archive = stack.enter_context(zipfile.ZipFile(file))
                self.version = self._version(kind, version, foreign)
                self._check_sizes(os.fstat(file.fileno()).st_size, limit)
                for info in self._archive.infolist():
                    self._list(info)
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def read(self, name: str, out: Array | None = None) -> Array:
        """One array, read into `out` if that is given."""
        if name not in self.headers:
            raise DataError(f"{self.path} has no array {name!r}, only {list(self.headers)}.")
        shape, dtype, fortran, start = self.headers[name]
        if out is not None and (out.shape != shape or out.dtype != dtype):
            raise DataError(
                f"{self.path} has {name!r} as {dtype} {shape}, not {out.dtype} {out.shape}."
            )
        with self._checked(), self._archive.open(f"{name}.npy") as member:
            array = out
            if array is None or fortran or not array.flags.c_contiguous:
                array = np.empty(shape[::-1] if fortran else shape, dtype)
            _use(member, "_decompressor", zlib_ng.decompressobj(-15))
            member.read(start)
            raw = array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
            for at in range(0, len(raw), _BLOCK):
                part = raw[at : at + _BLOCK]
                block = member.read(len(part))
                if len(block) != len(part):
                    raise EOFError(f"{name!r} ends early")
                part[:] = np.frombuffer(block, np.uint8)
        array = array.T if fortran else array
        if out is not None and array is not out:
            out[...] = array
        return array if out is None else out

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except _DAMAGE as error:
            raise DataError(
                f"{self.path} is damaged or cut short ({error or type(error).__name__}). "
                "Restore it from a copy, or delete it."
            ) from error

    def _version(self, kind: str, newest: int, foreign: bool) -> int:
        match = re.fullmatch(rb"trainmap (\S+) (\d{1,9})", self._archive.comment)
        if match is None and foreign:
            return 0
        if match is None or match[1] != kind.encode():
            raise DataError(f"{self.path} is not a trainmap {kind} file.")
        if int(match[2]) > newest:
            raise DataError(
                f"{self.path} has version {int(match[2])} of the {kind} format, and this release "
                f"reads up to version {newest}. Upgrade trainmap."
            )
        return int(match[2])

    def _check_sizes(self, size: int, limit: int) -> None:
        members = self._archive.infolist()
        if sum(info.compress_size for info in members) > size:
            raise ValueError("it declares more bytes than it has")
        for info in members:
            if info.comment:  # A wrong length there swallows the members that follow.
                raise ValueError("its list of arrays is broken")
            factor = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: BEST_DEFLATE}
            if info.file_size > info.compress_size * factor.get(info.compress_type, 0):
                raise ValueError(f"{info.filename} cannot hold the {info.file_size} bytes declared")
        total = sum(info.file_size for info in members)
        if total > limit:
            raise DataError(f"{self.path} declares {total} bytes, over the limit of {limit}.")

    def _list(self, info: zipfile.ZipInfo) -> None:
        with self._archive.open(info) as member:
            if info.filename == _META:
                if info.file_size > MOST_META_BYTES:
                    raise ValueError(f"its metadata is over the limit of {MOST_META_BYTES} bytes")
                self.meta = dict(json.load(member))
                return
            if not info.filename.endswith(".npy"):
                raise ValueError(f"{info.filename!r} is no array")
            major, _ = npy.read_magic(member)
            if major > 2:
                raise ValueError(f"{info.filename} has field names beyond Latin-1")
            length = member.read(2 if major == 1 else 4)
            text = member.read(min(int.from_bytes(length, "little"), _MOST_HEADER_BYTES))
            shape, fortran, dtype = _parsed_header(major, length + text)
            start = member.tell()
        if dtype.hasobject:
            raise DataError(f"{self.path} holds pickled objects in {info.filename}: not loaded.")
        declared = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or declared != info.file_size - start:
            raise ValueError(
                f"{info.filename} declares shape {shape}, or {declared} bytes, but holds "
                f"{info.file_size - start}"
            )
        self.headers[info.filename.removesuffix(".npy")] = ArrayHeader(shape, dtype, fortran, start)


@functools.lru_cache(maxsize=256)
def _parsed_header(major: int, header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parsing takes longer than reading a small array, and a cache's files repeat their headers."""
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    return read(io.BytesIO(header))


def _use(member: IO[bytes], attribute: str, codec: object) -> None:
    """Swap zlib for the faster zlib-ng. zipfile has no public way, so without it zlib stays."""
    if getattr(member, attribute, None) is not None:
        setattr(member, attribute, codec)
