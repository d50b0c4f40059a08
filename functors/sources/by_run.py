"""Logbooks: tables with a row for each run, which a join gives to each of the run's trains."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping

import numpy as np

from ..columns.ancestry import files_of, made_from, runs_of
from ..columns.bundle import Bundle
from ..columns.column import Selection
from ..columns.frames import without_drops
from ..columns.ids import as_ids, comparable, look_up
from ..columns.source import Source
from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.workspace import Workspace
from ..steps import hold

_RUN_WORDS = re.compile(r"runs?|run(number|no|nr|id|num)")


def names_runs(name: object) -> bool:
    """Whether a column or an index of this name holds run numbers."""
    return bool(_RUN_WORDS.fullmatch(re.sub(r"[\W_]", "", str(name).lower())))


def mark_by_run(source: Source) -> None:
    """Note that a source's IDs are run numbers."""
    source.__dict__["_by_run"] = True


def is_by_run(source: Source) -> bool:
    inherited = bool(made_from(source)) and all(map(is_by_run, made_from(source)))
    return bool(vars(source).get("_by_run", inherited))


def with_logbooks_by_train(kind: type[Source], sources: Mapping[str, Source]) -> dict[str, Source]:
    """The sources of a join, in which each table by run has become a source by train."""
    tables = [key for key, source in sources.items() if is_by_run(source)]
    if len(tables) in (0, len(sources)):
        return dict(sources)
    others = (source for key, source in sources.items() if key not in tables and not source._held)
    known = next(filter(None, map(_runs_of_trains, others)), None)
    if known is None:
        raise DataError(
            f"Source {tables[0]!r} is a table by run number, and no other source knows its run. "
            "Give each its number with tm.concat({42: a, 43: b}, label='run')."
        )
    ids, runs = known
    result = dict(sources)
    for key in tables:
        table = sources[key]
        if table._held:
            positions = hold.latest(runs, table.train_ids, table._with_data())
        else:
            positions = look_up(runs, table.train_ids, f"Source {key!r}")
        if len(runs) and (positions < 0).all():
            raise DataError(f"Source {key!r} has no row for the runs {np.unique(runs).tolist()}.")
        build = functools.partial(_by_train, ids=ids, runs=runs, held=table._held)
        by_train = kind(ids, build, table._label, [table], present=positions >= 0)
        by_train._held = False
        by_train.__dict__["_by_run"] = False
        result[key] = by_train
    return result


def _by_train(table: Bundle, ids: Array, runs: Array, held: bool) -> Bundle:
    if held:
        return dataclasses.replace(hold.held(table, runs), ids=ids)
    return table.take(look_up(runs, table.ids, "The table"), ids)


def _runs_of_trains(source: Source) -> tuple[Array, Array] | None:
    """A source's trains and the run of each: from a field ``run``, or from its files' names."""
    bundle = source._bound()
    for name, column in bundle.columns.items():
        stored = without_drops(column)
        is_label = not column.field.framed and not column.field.shape
        if stored is not None and is_label and names_runs(str(name).rpartition(".")[2]):
            with Workspace():
                runs, counts = Selection(np.arange(len(bundle.ids))).get(stored)
                return bundle.ids[counts > 0], comparable([as_ids(runs, "Run numbers")])[0]
    numbers = runs_of(files_of(source, bundle.columns.values()))
    if len(numbers) != 1:
        return None
    return bundle.ids, np.full(len(bundle.ids), numbers.pop())
