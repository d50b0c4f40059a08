"""A worker may use OpenMP although the caller has, whose helper threads a fork leaves behind."""

import ctypes.util

import pytest
from leaks import run


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="GNU OpenMP is not installed")
def test_a_kernel_gets_one_thread_or_as_many_as_it_names():
    out, _ = run("""
        import concurrent.futures, ctypes, threading, trainmap as tm
        found, settings = tm.alloc(3, int), threading.local()

        def team_size(asked):
            members = []
            region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(members.append)
            openmp.GOMP_parallel(region, None, asked, 0)
            return len(members)

        def kernel(*train):
            found[:] = team_size(0), team_size(3), settings.mark

        def call(mark):
            settings.mark = mark
            openmp.omp_set_num_threads(4)
            before = team_size(0)
            tm.map(kernel, [0], timeout=20)
            print(before, *found, team_size(0))

        for _ in range(2):
            tm.map(lambda *train: None, [0], timeout=20)
        openmp = ctypes.CDLL("libgomp.so.1")  # It comes with no import.
        call(7)
        concurrent.futures.ThreadPoolExecutor().submit(call, 8).result()
    """)
    assert out == "4 1 3 7 4\n4 1 3 8 4\n"


def test_a_kernel_may_set_up_pyfai_after_the_caller_has():
    pytest.importorskip("pyFAI")
    out, _ = run("""
        import os
        os.environ["OMP_NUM_THREADS"] = "4"
        import numpy as np, trainmap as tm
        from pyFAI.integrator.azimuthal import AzimuthalIntegrator
        frame = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)

        def integrator(distance):
            return AzimuthalIntegrator(distance, pixel1=1e-4, pixel2=1e-4, wavelength=1e-10)

        inherited, found = integrator(0.1), tm.alloc((2, 20))
        expected = inherited.integrate1d(frame, 20).intensity

        def kernel(index, train_id, is_new):
            found[index] = (integrator(0.1) if is_new else inherited).integrate1d(frame, 20)[1]

        tm.map(kernel, [False, True], workers=2, timeout=60)
        print(np.allclose(found, expected))
    """)
    assert out == "True\n"
