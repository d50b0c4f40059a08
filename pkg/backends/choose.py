"""From the ``backend=`` option to a back end."""

from __future__ import annotations

import sys

from ..functors.runtime.fork import may_fork
from ..workers.backend import Backend
from ..workers.options import Options
from .local import Serial, SerialUnderMPI, Threads
from .processes.pool import Processes


def choose_backend(options: Options) -> Backend:
    """The back end for a call. MPI and Dask are imported only if they are asked for."""
    name = options.backend if isinstance(options.backend, str) else None
    if name == "processes":
        return Processes(options) if may_fork() else SerialUnderMPI(options)
    if name == "threads":
        return Threads(options)
    if name == "serial":
        return Serial(options)
    if name == "mpi":
        from .mpi.leader import MPI

        return MPI(options)
    distributed = sys.modules.get("distributed")
    if distributed is not None and isinstance(options.backend, distributed.Client):
        from .dask.client import Dask

        return Dask(options, options.backend)
    raise ValueError(
        "backend must be 'processes', 'threads', 'serial', 'mpi' or a distributed.Client, "
        f"not {options.backend!r}."
    )
