"""Numbers and IDs from a table's text, without a silent guess.

A column is a pandas Series of stripped text, whose index holds the row numbers.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from ...columns.ids import as_ids
from ...errors import DataError
from ...runtime.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

_BLANKS = ["", "-", "--", "–", "—", "?", "na", "n/a", "n.a.", "nan", "<na>", "null", "none"]
_BLANKS += ["#n/a", "#nv", "\\n"]
_TRUTHS = {"true": True, "false": False, "wahr": True, "falsch": False}
_SPACES = " \u00a0\u202f\u2009'’"
_NARROW = str.maketrans("０１２３４５６７８９．，－＋", "0123456789.,-+")
_SIGN = "[-+−]?"
_ROUNDED = r"[0-9](?:[.,][0-9]+[eE]\+?|[eE]\+)[0-9]+"


def _pattern(decimal: str) -> str:
    """A number with this decimal mark, and perhaps the other one between its thousands."""
    other = "," if decimal == "." else "."
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_SPACES}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return rf"{_SIGN}(?:{digits}(?:[eE]{_SIGN}[0-9]+)?|(?i:inf|infinity))"


def _plain(cells: pd.Series, decimal: str) -> pd.Series:
    """Numbers as Python spells them."""
    other = "," if decimal == "." else "."
    changes = {**dict.fromkeys(other + _SPACES), decimal: ".", "−": "-"}
    return cells.str.translate(str.maketrans(changes))


def _written_out(text: str) -> str:
    """The digits of an integer such as 1.2300e+02, if it shows them all and a float holds it."""
    match = re.fullmatch(r"([1-9]|0(?=[.,]0+e\+00))[.,]([0-9]+)[eE]\+?([0-9]{1,2})", text)
    if match is None:
        return text
    decimals, exponent = match[2], int(match[3])
    digits = match[1] + decimals[:exponent]
    exact = len(decimals) >= exponent and not decimals[exponent:].strip("0")
    return digits if exact and int(digits) < 2**53 else text


def _given(cells: pd.Series) -> pd.Series:
    """The cells that are not blank, with full-width digits as plain ones."""
    return cells[~cells.str.lower().isin(_BLANKS)].str.translate(_NARROW)


class ColumnReader:
    """Reads the columns of one table. Each has a decimal mark of its own."""

    def __init__(self, where: str, columns: list[pd.Series], sep: str, decimal: str | None) -> None:
        self.where = where
        self.sep = sep
        self.decimal = decimal
        self._columns = columns
        self._marks: dict[str, list[str]] = {}

    def refuse(self, cells: pd.Series, wrong: pd.Series, cause: str) -> NoReturn:
        row = wrong.idxmax()
        raise DataError(
            f"{self.where}, row {row}, column {cells.name!r}: {cells[row][:60]!r} {cause}"
        )

    def values(self, cells: pd.Series) -> Array:
        """A column as integers, floats, flags or text."""
        given = _given(cells)
        there = cells.index.isin(given.index)
        text: Array = cells.to_numpy(object)
        if not len(given):
            # With no number beside them, these are labels: an empty sample, and sodium.
            is_text = cells.isin(["None", "none", "NONE", "Na"]).any()
            return text if is_text else np.full(len(cells), np.nan)
        if given.str.lower().isin(list(_TRUTHS)).all():
            return with_gaps(given.str.lower().map(_TRUTHS).to_numpy(bool), there)
        if given.str.fullmatch("[0-9]+").all() and given.str.match("0[0-9]").any():
            return text  # Codes, whose zeros matter.
        if not self._fitting(cells):
            self._check_text(cells, given)
            return text
        plain = _plain(given, self._mark(cells, given))
        if not plain.str.fullmatch("[-+]?[0-9]+").all():
            return with_gaps(plain.to_numpy(object).astype(np.float64), there)
        return with_gaps(self._integers(cells, plain), there)

    def _fitting(self, cells: pd.Series) -> list[str]:
        """The decimal marks with which every cell is a number."""
        if cells.name not in self._marks:
            given, marks = _given(cells), self.decimal or ".,"
            self._marks[cells.name] = [m for m in marks if given.str.fullmatch(_pattern(m)).all()]
        return self._marks[cells.name]

    def _mark(self, cells: pd.Series, given: pd.Series) -> str:
        """The decimal mark of a column of numbers."""
        marks = self._fitting(cells)
        commas, points = (given.str.contains(mark, regex=False) for mark in ",.")
        if self.decimal or marks == ["."] or not (commas | points).any():
            return marks[0]
        if marks == [","]:
            if self.sep != ",":
                return ","
            cause = "may be a number or a list. Pass decimal=',', or name the column in text=."
            self.refuse(cells, commas | points, cause)
        # A format with three decimals would have given them to 950 too.
        beside_integers = given.str.fullmatch(f"{_SIGN}[1-9][0-9]*").any()
        if commas.any() != points.any():
            used = "," if commas.any() else "."
            if mark := self._settle(used, beside_integers):
                return mark
        cause = "may have decimals or thousands. Pass decimal='.' or decimal=','."
        self.refuse(cells, commas | points, cause)

    def _settle(self, used: str, beside_integers: bool) -> str | None:
        """The decimal mark of a column such as 1.250, which has `used` before three digits.

        Another column may hold versions such as 2.1, or lists such as 3,4. So it raises doubts,
        but settles nothing unless it can only be a number.
        """
        other = "," if used == "." else "."
        shown = {
            mark: [_given(cells) for cells in self._columns if self._fitting(cells) == [mark]]
            for mark in ".,"
        }
        if shown[other]:
            grouped = rf"[{used}][0-9]{{3}}[{other}]"
            groups_alike = any(given.str.contains(grouped).any() for given in shown[other])
            return other if groups_alike and not shown[used] else None
        customary = "," if self.sep == ";" else "."
        only_a_number = rf"^[-+−].*[{used}]|[{used}][0-9]{{3}}|[{used}][0-9]*[eE]"
        if used == customary and (shown[used] or not beside_integers):
            return used
        if any(given.str.contains(only_a_number).any() for given in shown[used]):
            return used
        return None

    def _check_text(self, cells: pd.Series, given: pd.Series) -> None:
        """Refuse numbers with a slip among them, which would pass as text."""
        fits = [given.str.fullmatch(_pattern(mark)) for mark in self.decimal or ".,"]
        best = max(fits, key=lambda fit: fit.sum())
        if (fits[0] | fits[-1]).mean() >= 0.5:
            cause = "is not a number like the others. Correct it, or name the column in text=."
            self.refuse(cells, ~best, cause)

    def _integers(self, cells: pd.Series, plain: pd.Series) -> Array:
        long = plain.str.len() > 21
        numbers = plain.mask(long, "0").map(int).astype(object)
        signed = (numbers < 0).any()
        wrong = long | (numbers.map(abs) >= 2 ** (63 if signed else 64))
        if wrong.any():
            self.refuse(cells, wrong, "needs over 64 bits. Name the column in text=.")
        return np.array(numbers.tolist(), np.uint64 if (numbers >= 2**63).any() else np.int64)

    def ids(self, cells: pd.Series, as_text: bool) -> Array:
        """A column as exact integers, or as strings where it has letters or leading zeros."""
        cells = cells.str.replace(r'^="(.*)"$', r"\1", regex=True)  # Excel's guard for zeros.
        cells = cells if as_text else cells.str.translate(_NARROW)
        if (cells == "").any():
            self.refuse(cells, cells == "", "is no ID. Fill the cell, or remove the row.")
        if not as_text:
            cells = cells.mask(cells.str.fullmatch(_ROUNDED), cells.map(_written_out))
        if (rounded := cells.str.fullmatch(_ROUNDED)).any():
            self.refuse(
                cells,
                rounded,
                "is an ID that a spreadsheet has rounded, so digits may be lost. Export the table "
                "again from the original, with that column formatted as text.",
            )
        numeric = cells.str.fullmatch(_pattern(".")) | cells.str.fullmatch(_pattern(","))
        padded = cells.str.fullmatch("0[0-9]+").any()
        stray = ~cells.str.contains("[0-9]") if padded else ~numeric  # Such as a row of totals.
        if not as_text and numeric.mean() >= 0.5 and stray.any():
            cause = "is unlike the other IDs. Remove the row, or name the column in text=."
            self.refuse(cells, stray, cause)
        if as_text or padded or not numeric.all():
            if (long := cells.str.len() > 1000).any():
                self.refuse(cells, long, "is over the limit of 1000 characters for an ID.")
            return as_ids(np.array(cells.tolist(), str))
        if not self._fitting(cells):
            self._check_text(cells, cells)
        plain = _plain(cells, self._mark(cells, cells)) if self._fitting(cells) else cells
        whole = plain.str.fullmatch(r"[-+]?(?:[0-9]+|[0-9]{1,15}\.0*)")
        if not whole.all():
            cause = "is not an exact integer. If the IDs are names, name the column in text=."
            self.refuse(cells, ~whole, cause)
        return self._integers(cells, plain.str.replace(r"\.0*$", "", regex=True))


def with_gaps(values: Array, there: Array) -> Array:
    """Values spread over all rows: NaN in the gaps, or a mask if floats would change them."""
    if there.all():
        return values
    exact = values.dtype.kind == "f" or (
        values.dtype.kind in "iu" and bool((np.abs(values.astype(float)) < 2**53).all())
    )
    result = np.full(len(there), np.nan) if exact else np.zeros(len(there), values.dtype)
    result[there] = values
    return result if exact else np.ma.MaskedArray(result, ~there)
