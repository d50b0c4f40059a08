"""SLURM's variables. ``make slurm`` checks two of these cases on a real one."""

import os

import pytest

import trainmap as tm
from trainmap.functors.runtime.machine import memory_limit


@pytest.fixture
def allocate(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"MEM_PER_NODE": 500}, 500),
        ({"MEM_PER_CPU": 100, "CPUS_ON_NODE": 6, "CPUS_PER_TASK": 3}, 600),
        ({"MEM_PER_CPU": 100, "JOB_CPUS_PER_NODE": 4}, 400),
        ({"MEM_PER_CPU": 100, "JOB_CPUS_PER_NODE": "4(x2)", "CPUS_PER_TASK": 2}, 200),
        ({"MEM_PER_GPU": 150, "GPUS_ON_NODE": 2}, 300),
    ],
)
def test_the_budget_is_four_fifths_of_the_allocation(allocate, variables, mebibytes):
    allocate(**variables)
    assert tm.plan({"total": tm.Sum()}, [1]).memory == (mebibytes << 20) * 4 // 5


@pytest.mark.parametrize("value", [0, "", "all", 1 << 40])
def test_an_allocation_without_a_usable_limit_leaves_that_of_the_machine(allocate, value):
    of_the_machine = memory_limit()
    allocate(MEM_PER_NODE=value)
    assert memory_limit() == of_the_machine
