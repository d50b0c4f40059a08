"""What a forked worker inherits, and one on another node must be told."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...functors.runtime.scope import current
from ...workers.blas import VARIABLES, one_blas_thread
from ...workers.job import Worker
from ...workers.logs import Forwarder, all_loggers

# These libraries run the worker itself, whose owner has set them up.
_HOSTS = ("distributed", "dask", "tornado", "asyncio")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The caller's log levels, warning filters and handling of floating-point errors."""

    levels: dict[str, int]
    filters: list[Any]
    floats: dict[str, Any]

    @classmethod
    def here(cls) -> Settings:
        levels = {
            logger.name: logger.level
            for logger in all_loggers()
            if logger.level and logger.name.partition(".")[0] not in _HOSTS
        }
        # Named, since loading a category would import its library on every node.
        filters = [
            (action, text, _name(kind), module, line)
            for action, text, kinds, module, line in warnings.filters
            for kind in (kinds if isinstance(kinds, tuple) else [kinds])
        ]
        floats = {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")}
        return cls({"root": logging.root.level} | levels, filters, floats)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Take them on, with one BLAS thread. Shares that overlap keep those of the first."""
        with _process.lock:
            if not _process.users:
                _process.undo = self._apply()
            _process.users += 1
        try:
            with one_blas_thread(), np.errstate(**self.floats):
                yield
        finally:
            with _process.lock:
                _process.users -= 1
                if not _process.users:
                    _process.undo.close()

    def _apply(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as undo:
            for name, level in self.levels.items():
                logger = logging.getLogger(name)
                if logger.level != level:
                    undo.callback(logger.setLevel, logger.level)
                    logger.setLevel(level)
            undo.enter_context(warnings.catch_warnings())
            known = _categories()
            filters: Any = warnings.filters
            filters[:] = [(*e[:2], known[e[2]], *e[3:]) for e in self.filters if e[2] in known]
            forwarder = _Sharing(_worker)
            forwarder.install()
            undo.callback(forwarder.uninstall)
            for name in VARIABLES:  # For libraries that a kernel is the first to load.
                if name not in os.environ:
                    os.environ[name] = "1"
                    undo.callback(os.environ.pop, name, None)
            return undo.pop_all()


class _Process:
    lock = threading.Lock()
    users = 0
    undo = contextlib.ExitStack()


_process = _Process()


def _name(category: type) -> str:
    return f"{category.__module__}.{category.__name__}"


def _categories() -> dict[str, type]:
    found: list[type] = [Warning]
    for category in found:
        found += category.__subclasses__()
    return {_name(category): category for category in found}


def _worker() -> Worker | None:
    return current.scope if isinstance(current.scope, Worker) else None


class _Sharing(Forwarder):
    """A forwarder that leaves the records of other threads to the process's own handlers."""

    def handle(self, record: logging.LogRecord) -> Any:
        if _worker() is not None:
            return super().handle(record)
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            for handler in self._handlers.get(logger, ()):
                if record.levelno >= handler.level:
                    handler.handle(record)
            logger = logger.parent if logger.propagate else None
        return True
