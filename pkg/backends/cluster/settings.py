"""What a forked worker inherits, and one on another node must be told."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from ...functors.files.hdf5_locks import locks_are_off, without_locks
from ...workers.blas import THREAD_VARIABLES, one_blas_thread
from ...workers.logs import WorkerLogs, all_loggers
from ...workers.overlap import Overlap

# These libraries run the worker itself, whose owner has set their log levels.
_HOST_LIBRARIES = ("distributed", "dask", "tornado", "asyncio")

_in_this_process = Overlap()


class _Filter(NamedTuple):
    """An entry of `warnings.filters`. Its category is a name, which imports no library."""

    action: str
    text: re.Pattern[str] | None
    category: str
    module: re.Pattern[str] | None
    line: int


@dataclasses.dataclass(frozen=True)
class Settings:
    """The caller's log levels, warning filters, handling of float errors, and HDF5 locking."""

    log_levels: dict[str, int]
    filters: list[_Filter]
    float_errors: dict[str, str]
    locks_are_off: bool

    @classmethod
    def here(cls) -> Settings:
        log_levels = {"root": logging.root.level}
        for logger in all_loggers():
            if logger.level and logger.name.partition(".")[0] not in _HOST_LIBRARIES:
                log_levels[logger.name] = logger.level
        filters = []
        for action, text, categories, module, line in warnings.filters:
            for category in categories if isinstance(categories, tuple) else [categories]:
                filters.append(_Filter(action, text, _full_name(category), module, line))
        # "call" and "log" need a function of the caller's, which stays behind.
        handling = np.geterr().items()
        float_errors = {kind: str(how) for kind, how in handling if how not in ("call", "log")}
        return cls(log_levels, filters, float_errors, locks_are_off())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Take them on, with one BLAS thread. Shares that overlap keep those of the first."""
        with (
            _in_this_process.use(self._for_all_threads),
            one_blas_thread(),
            without_locks() if self.locks_are_off else contextlib.nullcontext(),
            np.errstate(**self.float_errors),  # type: ignore[arg-type]
        ):
            yield

    def _for_all_threads(self) -> contextlib.ExitStack:
        """Apply what holds for the whole process, and give the stack that undoes it."""
        with contextlib.ExitStack() as undo:
            for name, level in self.log_levels.items():
                logger = logging.getLogger(name)
                if logger.level != level:
                    undo.callback(logger.setLevel, logger.level)
                    logger.setLevel(level)

            undo.enter_context(warnings.catch_warnings())
            known = _warning_categories()
            cast(list[object], warnings.filters)[:] = [
                (action, text, known[category], module, line)
                for action, text, category, module, line in self.filters
                if category in known
            ]

            logs = WorkerLogs()
            logs.forward()
            undo.callback(logs.restore)

            for name in THREAD_VARIABLES:
                if name not in os.environ:
                    os.environ[name] = "1"
                    undo.callback(os.environ.pop, name, None)
            return undo.pop_all()


def _full_name(category: type) -> str:
    return f"{category.__module__}.{category.__name__}"


def _warning_categories() -> dict[str, type]:
    """All that this process has loaded, by name."""
    found: list[type] = [Warning]
    for category in found:  # The list grows as it is walked.
        found += category.__subclasses__()
    return {_full_name(category): category for category in found}
