"""Calls from programs with threads, signal handlers and limits of their own."""

import os
import signal
import subprocess
import sys
import time

import pytest
from leaks import nothing_left, run, start, wait_until

import trainmap as tm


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
