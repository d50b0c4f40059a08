"""The manual's batch scripts on a real SLURM. It needs root, so only ``make slurm`` runs it."""

import re
from pathlib import Path

import dask_strangers
import h5py
import numpy as np
import pytest
from slurm_cluster import CPUS, slurm

import trainmap as tm

PAGE = Path(__file__).resolve().parents[3] / "docs" / "clusters.md"
ONE_NODE, MPI, DASK = re.findall(r"^```sh\n(#!/bin/bash\n.*?)^```", PAGE.read_text(), re.M | re.S)
# The scripts ask for more than this cluster has. Options of sbatch overrule them.
BOTH_HOSTS = ["--nodes=2", f"--ntasks-per-node={CPUS}"]
CELLS = 32


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with slurm(tmp_path_factory.mktemp("slurm")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tm.testing.write_run(tmp_path_factory.mktemp("run"), trains=32, frames=CELLS)


def submit(script, host, run, folder, *options):
    (folder / "dark.sh").write_text(script)
    host.sbatch(folder, *options, folder / "dark.sh", run.folder)
    return tm.load(folder / "dark.h5")


@pytest.fixture(scope="module")
def on_one_node(hosts, run, tmp_path_factory):
    return submit(ONE_NODE, hosts[0], run, tmp_path_factory.mktemp("one-node"))


def test_the_script_for_one_node_gives_the_mean_of_each_cell(on_one_node, run):
    frames, cells = [], []
    for path in sorted(Path(run.folder).glob("*AGIPD00*.h5")):
        with h5py.File(path) as file:
            image = file[f"INSTRUMENT/{run.sources[0]}/image"]
            frames.append(image["data"][:])
            cells.append(image["cellId"][:].ravel())
    frames, cells = np.concatenate(frames), np.concatenate(cells)
    [result] = on_one_node.values()
    expected = [frames[cells == cell].mean(0, np.float64) for cell in result["cellId"].values]
    assert len(expected) == CELLS
    np.testing.assert_allclose(result["mean"].squeeze(), expected, rtol=1e-5, atol=1e-5)
    assert (on_one_node.report.backend, on_one_node.report.workers) == ("processes", CPUS)


@pytest.mark.parametrize(("backend", "script"), [("mpi", MPI), ("dask", DASK)], ids=["mpi", "dask"])
def test_two_hosts_give_the_same_bits(backend, script, on_one_node, hosts, run, tmp_path):
    first, second = hosts
    sent_before = second.bytes_sent()
    result = submit(script, first, run, tmp_path, *BOTH_HOSTS)
    assert result.report.backend == backend and list(result) == list(on_one_node)
    for name, expected in on_one_node.items():
        for key, variable in expected.variables.items():
            assert result[name][key].values.tobytes() == variable.values.tobytes(), (name, key)
        # The second host has done shares, since more than a cell's mean has come from it.
        assert second.bytes_sent() - sent_before > expected["mean"][0].nbytes


def test_the_dask_script_lets_no_stranger_in(hosts, run, tmp_path):
    """After the script's own work, a client without the credentials tries from each host."""
    stranger = f'env -u DASK_CONFIG python {dask_strangers.__file__} "$DASK_CONFIG/address"'
    visit = f"srun --overlap --ntasks-per-node=1 --ntasks=2 --output=admitted-%t {stranger}\n"
    assert submit(DASK + visit, hosts[0], run, tmp_path, *BOTH_HOSTS).report.backend == "dask"
    said = [path.read_text().splitlines()[-1] for path in tmp_path.glob("admitted-*")]
    assert said == ["[]", "[]"]
    assert not list(tmp_path.glob("dask-*")), "the credentials outlive the job"


@pytest.mark.parametrize(
    ("options", "workers", "mebibytes"),
    [(["--cpus-per-task=1", "--mem=1000"], 1, 1000), (["-c2", "--mem-per-cpu=600"], 2, 1200)],
)
def test_the_defaults_follow_the_allocation(hosts, tmp_path, options, workers, mebibytes):
    plan = "tm.plan(dict(total=tm.Sum()), [1])"
    code = f"import trainmap as tm; print(tm.default_workers(), {plan}.memory)"
    output = hosts[0].sbatch(tmp_path, *options, f"--wrap=python -c '{code}'")
    assert output.split() == [str(workers), str((mebibytes << 20) * 4 // 5)]
