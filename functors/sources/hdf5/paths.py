"""The files that a path, a pattern or a list of these stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...errors import DataError

if TYPE_CHECKING:
    pass

Path = str | os.PathLike[str]


def matching_files(files: Path | Iterable[Path]) -> list[str]:
    paths: list[str] = []
    matched: set[str] = set()
    for entry in [files] if isinstance(files, str | bytes | os.PathLike) else files:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(
                f"tm.hdf5 takes paths, not a {type(entry).__name__}. Use tm.trains for a dataset "
                "that is open."
            )
        path = os.path.expanduser(os.fsdecode(entry))
        found = [path]
        if not os.path.exists(path) and re.search(r"[*?[]", path):
            found = sorted(glob.glob(path, recursive=True), key=natural_order)
            if not found:
                raise DataError(f"No file matches {path}.")
            matched.update(map(os.path.abspath, found))
        paths += map(os.path.abspath, found)
    if not paths:
        raise DataError("The list of files is empty.")
    return _each_file_once(paths, matched)


def _each_file_once(paths: list[str], matched: set[str]) -> list[str]:
    """Without further names of one file, such as a link ``latest.h5``, and repeated matches.

    A path that was typed twice stays.
    """
    names: dict[object, str] = {}
    for path in sorted(paths, key=os.path.islink):
        stat = os.stat(path) if os.path.exists(path) else None
        # Some network file systems give all files the inode 0.
        names.setdefault((stat.st_dev, stat.st_ino) if stat and stat.st_ino else path, path)
    wanted, once = set(names.values()), []
    for path in paths:
        if path in wanted:
            once.append(path)
            if path in matched:
                wanted.remove(path)
    return once


def natural_order(path: str) -> tuple[list[str | int], str]:
    pieces = enumerate(re.split(r"([0-9]+)", path))
    return [int(piece) if at % 2 else piece for at, piece in pieces], path
