"""Which trains a result holds, so that none is counted twice when results are pooled.

A dataset's attribute ``train_ids`` is a list in JSON. Each entry has ``ranges`` of IDs, as pairs of
the first and the last, and the ``scopes`` within which those IDs name a train. A facility's IDs
hold in a run such as "run 42", or `EVERYWHERE` if the run is unknown. IDs that count rows, and
names, hold only in one dataset of one file.
"""

from __future__ import annotations

import collections
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..functors.runtime.arrays import Array
from .report import Report

EVERYWHERE = ""

Entry = dict[str, Any]


def describe_trains(ids: Array, scopes: Sequence[str]) -> str:
    """The attribute ``train_ids`` of a fresh dataset."""
    if not scopes:  # Rows of an array in memory cannot be recognised again.
        return "[]"
    return json.dumps([{"scopes": list(scopes), "ranges": _ranges(ids)}])


def _ranges(ids: Array) -> list[list[Any]]:
    ids = np.unique(ids)
    begins, ends = np.ones((2, len(ids)), bool)
    if ids.dtype.kind in "iu":
        begins[1:] = ends[:-1] = np.diff(ids) != 1
    return [list(pair) for pair in zip(ids[begins].tolist(), ids[ends].tolist(), strict=True)]


def trains_in(attribute: str, report: Report) -> list[Entry]:
    """The entries of an attribute, without the trains that the call has left out.

    Each is then marked as ``settled``, since a pooled report lists what other calls left out too.
    """
    entries: list[Entry] = json.loads(attribute)
    left_out = {*report.missing, *report.dropped, *report.skipped}
    for entry in entries:
        if left_out and not entry.get("settled"):
            used = [each for each in _each_id(entry["ranges"]) if each not in left_out]
            entry["ranges"] = _ranges(np.array(used))
        entry["settled"] = True
    return entries


def _each_id(ranges: Iterable[list[Any]]) -> Iterable[Any]:
    for first, last in ranges:
        yield from [first] if first == last else range(first, last + 1)


def find_shared(results: Sequence[Sequence[Entry]]) -> tuple[int, int, Any] | None:
    """The numbers of two results that share a train, and its ID."""
    spans = collections.defaultdict(list)
    for number, entries in enumerate(results):
        for entry in entries:
            for scope, (first, last) in itertools.product(entry["scopes"], entry["ranges"]):
                spans[scope, isinstance(first, str)].append((first, last, number))
    for (scope, _), own in spans.items():
        if scope.startswith("run "):
            own += spans.get((EVERYWHERE, False), [])
        own.sort()
        furthest = own[0]
        for span in own:
            # Results that lie side by side in one may well share trains.
            if span[0] <= furthest[1] and span[2] != furthest[2]:
                return min(span[2], furthest[2]), max(span[2], furthest[2]), span[0]
            if span[1] > furthest[1]:
                furthest = span
    return None
