"""The engine's errors, and how a worker's exception travels home."""

from __future__ import annotations

import dataclasses
import pickle
import traceback
from types import TracebackType

from ..functors.errors import DataError
from ..functors.fingerprint.reach import library


class WorkerDied(RuntimeError):
    """A worker process ended without a word. The message names the train and the likely cause."""


class TrainTimeout(WorkerDied, TimeoutError):
    """A train took longer than ``timeout=``, so its worker was ended."""


class KernelError(RuntimeError):
    """A kernel's or step's writes would be lost, or its exception cannot reach the caller."""


class WorkerTraceback(Exception):
    """The text of a traceback from another process."""


def summary(error: BaseException) -> str:
    """An exception's type and message."""
    try:
        text = str(error)
    except Exception:
        text = "<no text>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _from_users_code(error: BaseException) -> TracebackType | None:
    """The traceback without the engine's frames that led to the user's own.

    An error that explains itself needs none of them. Any other keeps them, for a bug report.
    """
    trace = error.__traceback__
    while trace is not None:
        if library(trace.tb_frame.f_globals.get("__name__")) is None:
            return trace
        trace = trace.tb_next
    if isinstance(error, DataError | KernelError) or isinstance(error.__cause__, WorkerTraceback):
        return None
    return error.__traceback__


def hide_engine(error: BaseException | None) -> None:
    """Shorten the traceback of an error that is leaving a call."""
    if isinstance(error, Exception):
        error.__traceback__ = _from_users_code(error)


def stand_in(text: str, notes: list[str]) -> KernelError:
    """An error with the text and the notes of one that cannot be raised in the caller."""
    error = KernelError(text)
    error.__notes__ = list(notes)
    return error


@dataclasses.dataclass(frozen=True)
class Packed:
    """An exception in a form that always pickles.

    Attributes
    ----------
    pickled
        The recipe for building it again, or None if that does not pickle.
    text, notes, trace
        Its summary, its notes and its traceback, which can stand in for it.
    """

    pickled: bytes | None
    text: str
    notes: list[str]
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Packed:
        try:
            # Not the exception itself: Dask registers a way to pickle those that garbles OSError.
            pickled = pickle.dumps(error.__reduce_ex__(pickle.HIGHEST_PROTOCOL))
        except Exception:
            pickled = None
        notes = list(map(str, getattr(error, "__notes__", ())))
        lines = traceback.format_exception(type(error), error, _from_users_code(error))
        return cls(pickled, summary(error), notes, "".join(lines))

    def unpack(self) -> BaseException:
        """The exception itself if it can be rebuilt, with the worker's traceback as its cause."""
        try:
            error = self._rebuild()
        except Exception:
            error = stand_in(self.text, self.notes)
        error.__cause__ = WorkerTraceback(f"\n{self.trace.rstrip()}")
        return error

    def _rebuild(self) -> BaseException:
        constructor, arguments, *state = pickle.loads(self.pickled or b"")
        error: BaseException = constructor(*arguments)
        if state and state[0]:
            error.__setstate__(state[0])
        # A text that holds an address differs in any case. Otherwise the constructor formats its
        # arguments, and has now done so twice.
        if summary(error) != self.text and " at 0x" not in self.text:
            error.args = (self.text.partition(": ")[2],)
            if summary(error) != self.text:
                raise ValueError(self.text)
        error.__notes__ = list(self.notes)
        return error
