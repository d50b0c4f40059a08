"""Opening a saved result."""

from __future__ import annotations

from ..functors.files.commit import PathLike
from .files import read
from .result import Result


def load(path: PathLike) -> Result:
    """Read a file from `Result.save` into memory.

    Parameters
    ----------
    path
        The file. Those of all earlier releases open too.

    Examples
    --------
    >>> tm.reduce({"total": tm.Sum()}, np.arange(4)).save("total.h5")
    >>> int(tm.load("total.h5")["total"]["sum"])
    6
    """
    return Result(*read(path))
