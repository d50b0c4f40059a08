"""The result of a reduction."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .files import write
from .report import Report

if TYPE_CHECKING:
    import xarray


class Result(Mapping[Any, "xarray.Dataset"]):
    """An ``xarray.Dataset`` for each reducer, by name, and the `report` of the call.

    Examples
    --------
    >>> result = tm.reduce({"total": tm.Sum()}, np.arange(4))
    >>> list(result), int(result["total"]["sum"]), result.report.processed
    (['total'], 6, 4)
    """

    def __init__(self, datasets: Mapping[Any, xarray.Dataset], report: Report) -> None:
        self._datasets: dict[Any, xarray.Dataset] = dict(datasets)
        self.report = report

    @property
    def coverage(self) -> float:
        """The part of the work that is in this result."""
        return self.report.coverage

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an HDF5 file for `load`, with a group for each name that xarray and h5py open.

        The file appears whole or not at all. One that exists is replaced only with `overwrite`.

        Examples
        --------
        >>> import xarray
        >>> tm.reduce({"total": tm.Sum()}, np.arange(4)).save("r42.h5")
        >>> int(xarray.load_dataset("r42.h5", group="total", engine="h5netcdf")["sum"])
        6
        """
        write(self, self.report, path, overwrite)

    def __getitem__(self, name: Any) -> xarray.Dataset:
        return self._datasets[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._datasets)

    def __len__(self) -> int:
        return len(self._datasets)

    def __repr__(self) -> str:
        lines = [
            f"{name}: {', '.join(map(str, dataset.data_vars))} {dict(dataset.sizes)}"
            for name, dataset in self.items()
        ]
        return "\n".join([*lines, repr(self.report)])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
