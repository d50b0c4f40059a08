"""A reduction that commits its totals, and goes on from the last commit."""

from __future__ import annotations

import contextlib
import numbers
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._version import VERSION
from ..engine.call import Call
from ..engine.reduce import Reduction
from ..functors.columns.source import Source
from ..functors.errors import DataError
from ..functors.files.commit import PathLike, check_writable
from ..functors.files.lock import exclusive
from ..functors.fingerprint.entries import RELEASE, differences, digest, fingerprint, first_set
from ..functors.runtime.machine import format_bytes
from ..reducers.base import Reducer
from .format import Journal
from .sigterm import BeforeTermination

# By default, commits are this many seconds apart, or more so as to stay within their part of the
# time. Their speed in bytes a second is guessed until a large one has been timed.
_INTERVAL = 10.0
_PART_OF_TIME = 0.04
_FIRST_SPEED = 400e6
_LARGE = 16 << 20


class CheckpointError(ValueError):
    """A checkpoint belongs to another job, is damaged, or is in use. The file is left as it is.

    Examples
    --------
    >>> result = tm.reduce({"total": tm.Sum()}, np.arange(4), checkpoint="sum.ckpt")
    >>> tm.reduce({"total": tm.Sum()}, np.arange(4), checkpoint="sum.ckpt", seed=1)
    Traceback (most recent call last):
    trainmap.checkpoint.checkpoint.CheckpointError: ...seed changed from 0 to 1...
    """


class Checkpointed(Reduction):
    """A reduction that keeps its `done` shares in a file."""

    resumable = True

    def __init__(
        self,
        call: Call,
        reducers: Mapping[Any, Reducer],
        source: Source,
        memory: float | str | None,
        path: PathLike,
        every: float | None,
        version: Any,
    ) -> None:
        if every is not None and not (isinstance(every, numbers.Real) and float(every) >= 0):
            raise ValueError(f"checkpoint_every must be 0 or more seconds, not {every!r}.")
        self._every = every
        self._path = Path(path).expanduser().resolve()
        self._journal = Journal(self._path)
        self._unwritable: OSError | None = None
        try:
            check_writable(self._path)
        except OSError as error:
            if not self._path.is_file():
                raise
            self._unwritable = error  # That is no matter if the checkpoint is finished.
        # This comes before any step runs here, and perhaps changes a value that it has captured.
        job = {"source": source, "reducers": reducers, "seed": call.options.seed}
        warn_for = "checkpoint" if version is None else None
        self._identity = fingerprint({**job, "version": version}, warn_for=warn_for)
        self._identity[RELEASE] = VERSION
        header = self._header()
        tiling = None if header is None else header["tiling"]
        try:
            super().__init__(call, reducers, source, memory, tiling)
        except MemoryError as error:
            if tiling is not None:
                error.add_note(f"trainmap: {path} was planned for memory={format_bytes(tiling)}.")
            raise
        self._tiling = tiling or self.plan.memory
        self._committed: int | None = None
        self._committing = False
        self._since = time.monotonic()
        self._wait = _INTERVAL if every is None else float(every)
        self._speed = _FIRST_SPEED
        self._sigterm = BeforeTermination(self._last_commit, self._at_rest)

    def _header(self) -> dict[str, Any] | None:
        """What the file says of itself, if there is one. It must be this job's."""
        with self._reading():
            header = self._journal.header()
            changes = [] if header is None else differences(header["identity"], self._identity)
        if changes:
            raise self._mismatch("; ".join(changes))
        return header

    def _mismatch(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} is the checkpoint of another job: {what}. Undo that to go on, or "
            "start again: delete the file, or choose another path."
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (DataError, KeyError, IndexError, TypeError, ValueError) as error:
            cause = error if isinstance(error, DataError) else f"It is damaged ({error!r})."
            raise CheckpointError(
                f"Cannot use {self._path} as the checkpoint, and left it as it is. {cause}"
            ) from error

    def _plan_digest(self) -> str:
        """What decides the meaning of `done` and of the stored arrays."""
        passes = [
            [sweep.bounds, sweep.order, sweep.tiles, sweep.owned]
            + [(stream.feeds, stream.counts, stream.block_rows) for stream in sweep.streams]
            for sweep in self.plan.passes
        ]
        feeds = [census.feed for census in self.censuses]
        states = [(feed.name, dict(feed.slots)) for feed in feeds]
        entries = fingerprint({"passes": passes, "states": states, "ids": self.bundle.ids})
        return digest(first_set(entries))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        busy = CheckpointError(
            f"Another call is using the checkpoint {self._path}. Wait for it, or choose another."
        )
        lock = contextlib.nullcontext() if self._unwritable else exclusive(self._path, busy)
        with lock, super().running(), self._sigterm:
            try:
                yield
            except GeneratorExit:
                self._commit()
                raise
            except BaseException as error:
                try:
                    self._commit()
                except Exception as failure:
                    if str(failure) != str(error):
                        error.add_note(f"trainmap: the last commit failed too. {failure}")
                raise
            if self._worth_a_last_commit():
                self._commit()

    def clear(self) -> None:
        self._journal.forget()
        self._committed = None
        super().clear()

    def restore(self) -> None:
        self._plan = self._plan_digest()
        header, ledger = self._header(), self.call.ledger
        if header is not None:
            if header["plan"] != self._plan:
                raise self._mismatch("the plan changed, by the order of the reducers or the labels")
            if header["skipped"] and not self.call.options.skips:
                raise self._mismatch("it has skipped trains, and on_error changed from 'skip'")
            with self._reading():
                self._journal.read(self.totals)
                self.done = self._committed = int(header["done"])
                ledger.skipped.update(header["skipped"])
                ledger.dropped.update(header["dropped"])
                ledger.replays[:0] = header["replays"]
            self._skips = len(ledger.skipped)
        if self._unwritable and not self.finished:
            raise self._unwritable
        self._since = time.monotonic()

    def step(self) -> bool:
        grown = super().step()
        self._sigterm.catch_up()
        if self.done != self._committed and not self.finished and self._due():
            self._commit()
            self._sigterm.catch_up()
        return grown

    def _due(self) -> bool:
        passed = time.monotonic() - self._since
        if passed >= self._wait and self._every is None:
            self._wait = max(self._wait, self._cost() / _PART_OF_TIME)
        return passed >= self._wait

    def _cost(self) -> float:
        """The seconds that a commit would take."""
        return self._journal.weight(self.totals) / self._speed

    def _worth_a_last_commit(self) -> bool:
        """By default, a large result that is nearly as quick to compute as to save is not saved."""
        if self._every is not None or self._outlets or self._journal.weight(self.totals) < _LARGE:
            return True
        return self._cost() <= _PART_OF_TIME * (time.monotonic() - self._since)

    def _at_rest(self) -> bool:
        return not (self.changing or self._committing)

    def _last_commit(self) -> None:
        try:
            self._commit()
        except Exception as error:  # The process is about to end, and cannot raise it.
            print(f"trainmap: no commit after SIGTERM. {error}", file=sys.stderr, flush=True)

    def _commit(self) -> None:
        """Save the totals if they are new and sound. Otherwise the last commit stands."""
        if self.changing or self.stale or self.done == self._committed:
            return
        if not self.done and not self.finished:
            return
        self._committing = True
        try:
            ledger, start = self.call.ledger, time.monotonic()
            header = {
                "identity": self._identity,
                "plan": self._plan,
                "tiling": self._tiling,
                "done": self.done,
                "shares": len(self.plan.shares),
                "skipped": [(int(at), reason) for at, reason in sorted(ledger.skipped.items())],
                "dropped": sorted(map(int, ledger.dropped)),
                "replays": ledger.replays,
            }
            size = self._journal.weight(self.totals)
            self._journal.write(header, self.totals)
            self._committed = self.done
            self._journal.tidy()
        finally:
            self._committing = False
        self._since = time.monotonic()
        seconds = self._since - start
        ledger.seconds["merging"] += seconds
        if size >= _LARGE:
            self._speed = size / seconds
        if self._every is None:
            self._wait = max(_INTERVAL, seconds / _PART_OF_TIME)
