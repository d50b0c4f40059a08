"""The caller's side of a reduction, from its plan to its result."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..functors.columns.column import Column
from ..functors.columns.source import Source
from ..functors.errors import DataError
from ..functors.fingerprint.opened import Opened, noting_opens, seeded
from ..functors.runtime.machine import default_memory, parse_bytes
from ..planning import ahead
from ..planning.groups import Census
from ..planning.inputs import Feed
from ..planning.labels import Labeller
from ..planning.memory import Budget
from ..planning.passes import make_passes
from ..planning.plan import Pass, Plan
from ..planning.tuning import DEFAULT, Tuning
from ..reducers.base import Reducer
from ..results.provenance import provenance
from ..results.report import Report
from ..results.result import Result
from ..results.rules import attributes_of
from ..workers.driver import Driver
from ..workers.errors import summary
from ..workers.messages import Outcome
from .ahead import Handed, counting_in, narrowed, quiet, with_collected
from .call import Call
from .collectors import Collector, Held, Listed, Merged, Placed, Receipts
from .empty import refuse_empty_selection, refuse_sum_of_nothing
from .filters import feeds_after_filters
from .observer import Observer
from .repeats import over_passes
from .share import Made, ReduceJob
from .sink import OpenSink, Sink


class Reduction:
    """Plans when it is made. Then, inside `running`, call `step` until it is `finished`.

    Parameters
    ----------
    first_index
        The position of the source's first train, if it goes on from earlier trains.
    keeps_states
        Whether all groups stay states that can be merged further, even where shares own them.
    only_plans
        Whether it will never run, so that no filter need be run for the plan.
    notes_opens
        Whether to fill `opened` even without a checkpoint of its own.
    handed
        Makes it the pass ahead of another reduction; see `planning.ahead`.

    Attributes
    ----------
    done
        How many shares are in the `collectors`. They are always the plan's first ones.
    changing
        True while the collectors do not match `done`. It stays so if that work is interrupted.
    opened
        The files that steps have opened for themselves.
    tallies
        For each pass, what its steps have counted. That of a pass ahead comes last.
    """

    def __init__(
        self,
        call: Call,
        reducers: Mapping[Any, Reducer],
        source: Source,
        memory: float | str | None,
        *,
        tuning: Tuning = DEFAULT,
        observer: Observer[Reduction] | None = None,
        first_index: int = 0,
        keeps_states: bool = False,
        only_plans: bool = False,
        notes_opens: bool = False,
        handed: Handed | None = None,
    ) -> None:
        named = isinstance(reducers, Mapping) and reducers
        if not named or not all(isinstance(each, Reducer) for each in reducers.values()):
            raise TypeError("The reducers must be a dict, such as {'total': tm.Sum('data')}.")
        self.call = call
        self.source = source
        self._observer = observer or Observer()
        self._first_index = first_index
        self._keeps_states = keeps_states
        limit = default_memory() if memory is None else parse_bytes(memory)
        self._notes_opens = notes_opens or self._observer.resumable
        self.opened: Opened = {}
        with noting_opens(self.opened) if self._notes_opens else contextlib.nullcontext():
            stored: list[Feed] | None
            if handed is None:
                with seeded(call.options.seed):
                    self.bundle = call.bind(source, limit)
                stored = self._observer.stored_feeds(reducers, self.bundle)
            else:
                self.bundle, stored = handed.bundle, handed.feeds
            feeds = stored or [Feed.of(name, each, self.bundle) for name, each in reducers.items()]
            self.columns = [column for feed in feeds for column in feed.columns]
            self._dropped = self.bundle.dropped if handed is None else None
            known = None
            if self._dropped is not None and stored is None:
                known = feeds_after_filters(
                    call, reducers, source, self._dropped, tuning, limit, only_plans
                )
            labeller = Labeller(len(source), self._unreadable, limit)
            self.censuses = [Census.of(feed, labeller).within(limit) for feed in known or feeds]
            if known is not None:
                pairs, self._dropped = zip(self.censuses, feeds, strict=True), None
                self.censuses = [census.with_groups_of(feed, labeller) for census, feed in pairs]
        # A follower's next trains may bring what these lack.
        self._is_whole = handed is None and not keeps_states
        if self._is_whole and not call.ledger.dropped:  # A filter counts alike wherever it runs.
            refuse_empty_selection(source, self.censuses)
        drops, taken = self._dropped is not None, 0 if handed is None else handed.taken
        self._tuning = tuning
        budget = Budget(limit, self.censuses, labeller, tuning, drops, taken)
        self._ahead: Reduction | None = None
        try:
            self.plan = self._plan(budget)
        except MemoryError as refusal:
            self._observer.explain(refusal)
            raise
        for census in self.censuses:
            census.check_names()
        self._sizes = self.plan._share_sizes([census.rows for census in self.censuses])
        self.collectors: dict[int, Collector] = {}
        self.tallies: list[collections.Counter[str]] = []
        self.done = 0
        self.changing = False
        self._resumed = 0.0
        self._known_skips = 0
        self._sinks: dict[int, OpenSink] = {}
        self._workers = contextlib.ExitStack()
        self._driver: Driver | None = None
        self._job: ReduceJob | None = None
        self._waiting: list[Made] = []

    def _plan(self, budget: Budget) -> Plan:
        labeller, tuning, backend = budget.labeller, budget.tuning, self.call.backend
        budget.check_single_groups()
        passes = stored = self._observer.stored_passes(self, labeller)
        if passes is None:
            passes = make_passes(self.censuses, labeller, tuning, budget.drops)
            if not budget.drops:
                passes = ahead.passes_after(passes, self.censuses, labeller, tuning) or passes
        if passes[0].comes_after:
            budget = ahead.budget_after(budget)
        if stored is None:
            passes = budget.with_finer_regions(passes, backend.workers)
        plan = budget.plan(passes, backend.workers, backend.worker_memory)
        plan = dataclasses.replace(plan, peak_memory=max(plan.peak_memory, self.call.held_ahead))
        if not passes[0].comes_after:
            return plan
        feeds = ahead.collecting_feeds(self.censuses)
        self._ahead = Reduction(
            quiet(self.call),
            {feed.name: feed.reducer for feed in feeds},
            self.source,
            budget.memory,
            tuning=tuning,
            notes_opens=self._notes_opens,
            handed=Handed(self.bundle, feeds, budget.in_caller(passes)),
        )
        return counting_in(self._ahead.plan, plan)

    def _run_ahead(self, first: Reduction) -> list[Census]:
        """Run the pass ahead, and give the censuses that have its values."""
        with first.running():
            while not first.finished:
                first.step()
        [self.tallies[-1]] = first.tallies
        self.opened.update(first.opened | self.opened)
        if not self.done:
            self._known_skips = len(self.call.ledger.skipped)
        known = with_collected(self.censuses, first.collectors)
        labeller = Labeller(len(self.source), self._unreadable)
        self.plan = narrowed(first.plan, self.plan, known, labeller, self._tuning)
        return known

    def _unreadable(self, position: int, error: DataError) -> None:
        if not self.call.options.skips:
            train_id = self.bundle.ids[position]
            error.add_note(f"trainmap: raised at index {position}, train {train_id}.")
            raise error
        self.call.ledger.skipped.setdefault(position, summary(error))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Have workers do the shares. If all get done, sinks publish their outputs at the end."""
        with self._observer.exclusive(), contextlib.ExitStack() as sinks:
            for number, census in enumerate(self.censuses):
                if isinstance(sink := census.feed.reducer, Sink):
                    opened = sink.open(census.feed, len(self.plan.shares), self._observer.resumable)
                    self._sinks[number] = sinks.enter_context(opened)
            self._clear()
            self._observer.restore(self)
            self._known_skips = len(self.call.ledger.skipped)
            if self.done:
                self._resumed = self._coverage
            for each in self._receipts():
                each.sink.resume(each.receipts, self.finished)
            if not self.finished:
                self.call.prepare(self.columns)
            self.call.planned()
            with self._workers:
                self._start_workers()
                with self._observer.watching(self):
                    yield
            if self.finished:
                self._publish()

    def _receipts(self) -> list[Receipts]:
        return [each for each in self.collectors.values() if isinstance(each, Receipts)]

    def _publish(self) -> None:
        for each in self._receipts():
            skipped = self.bundle.ids[sorted(self.call.ledger.skipped)]
            facts = {**provenance(self.source, self.columns), "skipped": skipped}
            each.sink.publish(each.receipts, facts)

    def _clear(self) -> None:
        """Start with empty collectors."""
        self.changing = True
        self._observer.restarted()
        self.collectors = {}  # The old ones are let go first, as they may be very large.
        for within in self.plan.passes:
            for number in within.feeds:
                self.collectors[number] = self._collector(within, number)
        self.tallies = [collections.Counter() for _ in self._columns_of_passes()]
        self.done = 0
        self._waiting = []
        self._resumed = 0.0
        self._known_skips = len(self.call.ledger.skipped)
        self.changing = False

    def _columns_of_passes(self) -> list[list[Column]]:
        columns = [
            [column for number in each.feeds for column in self.censuses[number].feed.columns]
            for each in self.plan.passes
        ]
        return columns if self._ahead is None else [*columns, self._ahead.columns]

    def _collector(self, within: Pass, number: int) -> Collector:
        census, regions = self.censuses[number], within.regions_for(number)
        spare = self.plan._room.spare / 2 / len(self.censuses)
        if number in self._sinks:
            return Receipts(census, self._sinks[number])
        if census.feed.reducer.per_row:
            return Listed(census, regions, spare)
        if number in within.owned and self._keeps_states:
            return Held(census, regions)
        if number in within.owned:
            return Placed(census, regions, spare, self.call.backend.shares_memory)
        return Merged(census, regions, spare)

    def _start_workers(self) -> None:
        censuses = self.censuses
        if self._ahead is not None and not self.finished:
            censuses = self._run_ahead(self._ahead)
        options, room = self.call.options, self.plan._room
        outputs = {
            number: each.outputs
            for number, each in self.collectors.items()
            if isinstance(each, Placed) and each.shared and each.outputs is not None
        }
        self._job = job = ReduceJob(
            ids=self.bundle.ids,
            sizes=self._sizes.tolist(),
            seed=options.seed,
            skips=options.skips,
            atomic=True,
            plan=self.plan,
            censuses=censuses,
            dropped=self._dropped,
            outputs=outputs,
            writers={number: sink.writers for number, sink in self._sinks.items()},
            first_index=self._first_index,
            finishes=not self._keeps_states,
            notes_opens=self._notes_opens,
            # A file that hangs in a hint would be no train's fault, and so escape the timeout.
            hints_ahead=self.call.backend.shares_memory and options.timeout is None,
        )
        # On a cluster, the budget holds for each node, whose workers are its own affair.
        local = self.call.backend.shares_memory
        driver = Driver(
            job,
            self.call.backend,
            options,
            self.call.ledger,
            workers=self.plan.workers if local else None,
            window=room.window,
            widest=0 if local else room.widest_window,
            first=self.done,
        )
        self._driver = self._workers.enter_context(driver)

    @property
    def stale(self) -> bool:
        """Whether the collectors may hold part of a train that was skipped later.

        The shares then all run again, once they have been through to find any other bad trains.
        """
        return len(self.call.ledger.skipped) > self._known_skips and self.plan._splits_trains

    @property
    def finished(self) -> bool:
        return self.done == len(self.plan.shares) and not self.stale

    @property
    def _coverage(self) -> float:
        if self.finished:
            return 1.0
        return float(self._sizes[: self.done].sum() / self._sizes.sum())

    def step(self) -> bool:
        """Work for a moment, and tell whether the collectors have gained a share."""
        assert self._driver is not None
        if self._driver.finished:
            self._workers.close()
            self.call.ledger.replays.append("All shares ran again, without the skipped trains.")
            self._clear()
            self._start_workers()
        outcome = self._driver.next()
        gained = outcome is not None and self._collect(outcome)
        self._observer.stepped(self)
        for each in self._receipts():
            each.sink.take(each.receipts)
        return gained

    def _collect(self, outcome: Outcome) -> bool:
        """Shares of single modules wait for the rest of their range, so `done` has whole ranges."""
        assert self._job is not None
        start = time.perf_counter()
        share, *following = self.plan.shares[outcome.number : outcome.number + 2]
        apart = self.plan.passes[share.pass_number].modules_apart
        self._waiting.append(outcome.payload)
        if apart and following and following[0].region_set:
            return False
        shares, self._waiting = self._waiting, []
        # After a new skip the modules may have different trains. All will run again anyway.
        sums = [self._job.add_up(share, shares)] if apart and not self.stale else []
        self.changing = True
        for made in [*shares, *sums]:
            for number, part in made.parts:
                self.collectors[number].add(part)
            self.tallies[share.pass_number].update(made.tallies)
            for path, stamp in made.opened.items():
                self.opened.setdefault(path, stamp)
        self.done += len(shares)
        self.changing = False
        self.call.ledger.seconds["merging"] += time.perf_counter() - start
        return True

    def result(self) -> Result:
        """The result of the shares that are done."""
        start = time.perf_counter()
        facts = provenance(self.source, self.columns)
        datasets = {}
        for number, census in enumerate(self.censuses):
            feed = census.feed
            dataset = self.collectors[number].dataset(final=self.finished)
            groups = ", ".join(each.name for each in feed.labels)
            own = {**attributes_of(feed.reducer), "groups": groups}
            dataset.attrs = {**own, **facts, **dataset.attrs}
            datasets[feed.name] = dataset
        if self._is_whole and self.finished and not self.call.ledger.skipped:
            refuse_sum_of_nothing([each.feed for each in self.censuses], self.bundle, datasets)
        self.call.ledger.seconds["merging"] += time.perf_counter() - start
        return Result(datasets, self.report())

    def report(self) -> Report:
        backend, coverage = self.call.backend, self._coverage
        with_rows = np.any([census.rows > 0 for census in self.censuses], axis=0)
        unlabelled = {
            str(each.census.feed.name): each.unlabelled
            for each in self.collectors.values()
            if each.unlabelled
        }
        ledger = self.call.ledger
        with_rows[[*ledger.dropped, *ledger.skipped]] = True  # Even if a filter took them out.
        counted = collections.Counter(over_passes(self.tallies, self._columns_of_passes()))
        return self.call.report(
            self.bundle.ids,
            self.source._present & with_rows,
            workers=self.plan.workers if backend.shares_memory else backend.workers,
            coverage=coverage,
            resumed=self._resumed,
            shares=len(self.plan.shares),
            passes=len(self.tallies),
            bytes_read=round(self.plan.bytes_to_read * (coverage - self._resumed)),
            lost=dict(self.bundle.lost),
            unpaired=dict(self.bundle.unpaired),
            unlabelled=unlabelled,
            counted=dict(counted + self._unread_rows()),
        )

    def _unread_rows(self) -> collections.Counter[str]:
        """For the reducers that count what ``where=`` leaves out, the rows that no share reads."""
        unread = collections.Counter[str]()
        for lane in (lane for each in self.plan.passes for lane in each.lanes):
            reasons = [self.censuses[number].feed.reducer._unchosen_are for number in lane.feeds]
            if lane.wanted is None or not any(reasons):
                continue
            rows = ~lane.wanted
            for train in self.call.ledger.skipped:
                rows[lane.first_rows[train] : lane.first_rows[train + 1]] = False
            for reason in filter(None, reasons):
                unread[reason] += round(int(rows.sum()) * self._coverage)
        return unread
