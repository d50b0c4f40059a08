"""`tm.follow`."""

from __future__ import annotations

import contextlib
import glob
import numbers
import os
from collections.abc import Callable, Generator, Mapping
from typing import Any, Unpack

from ..api import CallOptions, checked_options
from ..backends.choose import choose_backend
from ..checkpoint.file import CheckpointFile
from ..functors.files.commit import PathLike
from ..functors.files.hdf5_locks import without_locks
from ..functors.runtime.machine import default_memory, parse_bytes
from ..functors.runtime.public import suggests_options
from ..functors.sources.adapters import trains
from ..functors.sources.hdf5.source import hdf5
from ..reducers.base import Reducer
from ..results.result import Result
from .folder import Pace
from .follower import Follower
from .plain_files import PlainFiles
from .recording import Recording
from .run_files import RunFiles
from .totals import check_reducers
from .updates import FollowedWork, Updates


@suggests_options(CallOptions)
def follow(
    reducers: Mapping[Any, Reducer],
    folder: PathLike,
    *,
    source: Callable[[Any], object] | None = None,
    idle: float | None = None,
    every: float = 1.0,
    checkpoint: PathLike | None = None,
    checkpoint_every: float | None = None,
    version: object = None,
    memory: float | str | None = None,
    **options: Unpack[CallOptions],
) -> Generator[Result]:
    """Reduce a run while its files appear, and yield a result whenever there is news.

    Each train is read once all its files are finished. Until then, ``result.report.waiting``
    says what it waits for. The last result equals that of `reduce` on the finished run, to
    rounding. A result stays as it is when later ones come.

    Parameters
    ----------
    reducers
        A dict from names to reducers. Those that cannot grow, which are `Median`, `Quantile` and
        `Write`, are refused at once.
    folder
        The folder of a European XFEL run, which need not exist yet. Or, for plain HDF5, a pattern
        of file names such as ``"scan/data_*.h5"``.
    source
        A function that gives anything that `trains` takes, such as ``AGIPD1M``. It gets an
        EXtra-data run, or for a pattern the list of files. It is called for each update, with the
        new part of the run where that is enough. The default is `trains`, or `hdf5`.
    idle
        End after this many seconds in which no file has appeared or changed. By default, go on
        until the loop is left or interrupted.
    every
        The least number of seconds between two results.
    checkpoint
        A file that keeps the work done so far. The same call goes on from there after a kill.
    checkpoint_every
        The seconds between commits. By default there is one after each update, as long as that
        costs under 4 % of the time.
    version
        Any value, which you change when something has changed that a checkpoint cannot see.
    memory
        The bytes for results, states and buffers, or a text such as ``"8 GB"``.
    **options
        How to run: `workers`, `backend`, `progress`, `on_error`, `timeout`, `retries` and `seed`.

    Examples
    --------
    >>> from extra_data.components import AGIPD1M
    >>> truth = tm.testing.write_run("r0001", trains=12, frames=4, module_shape=(8, 4))
    >>> for result in tm.follow({"total": tm.Sum()}, "r0001", source=AGIPD1M, idle=0):
    ...     frames = int(result["total"]["count"].max())
    >>> frames
    48
    """
    check_reducers(reducers)
    if source is not None and not callable(source):
        raise TypeError(
            f"source= takes a function of the run, such as AGIPD1M, not a {type(source).__name__}."
        )
    make_source = source or (hdf5 if is_pattern(folder) else trains)
    return follow_jobs(
        lambda opened: FollowedWork(reducers, trains(make_source(opened))),
        {"reducers": reducers, "source": source, "version": version},
        folder,
        idle=idle,
        every=every,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        memory=memory,
        **options,
    )


def is_pattern(folder: PathLike) -> bool:
    return glob.has_magic(os.fspath(folder)) and not os.path.isdir(folder)


def follow_jobs(
    make_job: Callable[[Any], FollowedWork],
    identity: Mapping[str, object],
    folder: PathLike,
    *,
    idle: float | None,
    every: float,
    checkpoint: PathLike | None = None,
    checkpoint_every: float | None = None,
    memory: float | str | None = None,
    **options: Any,
) -> Generator[Result]:
    """`follow` for the command line, whose reducers depend on the source.

    Arguments are checked here and now, and not when the first result is asked for. `identity` is
    what a checkpoint must have been made for.
    """
    pace: Pace = options.pop("_pace", Pace())
    checked, tuning = checked_options(options)
    for name, seconds in (("idle", 0 if idle is None else idle), ("every", every)):
        if not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
            raise ValueError(f"{name} must be 0 or more seconds, not {seconds!r}.")
    limit = default_memory() if memory is None else parse_bytes(memory)
    where = os.path.abspath(os.path.expanduser(folder))
    recording: Recording
    if is_pattern(folder):
        recording = PlainFiles(where, pace)
    elif os.path.exists(where) and not os.path.isdir(where):
        raise ValueError(
            f"{folder} is no folder. Give a run's folder, or a pattern such as 'data_*.h5'."
        )
    else:
        recording = RunFiles(where, pace, checked.skips)
    kept = None
    if checkpoint is not None:
        job = {**identity, "folder": where, "seed": checked.seed}
        kept = CheckpointFile.of(checkpoint, checkpoint_every, job)
    elif checkpoint_every is not None:
        raise ValueError("checkpoint_every= needs checkpoint=, the path of the file.")

    def results() -> Generator[Result]:
        with choose_backend(checked) as backend:
            if backend.follow():  # The MPI ranks other than 0 serve until the end.
                return
            updates = Updates(checked, backend, recording, make_job, limit, tuning, kept)
            follower = Follower(recording, updates, kept, idle, every, checked.skips, pace)
            with contextlib.closing(follower.results()) as coming:
                while True:
                    with without_locks():  # The body of the user's loop keeps HDF5's default.
                        result = next(coming, None)
                    if result is None:
                        return
                    yield result
                    del result  # It may be large, so it goes before the next is made.

    return results()
