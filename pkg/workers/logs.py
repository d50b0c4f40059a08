"""Log records and warnings from kernels: tagging them, and carrying them to the parent."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..functors.runtime.scope import current
from .job import Worker


class Logged(NamedTuple):
    """The attributes of a log record."""

    attributes: dict[str, Any]


class Warned(NamedTuple):
    """A warning that passed the worker's filters."""

    text: str
    category: type[Warning]
    filename: str
    lineno: int
    worker: int
    train_id: Any


def all_loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _tag(record: logging.LogRecord, worker: Worker) -> None:
    record.__dict__.setdefault("worker", worker.worker)
    record.__dict__.setdefault("train_id", worker.train_id)


def _travels(value: object) -> bool:
    if value is None or isinstance(value, str | int | float):
        return True
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


class Forwarder(logging.Handler):
    """Sends records and warnings to the parent, through the worker that `find` gives, if any."""

    def __init__(self, find: Callable[[], Worker | None]) -> None:
        super().__init__()
        self._find = find
        self._handlers: dict[logging.Logger, list[logging.Handler]] = {}
        self._show = warnings.showwarning

    def install(self) -> None:
        """Stand in for all handlers of this process, which are copies of the parent's."""
        for logger in all_loggers():
            last = logger is logging.root or not logger.propagate
            if last or logger.handlers:
                self._handlers[logger] = logger.handlers
                logger.handlers = [self] if last else []
        warnings.showwarning = self.warn

    def uninstall(self) -> None:
        for logger, handlers in self._handlers.items():
            logger.handlers = handlers
        warnings.showwarning = self._show

    def emit(self, record: logging.LogRecord) -> None:
        worker = self._find()
        if worker is None or worker.muted:
            return
        try:
            record = copy.copy(record)
            _tag(record, worker)
            record.msg, record.args = record.getMessage(), None
            if record.exc_info:
                record.exc_text = logging.Formatter().formatException(record.exc_info)
            record.exc_info = None
            values = vars(record).items()
            worker.emit(Logged({key: v if _travels(v) else repr(v) for key, v in values}))
        except Exception:
            self.handleError(record)

    def warn(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: Any = None,
        line: str | None = None,
    ) -> None:
        worker = self._find()
        if worker is None:
            self._show(message, category, filename, lineno, file, line)
            return
        category = next(base for base in category.__mro__ if _travels(base))
        if hasattr(message, "train_id"):  # From a call inside the kernel.
            message = str(message).rpartition(" (worker ")[0]
        event = Warned(str(message), category, filename, lineno, worker.worker, worker.train_id)
        if _worth_showing(event, worker):
            worker.emit(event)


class Delivery:
    """Hands the workers' records and warnings to this process's handlers."""

    def __init__(self) -> None:
        self._shown: set[object] = set()

    def __call__(self, event: Logged | Warned) -> None:
        if isinstance(event, Logged):
            _handle(logging.makeLogRecord(event.attributes))
        elif event[:4] not in self._shown or _always(event):
            self._shown.add(event[:4])
            _show(event, warnings.showwarning)


def _handle(record: logging.LogRecord) -> None:
    """What a logger does once a record has passed its level and filters, as in the worker."""
    logger: logging.Logger | None = logging.getLogger(record.name)
    handlers: list[logging.Handler] = []
    while logger is not None:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    for handler in handlers or filter(None, [logging.lastResort]):
        if record.levelno >= handler.level:
            # multiprocessing-logging's wrapper would queue it until after the call has returned.
            getattr(handler, "sub_handler", handler).handle(record)


def _always(event: Warned) -> bool:
    """Whether the filters ask for every repeat. Otherwise each worker would show its first."""
    for action, pattern, category, _, _ in warnings.filters:
        if issubclass(event.category, category) and (not pattern or pattern.match(event.text)):
            return action in ("always", "all")
    return False


def _worth_showing(event: Warned, worker: Worker) -> bool:
    """A muted worker runs a train an extra time, but the filters may pass a warning only once."""
    return not (worker.muted and _always(event))


def _show(event: Warned, show: Callable[..., None]) -> None:
    train = "" if event.train_id is None else f", train {event.train_id}"
    message: Any = event.category.__new__(event.category)
    message.args = (f"{event.text} (worker {event.worker}{train})",)
    message.worker, message.train_id = event.worker, event.train_id
    try:
        str(message)
    except Exception:  # A category whose text needs its constructor.
        message = message.args[0]
    show(message, event.category, event.filename, event.lineno)


class _Tagging:
    """Tags what kernels log and warn in this very process, while any call needs that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._handlers: list[logging.Handler] = []
        self._show: Callable[..., None] = warnings.showwarning

    def filter(self, record: logging.LogRecord) -> bool:
        worker = current.scope
        if isinstance(worker, Worker):
            _tag(record, worker)
        return not getattr(worker, "muted", False)

    def _warn(
        self,
        message: Any,
        category: Any,
        filename: str,
        lineno: int,
        file: Any = None,
        line: str | None = None,
    ) -> None:
        worker = current.scope
        if not isinstance(worker, Worker) or hasattr(message, "train_id"):
            self._show(message, category, filename, lineno, file, line)
            return
        event = Warned(str(message), category, filename, lineno, worker.worker, worker.train_id)
        if _worth_showing(event, worker):
            _show(event, self._show)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._calls += 1
            if self._calls == 1:
                self._handlers = [
                    handler for logger in all_loggers() for handler in logger.handlers
                ]
                for handler in self._handlers:
                    handler.filters.insert(0, self)
                if warnings.showwarning != self._warn:
                    self._show, warnings.showwarning = warnings.showwarning, self._warn
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    for handler in self._handlers:
                        handler.removeFilter(self)
                    if warnings.showwarning == self._warn:
                        warnings.showwarning = self._show


tagging = _Tagging()


def _reset() -> None:
    tagging._lock = threading.Lock()


os.register_at_fork(after_in_child=_reset)
