"""The cells of a CSV or TSV file, however a spreadsheet or an editor has saved it."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import re
import unicodedata
from pathlib import Path
from typing import Any

from ...errors import DataError, near_matches
from ...files.paths import refuse_special

MOST_BYTES = 256 << 20
MOST_CELLS = 50_000_000
_TITLE_ROWS = 100
_SEPARATORS = ",;\t|"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"\x89HDF": "an HDF5 file",
}


def tidy(name: object) -> str:
    """A column's name without outer spaces, and with an underscore for inner ones."""
    return "_".join(unicodedata.normalize("NFC", str(name)).split())


def loosely(name: object) -> str:
    """A name without what people vary in it: case, spaces, hyphens and underscores."""
    return re.sub(r"[-_#]", "", tidy(name)).casefold()


def read_cells(
    path: Path, id_name: str, sep: str | None, encoding: str | None
) -> tuple[list[str], Any, str]:
    """The header, a DataFrame of the text below it by spreadsheet row, and the separator."""
    import pandas as pd

    text = _decode(path, encoding)
    skipped = 0
    if hint := re.match(r'"?sep=(.)"?[,;\t]*\n', text):  # Excel's.
        sep, text, skipped = sep or hint[1], text[hint.end() :], 1
    lines = text.split("\n")
    line, sep, header = _find_header(lines[:_TITLE_ROWS], id_name, sep, path)
    skipped += line
    width = max(len(header), *(each.count(sep) + 1 for each in lines[line:]))
    if width * len(lines) > MOST_CELLS:
        raise DataError(
            f"{path} has {len(lines)} rows of up to {width} cells, over the limit of {MOST_CELLS} "
            "cells. Read it with pandas and pass the DataFrame."
        )
    try:
        cells = pd.read_csv(
            io.StringIO("\n".join(lines[line:])),
            sep=sep,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        if start := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            row = int(start[1]) + skipped + 1
            raise DataError(f"{path}, row {row}: a quote is opened and never closed.") from None
        raise DataError(f"{path} cannot be read from row {skipped + 1} on: {error}") from None
    cells.index += skipped + 1
    cells = cells.map(str.strip)
    header, cells = cells.iloc[0], cells.iloc[1:]
    filled = cells != ""
    comment = cells[0].str.startswith("#") & (filled.sum(axis=1) == 1)
    cells = cells[filled.any(axis=1) & ~comment & (cells != header).any(axis=1)]
    named = int((header != "").to_numpy().nonzero()[0][-1]) + 1
    beyond = (cells.iloc[:, named:] != "").any(axis=1)
    if beyond.any():
        raise DataError(
            f"{path}, row {beyond.idxmax()}: there are more cells than the {named} that the header "
            f"names. Name every column, and put quotes around a value that holds {sep!r}."
        )
    names = header.tolist()[:named]
    names[0] = re.sub(r"^#\s+", "", names[0])  # As np.savetxt writes a header.
    return names, cells.iloc[:, :named], sep


def _decode(path: Path, encoding: str | None) -> str:
    refuse_special(path)
    with path.open("rb") as file:
        raw = file.read(MOST_BYTES + 1) if path.stat().st_size <= MOST_BYTES else None
    if raw is None or len(raw) > MOST_BYTES:
        raise DataError(
            f"{path} is over the limit of {MOST_BYTES >> 20} MiB for a table. Read it with pandas "
            "and pass the DataFrame."
        )
    for start, what in _NOT_TEXT.items():
        if raw.startswith(start):
            raise DataError(f"{path} is {what}. Save it as CSV, or pass a DataFrame.")
    encoding = encoding or next((e for mark, e in _MARKS.items() if raw.startswith(mark)), None)
    if encoding is None and raw[:200].count(0) > len(raw[:200]) // 4:
        encoding = "utf-16-le" if raw[1:200:2].count(0) > raw[:200:2].count(0) else "utf-16-be"
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        row = raw.count(b"\n", 0, error.start) + 1
        text = raw.decode("cp1252", "replace")
        if encoding or "\ufffd" in text or not raw[: error.start].isascii():
            raise DataError(
                f"{path}, row {row}: the text is not {encoding or 'UTF-8 or Windows-1252'} "
                "throughout. Pass encoding=, or save the file as UTF-8."
            ) from None
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, row {row}: there is a zero byte, so this is no intact text file.")
    text = re.sub("[\ufeff\u200b]", "", text).removesuffix("\x1a").replace("\u00a0", " ")
    return re.sub(r"\r+\n|\r", "\n", text) if "\r\n" in text else text.replace("\r", "\n")


def _find_header(
    lines: list[str], id_name: str, sep: str | None, path: Path
) -> tuple[int, str, list[str]]:
    """The first line that names the ID column and fits the rows below it."""
    wanted = loosely(id_name)
    tables = {each: [_split(line, each) for line in lines] for each in sep or _SEPARATORS}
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
