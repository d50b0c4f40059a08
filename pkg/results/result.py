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
    from matplotlib.figure import Figure

_ROWS_SHOWN = 16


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

    @suggests_options()
    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        geometry: object = None,
        figure: Figure | None = None,
        overwrite: bool = False,
    ) -> Figure:
        """Draw each dataset as an image, a curve with its errors, a map or a histogram.

        It needs no display, and a notebook shows the figure that it returns. Where a variable has
        more axes than a panel can show, the title tells which were averaged or cut.

        Parameters
        ----------
        path
            A ``.png``, ``.pdf`` or ``.svg`` file to save the picture in.
        geometry
            What assembles whole frames: anything that `kernels.Azimuthal` takes, such as a
            ``.geom`` file. Without it, modules lie side by side.
        figure
            An empty matplotlib figure to draw on, such as ``plt.figure()`` for ``plt.show()``.
        overwrite
            Whether to replace a file that exists.

        Examples
        --------
        >>> result = tm.reduce({"image": tm.MeanStd()}, np.ones((5, 8, 8)))
        >>> [axes.get_title("left") for axes in result.plot("r42.png").axes]
        ['image/mean', 'image/std']
        """
        from ..plotting import drawing, figures

        with figures.new_figure() as own:
            if figure is None:
                figure = own
            elif figure.get_layout_engine() is None:
                figure.set_layout_engine("constrained")
            drawing.Drawing.of(self, geometry)(self, figure)
            if path is not None:
                figures.save(figure, path, overwrite)
        return figure

    def __getitem__(self, name: Any) -> xarray.Dataset:
        if name not in self._datasets:
            raise KeyError(f"There is no result {name!r}. {near_matches(name, self)}")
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
        rows = [("dataset", "variable", "dimensions", "type", "units")]
        for name, dataset in self.items():
            for key, array in dataset.items():
                sizes = ", ".join(f"{dim}: {size:,}" for dim, size in array.sizes.items())
                rows.append((name, str(key), sizes, str(array.dtype), array.attrs.get("units", "")))
        if len(rows) > _ROWS_SHOWN + 1:
            rows[_ROWS_SHOWN:] = [(f"and {len(rows) - _ROWS_SHOWN} more", "", "", "", "")]
        lines = []
        for number, row in enumerate(rows):
            tag = "td" if number else "th"
            cells = (f'<{tag} style="text-align: left">{_as_html(cell)}</{tag}>' for cell in row)
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return f"<table>{''.join(lines)}</table>{self.report._repr_html_()}"


def _as_html(value: object) -> str:
    """Within ``code``, a notebook does not take text between dollar signs for a formula."""
    return f"<code>{html.escape(str(value))}</code>"
