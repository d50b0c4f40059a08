"""A reduction from its plan to its result."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..functors.columns.source import Source
from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from ..functors.runtime.machine import default_memory, parse_bytes
from ..planning.groups import Census, Labeller
from ..planning.inputs import Feed
from ..planning.memory import fit
from ..planning.plan import Plan
from ..planning.strategies import make_passes
from ..reducers.base import Reducer
from ..results.provenance import provenance
from ..results.result import Result
from ..results.rules import attributes_of
from ..workers.driver import Driver
from ..workers.errors import summary
from ..workers.job import Outcome
from .call import Call
from .collectors import Total
from .pipeline import ReduceJob
from .sink import Outlet, Sink


class Reduction:
    """Plans when it is made. Then, inside `running`, call `step` until it is `finished`.

    Attributes
    ----------
    done
        How many shares are in the `totals`. They are always the plan's first ones.
    changing
        True while the totals do not match `done`. It stays so if that work is interrupted.
    """

    resumable = False

    def __init__(
        self,
        call: Call,
        reducers: Mapping[Any, Reducer],
        source: Source,
        memory: float | str | None,
        tiling: int | None = None,
    ) -> None:
        named = isinstance(reducers, Mapping) and reducers
        if not named or not all(isinstance(each, Reducer) for each in reducers.values()):
            raise TypeError("The reducers must be a dict, such as {'total': tm.Sum('data')}.")
        self.call = call
        self.source = source
        self.bundle = call.bind(source)
        labeller = Labeller(len(source), self._unreadable)
        feeds = [Feed.of(name, reducer, self.bundle) for name, reducer in reducers.items()]
        self.columns = [column for feed in feeds for column in feed.columns]
        budget = default_memory() if memory is None else parse_bytes(memory)
        self.censuses = [Census.of(feed, labeller).within(budget) for feed in feeds]
        passes = make_passes(self.censuses, labeller)
        self.plan: Plan = fit(passes, self.censuses, budget, call.backend.workers, tiling)
        for census in self.censuses:
            census.check_names()
        self._sizes = _share_sizes(self.plan, len(source))
        self.totals: dict[int, Total] = {}
        self.done = 0
        self.changing = False
        self._resumed = 0.0
        self._skips = 0
        self._outlets: dict[int, Outlet] = {}
        self._context = contextlib.ExitStack()
        self._driver: Driver | None = None

    def _unreadable(self, position: int, error: DataError) -> None:
        if not self.call.options.skips:
            error.add_note(
                f"trainmap: raised at index {position}, train {self.bundle.ids[position]}."
            )
            raise error
        self.call.ledger.skipped.setdefault(position, summary(error))

    def clear(self) -> None:
        """Start with empty totals."""
        shared, spare = self.call.backend.shares_memory, self.plan._spare / len(self.censuses) / 2
        self.changing = True
        self.totals = {}
        for sweep in self.plan.passes:
            for number in sweep.feeds:
                census, outlet = self.censuses[number], self._outlets.get(number)
                owned = number in sweep.owned
                self.totals[number] = Total(census, sweep, owned, shared, spare, outlet)
        self.done, self._resumed, self._skips = 0, 0.0, len(self.call.ledger.skipped)
        self.changing = False

    def restore(self) -> None:
        """Fill the empty totals with what an earlier call has done, if there was one."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Have workers do the shares. If all get done, sinks publish their outputs at the end."""
        with contextlib.ExitStack() as stack:
            for number, census in enumerate(self.censuses):
                if isinstance(sink := census.feed.reducer, Sink):
                    context = sink.outlet(census.feed, len(self.plan.shares), self.resumable)
                    self._outlets[number] = stack.enter_context(context)
            self.clear()
            self.restore()
            self._resumed = self._coverage if self.done else 0.0
            for number, outlet in self._outlets.items():
                outlet.resume(self.totals[number].receipts, self.finished)
            if not self.finished:
                self.call.prepare(self.columns)
            self.call.planned()
            with self._context:
                self._start()
                yield
            for number, outlet in self._outlets.items() if self.finished else ():
                skipped = self.bundle.ids[sorted(self.call.ledger.skipped)]
                facts = {**provenance(self.source, self.columns), "skipped": skipped}
                outlet.publish(self.totals[number].receipts, facts)

    def _start(self) -> None:
        options, totals = self.call.options, self.totals.items()
        job = ReduceJob(
            ids=self.bundle.ids,
            sizes=self._sizes,
            seed=options.seed,
            skips=options.skips,
            atomic=True,
            plan=self.plan,
            censuses=self.censuses,
            dropped=self.bundle.dropped,
            canvases={n: total.canvas for n, total in totals if total.canvas and total.shared},
            spouts={number: outlet.spouts for number, outlet in self._outlets.items()},
        )
        # On a cluster, the budget holds for each node, whose workers are its own affair.
        local = self.call.backend.shares_memory
        driver = Driver(
            job,
            self.call.backend,
            options,
            self.call.ledger,
            workers=self.plan.workers if local else None,
            window=self.plan._window,
            widest=0 if local else self.plan._widest,
            first=self.done,
        )
        self._driver = self._context.enter_context(driver)

    @property
    def stale(self) -> bool:
        """Whether the totals may hold part of a train that was skipped later.

        The shares then all run again, once they have been through to find any other bad trains.
        """
        return len(self.call.ledger.skipped) > self._skips and _splits_trains(self.plan)

    @property
    def finished(self) -> bool:
        return self.done == len(self.plan.shares) and not self.stale

    @property
    def _coverage(self) -> float:
        return 1.0 if self.finished else float(self._sizes[: self.done].sum() / self._sizes.sum())

    def step(self) -> bool:
        """Work for a moment, and tell whether the totals have gained a share."""
        assert self._driver is not None
        if self._driver.finished:
            self._context.close()
            self.call.ledger.replays.append("All shares ran again, without the skipped trains.")
            self.clear()
            self._start()
        outcome = self._driver.next()
        if outcome is not None:
            self._merge(outcome)
        return outcome is not None

    def _merge(self, outcome: Outcome) -> None:
        start = time.perf_counter()
        self.changing = True
        for number, part in outcome.payload.items():
            self.totals[number].add(self.plan.shares[outcome.number].tile, part)
        self.done += 1
        self.changing = False
        self.call.ledger.seconds["merging"] += time.perf_counter() - start

    def result(self) -> Result:
        """The result of the shares that are done."""
        start = time.perf_counter()
        facts = provenance(self.source, self.columns)
        datasets = {}
        for number, census in enumerate(self.censuses):
            reducer = census.feed.reducer
            dataset = self.totals[number].dataset(final=self.finished)
            dataset.attrs = {
                **attributes_of(reducer),
                "groups": ", ".join(each.name for each in census.feed.labels),
                **facts,
                **dataset.attrs,
            }
            datasets[census.feed.name] = dataset
        self.call.ledger.seconds["merging"] += time.perf_counter() - start
        coverage = self._coverage
        totals, backend = self.totals.values(), self.call.backend
        report = self.call.report(
            self.bundle.ids,
            self.source._present & self._with_rows(),
            workers=self.plan.workers if backend.shares_memory else backend.workers,
            coverage=coverage,
            resumed=self._resumed,
            shares=len(self.plan.shares),
            passes=len(self.plan.passes),
            bytes_read=round(self.plan.bytes_to_read * (coverage - self._resumed)),
            lost=dict(self.bundle.lost),
            unlabelled={str(t.census.feed.name): t.unlabelled for t in totals if t.unlabelled},
        )
        return Result(datasets, report)

    def _with_rows(self) -> Array:
        result: Array = np.any([census.rows > 0 for census in self.censuses], axis=0)
        return result


def _splits_trains(plan: Plan) -> bool:
    """Whether a train's rows go to more than one share."""
    first = plan.passes[0]
    return len(plan.passes) > 1 or len(first.tiles) > 1 or first.order is not None


def _share_sizes(plan: Plan, trains: int) -> Any:
    """Each share's part of the work, in trains."""
    sizes = [
        np.diff(sweep.bounds).repeat(len(sweep.tiles)) / max(sweep.bounds[-1], 1) / len(sweep.tiles)
        for sweep in plan.passes
    ]
    return np.concatenate(sizes) * trains / len(plan.passes)
