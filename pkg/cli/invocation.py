"""What every command gets: its arguments, its checked outputs and the engine's options."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..functors.files.paths import refuse_special
from ..functors.runtime.machine import parse_bytes
from .errors import Failure, UsageError, one_line
from .logs import log, logging_to
from .outputs import PICTURES, OutputFiles

if TYPE_CHECKING:
    from trainmap.kernels import Constants

_ANALYSES = ("dark", "hits", "azimuthal", "scan")
_PATHS = ("paths", "medium", "low", "aux")
_FILES = ("constants", "mask", "geometry", "script", "only_hits", "skip_hits", "scheduler")
_OPTIONS = ("workers", "memory", "on_error", "timeout", "checkpoint", "checkpoint_every")
_LAUNCHED = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_SCHEDULER_PATIENCE = 30.0


class Invocation:
    """One run of a command. Its attributes are the arguments, and None where it has no such.

    Attributes
    ----------
    leads
        False on the MPI ranks that neither print nor write.
    line
        The command as a shell would take it.
    options
        Those for `tm.reduce`.
    cleanup
        What is closed when the command ends.
    """

    def __init__(self, args: argparse.Namespace, words: list[str], leads: bool) -> None:
        self._args = args
        self.leads = leads
        self.cleanup = contextlib.ExitStack()
        self.line = shlex.join(["trainmap", *words])
        self.outputs = OutputFiles(bool(self.force), leads)
        given = {name: getattr(self, name) for name in _OPTIONS}
        self.options = {name: value for name, value in given.items() if value is not None}

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name):  # A property has raised AttributeError, which is no flag.
            raise AttributeError(name)
        return getattr(self._args, name, None)

    @classmethod
    @contextlib.contextmanager
    def of(cls, args: argparse.Namespace, words: list[str], leads: bool) -> Iterator[Invocation]:
        call = cls(args, words, leads)
        call._check()
        with call.cleanup as stack:
            file = call.log_file if leads else None
            stack.enter_context(logging_to(file, console=leads, verbose=call.verbose))
            log.info("%s", call.line)
            try:
                call.options["backend"] = call._backend(stack)
                yield call
            except BaseException as error:
                log.info("failed: %s", one_line(error, call.script), exc_info=True)
                raise

    @property
    def title(self) -> str:
        """A short name for the input. For several runs, the first and the last."""
        first, last = (Path(os.path.abspath(self.paths[at])) for at in (0, -1))
        if not first.is_dir():
            return first.stem
        return first.name if first == last else f"{first.name}-{last.name}"

    @functools.cached_property
    def loaded_constants(self) -> Constants:
        """Those of ``--constants`` and ``--gain``. They are large, and all runs share them."""
        from trainmap.kernels import Constants

        constants = Constants.load(self.constants)
        return constants if self.gain is None else constants.replace(gain=self.gain)

    def _check(self) -> None:
        if self.memory is not None:
            try:
                parse_bytes(self.memory)
            except ValueError as error:
                raise UsageError(str(error)) from None
        if self.checkpoint_every is not None and (not self.checkpoint or self.checkpoint_every < 0):
            raise UsageError("--checkpoint-every takes 0 or more seconds, and needs --checkpoint.")
        for name in ("idle", "every"):
            if (seconds := getattr(self, name)) is not None and not (self.follow and seconds >= 0):
                raise UsageError(f"--{name} goes with --follow, and takes 0 or more seconds.")
        inputs = [path for name in _PATHS for path in getattr(self, name) or ()]
        inputs += [path for name in _FILES if (path := getattr(self, name))]
        for path in inputs:
            refuse_special(path)
        self.outputs.protect(inputs)
        if self.command != "demo":
            self._claim_results()
        if self.write is not None:
            self.outputs.claim("--write", self.write, continues=bool(self.checkpoint))
        if self.cxi is not None:
            self.outputs.claim("--cxi", self.cxi, continues=bool(self.checkpoint))
        if self.event_list is not None:
            self.outputs.claim("--event-list", self.event_list)
        if self.checkpoint is not None:
            self.outputs.claim("--checkpoint", self.checkpoint, continues=True)
        if self.log_file is not None:
            self.outputs.claim_log(self.log_file)

    def _claim_results(self) -> None:
        if self.paths:
            stem = re.sub(r"[*?\[\]]", "", f"{self.command}-{self.title}")
            if self.output is None and self.command in _ANALYSES:
                self._args.output = f"{stem}.h5"
            if self.plot == "":
                self._args.plot = f"{os.path.splitext(self.output)[0] if self.output else stem}.png"
        if self.plot is not None and Path(self.plot).suffix.lower() not in PICTURES:
            raise UsageError(f"--plot {self.plot} must end in {', '.join(PICTURES)}.")
        # A follower that was killed has left its outputs, which it goes on replacing.
        resumes = bool(self.follow and self.checkpoint and os.path.exists(self.checkpoint))
        for flag, path in (("--output", self.output), ("--plot", self.plot)):
            if path is not None:
                self.outputs.claim(flag, path, continues=resumes)

    def _backend(self, stack: contextlib.ExitStack) -> Any:
        name = self.backend or ("dask" if self.scheduler else "processes")
        if (name == "dask") != bool(self.scheduler):
            raise UsageError("--backend dask and --scheduler ADDRESS_OR_FILE go together.")
        if name != "mpi" and any(os.environ.get(size, "1") != "1" for size in _LAUNCHED):
            log.warning("Without --backend mpi, each rank does all the work by itself.")
        return stack.enter_context(_client(self.scheduler)) if name == "dask" else name


def _client(scheduler: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise Failure("--backend dask needs Dask: pip install 'trainmap[dask]'.") from None

    address = scheduler
    if os.path.exists(scheduler) or not re.search(r"://|:\d+$", scheduler):
        address = _address_in(scheduler)
    try:
        return distributed.Client(address, set_as_default=False)
    except OSError as error:
        raise Failure(f"No Dask scheduler answers at {address}: {error}") from error


def _address_in(path: str) -> str:
    """A batch script starts the scheduler just before this, so its file may be on its way."""
    deadline = time.monotonic() + _SCHEDULER_PATIENCE
    if not os.path.exists(path):
        log.warning("Waiting up to %.0f s for the scheduler file %s.", _SCHEDULER_PATIENCE, path)
    while not (os.path.exists(path) and os.path.getsize(path)):
        if time.monotonic() > deadline:
            raise Failure(f"The scheduler file {path} has not appeared. Is the scheduler running?")
        time.sleep(0.1)
    try:
        with open(path, "rb") as file:
            return str(json.loads(file.read(1 << 24))["address"])
    except (ValueError, KeyError, TypeError):
        raise Failure(f"{path} is no scheduler file from 'dask scheduler'.") from None
