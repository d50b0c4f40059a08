"""One suite on all five back ends."""

import json

import pytest
from backend_suite import EVERYWHERE, ON_CLUSTERS, Site
from clusters import dask_client, mpiexec

MPI_CASES = [
    *(case.__name__ for case in EVERYWHERE + ON_CLUSTERS),
    "nothing_forks",
    "a_held_watch_gives_way_to_the_next_call",
    "the_programs_own_messages_stay_apart",
    "arrays_travel_in_pieces",
    "waiting_ranks_sleep",
    "a_kernel_cannot_call_mpi",
]


@pytest.mark.parametrize("case", EVERYWHERE)
@pytest.mark.parametrize("backend", ["serial", "threads", "processes"])
def test_on_one_node(backend, case, tmp_path):
    case(Site(backend, tmp_path))


@pytest.fixture(scope="module")
def client():
    with dask_client(2) as client:
        yield client


@pytest.mark.parametrize("case", EVERYWHERE + ON_CLUSTERS)
def test_on_dask(client, case, tmp_path):
    case(Site(client, tmp_path))


def test_under_mpi(tmp_path):
    """All cases are one test, or each process of a parallel test run would launch them all."""
    assert mpiexec(3, "suite", tmp_path) == (0, "")
    for rank in range(3):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert sorted(failures) == sorted(MPI_CASES)
        assert not any(failures.values()), "\n".join(filter(None, failures.values()))
