"""When a reduction's work is committed, and whether a file is this job's to go on from."""

from __future__ import annotations

import collections
import contextlib
import functools
import numbers
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from .._version import VERSION
from ..engine.collectors import Receipts
from ..engine.reduce import Observer, Reduction
from ..functors.errors import DataError
from ..functors.files.commit import PathLike, check_writable
from ..functors.files.lock import exclusive
from ..functors.fingerprint.entries import RELEASE, differences, digest, fingerprint, first_set
from ..functors.runtime.machine import format_bytes
from ..planning.groups import Census
from ..planning.labels import Labeller
from ..planning.plan import Pass
from ..planning.tuning import Tuning
from .format import Head, Journal
from .sigterm import BeforeTermination

_OTHER_PLAN = "the plan changed, by the order of the reducers or the labels"


class CheckpointError(ValueError):
    """A checkpoint belongs to another job, is damaged, or is in use. The file is left as it is.

    Examples
    --------
    >>> result = tm.reduce({"total": tm.Sum()}, np.arange(4), checkpoint="sum.ckpt")
    >>> tm.reduce({"total": tm.Sum()}, np.arange(4), checkpoint="sum.ckpt", seed=1)
    Traceback (most recent call last):
    trainmap.checkpoint.checkpoint.CheckpointError: ...seed changed from 0 to 1...
    """


class Checkpoint(Observer):
    """Keeps the shares that a reduction has done in a file.

    Make it before any step runs in this process, as a step may change a value that it has
    captured. `job` names all that the result depends on.
    """

    resumable = True

    def __init__(
        self, path: PathLike, every: float | None, job: Mapping[str, object], tuning: Tuning
    ) -> None:
        if every is not None and not (isinstance(every, numbers.Real) and float(every) >= 0):
            raise ValueError(f"checkpoint_every must be 0 or more seconds, not {every!r}.")
        self._every = every
        self._tuning = tuning
        self._path = Path(path).expanduser().resolve()
        self._journal = Journal(self._path, tuning)
        self._unwritable: OSError | None = None
        try:
            check_writable(self._path)
        except OSError as error:
            if not self._path.is_file():
                raise
            self._unwritable = error  # That is no matter if the checkpoint is finished.
        warn_for = "checkpoint" if job["version"] is None else None
        self._identity = fingerprint(dict(job), warn_for=warn_for) | {RELEASE: VERSION}
        self._first_head = self._head()
        self.from_version_1 = self._first_head is not None and self._first_head.from_version_1
        self._plan_digests: list[str] = []  # Today's comes last, after that of version 1.
        self._committed: int | None = None
        self._committing = False
        self._since = time.monotonic()
        self._wait = tuning.commit_seconds if every is None else float(every)
        self._speed = tuning.commit_speed
        self._sigterm: BeforeTermination | None = None

    def _head(self) -> Head | None:
        """What the file says of itself, if there is one. It must be this job's."""
        with self._reading():
            head = self._journal.head()
            changes = [] if head is None else differences(head.header["identity"], self._identity)
        if changes:
            raise self._mismatch("; ".join(changes))
        return head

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

    def stored_passes(self, reduction: Reduction, labeller: Labeller) -> list[Pass] | None:
        if self._first_head is None:
            return None
        header, passes = self._first_head.header, self._first_head.passes
        if passes is None:
            from ..upgrade.plan_v1.migrate import passes_of_version_1

            drops = reduction.bundle.dropped is not None
            passes, found = passes_of_version_1(
                reduction.censuses, labeller, header["tiling"], drops
            )
            self._plan_digests.append(found)
        else:
            found = _plan_digest(passes, reduction.censuses)
        if header["plan"] != found:
            raise self._mismatch(_OTHER_PLAN)
        return passes

    def explain(self, refusal: MemoryError) -> None:
        if self._first_head is not None:
            planned = format_bytes(self._first_head.header["tiling"])
            refusal.add_note(f"trainmap: {self._path} was planned for memory={planned}.")

    def exclusive(self) -> AbstractContextManager[object]:
        if self._unwritable:
            return contextlib.nullcontext()
        busy = CheckpointError(
            f"Another call is using the checkpoint {self._path}. Wait for it, or choose another."
        )
        return exclusive(self._path, busy)

    def restarted(self) -> None:
        self._journal.forget()
        self._committed = None

    def restore(self, reduction: Reduction) -> None:
        self._plan_digests.append(_plan_digest(reduction.plan.passes, reduction.censuses))
        head = self._head()  # Again, as another call may have committed before we had the lock.
        if head is not None:
            self._restore(reduction, head)
        if self._unwritable and reduction.done < len(reduction.plan.shares):
            raise self._unwritable
        self._since = time.monotonic()

    def _restore(self, reduction: Reduction, head: Head) -> None:
        header, ledger = head.header, reduction.call.ledger
        if header["plan"] not in self._plan_digests:
            raise self._mismatch(_OTHER_PLAN)
        if header["skipped"] and not reduction.call.options.skips:
            raise self._mismatch("it has skipped trains, and on_error changed from 'skip'")
        with self._reading():
            self._journal.read(reduction.collectors)
            reduction.done = self._committed = int(header["done"])
            ledger.skipped.update(header["skipped"])
            ledger.dropped.update(header["dropped"])
            ledger.replays[:0] = header["replays"]
            for number, counted in enumerate(header.get("tallies", ())):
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
            self._journal.write(self._new_head(reduction), reduction.collectors)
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

    def _new_head(self, reduction: Reduction) -> Head:
        ledger, plan, first = reduction.call.ledger, reduction.plan, self._first_head
        header = {
            "identity": self._identity,
            "plan": self._plan_digests[-1],
            "tiling": plan.memory if first is None else first.header["tiling"],
            "done": reduction.done,
            "shares": len(plan.shares),
            "skipped": [(int(at), reason) for at, reason in sorted(ledger.skipped.items())],
            "dropped": sorted(map(int, ledger.dropped)),
            "replays": ledger.replays,
            "from_version_1": self.from_version_1,
            "tallies": [dict(counted) for counted in reduction.tallies],
        }
        return Head(header, list(plan.passes))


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
        {str(at): digest(first_set(fingerprint([part]))) for at, part in enumerate(parts)}
    )


def _state_in_words(census: Census) -> str:
    slots = [
        (name, slot.shape, np.dtype(slot.dtype).str, slot.kept)
        for name, slot in census.feed.slots.items()
    ]
    return repr((census.feed.name, sorted(slots), census.groups))
