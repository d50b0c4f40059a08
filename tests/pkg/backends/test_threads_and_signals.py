"""Calls from programs with threads, signal handlers and limits of their own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest
from leaks import is_gone, nothing_left, run, start, wait_until

import trainmap as tm

LOCAL = ["processes", "threads", "serial"]


@pytest.fixture(autouse=True)
def tidy():
    with nothing_left():
        yield


def test_a_program_may_end_in_the_middle_of_a_watch():
    program = """
        import numpy as np, trainmap as tm
        results = tm.watch({"s": tm.Sum()}, np.arange(1000), every=0, workers=2)
        print(next(results).coverage < 1)
    """
    assert run(program, timeout=40) == ("True\n", "")


def test_a_forked_copy_of_a_watch_leaves_its_workers_alone():
    results = tm.watch({"s": tm.Sum()}, range(1000), every=0, workers=2)
    next(results)
    if not (child := os.fork()):
        try:
            results.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    *_, result = results
    assert result["s"]["sum"] == 499500 and not result.report.replays


def test_a_program_may_ignore_its_children():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert tm.map(lambda *train: None, range(9), workers=2).processed == 9
        with pytest.raises(tm.WorkerDied, match="index 0.*SIGCHLD"):
            tm.map(lambda *train: os._exit(1), [0])
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_another_thread_may_be_waiting_for_input():
    program = """
        import os, sys, threading, trainmap as tm
        threading.Thread(target=sys.stdin.readline, daemon=True).start()
        print(tm.map(lambda *train: None, range(5), workers=2).processed, flush=True)
        os._exit(0)
    """
    with start(program, stdin=subprocess.PIPE) as process:
        try:
            process.wait(40)
        finally:
            os.killpg(process.pid, signal.SIGKILL) if process.poll() is None else None
        assert process.stdout.read() == "5\n"


def test_another_thread_may_be_printing():
    program = """
        import os, sys, threading, trainmap as tm
        sys.stdout = open(os.devnull, "w")
        def chatter():
            while True:
                print("x" * 10_000)
        tm.map(print, [0])
        threading.Thread(target=chatter, daemon=True).start()
        for _ in range(4):
            tm.map(lambda *train: print(train, flush=True), range(4), workers=4, timeout=20)
        os._exit(0)
    """
    run(program)


def test_what_a_kernel_prints_outlives_its_worker():
    program = """
        import concurrent.futures, os, trainmap as tm
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(tm.map, lambda *train: print("pooled", end=" "), [0]).result()
        try:
            tm.map(lambda *train: print("last words") or os._exit(1), [0])
        except tm.WorkerDied:
            pass
    """
    assert run(program) == ("pooled last words\n", "")


def test_an_import_may_begin_at_the_moment_of_the_fork(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, time\n__main__.begun.set()\ntime.sleep(0.2)"
    )
    program = """
        import os, sys, threading, trainmap as tm
        sys.path.append(sys.argv[1])
        begun = threading.Event()
        def begin():
            if not begun.is_set():
                threading.Thread(target=__import__, args=("slow",)).start()
                begun.wait()
        os.register_at_fork(before=begin)
        print(tm.map(lambda *train: __import__("slow"), [0], timeout=20).processed)
    """
    assert run(program, tmp_path)[0] == "1\n"


def test_ctrl_c_at_the_moment_of_the_fork_is_not_lost():
    program = """
        import os, signal, threading, time, psutil, trainmap as tm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
        os.register_at_fork(
            after_in_parent=lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(0.05)
        )
        try:
            tm.map(lambda *train: time.sleep(20), [0])
        except KeyboardInterrupt:
            print(psutil.Process().children())
    """
    assert run(program) == ("[]\n", "")


def test_a_lack_of_descriptors_is_explained():
    program = """
        import resource, time, trainmap as tm
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        try:
            tm.map(lambda *train: time.sleep(3600), range(64), workers=64)
        except OSError as error:
            print(error.__notes__)
        print(tm.map(lambda *train: None, range(5), workers=2).processed)
    """
    out, _ = run(program)
    assert "fewer workers" in out and out.endswith("5\n")


def test_a_child_of_the_kernel_may_exit(capfd):
    codes = tm.alloc(4, int)

    def kernel(index, train_id, data):
        if not (child := os.fork()):
            sys.exit(7)
        codes[index] += os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    tm.map(kernel, range(4), workers=2)
    assert (codes == 7).all() and "Traceback" not in capfd.readouterr().err


def test_a_pause_of_the_caller_is_no_timeout():
    """Share 1 waits for the caller, as it does when its records have filled the connection."""
    resumed, begun = tm.alloc((), bool), tm.alloc((), bool)

    def kernel(index, train_id, data):
        if index:
            begun[()] = True
            wait_until(lambda: resumed)
        else:
            wait_until(lambda: begun)
        time.sleep(0.15)

    def pause(done, total):
        if not resumed:
            time.sleep(2.1)
            resumed[()] = True

    assert tm.map(kernel, range(2), workers=2, timeout=2, progress=pause).processed == 2


def test_blas_gets_one_thread_whichever_thread_calls():
    out, _ = run("""
        import concurrent.futures, numpy, threadpoolctl, trainmap as tm
        def threads():
            return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        def kernel(*train):
            print(threads())
        threadpoolctl.threadpool_limits(2)
        tm.map(kernel, [0])
        concurrent.futures.ThreadPoolExecutor().submit(tm.map, kernel, [0]).result()
        kernel()
    """)
    assert out.split() == ["1", "1", "2"]


def test_a_call_leaves_no_blas_threads_to_spin_and_blas_starts_them_when_it_needs_them():
    out, _ = run("""
        import os, numpy as np, threadpoolctl, trainmap as tm
        def threads():
            return len(os.listdir("/proc/self/task"))
        threadpoolctl.threadpool_limits(2)
        for _ in range(2):
            tm.map(lambda *train: None, [0])
            idle = threads()
            product = np.ones((400, 400)) @ np.ones((400, 400))
            print(idle, threads() > idle, (product == 400).all())
    """)
    assert out.splitlines() == ["1 True True"] * 2


SLEEPERS = """
    import os, signal, sys, time, traceback
    import trainmap as tm
    signal.signal(signal.SIGINT, signal.default_int_handler)
    def kernel(index, train_id, data):
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(3600)
    try:
        tm.map(kernel, range(100), workers=2, backend=sys.argv[1])
    except KeyboardInterrupt:
        traceback.print_exc()
    print(tm.map(lambda *train: None, range(5)).processed)
"""


@pytest.mark.parametrize(
    ("send", "backend"), [(os.killpg, LOCAL[0]), *((os.kill, b) for b in LOCAL[:2])]
)
def test_ctrl_c_gives_one_traceback_and_the_next_call_works(send, backend):
    with start(SLEEPERS, backend) as program:
        workers = [int(program.stdout.readline()) for _ in range(2)]
        send(program.pid, signal.SIGINT)
        out, err = program.communicate(timeout=60)
    assert out == "5\n" and err.count("Traceback") == 1 and all(map(is_gone, workers))


def test_workers_die_with_their_parent():
    with start(SLEEPERS, "processes") as program:
        workers = [int(program.stdout.readline()) for _ in range(2)]
        program.kill()
        wait_until(lambda: all(map(is_gone, workers)))


def test_threads_may_call_at_once():
    totals = {}

    def call(number):
        for backend in LOCAL * 2:
            result = tm.reduce({"s": tm.Sum()}, np.arange(100) * number, backend=backend, workers=2)
            totals.setdefault(number, set()).add(int(result["s"]["sum"]))

    threads = [threading.Thread(target=call, args=(number,)) for number in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {number: {4950 * number} for number in (1, 2, 3)}


@pytest.mark.parametrize("backend", LOCAL)
def test_a_kernel_may_map_and_open_a_run(backend, tmp_path):
    tm.testing.write_run(tmp_path, None, trains=5)
    out = tm.alloc((4, 3), int)

    def outer(index, train_id, data):
        before = tm.worker_id(), tm.rng()
        tm.map(
            lambda inner, _, value: out.__setitem__((index, inner), value),
            [len(tm.trains(tmp_path))] * 3,
        )
        assert (tm.worker_id(), tm.rng()) == before

    tm.map(outer, range(4), workers=2, backend=backend)
    assert (out == 5).all()


def test_a_daemon_process_may_call():
    out = tm.alloc(3)
    arguments = (lambda index, train_id, data: out.__setitem__(index, data), [1, 2, 3])
    daemon = multiprocessing.get_context("fork").Process(target=tm.map, args=arguments, daemon=True)
    daemon.start()
    daemon.join()
    daemon.close()
    assert out.tolist() == [1, 2, 3]


def test_no_hang_while_another_thread_reads_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((8, 20_000)), compression="lzf")
    stop = threading.Event()

    def read():
        with h5py.File(tmp_path / "a.h5") as file:
            while not stop.is_set():
                file["x"][:]

    thread = threading.Thread(target=read)
    thread.start()
    try:
        for _ in range(5):
            result = tm.reduce({"s": tm.Sum()}, tm.hdf5(tmp_path / "a.h5", "x"), timeout=60)
            assert (result["s"]["sum"] == 8).all()
    finally:
        stop.set()
        thread.join()


def test_output_of_kernels_is_printed_once():
    out, _ = run("""
        import trainmap as tm
        print("before")
        tm.map(lambda index, train_id, data: print(data), "a b c".split(), workers=1)
    """)
    assert out.split() == ["before", "a", "b", "c"]
