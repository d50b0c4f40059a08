"""Timing calls, and the memory of all their processes."""

import contextlib
import os
import statistics
import threading
import time

import psutil


def timed(call):
    start = time.perf_counter()
    answer = call()
    return time.perf_counter() - start, answer


def medians(calls, repeats=5):
    """The median seconds of each call. They take turns, after one round that is not counted."""
    rounds = [[timed(call)[0] for call in calls] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def tree_memory(pid):
    """Proportional set size of a process and its descendants, so that shared pages count once."""
    total = 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/smaps_rollup") as file:
            total += sum(int(line.split()[1]) for line in file if line.startswith("Pss:"))
    return total * 1024


def system_memory(pid):
    """All private and shared memory. Unlike a process's, it has shared pages that nobody maps."""
    with open("/proc/meminfo") as file:
        sizes = {line.split(":")[0]: int(line.split()[1]) for line in file}
    return 1024 * (sizes["AnonPages"] + sizes["Shmem"] + sizes["PageTables"])


def peak_memory(call, pid=None, gauge=tree_memory):
    """The most memory that a process and its descendants gain during a call."""
    pid = pid or os.getpid()
    samples, stop = [gauge(pid)], threading.Event()

    def sample():
        while not stop.wait(0.005):
            samples.append(gauge(pid))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        call()
    finally:
        stop.set()
        thread.join()
    return max(samples) - samples[0]
