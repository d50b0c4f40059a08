"""The verbs: map, reduce, plan and watch."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypedDict, Unpack

from .engine.call import Call, warn_of_skips
from .engine.empty import refuse_no_trains
from .engine.map import run_foreign, run_map
from .engine.reduce import Reduction
from .functors.files.commit import PathLike
from .functors.functor import Functor
from .functors.runtime.public import suggests_options
from .functors.runtime.workspace import own_loop
from .functors.sources.adapters import trains
from .functors.sources.pasha import is_foreign, unwrap
from .functors.steps.arguments import TRAIN, check_parameters, summary
from .functors.steps.choose_trains import positions
from .planning.plan import Plan
from .planning.tuning import DEFAULT, Tuning
from .reducers.base import Reducer
from .results.report import Report
from .results.result import Result
from .workers.options import Options, Progress


class CallOptions(TypedDict, total=False):
    """How a call runs. `reduce`, `plan`, `watch` and the analyses take these as keywords.

    Attributes
    ----------
    workers
        How many shares are worked on at once. The default is `default_workers`.
    backend
        ``"processes"``, ``"threads"``, ``"serial"``, ``"mpi"`` or a ``distributed.Client``.
    progress
        Whether to show a bar, or a function to call as ``progress(done, total)``.
    on_error
        ``"raise"``, or ``"skip"`` to go on without a train that fails.
    timeout
        The seconds that one train may take before its worker is ended.
    retries
        How often a share is replayed after its worker has died.
    seed
        The seed of `rng`.
    """

    workers: int | None
    backend: Any
    progress: Progress
    on_error: str
    timeout: float | None
    retries: int
    seed: int


class ReduceOptions(CallOptions, total=False):
    """All the keywords of `reduce`, for a function that passes them on as ``**options``.

    Attributes
    ----------
    memory
        The most that the call may hold, in bytes or as a text such as ``"8 GB"``.
    checkpoint, checkpoint_every
        A file that keeps the work done so far, and the seconds between its commits.
    version
        Any value, which you change when something has changed that a checkpoint cannot see.
    only
        An index, or several, to work on alone.
    """

    memory: float | str | None
    checkpoint: PathLike | None
    checkpoint_every: float | None
    version: Any
    only: Any


@suggests_options()
def map(
    kernel: Callable[[int, Any, Any], object],
    source: Any,
    *,
    workers: int | None = None,
    backend: Any = "processes",
    progress: Progress = None,
    on_error: str = "raise",
    timeout: float | None = None,
    idempotent: bool = False,
    retries: int = 3,
    seed: int = 0,
    only: Any = None,
) -> Report:
    """Call ``kernel(index, train_id, data)`` for each train that has data, in parallel.

    The kernel hands back its results by writing to arrays from `alloc`.

    Parameters
    ----------
    source
        A functor, or anything that `trains` takes.
    workers
        How many trains are worked on at once. The default is `default_workers`.
    backend
        ``"processes"``, ``"threads"``, ``"serial"``, ``"mpi"`` or a ``distributed.Client``.
    progress
        Whether to show a bar; by default for long work in a terminal or notebook. A function
        is called as ``progress(done, total)`` instead.
    on_error
        ``"raise"``, or ``"skip"`` to go on without a train that fails, and list it in the report.
    timeout
        The seconds that one train may take before its worker is ended.
    idempotent
        Whether the kernel may safely run twice on a train, so that a dead worker is replaced.
    retries
        How often a share is replayed after its worker has died.
    seed
        The seed of `rng`.
    only
        An index, or several, to work on alone.

    Returns
    -------
    Report
        What ran and what did not. Under MPI, ranks other than 0 get None.

    Examples
    --------
    >>> frames = np.arange(6).reshape(3, 2)
    >>> total = tm.alloc(len(frames))
    >>> def kernel(index, train_id, data):
    ...     total[index] = data.sum()
    >>> tm.map(kernel, frames).processed
    3
    >>> total
    array([1., 5., 9.])
    """
    _check_kernel(kernel)
    options = Options(
        workers=workers,
        backend=backend,
        progress=progress,
        on_error=on_error,
        timeout=timeout,
        retries=retries,
        seed=seed,
    )
    with Call(options) as call:
        if call.backend.follow():
            return None  # type: ignore[return-value]
        source = unwrap(source)
        if is_foreign(source) and only is None and not options.skips:
            report = run_foreign(call, kernel, source, call.backend.workers, idempotent=idempotent)
        else:
            source = trains(source)
            refuse_no_trains(source)
            chosen = None if only is None else positions(only, source.train_ids)
            report = run_map(call, kernel, source, idempotent=idempotent, only=chosen)
    warn_of_skips(report)
    return report


@suggests_options(CallOptions)
def reduce(
    reducers: Mapping[Any, Reducer],
    source: Any,
    *,
    memory: float | str | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float | None = None,
    version: Any = None,
    only: Any = None,
    **options: Unpack[CallOptions],
) -> Result:
    """Run reducers over a source, in as few passes as their states allow.

    The result has the same bits for any number of workers, any back end and any `memory`.

    Parameters
    ----------
    reducers
        A dict from names to reducers, such as ``{"noise": tm.MeanStd("data", by="cellId")}``.
    source
        A functor, or anything that `trains` takes.
    memory
        The most that the call may hold in all its processes, in bytes or as a text such as
        ``"8 GB"``. The default is four fifths of what the machine, the cgroup or SLURM allows.
    checkpoint
        A file that keeps the work done so far. The same call goes on from there after a kill,
        and gives the same bits. If the file belongs to another job, `CheckpointError` says why.
    checkpoint_every
        The seconds between commits, or 0 for one after every share. The default is 10, or as
        much longer as keeps their cost to 4 % of the time.
    version
        Any value, which you change when something has changed that a checkpoint cannot see.
    only
        An index, or several, to work on alone.
    **options
        How the call runs: `workers`, `backend`, `progress`, `on_error`, `timeout`, `retries` and
        `seed`, which `CallOptions` describes.

    Returns
    -------
    Result
        An ``xarray.Dataset`` for each name, and a report. Under MPI, ranks other than 0 get None.

    Examples
    --------
    >>> result = tm.reduce({"total": tm.Sum(), "all": tm.Collect()}, np.arange(4))
    >>> int(result["total"]["sum"]), result["all"]["value"].values
    (6, array([0, 1, 2, 3]))
    """
    checked, tuning = checked_options(options)
    with Call(checked) as call:
        if call.backend.follow():
            return None  # type: ignore[return-value]
        reduction = _reduction(
            call,
            reducers,
            _chosen(reducers, source, only),
            memory,
            checkpoint,
            checkpoint_every,
            version,
            tuning,
        )
        with reduction.running():
            while not reduction.finished:
                reduction.step()
        result = reduction.result()
    warn_of_skips(result.report)
    return result


@suggests_options(CallOptions)
def plan(
    reducers: Mapping[Any, Reducer],
    source: Any,
    *,
    memory: float | str | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float | None = None,
    version: Any = None,
    only: Any = None,
    **options: Unpack[CallOptions],
) -> Plan:
    """How `reduce` would run with the same arguments: its shares, bytes and peak memory.

    It reads the labels of the groups, and runs your own steps on one train. It takes all the
    arguments of `reduce`, but opens no checkpoint: the plan is that of a fresh start.

    Parameters
    ----------
    reducers
        A dict from names to reducers, such as ``{"noise": tm.MeanStd("data", by="cellId")}``.
    source
        A functor, or anything that `trains` takes.
    memory
        The most that the call may hold in all its processes, in bytes or as a text such as ``"8
        GB"``. The default is four fifths of what the machine, the cgroup or SLURM allows.
    checkpoint, checkpoint_every, version
        They change nothing here, and are taken so that one set of arguments serves both calls.
    only
        An index, or several, to work on alone.
    **options
        How the call runs: `workers`, `backend`, `progress`, `on_error`, `timeout`, `retries` and
        `seed`, which `CallOptions` describes.

    Examples
    --------
    >>> print(tm.plan({"total": tm.Sum()}, np.zeros((100, 10)), workers=2, memory="1 GB"))
    Plan: 100 trains in 8 shares and 1 pass
      to read: 8 kB
      peak memory: ... of 1 GB, with 2 workers
      pass 1: total; 8 shares by train
        why: no other way to cut these rows would gain anything
    """
    checked, tuning = checked_options(options)
    with Call(checked) as call:
        if call.backend.follow():
            return None  # type: ignore[return-value]
        return Reduction(
            call, reducers, _chosen(reducers, source, only), memory, tuning=tuning, only_plans=True
        ).plan


@suggests_options(CallOptions)
@own_loop
def watch(
    reducers: Mapping[Any, Reducer],
    source: Any,
    *,
    every: float = 1.0,
    memory: float | str | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float | None = None,
    version: Any = None,
    only: Any = None,
    **options: Unpack[CallOptions],
) -> Generator[Result]:
    """`reduce`, but yield a partial result at most `every` so many seconds, and the whole one last.

    ``result.coverage`` tells how much of the work is in it. Leaving the loop ends the workers.
    They wait while the loop's body runs, once they have finished the shares in hand. With a
    `checkpoint`, a later call goes on from where the loop was left.

    Parameters
    ----------
    reducers
        A dict from names to reducers, such as ``{"noise": tm.MeanStd("data", by="cellId")}``.
    source
        A functor, or anything that `trains` takes.
    every
        The least number of seconds between two results.
    memory
        The most that the call may hold in all its processes, in bytes or as a text such as ``"8
        GB"``. The default is four fifths of what the machine, the cgroup or SLURM allows.
    checkpoint
        A file that keeps the work done so far. The same call goes on from there after a kill.
    checkpoint_every
        The seconds between commits, or 0 for one after every share.
    version
        Any value, which you change when something has changed that a checkpoint cannot see.
    only
        An index, or several, to work on alone.
    **options
        How the call runs: `workers`, `backend`, `progress`, `on_error`, `timeout`, `retries` and
        `seed`, which `CallOptions` describes.

    Examples
    --------
    >>> for result in tm.watch({"total": tm.Sum()}, np.arange(100), every=0):
    ...     if result.coverage >= 0.5:
    ...         break
    >>> int(result["total"]["count"])
    50
    """
    checked, tuning = checked_options(options)
    with Call(checked) as call:
        if call.backend.follow():
            return
        reduction = _reduction(
            call,
            reducers,
            _chosen(reducers, source, only),
            memory,
            checkpoint,
            checkpoint_every,
            version,
            tuning,
        )
        with reduction.running():
            shown = time.monotonic()
            while not reduction.finished:
                grown = reduction.step() and not reduction.stale and not reduction.finished
                if grown and time.monotonic() - shown >= every:
                    yield reduction.result()
                    shown = time.monotonic()
        result = reduction.result()
    warn_of_skips(result.report)
    yield result


def _check_kernel(kernel: object) -> None:
    if isinstance(kernel, Reducer | Mapping):
        raise TypeError(
            "tm.map takes a kernel. For reducers, call tm.reduce({name: reducer}, ...)."
        )
    if not callable(kernel):
        raise TypeError(f"tm.map takes the kernel first, and a {type(kernel).__name__} is none.")
    if inspect.isgeneratorfunction(kernel) or inspect.iscoroutinefunction(kernel):
        raise TypeError(
            "A kernel with yield or async would never run. To hand back values, return them from "
            "an apply() step, and gather them with tm.Collect."
        )
    check_parameters(kernel, "tm.map", TRAIN)


def _reduction(
    call: Call,
    reducers: Mapping[Any, Reducer],
    source: Functor,
    memory: float | str | None,
    checkpoint: PathLike | None,
    every: float | None,
    version: object,
    tuning: Tuning,
) -> Reduction:
    if checkpoint is None:
        if every is not None:
            raise ValueError("checkpoint_every= needs checkpoint=, the path of the file.")
        return Reduction(call, reducers, source, memory, tuning=tuning)
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint= is the path of a file, not {checkpoint!r}.")
    from .checkpoint.checkpoint import Checkpoint

    job = {"source": source, "reducers": reducers, "seed": call.options.seed, "version": version}
    observer = Checkpoint.of(checkpoint, every, job, tuning)
    return Reduction(call, reducers, source, memory, tuning=tuning, observer=observer)


def _chosen(reducers: object, source: Any, only: Any) -> Functor:
    """The source to reduce, once the two arguments are what they should be."""
    if isinstance(source, Mapping) and any(isinstance(each, Reducer) for each in source.values()):
        raise TypeError("The reducers come first, and the source second.")
    for name, each in reducers.items() if isinstance(reducers, Mapping) else ():
        if isinstance(each, type) and issubclass(each, Reducer):
            raise TypeError(f"The reducer {name!r} lacks its brackets: {each.__name__}().")
        if not isinstance(each, Reducer):
            raise TypeError(
                f"{name!r} must be a reducer, such as tm.Sum('data'), not {summary(each)}. A "
                "function of your own goes into apply_frames(), or a subclass of tm.Reducer."
            )
    functor = trains(source)
    return functor if only is None else functor[only]


def checked_options(options: Mapping[str, Any]) -> tuple[Options, Tuning]:
    """The options of a call, and the tuning, which tests pass in as ``_tuning=``."""
    given = dict(options)
    tuning = given.pop("_tuning", DEFAULT)
    return Options(**given), tuning
