"""The parts of EXtra-data's objects that are used here, for the type checker.

EXtra-data has no annotations, and is never imported for its types: objects are told apart by
their attributes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol


class FileAccess(Protocol):
    filename: str


class Selected(Protocol):
    """Any choice of trains in some files."""

    train_ids: Sequence[int]
    inc_suspect_trains: bool
    files: Sequence[FileAccess]


class OfSource(Selected, Protocol):
    source: str
    section: str


class KeyData(OfSource, Protocol):
    key: str
    index_group: str


class SourceData(OfSource, Protocol):
    sel_keys: Collection[str] | None


class DataCollection(Selected, Protocol):
    all_sources: Collection[str]

    def __getitem__(self, source: str) -> SourceData: ...


class Component(Protocol):
    """A detector of several modules, such as ``AGIPD1M``."""

    detector_name: str
    data: DataCollection
    modno_to_source: Mapping[int, str]


class ComponentKey(Protocol):
    """One key of all of a detector's modules."""

    det: Component
    key: str
