"""Which reducers share a pass, and which strategy wins each pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..functors.runtime.arrays import Array
from .costs import Price, price
from .groups import Census
from .labels import Labeller
from .plan import Pass
from .strategies import STRATEGIES, by_train, could_own_groups, keeps_many_rows
from .tuning import Tuning
from .work import FREE, Work, same

# Picking single rows costs more than reading smaller ones in vain.
_WORTH_PICKING = 4 << 10


@dataclasses.dataclass
class _Draft:
    """The reducers of a pass that is cut for the first of them: by its `code`, or by region."""

    members: list[int]
    code: Array | None


def make_passes(
    censuses: Sequence[Census], labeller: Labeller, tuning: Tuning, drops: bool
) -> list[Pass]:
    everything = Work(dict(enumerate(censuses)), tuning, drops)
    drafts: list[_Draft] = []
    others: list[int] = []
    for number, census in enumerate(censuses):
        if not _wants_own_pass(everything.only([number]), number, labeller):
            others.append(number)
            continue
        code = census.code if could_own_groups(census, tuning) else None
        alike = [draft for draft in drafts if same(draft.code, code)]
        if not _join(number, alike, everything, labeller):
            drafts.append(_Draft([number], code))
    general: list[list[int]] = []
    for number in others:
        if _join(number, drafts, everything, labeller):
            continue
        for members in general:
            if not _leaves_workers_idle(number, members, everything, labeller):
                members.append(number)
                break
        else:
            general.append([number])
    groups = [sorted(draft.members) for draft in drafts] + general
    works = [_with_wanted_rows(everything.only(group), labeller) for group in groups]
    return [cheapest(work, labeller) for work in works]


def _wants_own_pass(work: Work, number: int, labeller: Labeller) -> bool:
    """Whether a reducer is so large that shares had best own its groups."""
    census = work.censuses[number]
    large = could_own_groups(census, work.tuning) or keeps_many_rows(census, work.tuning)
    return large and number in cheapest(work, labeller).owned


def _join(number: int, drafts: list[_Draft], everything: Work, labeller: Labeller) -> bool:
    """Add a reducer to the first of these passes that it can take its rows from."""
    census = everything.censuses[number]
    feed = census.feed
    for draft in drafts:
        host = everything.censuses[draft.members[0]].feed
        if feed.reducer.ordered or not same(feed.counts, host.counts):
            continue
        if draft.code is not None and census.needs_other_order(draft.code):
            continue
        if not feed.values.reads().keys() & host.values.reads().keys():
            continue
        same_shape = feed.values.field.shape == host.values.field.shape
        takes_regions = feed.reducer.pixelwise and same_shape
        if not takes_regions and draft.code is None:
            continue
        if _leaves_workers_idle(number, draft.members, everything, labeller):
            continue
        if not _reads_more_together(number, draft.members, everything, labeller):
            draft.members.append(number)
            return True
    return False


def _leaves_workers_idle(
    number: int, members: list[int], everything: Work, labeller: Labeller
) -> bool:
    """Whether a reducer and a pass have too few shares together, and more if each goes alone."""
    both = everything.only([*members, number])
    if both.least_shares == 1 or (shares := cheapest(both, labeller).shares) >= both.least_shares:
        return False
    sides = everything.only(members), everything.only([number])
    return all(shares < cheapest(side, labeller).shares for side in sides)


def _reads_more_together(
    number: int, members: list[int], everything: Work, labeller: Labeller
) -> bool:
    """Whether each region of a pass would read whole frames, for a value that the reducer needs."""

    def read_bytes(numbers: list[int]) -> float:
        work = everything.only(numbers)
        return work.read_bytes * cheapest(work, labeller).times_read

    if not any(column.traits.computes for _, column in everything.censuses[number].feed.sides):
        return False
    return read_bytes([*members, number]) > FREE * (read_bytes(members) + read_bytes([number]))


def _with_wanted_rows(work: Work, labeller: Labeller) -> Work:
    """Leave unread the rows that a stored ``where=`` excludes for every reducer."""
    counts = work.counts
    if counts is None or work.drops or work.read_bytes < _WORTH_PICKING * int(counts.sum()):
        return work
    wanted = np.zeros(int(counts.sum()), bool)
    for census in work.censuses.values():
        where = census.feed.where
        if where is None or where.traits.computes:
            return work
        wanted |= labeller.not_excluded(where, counts)
    return dataclasses.replace(work, wanted=wanted)


def only_wanted_rows(work: Work, within: Pass, labeller: Labeller) -> Pass:
    """The same shares, once a pass ahead has told which rows they need not read."""
    wanted = _with_wanted_rows(dataclasses.replace(work, wanted=None), labeller).wanted
    lanes = tuple(dataclasses.replace(lane, wanted=wanted) for lane in within.lanes)
    return dataclasses.replace(within, lanes=lanes)


def cheapest(work: Work, labeller: Labeller) -> Pass:
    """The proposal with the lowest price, and the reason in words."""
    proposals = [
        proposal for name in work.tuning.strategies for proposal in STRATEGIES[name](work, labeller)
    ]
    priced = [(price(each, work), each) for each in proposals or by_train(work, labeller)]
    priced.sort(key=lambda pair: (pair[0].too_large, pair[0].unfit_for_node, pair[0].seconds))
    (lowest, best), *beaten = priced
    return dataclasses.replace(best, reason=_reason(best, lowest, beaten))


def _reason(best: Pass, lowest: Price, beaten: list[tuple[Price, Pass]]) -> str:
    clauses: dict[str, str] = {}
    for other, proposal in beaten:
        if proposal.strategy == best.strategy:
            continue
        if other.too_large and not lowest.too_large:
            clause = "would send too much to the caller"
        elif other.unfit_for_node and not lowest.unfit_for_node:
            clause = "would leave workers idle, or fetch much in vain"
        else:
            times = other.seconds / max(lowest.seconds, 1e-9)
            clause = f"would cost {times:.1f} times as much, for {other.dearest_beside(lowest)}"
        clauses.setdefault(proposal.strategy.replace("_", " "), clause)
    if not clauses:
        return "no other way to cut these rows would gain anything"
    return "; ".join(f"{strategy} {clause}" for strategy, clause in clauses.items())
