"""Reading a text file that a person has saved: a table or a geometry."""

from __future__ import annotations

import os
import re

from ..errors import DataError
from .paths import PathLike, refuse_special

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"\x89HDF": "an HDF5 file",
}


def read_text(path: PathLike, most_bytes: int, encoding: str | None = None) -> str:
    """A file's text, with plain line ends and spaces, and without invisible marks."""
    refuse_special(path)
    with open(path, "rb") as file:
        too_large = os.fstat(file.fileno()).st_size > most_bytes
        raw = b"" if too_large else file.read(most_bytes)
    if too_large:
        raise DataError(f"{path} is over the limit of {most_bytes >> 20} MiB for such a file.")
    for start, what in _NOT_TEXT.items():
        if raw.startswith(start):
            raise DataError(f"{path} is {what}. Save it as plain text, such as CSV.")
    text = _decode(raw, encoding, path)
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, row {row}: there is a zero byte, so this is no intact text file.")
    text = re.sub("[\ufeff\u200b]", "", text).removesuffix("\x1a").replace("\u00a0", " ")
    return re.sub(r"\r+\n|\r", "\n", text) if "\r\n" in text else text.replace("\r", "\n")


def _decode(raw: bytes, encoding: str | None, path: PathLike) -> str:
    import charset_normalizer

    if encoding is not None:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError as error:
            row = raw.count(b"\n", 0, error.start) + 1
            raise DataError(f"{path}, row {row}: the text is not {encoding}.") from None
    # Numbers and symbols look like noise to the library, so its threshold for noise is lifted.
    matches = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1.0)
    # For the same reason it may prefer Windows-1252 for valid UTF-8, and spoil a minus sign.
    is_utf8 = any(match.encoding == "utf_8" for match in matches)
    for match in matches:
        if match.encoding != "cp1252" or not is_utf8:
            return str(match)
    raise DataError(f"{path} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
