"""Refusing a path at once, where opening it would wait for ever or never come to an end."""

from __future__ import annotations

import os
import stat

from ..errors import DataError

PathLike = str | os.PathLike[str]

_SPECIAL = {
    stat.S_IFIFO: "a pipe",
    stat.S_IFCHR: "a device",
    stat.S_IFBLK: "a device",
    stat.S_IFSOCK: "a socket",
}


def refuse_special(path: PathLike) -> None:
    """Raise `DataError` if the path, or what it links to, is a pipe, a device or a socket.

    Files and folders pass. So does a path that cannot be looked up, since its user says why.
    """
    try:
        kind = stat.S_IFMT(os.stat(path).st_mode)
    except (OSError, ValueError):
        return
    if kind in _SPECIAL:
        raise DataError(
            f"{os.fsdecode(path)} is {_SPECIAL[kind]}, which trainmap neither reads nor writes. "
            "Give the path of an ordinary file."
        )
