"""The result of a reduction."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..functors.errors import near_matches
from ..functors.runtime.public import suggests_options
from .files import write
from .report import Report
from .series import as_series

if TYPE_CHECKING:
    import pandas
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

    @suggests_options()
    def series(self, name: Any, variable: str | None = None) -> pandas.Series:
        """A result with one value for each frame, such as `Collect`'s, as a pandas Series.

        Its index has ``trainId`` and ``pulseId``, or ``pulseIndex`` where the frames have no
        distinct IDs. With one value for each train, it is ``trainId`` alone. The Series joins back
        to its source as it is, and a comparison of it is a mask for `Functor.frames`.

        Parameters
        ----------
        name
            The reducer's name in this result.
        variable
            One of its variables. By default it is ``value``, or the only one.

        Examples
        --------
        >>> frames = tm.trains(np.arange(4), train_ids=[10, 11], rows_per_train=2).frames([1])
        >>> tm.reduce({"x": tm.Collect()}, frames).series("x").to_dict()
        {(10, 1): 1, (11, 1): 3}
        """
        if name not in self:
            raise KeyError(f"There is no result {name!r}. {near_matches(name, self)}")
        return as_series(self[name], name, variable)

    @suggests_options()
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
