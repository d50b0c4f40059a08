"""Figures that are no race against a peer. Each check yields (what, measured, target)."""

from . import clusters, engine, follow, joins, loops, memory, peaks, true_size, ways

CHECKS = {
    "ways": ways.checks,
    "peaks": peaks.checks,
    "start": engine.start,
    "faults": engine.faults,
    "scaling": engine.scaling,
    "memory": engine.memory,
    "budgets": memory.budgets,
    "true-size": true_size.checks,
    "calls": engine.python_calls,
    "five": engine.five_reducers,
    "checkpoint": engine.checkpoint,
    "dataflow": engine.dataflow,
    "joins": joins.checks,
    "follow": follow.follow,
    "planning": engine.planning,
    "vectors": loops.vectors,
    "driver": clusters.driver,
    "clusters": clusters.clusters,
}
