"""Real clusters on this computer, which use loopback and shared memory alone."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fork_server
import pytest
from leaks import plain_install

RANKS = Path(__file__).with_name("mpi_ranks.py")
_LOCAL_MPI = {
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "shm",
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_IFACE": "lo",
    "OMPI_MCA_btl": "self,vader,sm",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# gforker spins for two seconds if the ranks' output closes before it has heard of their end.
_OUTPUT_OUTLIVES_THE_RANK = ["sh", "-c", 'tail -f /dev/null -s 0.02 --pid $$ & exec "$@"', "sh"]


@contextlib.contextmanager
def dask_client(workers, threads=1, **options):
    distributed = pytest.importorskip("distributed")
    dask = pytest.importorskip("dask")
    if options.get("processes", True):
        fork_server.start()
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            silence_logs=100,
            **options,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def mpiexec(ranks, *arguments, timeout=200):
    """Run a part of ``mpi_ranks.py``, and give the exit code and all that was printed."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    launcher = shutil.which("mpiexec.gforker", path=folders) or shutil.which(
        "mpiexec", path=folders
    )
    if launcher is None or importlib.util.find_spec("mpi4py") is None:
        pytest.skip("MPI is not installed")
    program = [sys.executable, RANKS, *arguments]
    if launcher.endswith("gforker"):
        program = [*_OUTPUT_OUTLIVES_THE_RANK, *program]
    command = [launcher, "-n", str(ranks), *program]
    with subprocess.Popen(
        command,
        env=plain_install() | _LOCAL_MPI,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode, output
