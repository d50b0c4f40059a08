"""``--follow``: a command's outputs, replaced again and again while the run is written."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import trainmap as tm

from ..following.api import follow_jobs, is_pattern
from ..following.updates import FollowedWork, SourceError
from .display import Answer, counted, printable
from .errors import Failure, UsageError
from .euxfel import Run
from .inputs import Input
from .invocation import Invocation
from .reduction import CommandWork, Following

if TYPE_CHECKING:
    from extra_data import DataCollection


def follow(command: Following, call: Invocation) -> Answer | None:
    """Do a command's work on a run that is still being written, and give the last answer."""
    (folder,) = command.paths
    if command.dataset is not None and not is_pattern(folder):
        raise UsageError("--follow with --dataset takes a quoted pattern, such as 'data_*.h5'.")
    latest: list[CommandWork] = []

    def make_work(opened: DataCollection | list[str]) -> FollowedWork:
        found = _input(command, call, opened)
        try:
            latest[:] = [command.work(call, [found])]
        except Failure as error:  # The detector, the XGM or the chosen trains may be yet to come.
            raise SourceError from error
        analysis = latest[0].analysis
        return FollowedWork(analysis.reducers, analysis.source, analysis.finish)

    every = 1.0 if command.every is None else command.every
    identity, options = _identity(command), dict(call.options)
    if "version" in options:
        identity["version"] = options.pop("version")
    results = follow_jobs(make_work, identity, folder, idle=command.idle, every=every, **options)
    answer, show = None, _notebook_figure()
    with contextlib.closing(results):
        for result in results:
            answer = latest[0].deliver(result)
            print(printable(_status(result.report)), file=sys.stderr, flush=True)
            if command.plot is not None:
                show(command.plot)
    return answer


def _identity(command: Following) -> dict[str, object]:
    """What a checkpoint must have been made for: the flags, and the files that they name."""
    identity = command.settings()
    for flag, path in command.files("input"):
        file = path.partition("::")[0]
        if flag in identity and os.path.exists(file):
            status = os.stat(file)
            identity[f"the file {path}"] = status.st_size, status.st_mtime_ns
    return identity


def _input(command: Following, call: Invocation, opened: DataCollection | list[str]) -> Input:
    if isinstance(opened, list):
        found = Input(command, call, opened)
        if found.kind == "run":
            raise UsageError("To follow a European XFEL run, give its folder and not a pattern.")
    else:
        found = Input(command, call, sorted(file.filename for file in opened.files))
        found.run = _PartOfRun(command, call, found.files, opened)
    found.name = command.paths[0]
    return found


class _PartOfRun(Run):
    """The trains that a follower has opened. It has checked their files already."""

    def __init__(
        self, command: Following, call: Invocation, files: list[str], opened: DataCollection
    ) -> None:
        self._opened = opened
        super().__init__(
            files,
            call.cleanup,
            lenient=False,
            parallel=False,
            modules=command.modules,
            parallel_gain=command.parallel_gain,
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
