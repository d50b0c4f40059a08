"""The cells of a CSV or TSV file, however a spreadsheet or an editor has saved it."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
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
_SPACED = re.compile(r"(?:# .*\n)+[-+.\deE]+ [^,;\t|]*")
_NUMBER = re.compile(r"[-+.,\d]*\d(?:[eE][-+]?\d+)?")


def tidy(name: object) -> str:
    """A column's name without outer spaces, and with an underscore for inner ones."""
    return "_".join(unicodedata.normalize("NFC", str(name)).split())


def loosely(name: object) -> str:
    """A name without what people vary in it: case, spaces, hyphens and underscores."""
    return re.sub(r"[-_#]", "", tidy(name)).casefold()


def read_cells(
    path: Path, id_name: str, sep: str | None, encoding: str | None
) -> tuple[list[str], pd.DataFrame, str]:
    """The header, a DataFrame of the text below it by spreadsheet row, and the separator."""
    text = read_text(path, MOST_BYTES, encoding)
    above = 0  # The rows above the header.
    if hint := re.match(r'"?sep=(.)"?[,;\t]*\n', text):  # Excel's.
        sep, text, above = sep or hint[1], text[hint.end() :], 1
    lines = text.split("\n")
    line, sep, header = _find_header(lines[:_TITLE_ROWS], id_name, sep, path)
    lines = [_without_hash(lines[line]), *lines[line + 1 :]]
    cells = _parse(lines, sep, above + line, path)
    id_column = [loosely(name) for name in header].index(loosely(id_name))
    if '"' in text:
        _check_quotes(cells, lines, sep, id_column, path)

    cells = cells.map(str.strip)
    names, cells = cells.iloc[0], cells.iloc[1:]
    filled = cells != ""
    is_comment = cells[0].str.startswith("#") & (filled.sum(axis=1) == 1)
    if sep == " ":
        is_comment = cells[0] == "#"
    unhashed = cells[0].map(_without_hash)
    repeats_header = (unhashed == names[0]) & (cells == names).iloc[:, 1:].all(axis=1)
    cells = cells[filled.any(axis=1) & ~is_comment & ~repeats_header]
    named = int((names != "").to_numpy().nonzero()[0][-1]) + 1
    beyond = (cells.iloc[:, named:] != "").any(axis=1)
    if beyond.any():
        raise DataError(
            f"{path}, row {beyond.idxmax()}: there are more cells than the {named} that the header "
            f"names. Name every column, and put quotes around a value that holds {sep!r}."
        )
    listed = names.tolist()[:named]
    return [_without_hash(listed[0]), *listed[1:]], cells.iloc[:, :named], sep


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


def _find_header(
    lines: list[str], id_name: str, sep: str | None, path: Path
) -> tuple[int, str, list[str]]:
    """The first line that names the ID column and fits the rows below it."""
    wanted = loosely(id_name)
    separators = sep or _SEPARATORS
    # np.savetxt separates by spaces, unless it is told otherwise.
    if sep is None and _SPACED.fullmatch("\n".join(lines)):
        separators = " "
    tables = {each: [_split(_without_hash(line), each) for line in lines] for each in separators}
    found = []
    for each, rows in tables.items():
        for line, cells in enumerate(rows):
            names = [loosely(cell) for cell in cells]
            if wanted in names and not _is_data(rows, line, names.index(wanted)):
                below = next((row for row in rows[line + 1 :] if any(row)), [])
                fits = _width(below) <= len(cells)
                found.append((_width(cells) < 2, not fits, line, -_width(cells), each))
    if not found:
        rows = list(itertools.chain.from_iterable(zip(*tables.values(), strict=True)))
        names = [cell for cell in max(rows, key=_width) if cell]
        if not names:
            raise DataError(f"{path} is empty.")
        raise DataError(
            f"{path} has no column {id_name!r} in its first {_TITLE_ROWS} rows. Pass id= for the "
            f"column of IDs, or sep= for an unusual separator. {near_matches(id_name, names)}"
        )
    _, _, line, _, sep = min(found)
    return line, sep, tables[sep][line]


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
