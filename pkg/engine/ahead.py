"""Running the pass ahead, which works out the small computed values; see `planning.ahead`."""

from __future__ import annotations

import copy
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from ..functors.columns.bundle import Bundle
from ..planning import ahead
from ..planning.groups import Census
from ..planning.inputs import Feed
from ..planning.labels import Labeller
from ..planning.memory import Budget
from ..planning.passes import only_wanted_rows
from ..planning.plan import Plan
from ..planning.tuning import Tuning
from ..planning.work import Work
from .collectors import Listed

if TYPE_CHECKING:
    from .reduce import Reduction


class Handed(NamedTuple):
    """What a reduction hands to its pass ahead. `taken` is the memory that it holds meanwhile."""

    bundle: Bundle
    feeds: list[Feed]
    taken: int


class PassAhead:
    """A reduction of its own, which collects the values that the `main` one counts on."""

    def __init__(self, main: Reduction, memory: int, taken: int, tuning: Tuning) -> None:
        quiet = copy.copy(main.call)
        quiet.options = dataclasses.replace(main.call.options, progress=False)
        feeds = ahead.collecting_feeds(main.censuses)
        self._censuses = main.censuses
        self._tuning = tuning
        self.reduction = type(main)(
            quiet,
            {feed.name: feed.reducer for feed in feeds},
            main.source,
            memory,
            tuning=tuning,
            notes_opens=main.notes_opens,
            handed=Handed(main.bundle, feeds, taken),
        )

    def added_to(self, plan: Plan) -> Plan:
        """The main plan, with the bytes, memory and shares of this pass in its figures."""
        own = self.reduction.plan
        return dataclasses.replace(
            plan,
            bytes_to_read=own.bytes_to_read + plan.bytes_to_read,
            peak_memory=max(own.peak_memory, plan.peak_memory),
            _shares_ahead=len(own.shares),
        )

    def run(self) -> list[Census]:
        """Do the work, and give the main censuses with its values in place of their columns."""
        own = self.reduction
        with own.running():
            while not own.finished:
                own.step()
        values = {}
        for number, census in enumerate(own.censuses):
            collector, column = own.collectors.pop(number), census.feed.values
            assert isinstance(collector, Listed)
            values[column] = ahead.in_order(column, collector.state(0).kept())
        return ahead.knowing(self._censuses, values)

    def narrowed(self, plan: Plan, known: list[Census], labeller: Labeller) -> Plan:
        """The main plan with the same shares, which read only the rows that are now chosen."""
        passes = [
            only_wanted_rows(Work.of(each, known, self._tuning), each, labeller)
            for each in plan.passes
        ]
        read = Budget(plan.memory, known, labeller, self._tuning, drops=False).bytes_to_read(passes)
        return dataclasses.replace(
            plan, passes=tuple(passes), bytes_to_read=self.reduction.plan.bytes_to_read + read
        )
