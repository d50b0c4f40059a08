"""The command line's log handlers.

Workers' records reach them through the engine. multiprocessing-logging wraps them for the
processes that a kernel forks by itself.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import pickle
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from multiprocessing_logging import MultiProcessingHandler

from .errors import in_flags, squeezed

log = logging.getLogger("trainmap")

# A datagram carries this many characters of a record. A longer one travels as several records.
_PIECE = 8192
_DATAGRAM = 1 << 16
_SENT = ("name", "levelno", "levelname", "created", "msecs", "process")


class _Mailbox:
    """Stands in for the package's queue, whose lock and buffer a killed process takes with it.

    A record is sent whole before ``put_nowait`` returns, and no lock is shared.
    """

    def __init__(self) -> None:
        self._inner, self._outer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._receiver: threading.Thread | None = None
        self._receiving = threading.Event()
        os.register_at_fork(after_in_child=self._inner.close)  # Or an orphan would wait for ever.

    def put_nowait(self, record: logging.LogRecord) -> None:
        text = "\n".join(filter(None, [str(record.msg), record.exc_text, record.stack_info]))
        values = {key: getattr(record, key) for key in _SENT}
        for start in range(0, len(text) or 1, _PIECE):
            with contextlib.suppress(ConnectionError):  # The command has ended.
                self._outer.send(pickle.dumps(values | {"msg": text[start : start + _PIECE]}))

    def get(self, timeout: float) -> logging.LogRecord:
        self._receiver = threading.current_thread()
        self._receiving.set()
        if message := self._inner.recv(_DATAGRAM):
            return logging.makeLogRecord(pickle.loads(message))
        raise EOFError

    def qsize(self) -> int:
        return 1  # The receiver is to go on until the end of the stream.

    def close(self) -> None:
        pass

    def join_thread(self) -> None:
        pass

    def drain(self) -> None:
        """End the stream, and wait until all that was sent has been handled."""
        self._outer.shutdown(socket.SHUT_WR)
        self._receiving.wait()
        assert self._receiver is not None
        self._receiver.join()
        self._inner.close()
        self._outer.close()


class _Handler(MultiProcessingHandler):  # type: ignore[misc]
    def __init__(self, handler: logging.Handler) -> None:
        self._home = os.getpid()
        self._mailbox = _Mailbox()
        self._open = True
        super().__init__("trainmap-log", handler)

    @property
    def queue(self) -> _Mailbox:
        return self._mailbox

    @queue.setter
    def queue(self, own: Any) -> None:
        own.close()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._home:
            self.sub_handler.handle(record)
        else:
            super().emit(record)

    def close(self) -> None:
        if self._open and os.getpid() == self._home:
            self._open = False
            self._mailbox.drain()
            super().close()


def _origin(record: logging.LogRecord) -> str:
    worker, train = getattr(record, "worker", None), getattr(record, "train_id", None)
    if worker is None:
        return ""
    return f" (worker {worker}{'' if train is None else f', train {train}'})"


class _ForPeople(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"trainmap: {record.levelname.lower()}{_origin(record)}: {super().format(record)}"


class _ForFiles(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = f"{self.formatTime(record)} {record.levelname} {record.name}{_origin(record)}"
        return f"{head}: {super().format(record)}"


def _log_warning(message: Warning | str, category: type[Warning], *place: Any) -> None:
    log.warning("%s", squeezed(in_flags(str(message))))


@contextlib.contextmanager
def logging_to(path: str | None, *, console: bool, verbose: bool) -> Iterator[None]:
    """Send records and warnings to standard error and to a file, and restore all afterwards."""
    handlers: list[logging.Handler] = []
    if console:
        handlers.append(logging.StreamHandler(sys.stderr))
        handlers[-1].setLevel(logging.INFO if verbose else logging.WARNING)
        handlers[-1].setFormatter(_ForPeople())
    if path is not None:
        handlers.append(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
        handlers[-1].setFormatter(_ForFiles())
    with contextlib.ExitStack() as undo:
        # Only forked children inherit handlers, and Python 3.14 no longer forks by default.
        method = multiprocessing.get_start_method(allow_none=True)
        undo.callback(multiprocessing.set_start_method, method, force=True)
        multiprocessing.set_start_method("fork", force=True)
        undo.callback(logging.root.setLevel, logging.root.level)
        logging.root.setLevel(logging.INFO if verbose or path else logging.WARNING)
        opencl = logging.getLogger("silx.opencl")  # pyFAI's import asks for it, and none is used.
        undo.callback(opencl.setLevel, opencl.level)
        opencl.setLevel(logging.ERROR)
        wrapped: list[logging.Handler] = [_Handler(handler) for handler in handlers]
        for handler in wrapped or [logging.NullHandler()]:
            undo.callback(handler.close)
            undo.callback(logging.root.removeHandler, handler)
            logging.root.addHandler(handler)
        undo.enter_context(warnings.catch_warnings())
        warnings.showwarning = _log_warning  # type: ignore[assignment]
        yield
