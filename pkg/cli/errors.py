"""Any failure as one line and an exit code."""

from __future__ import annotations

import re
import traceback

FAILED, USAGE, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141
SCRIPT_MODULE = "__analysis__"

_LISTED = 12
_LONGEST = 2000
# The library's advice names its own parameters.
_FLAGS = {
    r"""on_error=["']skip["']""": "--on-error skip",
    r"overwrite=True": "--force",
    r"constants\.replace\(gain=\.\.\.\)": "--gain",
    r"report\.skipped tells": "--json tells",
    r"\b(memory|stage|workers|timeout)=(?=\d)": r"--\1 ",
    r"\b(memory|layout|tolerance|modules|timeout|distance|wavelength|slots)=(?=\W|$)": r"--\1",
    r"\b(sectors|normalise|outliers)=": r"--\1 ",
    r"\bversion=(?=,)": "--job-version",
    r"\bpulse_ids=": "--pulse-ids",
    r"\bmask_bits=0": "--mask-bits 0",
    r"To pass over those, use source\S+ ids\)\]": "A range of IDs passes over those",
    r"(Say which dataset of .* to read)": r"\1, with --dataset",
    r" To replay that train under a debugger.*": "",
}


class Failure(Exception):
    """A command cannot do its work. The message is the whole story."""


class UsageError(Failure):
    """The arguments make no sense together."""


def exit_code(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return USAGE if isinstance(error, UsageError) else FAILED


def one_line(error: BaseException, script: str | None = None) -> str:
    """The cause, the train and, if the user's `script` raised it, the line there."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    trace = "".join(traceback.format_exception(error))
    places = re.findall(rf'File "{re.escape(script)}", line (\d+)', trace) if script else []
    ours = type(error).__module__.startswith("trainmap")
    if not ours and (places or not text or not isinstance(error, OSError | ValueError)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    if places:
        text = f"{script}, line {places[-1]}: {text}"
    notes = [in_flags(note).removeprefix("trainmap: ") for note in getattr(error, "__notes__", ())]
    return squeezed(" ".join([in_flags(text), *(f"({note.rstrip('.')})" for note in notes)]))


def in_flags(text: str) -> str:
    for parameter, flag in _FLAGS.items():
        text = re.sub(parameter, flag, text)
    return text


def squeezed(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} ..."


def listing(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return "  ".join(names[:_LISTED]) + more
