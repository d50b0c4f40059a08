"""One BLAS and OpenMP thread for each worker."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


class _Limits:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holders = 0
        self.held: list[Any] = []
        self.modules = -1
        self.controller: Any = None

    def limit(self, api: str) -> Any:
        with self.lock:
            # Finding the libraries takes milliseconds, and only an import brings a new one.
            if self.modules != len(sys.modules):
                import threadpoolctl

                self.controller = threadpoolctl.ThreadpoolController()
                self.modules = len(sys.modules)
            return self.controller.select(user_api=api).limit(limits=1)


_limits = _Limits()
os.register_at_fork(after_in_child=lambda: setattr(_limits, "lock", threading.RLock()))


@contextlib.contextmanager
def _in_control() -> Iterator[None]:
    """Newer threadpoolctl ignores every thread but the first one that has limited OpenBLAS."""
    import threadpoolctl

    openblas = getattr(threadpoolctl, "OpenBLASController", None)
    clear = getattr(openblas, "clear_controlling_thread", lambda force: None)
    clear(force=True)
    try:
        yield
    finally:
        clear(force=True)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS, whose setting holds for the whole process, until the last caller is done.

    Forked workers inherit it. Setting it after the fork would start a pool in each of them.
    """
    with _limits.lock:
        _limits.holders += 1
        if _limits.holders == 1 or _limits.modules != len(sys.modules):
            with _in_control():
                _limits.held.append(_limits.limit("blas"))
    try:
        yield
    finally:
        with _limits.lock:
            _limits.holders -= 1
            while _limits.held and not _limits.holders:
                with _in_control():
                    _limits.held.pop().restore_original_limits()


def one_openmp_thread() -> Any:
    """Limit OpenMP, whose setting belongs to the calling thread. It can be used as a context."""
    return _limits.limit("openmp")
