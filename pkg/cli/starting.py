"""Starting a command: checking its files, opening its log and reaching its workers."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import time
from typing import Any

from ..functors.files.paths import refuse_special
from ..plotting import figures
from . import parser
from .display import Answer
from .errors import Failure, UsageError, one_line
from .flags import Command
from .invocation import Invocation
from .logs import log, logging_to
from .outputs import OutputFiles
from .reduction import Following
from .shared_flags import Running

_LAUNCHED = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_SCHEDULER_PATIENCE = 30.0


def start(command: Command, words: list[str], leads: bool) -> Answer | None:
    line = shlex.join(["trainmap", *words])
    outputs = _checked_files(command, leads)
    log_file = command.log_file if leads else None
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(logging_to(log_file, console=leads, verbose=command.verbose))
        log.info("%s", line)
        try:
            options = _options(command, cleanup) if isinstance(command, Running) else {}
            call = Invocation(line, leads, outputs, options, cleanup)
            if isinstance(command, Following) and command.follow:
                from .follow import follow

                return follow(command, call)
            return command.run(call)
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
        continues = leads and os.path.isfile(path) and _continues(command, flag, path)
        outputs.claim(flag, path, continues=continues)
    if command.log_file is not None:
        outputs.claim_log(command.log_file)
    return outputs


def _continues(command: Command, flag: str, path: str) -> bool:
    """Whether an output may exist without ``--force``, as an earlier start has left it."""
    if not isinstance(command, Running) or command.checkpoint is None:
        return False
    if flag in ("--checkpoint", "--write", "--cxi"):
        return True  # Each refuses by itself a file that is not from its own job.
    if not (isinstance(command, Following) and command.follow):
        return False
    earlier = _command_in(path)
    if not (isinstance(earlier, Following) and os.path.exists(command.checkpoint)):
        return False
    same_run = (earlier.paths, earlier.checkpoint) == (command.paths, command.checkpoint)
    return same_run and earlier.settings() == command.settings()


def _command_in(path: str) -> Command | None:
    """The command that a result or a picture says has written it, if any."""
    import h5py

    line = None
    with contextlib.suppress(OSError, ValueError, UsageError):
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                line = next((group.attrs.get("command") for group in file.values() if group), None)
        else:
            line = figures.made_by(path)
        if isinstance(line, str) and line.startswith("trainmap "):
            return parser.parse(shlex.split(line)[1:])
    return None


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
        "version": command.job_version,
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
