"""Ending all MPI ranks when one cannot go on. It imports no MPI itself."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import time
from types import TracebackType

# An error that a rank has only heard of carries this attribute.
ECHO = "_trainmap_echo"
_ECHO_WAIT_SECONDS = 2.0
_OUTPUT_WAIT_SECONDS = 0.2


def abort() -> None:
    """End every rank, if this process is one of several."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized():
        if not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
            _flush()
            mpi.COMM_WORLD.Abort(1)
    elif "MPI_LOCALNRANKS" in os.environ and os.environ.get("PMI_SIZE", "1") != "1":
        # MPICH's launcher takes no exit code for a failure before MPI_Init, but only a signal.
        _flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    time.sleep(_OUTPUT_WAIT_SECONDS)  # The launcher drops what it has not yet passed on.


@functools.cache
def abort_on_error() -> None:
    """Have an uncaught exception end all ranks, which would otherwise wait for each other."""
    show = sys.excepthook
    process = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if getattr(error, ECHO, False):  # Rank 0 is about to tell of it, once for all.
            time.sleep(_ECHO_WAIT_SECONDS)
        try:
            show(kind, error, trace)
        finally:
            if os.getpid() == process:  # A forked child is no rank.
                abort()

    sys.excepthook = hook
