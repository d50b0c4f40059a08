"""What a command gets when it runs: its checked outputs, its log and the engine's options."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from typing import Any

from ..functors.files.paths import refuse_special
from .errors import Failure, one_line
from .flags import Command
from .logs import log, logging_to
from .outputs import OutputFiles
from .shared_flags import Running

_LAUNCHED = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_SCHEDULER_PATIENCE = 30.0


@dataclasses.dataclass(frozen=True)
class Invocation:
    """One run of a command.

    Attributes
    ----------
    line
        The command as a shell would take it.
    leads
        False on the MPI ranks that neither print nor write.
    options
        Those for `tm.reduce`.
    cleanup
        What is closed when the command ends.
    """

    line: str
    leads: bool
    outputs: OutputFiles
    options: dict[str, Any]
    cleanup: contextlib.ExitStack


@contextlib.contextmanager
def invoked(command: Command, words: list[str], leads: bool) -> Iterator[Invocation]:
    line = shlex.join(["trainmap", *words])
    outputs = _checked_files(command, leads)
    log_file = command.log_file if leads else None
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(logging_to(log_file, console=leads, verbose=command.verbose))
        log.info("%s", line)
        try:
            options = _options(command, cleanup) if isinstance(command, Running) else {}
            yield Invocation(line, leads, outputs, options, cleanup)
        except BaseException as error:
            log.info("failed: %s", one_line(error, command.script_path()), exc_info=True)
            raise


def _checked_files(command: Command, leads: bool) -> OutputFiles:
    outputs = OutputFiles(command.forces(), leads)
    inputs = [path for _, path in command.files("input")]
    for path in inputs:
        refuse_special(path)
    outputs.protect(inputs)
    for flag, path in command.files("output"):
        continues = leads and os.path.isfile(path) and command.continues(flag, path)
        outputs.claim(flag, path, continues=continues)
    if command.log_file is not None:
        outputs.claim_log(command.log_file)
    return outputs


def _options(command: Running, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    if command.backend != "mpi" and any(os.environ.get(size, "1") != "1" for size in _LAUNCHED):
        log.warning("Without --backend mpi, each rank does all the work by itself.")
    backend = command.backend or "processes"
    if command.scheduler:
        backend = cleanup.enter_context(_client(command.scheduler))
    options = {
        "backend": backend,
        "workers": command.workers,
        "memory": command.memory,
        "on_error": command.on_error,
        "timeout": command.timeout,
        "checkpoint": command.checkpoint,
        "checkpoint_every": command.checkpoint_every,
    }
    return {name: value for name, value in options.items() if value is not None}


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
