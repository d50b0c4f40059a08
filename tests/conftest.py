import ctypes
import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Idle BLAS and OpenMP threads spin for a tenth of a second before they sleep. That is longer than
# most of the calls in these tests take.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Searching for garbage less often makes importing and compiling quicker. A module in this folder
# does the same for the programs that tests start.
gc.set_threshold(50_000)
STARTUP = Path(__file__).parent / "support" / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A fork takes time in proportion to the memory of the process, which grows fourfold as tests
# compile loops and load libraries. So these files and folders, which fork the most, run first.
FORKING = (
    "tests/pkg/workers/",
    "tests/pkg/test_pasha_context.py",
    "tests/pkg/engine/test_lost_writes.py",
    "tests/pkg/write/",
    "tests/functors/chunks/",
    "tests/functors/steps/test_random_chains.py",
    "tests/functors/cache/test_cache.py",
    "tests/pkg/checkpoint/",
    "tests/functors/fingerprint/test_recipes.py",
    "tests/pkg/engine/",
    "tests/pkg/backends/",
    "tests/pkg/cli/test_bench_and_demo.py",
    "tests/test_docs.py",
)


def pytest_collection_modifyitems(items):
    def turn(item):
        matches = (at for at, path in enumerate(FORKING) if item.nodeid.startswith(path))
        return next(matches, len(FORKING))

    items.sort(key=turn)


@pytest.fixture(scope="module", autouse=True)
def free_memory_returned():
    """glibc keeps the memory of large arrays that are gone, which makes each fork slower."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def pytest_runtest_setup():
    """Hide what outlives a test from the garbage collector.

    pyFAI and our checks for leaks collect garbage many times in a test, and each search through
    all the libraries and collected tests would take half a second.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data files beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data files are not beside the checkout")
    return folder


@pytest.fixture
def quick_followers(monkeypatch):
    """For followers that a test cannot give a pace, such as those of commands."""
    from arriving import QUICK

    monkeypatch.setattr("trainmap.following.api.Pace", lambda: QUICK)
