"""How an MPI program ends. The cases that end well are in test_every_backend.py."""

import json

import pytest
from clusters import mpiexec


def test_one_rank_works_alone(tmp_path):
    cases = [
        "logs_and_warnings_reach_the_caller",
        "an_error_comes_back_with_its_train",
        "trains_are_skipped_and_dropped",
        "a_shared_array_is_refused_before_any_work",
        "a_kernel_cannot_call_mpi",
    ]
    assert mpiexec(1, "suite", tmp_path, *cases) == (0, "")
    assert json.loads((tmp_path / "0.json").read_text()) == dict.fromkeys(cases)


def test_a_restart_resumes_after_a_killed_rank(tmp_path):
    code, output = mpiexec(3, "killed_once", tmp_path)
    assert code != 0
    assert (tmp_path / "killed").exists(), output
    code, output = mpiexec(2, "killed_once", tmp_path)
    assert code == 0, output
    assert 0 < float(output.removeprefix("resumed")) <= 50 / 64


@pytest.mark.parametrize(
    ("ranks", "part", "words"),
    [
        (3, "uncaught_in_a_kernel", "raised at index 7, train 7"),
        (2, "uncaught_before_the_call", "OSError: This rank has no scratch folder"),
        (3, "stuck_in_a_train", "rank 1 is stuck in a train"),
        (2, "one_call_too_few", "Rank 1 has ended without making this call"),
    ],
)
def test_an_error_ends_all_ranks(tmp_path, ranks, part, words):
    code, output = mpiexec(ranks, part, tmp_path)
    assert code != 0
    assert words in output


@pytest.mark.soak
def test_arrays_of_over_2_gb_travel_both_ways(tmp_path):
    assert mpiexec(2, "huge_arrays", tmp_path) == (0, f"equal True {(1 << 31) + 4099}\n")
