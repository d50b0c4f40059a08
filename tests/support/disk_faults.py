"""Real kills, full disks and read-only folders, each in a process of its own."""

import contextlib
import itertools
import multiprocessing
import os
import pathlib
import resource
import signal
import sys
import tempfile

NOBODY = 65534


def in_child(action):
    """The exit code of a forked process, and what `action` returned or raised in it."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        try:
            theirs.send(action())
        except Exception as error:
            theirs.send(error)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    outcome = None
    with contextlib.suppress(EOFError):
        outcome = ours.recv()
    child.join()
    return child.exitcode, outcome


def killed_at_each_step(action):
    """Runs `action` again and again, with SIGKILL at its first, second, ... call to the disk.

    Yields after each kill, and ends with the run that gets through.
    """

    def run(step):
        calls = itertools.count()

        def watch(frame, event, function):
            names = ("fsync", "replace", "unlink", "mkdir", "flush")
            on_disk = event == "c_call" and function.__name__ in names
            on_text = isinstance(getattr(function, "__self__", None), str | bytes)
            if on_disk and not on_text and next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(watch)
        action()
        sys.setprofile(None)

    for step in itertools.count():
        code, outcome = in_child(lambda: run(step))  # noqa: B023
        if code == 0:
            assert outcome is None and step >= 3, (outcome, step)
            return
        assert code == -signal.SIGKILL
        yield step


@contextlib.contextmanager
def full_disk(room):
    """The kernel refuses to let any file grow beyond `room` bytes. For use in a child."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(folder):
    """Folders and files below `folder` can only be read, even by root. For use in a child."""
    folders = [folder, *(path for path in folder.rglob("*") if path.is_dir())]
    for each in folders:
        each.chmod(0o555)
    root = os.geteuid() == 0
    if root:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if root:
            os.seteuid(0)
        for each in folders:
            each.chmod(0o755)


@contextlib.contextmanager
def public_folder():
    """A temporary folder that another user can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        yield pathlib.Path(folder)
