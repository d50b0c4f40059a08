"""The texts and digests that stand for plain values, arrays and files in a fingerprint."""

from __future__ import annotations

import enum
import hashlib
import os
from collections.abc import Iterable
from types import CodeType

import numpy as np

from ..runtime.arrays import Array
from ..runtime.bytecode import essence

ABSENT = "absent"
DIGEST = "#"  # A digest begins with it.
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
_BRACKETS: dict[type, str] = {tuple: "({})", list: "[{}]", frozenset: "{{{}}}"}
_MOST_NESTED = 50
_MOST_DECIMAL_BITS = 256  # Python refuses to write very large integers as decimals.
_BYTES_AT_ONCE = 1 << 22


class Text(str):
    """A text that stands in a fingerprint as it is."""


def hashed(text: str) -> str:
    return DIGEST + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def plain(value: object, depth: int = 0) -> str | None:
    """The text of a value that is made of scalars alone, and otherwise None."""
    kind = type(value)
    if kind is Text:
        return str(value)
    if type(value) is int and value.bit_length() > _MOST_DECIMAL_BITS:
        return hex(value)
    if kind in _SCALARS:
        return repr(value)
    if isinstance(value, np.dtype):  # Its repr tells "<f4" from the equal "=f4".
        return str(value) if value.kind in "VT" else str(value.str)
    if isinstance(value, np.number | np.bool_ | np.str_ | os.PathLike | enum.Enum):
        return repr(value)
    if isinstance(value, slice):
        return plain(("slice", value.start, value.stop, value.step), depth)
    if kind not in _BRACKETS or not isinstance(value, tuple | list | frozenset):
        return None
    if depth >= _MOST_NESTED or (kind is list and depth > 0):  # A list may hold itself.
        return None
    texts = []
    for item in value:
        if (text := plain(item, depth + 1)) is None:
            return None
        texts.append(text)
    if kind is frozenset:
        texts.sort()
    return _BRACKETS[kind].format(", ".join(texts))


def code_digest(code: CodeType) -> Text:
    return Text(hashed(str(plain(essence(code)))))


def array_digest(arrays: Iterable[Array]) -> str:
    """A digest of the values in C order, in flat memory however the arrays are laid out."""
    hasher = hashlib.sha256()
    for array in arrays:
        todo = [np.atleast_1d(array)] if array.nbytes else []
        while todo:
            part = todo.pop()
            if part.flags.c_contiguous or part.nbytes <= _BYTES_AT_ONCE or part.size == 1:
                hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            elif len(part) == 1:
                todo.append(part[0])
            else:
                todo += [part[len(part) // 2 :], part[: len(part) // 2]]
    return hasher.hexdigest()


def stamp(path: str) -> str:
    """The size and time of a file, or a digest of those of all the files in a folder."""
    try:
        status = os.stat(path)
    except OSError:
        return ABSENT
    if not os.path.isdir(path):
        when = np.datetime64(status.st_mtime_ns, "ns")
        return f"{status.st_size} bytes, modified {when}"
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return hashed(repr([(file, stamp(file)) for file in sorted(files)]))
