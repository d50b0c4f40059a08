"""A program for ``mpiexec``: ``mpi_ranks.py PART FOLDER [CASE ...]``."""

import contextlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from mpi4py import MPI

import trainmap as tm

RANK = MPI.COMM_WORLD.rank
VALUES = 1.1 ** np.arange(64)


def a_held_watch_gives_way_to_the_next_call(site):
    loop = tm.watch({"sum": tm.Sum()}, VALUES, backend="mpi", every=0)
    next(loop, None)
    if result := site.reduce({"sum": tm.Sum()}, np.arange(5)):
        assert result["sum"]["sum"] == 10
        try:
            list(loop)
        except RuntimeError as error:
            assert "ended by a later call" in str(error)
        else:
            raise AssertionError("The loop went on.")


def the_programs_own_messages_stay_apart(site):
    world = MPI.COMM_WORLD
    sent = [world.isend(("mine", tag), 0, tag) for tag in (1, 2)]
    if result := site.reduce({"sum": tm.Sum()}, np.arange(5)):
        assert result["sum"]["sum"] == 10
        assert [world.recv(tag=tag) for tag in (1, 2) for _ in range(world.size)] == [
            ("mine", tag) for tag in (1, 2) for _ in range(world.size)
        ]
    MPI.Request.waitall(sent)


def arrays_travel_in_pieces(site):
    from trainmap.backends.mpi.link import RankLink

    whole, RankLink.piece_bytes = RankLink.piece_bytes, 10_007
    ramp = np.arange(50_000.0)
    if (found := site.collect(lambda index, train_id, data: ramp + index)) is not None:
        assert (found == ramp + np.arange(40)[:, None]).all()
    RankLink.piece_bytes = whole


def waiting_ranks_sleep(site):
    start = time.process_time()
    site.map(lambda index, train_id, data: time.sleep(1), [0])
    assert time.process_time() - start < 0.5


def a_kernel_cannot_call_mpi(site):
    try:
        site.map(lambda *_: tm.map(print, [1], backend="mpi"), [1])
    except RuntimeError as error:
        assert "A kernel cannot use backend='mpi'" in str(error)
    else:
        raise AssertionError("It did.")


def nothing_forks(site):
    import pytest

    from trainmap.functors.runtime.fork import forked_map

    forks, squares = [], tm.alloc(4, int)
    os.register_at_fork(before=lambda: forks.append(None))

    def kernel(index, train_id, data):
        squares[index] = data**2

    with pytest.warns(RuntimeWarning, match="MPI is initialised.*one worker and without its time"):
        tm.map(kernel, range(4), workers=2, timeout=60)
    with pytest.warns(RuntimeWarning, match="MPI is initialised"):
        assert [data for _, _, data in tm.trains(range(9)).stream().prefetch(2)] == list(range(9))
    assert forked_map(abs, [(-n,) for n in range(100)]) == list(range(100))
    assert squares.tolist() == [0, 1, 4, 9] and not forks

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINMAP_FORK_AFTER_MPI", "1")
        assert tm.map(kernel, range(4), workers=2).backend == "processes" and len(forks) == 2


OWN = [
    nothing_forks,
    a_held_watch_gives_way_to_the_next_call,
    the_programs_own_messages_stay_apart,
    arrays_travel_in_pieces,
    waiting_ranks_sleep,
    a_kernel_cannot_call_mpi,
]


def suite(folder, *names):
    """Each rank saves, for each case, its traceback or None. The last loop is left open."""
    import backend_suite

    global open_loop
    failures = {}
    for case in backend_suite.EVERYWHERE + backend_suite.ON_CLUSTERS + OWN:
        if case.__name__ in names or not names:
            (folder / case.__name__).mkdir(exist_ok=True)
            try:
                failures[case.__name__] = case(
                    backend_suite.Site("mpi", folder / case.__name__, RANK == 0)
                )
            except BaseException:
                failures[case.__name__] = traceback.format_exc()
    (folder / f"{RANK}.json").write_text(json.dumps(failures))
    open_loop = tm.watch({"all": tm.Collect()}, VALUES, backend="mpi", every=0)
    next(open_loop, None)


def killed_once(folder):
    checkpoint = folder / "all.ckpt"

    def kernel(index, train_id, data):
        if index == 50 and not (folder / "killed").exists():
            while not checkpoint.exists():
                time.sleep(0.01)
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return data

    source = tm.trains(VALUES).apply(kernel)
    options = {"backend": "mpi", "checkpoint": checkpoint, "checkpoint_every": 0}
    if result := tm.reduce({"all": tm.Collect()}, source, **options):
        assert (result["all"]["value"] == VALUES).all()
        print("resumed", result.report.resumed)


def uncaught_in_a_kernel(folder):
    tm.map(lambda index, train_id, data: 1 / (index - 7), VALUES, backend="mpi")


def uncaught_before_the_call(folder):
    if RANK == 1:
        raise OSError("This rank has no scratch folder.")
    tm.map(print, [], backend="mpi")


def one_call_too_few(folder):
    for _ in range(2 - RANK):
        tm.map(print, [], backend="mpi")


def huge_arrays(folder):
    size = (1 << 31) + 4099
    constants = np.resize(np.arange(251, dtype=np.uint8), size) if RANK == 0 else None
    source = tm.trains([1]).apply(lambda index, train_id, data: constants + np.uint8(data))
    if result := tm.reduce({"all": tm.Collect()}, source, backend="mpi", memory="100 GB"):
        found = result["all"]["value"].values[0]
        found -= 1
        print("equal", np.array_equal(found, constants), found.size)


def stuck_in_a_train(folder):
    def kernel(index, train_id, data):
        if index == 0:
            (folder / "stuck").touch()
            time.sleep(1000)
        while not (folder / "stuck").exists():
            time.sleep(0.01)
        raise OSError("A bad train.")

    from trainmap.backends.mpi import leader as mpi

    mpi.GRACE_SECONDS = 0.1
    with contextlib.suppress(OSError):
        tm.map(kernel, VALUES, backend="mpi")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
