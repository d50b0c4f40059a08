"""Kernels' log records and warnings: tagged with worker and train, and carried to the caller."""

from __future__ import annotations

import contextlib
import copy
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import TextIO

from ..functors.runtime.workspace import current
from .job import Worker
from .messages import Logged, Warned
from .overlap import Overlap

_tagging = Overlap()


class WorkerLogs(logging.Handler):
    """The workers' side, on every back end. It tags what they log and warn of.

    Workers that are threads of the caller need only that, and get it from `tag_in_place`. In
    any other process, `forward` takes the place of the handlers and sends events to the caller.
    What a thread logs that is no worker goes where it would have gone anyway.

    Parameters
    ----------
    worker
        The worker that all threads of this process belong to. By default a thread belongs to
        the worker whose share it is running.
    """

    def __init__(self, worker: Worker | None = None) -> None:
        super().__init__()
        self._only_worker = worker
        self._forwards = False
        self._replaced: dict[logging.Logger, list[logging.Handler]] = {}
        self._show_warning = warnings.showwarning

    @classmethod
    def tag_in_place(cls) -> contextlib.AbstractContextManager[None]:
        """A context in which this process's own handlers get tagged records. Calls may overlap."""
        return _tagging.use(lambda: cls()._as_filter())

    @contextlib.contextmanager
    def _as_filter(self) -> Iterator[None]:
        handlers = [handler for logger in all_loggers() for handler in logger.handlers]
        for handler in handlers:
            handler.filters.insert(0, self)  # First, since the program's filters may use the tags.
        warnings.showwarning = self.warn
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(self)
            if warnings.showwarning == self.warn:  # Otherwise the program has set its own since.
                warnings.showwarning = self._show_warning

    def forward(self) -> None:
        """Take the place of all handlers, until `restore`."""
        self._forwards = True
        for logger in all_loggers():
            # A record passes from logger to parent. Only the last one sends it, so it goes once.
            is_last = logger is logging.root or not logger.propagate
            if is_last or logger.handlers:
                self._replaced[logger] = logger.handlers
                logger.handlers = [self] if is_last else []
        warnings.showwarning = self.warn

    def restore(self) -> None:
        """Give this process its own handlers back."""
        for logger, handlers in self._replaced.items():
            logger.handlers = handlers
        warnings.showwarning = self._show_warning

    def _worker(self) -> Worker | None:
        if self._only_worker is not None:
            return self._only_worker
        return current.scope if isinstance(current.scope, Worker) else None

    def filter(self, record: logging.LogRecord) -> bool:
        """Tag a worker's record, and let it pass unless the worker is muted."""
        worker = self._worker()
        if worker is None:
            return True
        # A call inside the kernel puts its own filter on this handler, and its tags stay.
        if worker.muted or not super().filter(record):
            return False
        vars(record).setdefault("worker", worker.worker)
        vars(record).setdefault("train_id", worker.train_id)
        return True

    def handle(self, record: logging.LogRecord) -> bool:
        if self._worker() is not None:
            return super().handle(record)
        for logger in _path(record):
            for handler in self._replaced.get(logger, ()):
                if record.levelno >= handler.level:
                    handler.handle(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        worker = self._worker()
        try:
            if worker is not None:
                worker.emit(_for_travel(record))
        except Exception:
            self.handleError(record)

    def warn(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        """Stands in for `warnings.showwarning`."""
        worker = self._worker()
        from_inner_call = hasattr(message, "train_id")
        if worker is None or (from_inner_call and not self._forwards):
            self._show_warning(message, category, filename, lineno, file, line)
            return

        text = str(message)
        if from_inner_call:  # It gets this worker's tags instead.
            text = text.rpartition(" (worker ")[0]
        if self._forwards:
            category = next(base for base in category.__mro__ if _travels(base))
        event = Warned(text, category, filename, lineno, worker.worker, worker.train_id)
        # A muted worker runs a train an extra time. But most filters pass a warning only once,
        # and then this may be its only chance.
        if worker.muted and _shown_every_time(event):
            return
        if self._forwards:
            worker.emit(event)
        else:
            _show(event, self._show_warning)


class LogDelivery:
    """The caller's side. It hands the workers' events to this process's handlers."""

    def __init__(self) -> None:
        self._shown: set[tuple[str, type[Warning], str, int]] = set()

    def deliver(self, event: Logged | Warned) -> None:
        if isinstance(event, Logged):
            _call_handlers(logging.makeLogRecord(event.attributes))
            return
        # Each worker's filters pass the first of a kind, and the caller is to see one in all.
        kind = event.text, event.category, event.filename, event.lineno
        if kind not in self._shown or _shown_every_time(event):
            self._shown.add(kind)
            _show(event, warnings.showwarning)


def all_loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _path(record: logging.LogRecord) -> Iterator[logging.Logger]:
    """The loggers whose handlers get this record."""
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _call_handlers(record: logging.LogRecord) -> None:
    """What a logger does with a record that has passed its level and filters, in the worker."""
    handlers = [handler for logger in _path(record) for handler in logger.handlers]
    if not handlers and logging.lastResort is not None:
        handlers = [logging.lastResort]
    for handler in handlers:
        if record.levelno >= handler.level:
            # multiprocessing-logging's wrapper would queue it until after the call has returned.
            getattr(handler, "sub_handler", handler).handle(record)


def _for_travel(record: logging.LogRecord) -> Logged:
    """A record's attributes, with text in the place of whatever does not pickle."""
    record = copy.copy(record)
    record.msg = record.getMessage()
    record.args = None
    if record.exc_info:
        record.exc_text = logging.Formatter().formatException(record.exc_info)
    record.exc_info = None
    attributes = vars(record).items()
    return Logged({name: value if _travels(value) else repr(value) for name, value in attributes})


def _travels(value: object) -> bool:
    if value is None or isinstance(value, str | int | float):
        return True
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _shown_every_time(event: Warned) -> bool:
    """Whether the first filter that matches this warning asks for every repeat."""
    for action, pattern, category, _, _ in warnings.filters:
        if issubclass(event.category, category) and (not pattern or pattern.match(event.text)):
            return action in ("always", "all")
    return False


def _show(event: Warned, show: Callable[[Warning | str, type[Warning], str, int], None]) -> None:
    """Show a warning with its tags, both at the end of its text and as attributes."""
    tags = f"worker {event.worker}"
    if event.train_id is not None:
        tags += f", train {event.train_id}"
    text = f"{event.text} ({tags})"
    # The arguments of the category's constructor are unknown, so that is not called.
    warning = event.category.__new__(event.category)
    warning.args = (text,)
    vars(warning).update(worker=event.worker, train_id=event.train_id)
    message: Warning | str = warning
    try:
        str(warning)
    except Exception:  # Its text needs what the constructor would have set.
        message = text
    show(message, event.category, event.filename, event.lineno)
