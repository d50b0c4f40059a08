"""A result as one table for a spreadsheet: a row for each combination of labels."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..functors.files.commit import PathLike, commit
from ..functors.runtime.arrays import Array

if TYPE_CHECKING:
    import pandas
    import xarray

SEPARATORS = {".csv": ",", ".tsv": "\t"}
MOST_ROWS = 2**20 - 1  # With the header, all that a spreadsheet holds.

_FOR_COMBINING = re.compile(
    r"scatter(_\d+)?|(on|off|signal|dark)_(numerator|denominator)|slope|squares|residual"
    r"|g2_(std|jumps|pairs)"
)
_MAKERS = ("scan", "integrate", "xpcs", "Ratio", "MeanStd", "Covariance")
# A spreadsheet runs text that begins with one of these as a formula.
_FORMULA = re.compile(r"\s*[-+=@]")


def is_for_combining(dataset: xarray.Dataset, name: Hashable) -> bool:
    """Whether a variable is one of the sums that only `tm.combine` needs."""
    return dataset.attrs.get("reducer") in _MAKERS and bool(_FOR_COMBINING.fullmatch(str(name)))


def write_table(
    datasets: Mapping[Hashable, xarray.Dataset], path: PathLike, overwrite: bool
) -> None:
    """Write a CSV or TSV file, or refuse a result that is no table."""
    table = _as_table(datasets, path)
    table.columns = [_as_text(name) for name in table.columns]
    for name in table.columns:
        if table[name].dtype.kind == "O":
            table[name] = table[name].map(_as_text)
        elif table[name].dtype == np.float32:
            # Widening would show digits that the value does not have.
            table[name] = table[name].astype(str).astype(float)
    with commit(path, overwrite=overwrite) as file:
        # The byte order mark makes Excel read UTF-8, and the quotes mark what is text.
        separator = SEPARATORS[Path(path).suffix.lower()]
        table.to_csv(
            file, sep=separator, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC
        )


def _as_text(value: object) -> object:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _as_table(datasets: Mapping[Hashable, xarray.Dataset], path: PathLike) -> pandas.DataFrame:
    import pandas

    columns: dict[str, xarray.Variable] = {}
    for dataset in datasets.values():
        for key, variable in dataset.coords.variables.items():
            known = columns.get(str(key), variable)
            if known.dims != variable.dims or not _same(known.values, variable.values):
                raise _refusal(path, f"its datasets have different labels along {key!r}")
            columns[str(key)] = variable
    labels = set(columns)
    for name, dataset in datasets.items():
        for key, values in dataset.data_vars.items():
            if not is_for_combining(dataset, key):
                plain = len(datasets) == 1 and key not in labels
                columns[str(key) if plain else f"{name}_{key}"] = values.variable
    outputs = {name: column for name, column in columns.items() if name not in labels}
    sizes = dict(max(outputs.values(), key=lambda column: column.ndim).sizes)
    for name, column in outputs.items():
        if column.ndim and dict(column.sizes) != sizes:
            raise _refusal(path, f"{name!r} runs along {dict(column.sizes)}, and others {sizes}")
    unlabelled = [dim for dim in sizes if dim not in labels]
    if len(unlabelled) > 1:
        raise _refusal(path, f"it holds images, along {unlabelled}")
    if (rows := math.prod(sizes.values())) > MOST_ROWS:
        raise _refusal(path, f"it has {rows:,} rows, and a spreadsheet holds {MOST_ROWS:,}")

    for dataset in datasets.values():
        if "edges" in dataset.coords and "bin" in sizes:  # A histogram has one more than rows.
            edges = dataset["edges"].values
            columns["bin_from"] = dataset["bin"].variable.to_base_variable().copy(data=edges[:-1])
            columns["bin_to"] = columns["bin_from"].copy(data=edges[1:])
    cells = {}
    places = np.indices(tuple(sizes.values())).reshape(len(sizes), rows)
    for dim, place in zip(sizes, places, strict=True):
        if dim in unlabelled:
            cells[str(dim)] = place
    for name, column in columns.items():
        if set(column.dims) <= set(sizes):
            cells[name] = column.values[
                tuple(places[list(sizes).index(dim)] for dim in column.dims)
            ]
    first = [str(dim) for dim in sizes]
    return pandas.DataFrame(cells, range(rows))[
        [*first, *(name for name in cells if name not in first)]
    ]


def _same(first: Array, second: Array) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")


def _refusal(path: PathLike, cause: str) -> ValueError:
    return ValueError(
        f"{path} cannot hold this result, which is no table: {cause}. Save it as .h5."
    )
