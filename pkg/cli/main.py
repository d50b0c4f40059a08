"""The entry point: parse, run a command, and print its answer or its error."""

from __future__ import annotations

import contextlib
import os
import select
import sys
from collections.abc import Iterator, Sequence

from . import errors, parser
from .display import Answer, to_json
from .flags import Command
from .ranks import Ranks
from .shared_flags import Running


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        try:
            return _main(words)
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except KeyboardInterrupt:
        return errors.INTERRUPTED
    except OSError as error:
        # Python flushes once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return errors.PIPE_CLOSED
        _say(f"trainmap: error: Cannot print the answer: {error.strerror}.")
        return errors.FAILED


def _main(words: list[str]) -> int:
    as_json, script, ranks = "--json" in words, None, Ranks()
    try:
        try:
            command = parser.parse(words or ["--help"])
        except SystemExit:  # The help or the version was printed.
            return 0
        as_json, script = command.json, command.script_path()
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            answer = _run(command, words, ranks)
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        if isinstance(error, BrokenPipeError) and _nobody_reads():
            raise
        line = errors.one_line(error, script)
        code = errors.exit_code(error)
        if ranks.tells(error, line):
            _say(f"trainmap: {'' if code == errors.INTERRUPTED else 'error: '}{line}")
            if as_json:
                print(to_json({"error": line, "exit_code": code}))
        return code
    if answer is None:
        return 0
    text = to_json(answer.facts) if as_json else answer.text
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if answer.failure is not None:
        _say(f"trainmap: error: {answer.failure}")
    return errors.FAILED if answer.failure else 0


def _run(command: Command, words: list[str], ranks: Ranks) -> Answer | None:
    from .starting import start

    if isinstance(command, Running) and command.backend == "mpi":
        ranks.join()
    return start(command, words, ranks.leads)


def _nobody_reads() -> bool:
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what kernels and libraries print, from Python or C, out of the JSON document."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__ is not None:
            sys.__stdout__.flush()
        os.dup2(saved, 1)
        os.close(saved)
