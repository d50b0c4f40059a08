"""``--follow``: a command's outputs, replaced again and again while the run is written."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import trainmap as tm

from ..following.api import follow_jobs, is_pattern
from ..following.updates import FollowedWork as Work
from ..following.updates import SourceError
from .display import Answer, counted, printable
from .errors import Failure, UsageError
from .euxfel import Run
from .inputs import Input
from .invocation import Invocation

if TYPE_CHECKING:
    from extra_data import DataCollection

    from ..kernels.analyses.analysis import Analysis

# The arguments that change no number in the result, so that a checkpoint does not mind them.
_HOW_TO_RUN = {
    *("workers", "backend", "scheduler", "memory", "on_error", "timeout", "idle", "every"),
    *("checkpoint", "checkpoint_every", "output", "plot", "force", "json", "log_file", "verbose"),
    *("paths", "action"),
}
_FILE_ARGUMENTS = ("constants", "mask", "geometry", "only_hits", "skip_hits")
_NOT_WITH_FOLLOW = {
    "aux": "The slow sources must be in the run that is followed.",
    "write": "Write the rows once the run has ended.",
    "cxi": "Write the hits once the run has ended.",
}


class FollowableWork(Protocol):
    """What is used of a command's job."""

    @property
    def analysis(self) -> Analysis: ...

    @property
    def deliver(self) -> Callable[[tm.Result], Answer]: ...


def follow(
    call: Invocation, make_job: Callable[[Invocation, list[Input]], FollowableWork]
) -> Answer | None:
    """Do a command's work on a run that is still being written, and give the last answer."""
    _check(call)
    call._args.force = True  # The outputs were checked at the start, and are our own from now on.
    latest: list[FollowableWork] = []

    def make_work(opened: DataCollection | list[str]) -> Work:
        found = _input(call, opened)
        try:
            latest[:] = [make_job(call, [found])]
        except Failure as error:  # The detector, the XGM or the chosen trains may be yet to come.
            raise SourceError from error
        analysis = latest[0].analysis
        return Work(analysis.reducers, analysis.source, analysis.finish)

    every = 1.0 if call.every is None else call.every
    results = follow_jobs(
        make_work, _identity(call), call.paths[0], idle=call.idle, every=every, **call.options
    )
    answer, show = None, _notebook_figure()
    with contextlib.closing(results):
        for result in results:
            answer = latest[0].deliver(result)
            print(printable(_status(result.report)), file=sys.stderr, flush=True)
            if call.plot is not None:
                show(call.plot)
    return answer


def _check(call: Invocation) -> None:
    if len(call.paths) > 1:
        raise UsageError("--follow takes one folder, or one quoted pattern such as 'data_*.h5'.")
    if call.dataset is not None and not is_pattern(call.paths[0]):
        raise UsageError("--follow with --dataset takes a quoted pattern, such as 'data_*.h5'.")
    for name, advice in _NOT_WITH_FOLLOW.items():
        if getattr(call, name) is not None:
            raise UsageError(f"--{name} does not go with --follow. {advice}")
    if call.median or call.quantile is not None:
        raise UsageError(
            "An exact median or quantile needs all rows at once, so it does not go with --follow. "
            "Use --mean or --histogram."
        )


def _identity(call: Invocation) -> dict[str, object]:
    """What a checkpoint must have been made for: the arguments, and the files that they name."""
    identity = {
        f"--{name.replace('_', '-')}": value
        for name, value in vars(call._args).items()
        if name not in _HOW_TO_RUN and value is not None and value is not False
    }
    for name in _FILE_ARGUMENTS:
        path = getattr(call, name)
        if path is not None and os.path.exists(path):
            status = os.stat(path)
            identity[f"the file {path}"] = status.st_size, status.st_mtime_ns
    return identity


def _input(call: Invocation, opened: DataCollection | list[str]) -> Input:
    if isinstance(opened, list):
        found = Input(call, opened)
        if found.kind == "run":
            raise UsageError("To follow a European XFEL run, give its folder and not a pattern.")
    else:
        found = Input(call, sorted(file.filename for file in opened.files))
        found.run = _PartOfRun(call, found.files, opened)
    found.name = call.paths[0]
    return found


class _PartOfRun(Run):
    """The trains that a follower has opened. It has checked their files already."""

    def __init__(self, call: Invocation, files: list[str], opened: DataCollection) -> None:
        self._opened = opened
        super().__init__(
            files,
            call.cleanup,
            lenient=False,
            parallel=False,
            modules=call.modules,
            parallel_gain=bool(call.parallel_gain),
        )

    def _open(self) -> DataCollection:
        return self._opened

    def _check_indexes(self, sources: Iterable[str], group: str) -> None:
        pass

    def moving_motors(self) -> list[str]:
        """Which motor moves shows only later, so the user must choose among several."""
        return self.motors


def _status(report: tm.Report) -> str:
    clauses = [f"{counted(report.processed, 'train')} done"]
    for awaited, ids in report.waiting.items():
        clauses.append(f"{len(ids):,} waiting for {awaited}" if ids else f"waiting for {awaited}")
    return "; ".join(clauses)


def _notebook_figure() -> Callable[[str], None]:
    """What shows a picture in a notebook's cell, in the place of the last. Elsewhere it is idle."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return lambda path: None
    from IPython import display

    handle = None

    def show(path: str) -> None:
        nonlocal handle
        kind = {".png": display.Image, ".svg": display.SVG}.get(Path(path).suffix.lower())
        if kind is None:
            return
        if handle is None:
            handle = display.display(kind(filename=path), display_id=True)
        else:
            handle.update(kind(filename=path))

    return show
