"""Checkpoints of versions 1 and 2, and the archives that followers had for themselves.

Version 1 has no passes, but only a digest of its plan. A job that it began keeps the mark
``begun_by`` in today's files, since it has to end as it began.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Column
from ..functors.columns.frames import PULSE_ID
from ..functors.columns.valid import ValidValues
from ..functors.files.npz import Npz
from ..planning.inputs import Feed, has_same_rows
from ..reducers.base import Reducer
from .bad_pixels import reached_users_code
from .entries.pulses import pulses_were_wrong


def open_follower(path: Path, limit: int) -> Npz:
    return Npz(path, kind="follower", limit=limit)


def todays_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """The metadata with today's keys. The header has no ``release``, and an old identity."""
    if "header" not in meta:
        values = ["dict", "progress", meta["progress"], "totals", meta["totals"]]
        return {"header": {"identity": meta["identity"], "opened": {}}, "values": values}
    header = {"tallies": [], "opened": {}} | meta["header"]
    if header.pop("from_version_1", True):
        header["begun_by"] = 1
    if "passes" in meta:
        meta = meta | {"passes": ["list", *map(_without_even_windows, meta["passes"][1:])]}
    return meta | {"header": header}


def _without_even_windows(coded: list[Any]) -> list[Any]:
    """An encoded pass, which is ``["dict", key, value, ...]``."""
    pairs = zip(coded[1::2], coded[2::2], strict=True)
    return ["dict", *(part for pair in pairs if pair[0] != "even_windows" for part in pair)]


def flaw(columns: Iterable[Column]) -> str | None:
    """Why an earlier release's numbers were wrong, where only the bound columns can tell."""
    columns = list(columns)
    if any(isinstance(column, ValidValues) for column in columns):
        return "the release that wrote it let bad pixels into a reducer"
    if reached_users_code(columns):
        return "the release that wrote it let bad pixels into your function's results"
    if pulses_were_wrong(columns):
        return "the release that wrote it took padding, or another pulse, for a frame's pulse"
    return None


def feeds_of_version_1(reducers: Mapping[Any, Reducer], bundle: Bundle) -> list[Feed]:
    """Its rows had only the places and pulse IDs that their own fields tell."""
    feeds = []
    for name, reducer in reducers.items():
        feed = Feed.of(name, reducer, bundle, by_module=False)
        others = dict(feed.others)
        if PULSE_ID in reducer.wants and PULSE_ID not in reducer.needs:
            found = bundle.sibling(bundle.resolve(reducer.field), PULSE_ID)
            if found is not None and has_same_rows(feed.values, bundle.columns[found], bundle.ids):
                others[PULSE_ID] = bundle.columns[found]
            else:
                others.pop(PULSE_ID, None)
        fields = {key: other.field for key, other in others.items()}
        bound = reducer.bind(feed.values.field, fields)
        feeds.append(dataclasses.replace(feed, reducer=bound, others=others, frames=None))
    return feeds
