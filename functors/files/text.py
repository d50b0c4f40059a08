"""Reading a text file that a person has saved: a table or a geometry."""

from __future__ import annotations

import os
import re
import unicodedata

from ..errors import DataError
from .paths import PathLike, refuse_special

_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def read_text(path: PathLike, most_bytes: int, encoding: str | None = None) -> str:
    """A file's text, with plain line ends and spaces, composed accents and no invisible marks."""
    import chardet

    refuse_special(path)
    if os.path.getsize(path) > most_bytes:
        raise DataError(f"{path} is over the limit of {most_bytes >> 20} MiB for such a file.")
    with open(path, "rb") as file:
        raw = file.read(most_bytes)
    if encoding is None:
        found = chardet.detect(raw, max_bytes=most_bytes, include_encodings=_ENCODINGS)
        if (encoding := found["encoding"]) is None:
            raise DataError(
                f"{path} is no intact text file, but {found['mime_type']}. Save a workbook as "
                "CSV, and unpack an archive."
            )
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        row = raw.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, row {row}: the text is not {encoding}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}, row {row}: there is a zero byte, so this is no intact text file.")
    text = re.sub("[\ufeff\u200b]", "", text).removesuffix("\x1a").replace("\u00a0", " ")
    text = re.sub(r"\r+\n|\r", "\n", text) if "\r\n" in text else text.replace("\r", "\n")
    return unicodedata.normalize("NFC", text)
