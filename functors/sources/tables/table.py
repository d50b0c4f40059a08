"""Tables with one row for each ID: logbooks, labels and splits."""

from __future__ import annotations

import collections
import dataclasses
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...columns.bundle import Bundle
from ...columns.column import Column
from ...columns.field import Name
from ...columns.ids import as_ids
from ...columns.recipe import recorded
from ...columns.stored import array_column
from ...errors import DataError, near_matches
from ...functor import Functor
from ...runtime.arrays import Array
from ...runtime.public import suggests_options
from ..by_run import mark_by_run, names_runs
from .text import id_among, loosely, read_sheet, tidy
from .values import ColumnReader, with_gaps

if TYPE_CHECKING:
    import pandas as pd


@suggests_options()
@recorded
def table(
    path: str | os.PathLike[str] | pd.DataFrame,
    id: str = "train",
    *,
    where: Mapping[str, object] | None = None,
    text: str | Sequence[str] = (),
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Functor:
    """A CSV or TSV file, or a DataFrame, as a source with a field for each column.

    The trains are sorted by ID. Field names are in lower case, with underscores for spaces.

    Parameters
    ----------
    path
        The file, or a ``pandas.DataFrame``.
    id
        The column of IDs, in any letter case; for a DataFrame also the name of its index.
        ``"train"`` also finds ``trainId`` or ``Train ID``. A logbook with ``id="run"`` joins other
        sources by their run. IDs are exact integers, or strings with letters or leading zeros.
    where
        Keep only the rows whose columns have these values. A list allows several.
    text
        Columns to keep as text although they look like numbers. The ID's may be one.
    sep, decimal, encoding
        The separator, decimal mark and encoding, where the file does not make them clear.

    Raises
    ------
    DataError
        For anything ambiguous, or a duplicate or rounded ID. It names the row and the cause.

    Examples
    --------
    >>> import pathlib
    >>> _ = pathlib.Path("log.csv").write_text("Train;Delay;Split\\n12;0,5;test\\n11;1,5;fit\\n")
    >>> [(train_id, float(data["delay"])) for index, train_id, data in tm.table("log.csv")]
    [(11, 1.5), (12, 0.5)]
    >>> tm.table("log.csv", where={"split": "test"}).train_ids
    array([12])
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    if sep is not None and (len(sep) != 1 or sep in '"\r\n' or not sep.isascii()):
        raise ValueError(f"sep must be one character, such as ';', not {sep!r}.")
    in_file = isinstance(path, str | os.PathLike)
    if isinstance(path, str | os.PathLike):
        place = os.fspath(path)
        sheet = read_sheet(Path(path), id, sep, encoding)
        header, cells, sep, units = sheet.header, sheet.cells, sheet.sep, sheet.units
    elif hasattr(path, "columns") and hasattr(path, "iloc"):
        place, cells = "The DataFrame", path
        has_ids = id_among(cells.columns, id) is not None
        cells = cells.reset_index(drop=has_ids or not any(cells.index.names))
        header, units = list(cells.columns), []
    else:
        raise TypeError(f"table() takes a file name or a DataFrame, not a {type(path).__name__}.")

    series, aliases = _named(header, cells, place)
    asked_id, id_column = id, id_among(header, id)
    if id_column is not None and loosely(header[id_column]) != loosely(id):
        id = str(header[id_column])
    id = _find(id, series, place)
    as_text = [text] if isinstance(text, str) else text
    kept = {id if name == asked_id else _find(name, series, place) for name in as_text}
    guides = [column for name, column in series.items() if name not in kept | {id}]
    reader = ColumnReader(place, guides if in_file else [], sep or ",", decimal)
    listed_ids = series.pop(id)
    if in_file:
        ids = reader.ids(listed_ids, id in kept)
        arrays = {
            name: column.to_numpy(object) if name in kept else reader.values(column)
            for name, column in series.items()
        }
    else:
        ids = _frame_ids(listed_ids, id in kept, reader)
        arrays = {name: _frame_values(column, name in kept) for name, column in series.items()}

    rows = _in_order(ids, cells.index, place)
    for name, wanted in (where or {}).items():
        name = _find(name, arrays, place)
        rows = rows[_matching(arrays[name], wanted, f"Column {name!r} of {place}")[rows]]
    # A list of IDs alone still selects trains in a join, for which it needs a field.
    columns: dict[Name, Column] = {
        name: array_column(array[rows]) for name, array in (arrays or {id: ids}).items()
    }
    for written, unit in zip(header, units, strict=False):
        if unit and (name := str(aliases.get(written))) in arrays:
            field = dataclasses.replace(columns[name].field, units=unit)
            columns[name] = array_column(arrays[name][rows], field=field)
    source = Functor._of(Bundle(ids[rows], columns, "dict", aliases=aliases), "table")
    if names_runs(id):
        mark_by_run(source)
    return source


def _named(
    header: Sequence[object], cells: pd.DataFrame, place: str
) -> tuple[dict[str, pd.Series], dict[Name, Name]]:
    """The columns by field name, and the names as written."""
    lower = collections.Counter(tidy(written).lower() for written in header)
    series: dict[str, pd.Series] = {}
    aliases: dict[Name, Name] = {}
    for at, written in enumerate(header):
        column, name = cells.iloc[:, at], tidy(written)
        if not name and (column == "").all():
            continue
        # "T" and "t" side by side are two quantities, and keep their case.
        name = (name.lower() if lower[name.lower()] == 1 else name) or f"column_{at + 1}"
        if name in series:
            raise DataError(f"{place} has two columns called {written!r}. Rename one.")
        series[name], aliases[str(written)] = column.rename(name), name
    return series, aliases


def _find(name: str, known: Mapping[str, object], place: str) -> str:
    found = [name] if name in known else [key for key in known if loosely(key) == loosely(name)]
    if len(found) > 1:
        raise DataError(f"In {place}, {name!r} may mean {found[0]!r} or {found[1]!r}. Say which.")
    if not found:
        raise DataError(f"{place} has no column {name!r}. {near_matches(name, known)}")
    return found[0]


def _in_order(ids: Array, numbers: pd.Index, place: str) -> Array:
    order = np.argsort(ids, kind="stable")
    twice = (ids[order[1:]] == ids[order[:-1]]).nonzero()[0]
    if len(twice):
        first, second = order[twice[0] : twice[0] + 2]
        raise DataError(
            f"{place}, row {numbers[second]}: duplicate ID {ids[first]}, which row "
            f"{numbers[first]} has too. Keep one row for each ID."
        )
    return order


def _matching(values: Array, wanted: object, what: str) -> Array:
    listed = values.tolist()
    known = dict.fromkeys(listed)
    if not isinstance(wanted, list | tuple | set | frozenset | range | np.ndarray):
        wanted = [wanted]
    choices = dict.fromkeys(map(_composed, wanted))
    for choice in choices:
        if listed and choice not in known:
            raise DataError(f"{what} has no value {choice!r}. {near_matches(choice, known)}")
    return np.array([value in choices for value in listed], bool)


def _composed(value: object) -> object:
    """Text with each accent in one character, as `read_text` gives it. Other values stay."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _frame_ids(column: pd.Series, as_text: bool, reader: ColumnReader) -> Array:
    """A DataFrame's IDs keep their kind: its strings are not read as numbers."""
    text = column.astype(object).map(str).astype(object)
    if column.isna().any():
        reader.refuse(text, column.isna(), "is no ID. Fill the cell, or remove the row.")
    if column.dtype.kind == "f":
        bits = np.finfo(column.to_numpy().dtype).nmant + 1
        wrong = (column % 1 != 0) | (column.abs() >= 2.0**bits)
        if wrong.any():
            cause = "is a float that is no exact integer. Read the column as integers or text."
            reader.refuse(text, wrong, cause)
    elif len(column) and column.astype(object).map(lambda v: isinstance(v, str)).any():
        return reader.ids(text.str.strip(), as_text=True)
    ids = as_ids(column.to_numpy(), f"The IDs in column {column.name!r}")
    return as_ids(ids.astype(str)) if as_text else ids


def _frame_values(column: pd.Series, as_text: bool) -> Array:
    there = column.notna().to_numpy()
    values: Array = column[there].to_numpy()
    if values.dtype.kind == "O" and len(values) and not as_text:
        values = column[there].astype(object).infer_objects().to_numpy()
        if all(isinstance(item, np.ndarray | list) for item in values):
            shapes = {np.shape(item) for item in values}
            values = np.stack(list(values)) if len(shapes) == 1 and there.all() else values
    if as_text or values.dtype.kind == "O":
        result = np.full(len(there), "", object)
        result[there] = [str(item) for item in values] if as_text else values
        for at, item in enumerate(result):
            result[at] = _composed(item)
        return result
    return with_gaps(values, there)
