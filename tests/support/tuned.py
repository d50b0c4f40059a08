"""Reductions under another tuning, so that small data gets the plans of large data."""

import trainmap as tm
from trainmap.planning.tuning import Tuning


class Tuned:
    def __init__(self, **changes):
        self.options = {"_tuning": Tuning(**changes)}

    def reduce(self, reducers, source, **options):
        return tm.reduce(reducers, source, **options, **self.options)

    def watch(self, reducers, source, **options):
        return tm.watch(reducers, source, **options, **self.options)

    def plan(self, reducers, source, **options):
        return tm.plan(reducers, source, **options, **self.options)

    def strategies(self, reducers, source, **options):
        """The strategy that each reducer gets, by its name."""
        names = list(reducers)
        passes = self.plan(reducers, source, backend="serial", **options).passes
        return {names[number]: each.strategy for each in passes for number in each.feeds}


OWNING = {"strategies": ("by_group", "by_region"), "large_state": 1, "large_kept": 1}
