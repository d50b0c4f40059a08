"""One BLAS and OpenMP thread for each worker, since the workers use all the cores themselves."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import LibController, ThreadpoolController

# Libraries read these when they are loaded, which may happen first in a kernel.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


class _State:
    """What all threads of this process share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.libraries: ThreadpoolController | None = None
        self.found_at: object = None  # `_loaded_code()` when the libraries were looked for.
        self.blas_users = 0
        self.blas_limited: ThreadpoolController | None = None
        self.blas_undo = contextlib.ExitStack()

    def renew_lock(self) -> None:
        self.lock = threading.RLock()


_state = _State()
os.register_at_fork(after_in_child=_state.renew_lock)


def threaded_libraries() -> ThreadpoolController:
    """The BLAS and OpenMP libraries in this process. Finding them takes milliseconds."""
    import threadpoolctl

    with _state.lock:
        if _state.libraries is None or _state.found_at != _loaded_code():
            _state.libraries = threadpoolctl.ThreadpoolController()
            _state.found_at = _loaded_code()
        return _state.libraries


def _loaded_code() -> object:
    """A value that changes when a library is loaded, by an import or through ctypes."""
    library_size = b""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb", buffering=0) as status:
        library_size = status.read(1 << 16).partition(b"VmLib:")[2].partition(b"\n")[0]
    return library_size, len(sys.modules)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS, whose setting holds for the whole process, until the last user is done.

    Forked workers inherit the limit. Setting it after the fork would start a pool in each.
    """
    with _state.lock:
        libraries = threaded_libraries()
        if libraries is not _state.blas_limited:  # This is the first user, or there are new ones.
            for library in libraries.select(user_api="blas").lib_controllers:
                _state.blas_undo.callback(_set_threads, library, library.num_threads)
                _set_threads(library, 1)
            _state.blas_limited = libraries
        _state.blas_users += 1
    try:
        yield
    finally:
        with _state.lock:
            _state.blas_users -= 1
            if _state.blas_users == 0:
                _state.blas_limited = None
                _state.blas_undo.close()


def _set_threads(library: LibController, threads: int) -> None:
    """Set a BLAS library's limit to at most what it has been before.

    A fork ends OpenBLAS's own threads, and its function for the limit would start them again. They
    then spin for a tenth of a second, on the cores of the next call. So its variable is set
    instead, and it starts them once it has work for them.
    """
    has_own_threads = getattr(library, "threading_layer", None) == "pthreads"
    if has_own_threads and hasattr(library.dynlib, "blas_cpu_number"):
        limit = ctypes.c_int.in_dll(library.dynlib, "blas_cpu_number")
        if limit.value == library.num_threads:
            limit.value = threads
            return
    with _from_any_thread():
        library.set_num_threads(threads)


@contextlib.contextmanager
def one_openmp_thread() -> Iterator[None]:
    """Limit OpenMP, whose setting belongs to the calling thread."""
    with threaded_libraries().select(user_api="openmp").limit(limits=1):
        yield


@contextlib.contextmanager
def _from_any_thread() -> Iterator[None]:
    """Newer threadpoolctl ignores every thread but the first one that has limited OpenBLAS."""
    import threadpoolctl

    openblas = getattr(threadpoolctl, "OpenBLASController", None)
    forget_that_thread = getattr(openblas, "clear_controlling_thread", lambda force: None)
    forget_that_thread(force=True)
    try:
        yield
    finally:
        forget_that_thread(force=True)
