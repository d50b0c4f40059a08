"""Under MPI every rank runs the command, and rank 0 alone speaks."""

from __future__ import annotations

import atexit
import os
import sys


class Ranks:
    """This process's part among those that run the command. Until it has joined, it is alone."""

    def __init__(self) -> None:
        self.leads = True
        self._joined = False
        self._error: str | None = None

    def join(self) -> None:
        """Meet the other ranks. From then on, one that ends leaves none waiting for it."""
        from ..engine.call import Call
        from ..workers.options import Options

        # Registered first, so it runs last: when the back end has seen all ranks leave.
        atexit.register(self._compare, os.getpid())
        with Call(Options(backend="mpi")) as call:
            self.leads = not call.backend.follow()
        self._joined = True

    def tells(self, error: BaseException, line: str) -> bool:
        """Note this rank's error, and say whether it is the one to print it."""
        from ..backends.mpi.abort import ECHO

        if not getattr(error, ECHO, False):
            self._error = line
        return self.leads

    def _compare(self, process: int) -> None:
        """Print the error that another rank had alone, and that rank 0 saw only as its absence."""
        mpi = sys.modules.get("mpi4py.MPI")
        if self._joined and os.getpid() == process and mpi and not mpi.Is_finalized():
            for rank, line in enumerate(mpi.COMM_WORLD.gather(self._error) or ()):
                if line not in (None, self._error) and not line.count("Rank 0 has ended"):
                    print(f"trainmap: error on rank {rank}: {line}", file=sys.stderr, flush=True)
                    break
