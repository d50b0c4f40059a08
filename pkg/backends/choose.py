"""From the ``backend=`` option to a back end."""

from __future__ import annotations

import sys

from ..workers.backend import Backend
from ..workers.options import Options
from .local import Serial, Threads
from .processes.pool import Processes

_LOCAL = {"processes": Processes, "threads": Threads, "serial": Serial}


def choose_backend(options: Options) -> Backend:
    wanted = options.backend
    if isinstance(wanted, str) and wanted in _LOCAL:
        return _LOCAL[wanted](options)
    if isinstance(wanted, str) and wanted == "mpi":
        from .mpi.leader import MPI

        return MPI(options)
    distributed = sys.modules.get("distributed")
    if distributed is not None and isinstance(wanted, distributed.Client):
        from .dask.client import Dask

        return Dask(options)
    raise ValueError(
        "backend must be 'processes', 'threads', 'serial', 'mpi' or a distributed.Client, "
        f"not {wanted!r}."
    )
