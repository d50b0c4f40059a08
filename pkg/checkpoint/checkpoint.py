"""When a reduction's work is committed, and how it goes on from a commit."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..engine.collectors import Receipts
from ..engine.observer import Observer
from ..engine.reduce import Reduction
from ..functors.columns.bundle import Bundle
from ..functors.files.commit import PathLike
from ..functors.files.values import decode
from ..functors.fingerprint.walk import Walk, digest
from ..functors.runtime.machine import format_bytes
from ..functors.runtime.public import upgrade
from ..planning.groups import Census
from ..planning.inputs import Feed
from ..planning.labels import Labeller
from ..planning.plan import Pass
from ..planning.tuning import Tuning
from ..reducers.base import Reducer
from .file import CheckpointError as CheckpointError
from .file import CheckpointFile
from .format import Journal, is_older, open_archive
from .sigterm import BeforeTermination

_OTHER_PLAN = (
    "the plan changed, by the order of the reducers, the labels, or a correction to a reducer"
)


class Checkpoint(Observer[Reduction]):
    """Keeps the shares that a reduction has done in a file."""

    resumable = True

    def __init__(self, file: CheckpointFile, tuning: Tuning) -> None:
        self._file = file
        self._every = every = file.every
        self._tuning = tuning
        self._journal = Journal(self._file.path, tuning)
        meta = self._file.meta()
        self._first: dict[str, Any] | None = None
        self._passes: list[Pass] = []
        if meta is not None:
            self._first = meta["header"]
            with self._file.reading(), open_archive(self._file.path) as archive:
                self._passes = [*map(Pass.from_plain, decode(meta["passes"], archive.read))]
        self._plan_digest = ""
        self._committed: int | None = None
        self._committing = False
        self._since = time.monotonic()
        self._wait = tuning.commit_seconds if every is None else float(every)
        self._speed = tuning.commit_speed
        self._sigterm: BeforeTermination | None = None

    @staticmethod
    def of(
        path: PathLike, every: float | None, job: Mapping[str, object], tuning: Tuning
    ) -> Checkpoint:
        """The checkpoint at `path`, whichever release has begun it. See `CheckpointFile`."""
        kind = upgrade("checkpoints").OlderCheckpoint if is_older(path) else Checkpoint
        return kind(CheckpointFile.of(path, every, job), tuning)

    def stored_feeds(self, reducers: Mapping[Any, Reducer], bundle: Bundle) -> list[Feed] | None:
        if self._first is None:
            return None
        lanes = [lane for each in self._passes for lane in each.lanes]
        if bundle.dropped is not None and all(lane.counts is None for lane in lanes):
            # The plan was made without running the filters ahead.
            return [Feed.of(name, reducer, bundle) for name, reducer in reducers.items()]
        return None

    def stored_passes(self, reduction: Reduction, labeller: Labeller) -> list[Pass] | None:
        if self._first is None:
            return None
        self._file.check_numbers(reduction.columns)
        passes, found = self._passes_and_digest(reduction, labeller)
        if self._first["plan"] != found:
            raise self._file.mismatch(_OTHER_PLAN)
        return passes

    def _passes_and_digest(
        self, reduction: Reduction, labeller: Labeller
    ) -> tuple[list[Pass], str]:
        return self._passes, _plan_digest(self._passes, reduction.censuses)

    def explain(self, refusal: MemoryError) -> None:
        if self._first is not None:
            planned = format_bytes(self._first["tiling"])
            refusal.add_note(f"trainmap: {self._file.path} was planned for memory={planned}.")

    def exclusive(self) -> AbstractContextManager[object]:
        return self._file.exclusive()

    def restarted(self) -> None:
        self._journal.forget()
        self._committed = None

    def restore(self, reduction: Reduction) -> None:
        self._plan_digest = _plan_digest(reduction.plan.passes, reduction.censuses)
        # Read it again, as another call may have committed before we had the lock.
        meta = self._file.meta()
        if meta is not None:
            self._restore(reduction, meta["header"])
        if self._file.unwritable and reduction.done < len(reduction.plan.shares):
            raise self._file.unwritable
        self._since = time.monotonic()

    def _restore(self, reduction: Reduction, header: Mapping[str, Any]) -> None:
        ledger = reduction.call.ledger
        # The plan of the first look has been checked already.
        if header["plan"] not in (self._plan_digest, self._first and self._first["plan"]):
            raise self._file.mismatch(_OTHER_PLAN)
        if header["skipped"] and not reduction.call.options.skips:
            raise self._file.mismatch("it has skipped trains, and on_error changed from 'skip'")
        with self._file.reading():
            self._journal.read(reduction.collectors)
            reduction.done = self._committed = int(header["done"])
            ledger.skipped.update(header["skipped"])
            ledger.dropped.update(header["dropped"])
            ledger.replays[:0] = header["replays"]
            for number, counted in enumerate(header["tallies"]):
                reduction.tallies[number] = collections.Counter(counted)

    @contextlib.contextmanager
    def watching(self, reduction: Reduction) -> Iterator[None]:
        def at_rest() -> bool:
            return not (reduction.changing or self._committing)

        self._sigterm = BeforeTermination(functools.partial(self._last_commit, reduction), at_rest)
        with self._sigterm:
            try:
                yield
            except GeneratorExit:
                self._commit(reduction)
                raise
            except BaseException as error:
                try:
                    self._commit(reduction)
                except Exception as failure:
                    if str(failure) != str(error):
                        error.add_note(f"trainmap: the last commit failed too. {failure}")
                raise
            if self._worth_a_last_commit(reduction):
                self._commit(reduction)
        self._sigterm = None  # It holds the reduction, which holds this.

    def stepped(self, reduction: Reduction) -> None:
        assert self._sigterm is not None
        self._sigterm.catch_up()
        if reduction.done != self._committed and not reduction.finished and self._due(reduction):
            self._commit(reduction)
            self._sigterm.catch_up()

    def _due(self, reduction: Reduction) -> bool:
        passed = time.monotonic() - self._since
        if passed >= self._wait and self._every is None:
            self._wait = max(self._wait, self._seconds(reduction) / self._tuning.commit_part)
        return passed >= self._wait

    def _seconds(self, reduction: Reduction) -> float:
        """How long a commit would take."""
        return self._journal.weight(reduction.collectors) / self._speed

    def _worth_a_last_commit(self, reduction: Reduction) -> bool:
        """By default, a large result that is nearly as quick to compute as to save is not saved."""
        writes = any(isinstance(each, Receipts) for each in reduction.collectors.values())
        small = self._journal.weight(reduction.collectors) < self._tuning.large_commit
        if self._every is not None or writes or small:
            return True
        allowed = self._tuning.commit_part * (time.monotonic() - self._since)
        return self._seconds(reduction) <= allowed

    def _last_commit(self, reduction: Reduction) -> None:
        try:
            self._commit(reduction)
        except Exception as error:  # The process is about to end, and cannot raise it.
            print(f"trainmap: no commit after SIGTERM. {error}", file=sys.stderr, flush=True)

    def _commit(self, reduction: Reduction) -> None:
        """Save the collectors if they are new and sound. Otherwise the last commit stands."""
        if reduction.changing or reduction.stale or reduction.done == self._committed:
            return
        if not reduction.done and not reduction.finished:
            return
        self._committing = True
        try:
            start = time.monotonic()
            size = self._journal.weight(reduction.collectors)
            self._journal.write(
                self._header(reduction), reduction.plan.passes, reduction.collectors
            )
            self._committed = reduction.done
            self._journal.tidy()
        finally:
            self._committing = False
        self._since = time.monotonic()
        seconds = self._since - start
        reduction.call.ledger.seconds["merging"] += seconds
        if size >= self._tuning.large_commit:
            self._speed = size / seconds
        if self._every is None:
            self._wait = max(self._tuning.commit_seconds, seconds / self._tuning.commit_part)

    def _header(self, reduction: Reduction) -> dict[str, Any]:
        ledger, plan, first = reduction.call.ledger, reduction.plan, self._first or {}
        self._file.opened = reduction.opened | self._file.opened
        return self._file.header() | {
            "plan": self._plan_digest,
            "tiling": first.get("tiling", plan.memory),
            "done": reduction.done,
            "shares": len(plan.shares),
            "skipped": [(int(at), reason) for at, reason in sorted(ledger.skipped.items())],
            "dropped": sorted(map(int, ledger.dropped)),
            "replays": ledger.replays,
            "tallies": [dict(counted) for counted in reduction.tallies],
        }


def _plan_digest(passes: Sequence[Pass], censuses: Sequence[Census]) -> str:
    """All that decides the meaning of `done` and of the stored arrays."""
    cuts = [
        [each.train_bounds, each.group_bounds, each.code, each.to_plain()["regions"]]
        + [list(each.region_bounds), sorted(each.owned), each.feeds, each.gathered]
        for each in passes
    ]
    states = [_state_in_words(census) for census in censuses]
    # As text and hashes of values, so that it does not matter which of them are one object.
    parts = [*(part for cut in cuts for part in cut), *states, censuses[0].feed.ids]
    return digest(
        {str(at): digest(Walk().own_parts({"value": [part]})) for at, part in enumerate(parts)}
    )


def _state_in_words(census: Census) -> str:
    slots = [
        (name, slot.shape, np.dtype(slot.dtype).str, slot.kept)
        for name, slot in census.feed.slots.items()
    ]
    return repr((census.feed.name, sorted(slots), census.groups))
