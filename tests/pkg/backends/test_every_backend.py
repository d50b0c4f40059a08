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


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi")
    assert mpiexec(3, "suite", folder) == (0, "")
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("name", MPI_CASES)
def test_under_mpi(ranks, name):
    for failures in ranks:
        assert failures[name] is None, failures[name]
