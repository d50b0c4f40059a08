"""What goes to the pass ahead, which is a reduction too, and back; see `planning.ahead`."""

from __future__ import annotations

import copy
import dataclasses
from typing import NamedTuple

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
from .call import Call
from .collectors import Collector, Listed


class Handed(NamedTuple):
    """What a reduction hands to its pass ahead. `taken` is the memory that it holds meanwhile."""

    bundle: Bundle
    feeds: list[Feed]
    taken: int


def quiet(call: Call) -> Call:
    """The same call without a progress bar, which belongs to the passes that follow."""
    made = copy.copy(call)
    made.options = dataclasses.replace(call.options, progress=False)
    return made


def counting_in(first: Plan, plan: Plan) -> Plan:
    """The plan, with the bytes, memory and shares of the `first` one in its figures."""
    return dataclasses.replace(
        plan,
        bytes_to_read=first.bytes_to_read + plan.bytes_to_read,
        peak_memory=max(first.peak_memory, plan.peak_memory),
        _shares_ahead=len(first.shares),
    )


def with_collected(censuses: list[Census], collectors: dict[int, Collector]) -> list[Census]:
    """The censuses with the values of the pass ahead, whose `collectors` are used up."""
    values = {}
    for number in sorted(collectors):
        collector = collectors.pop(number)
        assert isinstance(collector, Listed)
        column = collector.census.feed.values
        values[column] = ahead.in_order(column, collector.state(0).kept())
    return ahead.knowing(censuses, values)


def narrowed(
    first: Plan, plan: Plan, known: list[Census], labeller: Labeller, tuning: Tuning
) -> Plan:
    """The plan with the same shares, which read only the rows that the `first` one has chosen."""
    passes = [
        only_wanted_rows(Work.of(each, known, tuning), each, labeller) for each in plan.passes
    ]
    read = Budget(plan.memory, known, labeller, tuning, drops=False).bytes_to_read(passes)
    return dataclasses.replace(plan, passes=tuple(passes), bytes_to_read=first.bytes_to_read + read)
