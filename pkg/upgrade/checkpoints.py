"""Checkpoints of versions 1 and 2, and the archives that followers had for themselves.

Version 1 has no passes, but only a digest of its plan. A job that it began keeps the mark
``begun_by`` in today's files, since it has to end as it began.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.file import CheckpointFile
from ..checkpoint.format import VERSION, open_archive
from ..engine.reduce import Reduction
from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Column
from ..functors.columns.frames import PULSE_ID
from ..functors.columns.valid import ValidValues
from ..functors.errors import DataError
from ..functors.files.npz import Npz
from ..planning.inputs import Feed, has_same_rows
from ..planning.labels import Labeller
from ..planning.plan import Pass
from ..reducers.base import Reducer
from .bad_pixels import reached_users_code
from .entries.pulses import pulses_were_wrong
from .fingerprints import changes
from .plan_v1.migrate import passes_of_version_1


class OlderFile(CheckpointFile):
    """A file that may be of any version. Today's replaces it at the first commit."""

    _is_older = True

    def _archive(self) -> Npz:
        with contextlib.suppress(DataError):
            return open_archive(self.path, "follower")
        return super()._archive()

    def _read_meta(self) -> dict[str, Any]:
        with self._archive() as archive:
            self._is_older = archive.version < VERSION
            return _todays_meta(archive.meta) if self._is_older else archive.meta

    def _changes(self, header: Mapping[str, Any]) -> list[str]:
        if not self._is_older:
            return super()._changes(header)
        return list(changes(header["identity"], self._job, self._findings))

    def check_numbers(self, columns: Iterable[Column]) -> None:
        if self._is_older and (why := flaw(columns)):
            raise self.mismatch(why)


class OlderCheckpoint(Checkpoint):
    """A reduction that an earlier release has begun."""

    @property
    def _is_begun_by_version_1(self) -> bool:
        return self._first is not None and "begun_by" in self._first

    def stored_feeds(self, reducers: Mapping[Any, Reducer], bundle: Bundle) -> list[Feed] | None:
        if self._is_begun_by_version_1:
            return _feeds_of_version_1(reducers, bundle)
        return super().stored_feeds(reducers, bundle)

    def _passes_and_digest(
        self, reduction: Reduction, labeller: Labeller
    ) -> tuple[list[Pass], str]:
        if self._passes:
            return super()._passes_and_digest(reduction, labeller)
        assert self._first is not None
        drops = reduction.bundle.dropped is not None
        return passes_of_version_1(reduction.censuses, labeller, self._first["tiling"], drops)

    def _header(self, reduction: Reduction) -> dict[str, Any]:
        header = super()._header(reduction)
        if self._is_begun_by_version_1:
            header["begun_by"] = 1
        return header


def _todays_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """The metadata with today's keys. The header has no ``release``, and an old identity."""
    if "header" not in meta:
        values = ["dict", "progress", meta["progress"], "totals", meta["totals"]]
        return {"header": {"identity": meta["identity"], "opened": {}}, "values": values}
    header = {"tallies": [], "opened": {}} | meta["header"]
    if header.pop("from_version_1", True):
        header["begun_by"] = 1
    passes = map(_without_even_windows, meta.get("passes", [])[1:])
    return meta | {"header": header, "passes": ["list", *passes]}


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


def _feeds_of_version_1(reducers: Mapping[Any, Reducer], bundle: Bundle) -> list[Feed]:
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
