"""The cells of a CSV or TSV file, however a spreadsheet or an editor has saved it."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import DataError, near_matches
from ...files.text import read_text

if TYPE_CHECKING:
    import pandas as pd

MOST_BYTES = 256 << 20
MOST_CELLS = 50_000_000
_TITLE_ROWS = 100
_SEPARATORS = ",;\t|"
_WIDE_GAP = re.compile(r"\s{2,}|\t")
_BARE_ID = re.compile(r"(\d+(?:\.\d+(?:[eE]\+?\d+)?)?)[,;\s]*")
_ID_SUFFIXES = ("id", "ids", "number", "no", "no.", "nr", "nr.", "num")
_NUMBER = re.compile(r"[-+.,\d]*\d(?:[eE][-+]?\d+)?")

_Header = tuple[int, str, int]  # Its line, the separator, and the place of the ID column.


def tidy(name: object) -> str:
    """A column's name without outer spaces, and with an underscore for inner ones."""
    return "_".join(unicodedata.normalize("NFC", str(name)).split())


def loosely(name: object) -> str:
    """A name without what people vary in it: case, spaces, hyphens and underscores."""
    return re.sub(r"[-_#]", "", tidy(name)).casefold()


def id_among(names: Iterable[object], id_name: str) -> int | None:
    """The place of the ID column. For "train" that may be "Train ID", and likewise for "run"."""
    listed, wanted = [loosely(name) for name in names], loosely(id_name)
    suffixes = _ID_SUFFIXES if wanted in ("train", "run") else ()
    spellings = [wanted, *(wanted + suffix for suffix in suffixes)]
    return next((listed.index(each) for each in spellings if each in listed), None)


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The text of a table. The index of its `cells` counts rows as a spreadsheet does."""

    header: list[str]
    units: list[str]
    cells: pd.DataFrame
    sep: str


def read_sheet(path: Path, id_name: str, sep: str | None, encoding: str | None) -> Sheet:
    """The header of a file, and the rows of data below it."""
    text = read_text(path, MOST_BYTES, encoding)
    above = 0  # The rows above `lines`.
    if hint := re.match(r'"?sep=(.)"?[,;\t]*\n', text):  # Excel's.
        sep, text, above = sep or hint[1], text[hint.end() :], 1
    lines = text.split("\n")
    if _is_list_of_ids(lines):
        lines = [id_name, *(line.strip(",; \t") if _has_cells(line) else "" for line in lines)]
        above -= 1
    found = _find_header(lines[:_TITLE_ROWS], id_name, sep or _SEPARATORS)
    if found is None and sep is None:
        lines, found = _in_columns_of_spaces(lines, id_name, path)
    if found is None:
        raise _no_header(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS], id_name, sep, path)
    line, sep, id_column = found
    lines = [_without_hash(lines[line]), *lines[line + 1 :]]
    cells = _parse(lines, sep, above + line, path)
    if '"' in text:
        _check_quotes(cells, lines, sep, id_column, path)

    cells = cells.map(str.strip)
    names, cells = cells.iloc[0], cells.iloc[1:]
    unhashed = cells[0].map(_without_hash)
    repeats_header = (unhashed == names[0]) & (cells == names).iloc[:, 1:].all(axis=1)
    is_ruler = cells.map(lambda cell: not cell.strip("-=:")).all(axis=1)  # Or it is blank.
    cells = cells[~repeats_header & ~is_ruler]
    cells = cells[~_are_comments(cells, id_column)]
    named = int((names != "").to_numpy().nonzero()[0][-1]) + 1
    beyond = (cells.iloc[:, named:] != "").any(axis=1)
    if beyond.any():
        raise DataError(
            f"{path}, row {beyond.idxmax()}: there are more cells than the {named} that the header "
            f"names. Name every column, and put quotes around a value that holds {sep!r}."
        )
    listed = names.tolist()[:named]
    cells, units = cells.iloc[:, :named], [""] * named
    if _begins_with_units(cells, id_column):
        cells, units = cells.iloc[1:], [unit.strip("[]()- ") for unit in cells.iloc[0]]
    return Sheet([_without_hash(listed[0]), *listed[1:]], units, cells, sep)


def _has_cells(line: str) -> bool:
    """Whether a line is neither blank nor a comment."""
    return line.strip(",; \t")[:1] not in ("", "#")


def _is_list_of_ids(lines: list[str]) -> bool:
    """Whether there is one number on each line, and no header."""
    rows = (line.strip() for line in lines if _has_cells(line))
    return any(map(_has_cells, lines)) and all(map(_BARE_ID.fullmatch, rows))


def _in_columns_of_spaces(
    lines: list[str], id_name: str, path: Path
) -> tuple[list[str], _Header | None]:
    """The lines and the header of a table that is aligned by hand, or written by ``np.savetxt``.

    Wide gaps are tried first, since names and labels may hold single spaces. An empty cell cannot
    be seen here, and would shift those after it, so every row must be full.
    """
    problem = None
    for sep in "\t ":
        gap = _WIDE_GAP if sep == "\t" else re.compile(r"\s+")
        split = [gap.sub(sep, _without_hash(line.strip())) for line in lines]
        if (found := _find_header(split[:_TITLE_ROWS], id_name, sep)) is None:
            continue
        first, width = found[0], len(_split(split[found[0]], sep))
        for at in range(first + 1, len(lines)):
            if not _has_cells(lines[at]):
                split[at] = ""
        rows = [at for at in range(first + 1, len(lines)) if split[at]]
        uneven = [at for at in rows if len(_split(split[at], sep)) != width]
        if not uneven:
            return split, found
        if len(uneven) < len(rows):  # Otherwise that header was just a sentence with the ID's name.
            problem = problem or f"row {uneven[0] + 1}: it does not have {width} cells"
    if problem:
        raise DataError(
            f"{path}, {problem}. In columns of spaces, write - in an empty cell, and put quotes "
            "around text with spaces."
        )
    return lines, None


def _is_number(cells: pd.Series) -> pd.Series:
    return cells.str.replace("−", "-").str.fullmatch(_NUMBER)


def _are_comments(cells: pd.DataFrame, id_column: int) -> pd.Series:
    """Which rows are comments. A first cell such as "#3" or "#N/A" may also belong to data."""
    hashed = cells[0].str.startswith("#")
    if not hashed.any():
        return hashed
    has_id = _is_number(cells[id_column])
    alone = (cells != "").sum(axis=1) == 1
    spaced = cells[0].str.match(r"#+(?:\s|$)")
    is_error = cells[0].str.fullmatch(r"#(?:N/A|NV|[A-Z/0]+[!?])")
    among_numbers = (~hashed).any() and has_id[~hashed].all()
    return hashed & (alone | (~has_id & (spaced | (among_numbers & ~is_error))))


def _begins_with_units(cells: pd.DataFrame, id_column: int) -> bool:
    """Whether the first row has no ID and no number, but a word above a column of numbers."""
    if len(cells) < 2:
        return False
    first = cells.iloc[0]
    words = [at for at, cell in enumerate(first) if cell.strip("[]()- ") and at != id_column]
    if _is_number(first).any():
        return False
    if first[id_column].strip("[]()- ") and not _is_number(cells[id_column].iloc[1:]).all():
        return False
    return any(
        first[at].startswith(("[", "(")) or _is_number(cells[at].iloc[1:]).any() for at in words
    )


def _without_hash(line: str) -> str:
    """A header without the mark that ``np.savetxt`` puts before it."""
    return re.sub(r"^# +(?=[^\s,;|])", "", line)


def _parse(lines: list[str], sep: str, above: int, path: Path) -> pd.DataFrame:
    """All cells as text. The index counts rows as a spreadsheet does."""
    import pandas as pd

    width = max(line.count(sep) + 1 for line in lines)
    if width * len(lines) > MOST_CELLS:
        raise DataError(
            f"{path} has {len(lines)} rows of up to {width} cells, over the limit of {MOST_CELLS} "
            "cells. Read it with pandas and pass the DataFrame."
        )
    try:
        cells = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=sep,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        if start := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            row = int(start[1]) + above + 1
            raise DataError(f"{path}, row {row}: a quote is opened and never closed.") from None
        raise DataError(f"{path} cannot be read from row {above + 1} on: {error}") from None
    cells.index += above + 1
    return cells


def _check_quotes(
    cells: pd.DataFrame, lines: list[str], sep: str, id_column: int, path: Path
) -> None:
    """Refuse stray quotes, such as ditto marks, which make one cell of all that lies between two.

    A cell may hold several lines, as long as none of them would pass for a row of its own.
    """
    ids = [text.strip() for text in cells[id_column].iloc[1:] if text.strip()]
    numeric_ids = 2 * sum(bool(_NUMBER.fullmatch(text)) for text in ids) >= len(ids)
    columns = max(at for at, name in enumerate(cells.iloc[0]) if name.strip()) + 1

    def passes_for_row(line: str) -> bool:
        parts = [part.strip(' "') for part in line.split(sep)]
        if len(parts) <= id_column or len(parts) < min(columns, 2):
            return False
        if numeric_ids:
            return bool(_NUMBER.fullmatch(parts[id_column]))
        return bool(parts[id_column]) and len(parts) >= columns

    first_line = 0
    for row, record in zip(cells.index, cells.to_numpy().tolist(), strict=True):
        own = lines[first_line : first_line + 1 + "".join(record).count("\n")]
        first_line += len(own)
        id_line = "".join(record[:id_column]).count("\n")
        swallows_row = any(passes_for_row(line) for at, line in enumerate(own) if at != id_line)
        swallows_cell = sep in record and own[0].count(sep) + 1 == columns
        if swallows_row or swallows_cell:
            raise DataError(
                f"{path}, row {row}: a quote is opened, and takes in the next "
                f"{'rows' if swallows_row else 'cell'}. Remove it, or write out what a ditto mark "
                "stands for."
            )


def _find_header(lines: list[str], id_name: str, separators: str) -> _Header | None:
    """The first line that names the ID column and fits the rows below it."""
    found = []
    for sep in separators:
        rows = [_split(_without_hash(line), sep) for line in lines]
        for line, cells in enumerate(rows):
            column = id_among(cells, id_name)
            if column is not None and not _is_data(rows, line, column):
                below = next((row for row in rows[line + 1 :] if any(row)), [])
                fits = _width(below) <= len(cells)
                found.append((_width(cells) < 2, not fits, line, -_width(cells), sep, column))
    if not found:
        return None
    _, _, line, _, sep, column = min(found)
    return line, sep, column


def _no_header(lines: list[str], id_name: str, sep: str | None, path: Path) -> DataError:
    rows = [_split(_without_hash(line), each) for line in lines for each in sep or _SEPARATORS]
    names = [cell for cell in max(rows, key=_width) if cell]
    if not names:
        return DataError(f"{path} is empty.")
    return DataError(
        f"{path} has no column {id_name!r} in its first {_TITLE_ROWS} rows. Pass id= for the "
        f"column of IDs, or sep= for an unusual separator. {near_matches(id_name, names)}"
    )


def _is_data(rows: list[list[str]], line: int, column: int) -> bool:
    """Whether the ID's name is a value here, as "train" is in a column of splits."""
    cells = rows[line]
    if line == 0 or _width(rows[line - 1]) < max(_width(cells), 2):
        return False
    again = any(row != cells and row[column : column + 1] == [cells[column]] for row in rows)
    return again or any(re.fullmatch(r"[-+.,\d]*\d", cell) for cell in cells)


def _split(line: str, sep: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=sep, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _width(cells: list[str]) -> int:
    return sum(map(bool, cells))
