"""Checks that a call leaves nothing behind, and a way to run a program of its own."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap
import threading
import time

import psutil


def _shared_files():
    """Those that this process has mapped. Other tests may use the folder at the same time."""
    with open("/proc/self/maps") as maps:
        return {line.split(None, 5)[-1] for line in maps if "/dev/shm/" in line}


def _resources():
    process = psutil.Process()
    return {
        "processes": {child.pid for child in process.children(recursive=True)},
        "threads": set(threading.enumerate()),
        "descriptors": {
            (number, os.readlink(path))
            for number in os.listdir("/proc/self/fd")
            if os.path.lexists(path := f"/proc/self/fd/{number}")
        },
        "shared memory": _shared_files(),
    }


@contextlib.contextmanager
def nothing_left():
    gc.collect()
    before = _resources()
    yield
    after = _resources()
    assert {kind: after[kind] - before[kind] for kind in after if after[kind] - before[kind]} == {}


def plain_install():
    """The environment for a program that finds none of these optional libraries.

    xarray loads them for its first dataset if they are there, which takes half a second.
    """
    return os.environ | {"ABSENT_LIBRARIES": "dask pint"}


def start(code, *arguments, **options):
    """A Python program in a process group of its own."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        command, start_new_session=True, env=plain_install(), **(pipes | options)
    )


def run(code, *arguments, timeout=120):
    """The output and the error output of a program that must succeed."""
    with start(code, *arguments) as program:
        try:
            out, err = program.communicate(timeout=timeout)
        finally:
            program.kill()
    assert program.returncode == 0, err
    return out, err


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
