"""Files that another of the same source already stands for, as an EIGER's master file does."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import DataError
from ..runtime.public import users_stacklevel
from .dataset import NamedDataset
from .virtual import Virtual

_Identity = tuple[str, object]
"""The real path of a file, and the address of a dataset in it."""


class _Contents(NamedTuple):
    """The stored datasets behind a file's parts, and whether all their values are used."""

    path: str
    datasets: set[_Identity]
    holds_them_whole: bool
    virtual: bool

    @property
    def is_indirect(self) -> bool:
        return self.virtual or any(path != self.path for path, _ in self.datasets)


def not_repeated(paths: Sequence[str], parts: Sequence[Sequence[NamedDataset]]) -> list[str]:
    """The paths, without those whose rows another of them gives too. Each has its `parts`."""
    contents = [_contents(path, own) for path, own in zip(paths, parts, strict=True)]
    masters: dict[_Identity, _Contents] = {}
    repeated = set()
    # The masters come first, and of those the ones that stand for the most.
    for file in sorted(contents, key=lambda file: (not file.is_indirect, -len(file.datasets))):
        shared = [masters[dataset] for dataset in file.datasets if dataset in masters]
        others = [master for master in shared if master.path != file.path]
        if not others:
            masters.update(dict.fromkeys(file.datasets if file.is_indirect else (), file))
        elif len(others) == len(file.datasets) and all(one.holds_them_whole for one in others):
            repeated.add(file.path)
        elif file.holds_them_whole:  # Virtual datasets may each take another part of one source.
            warnings.warn(
                f"{others[0].path} and {file.path} share some of their data, which is read twice. "
                "Open only one of them.",
                UserWarning,
                stacklevel=users_stacklevel(),
            )
    return [path for path in paths if os.path.realpath(path) not in repeated]


def _contents(path: str, parts: Sequence[NamedDataset]) -> _Contents:
    datasets: set[_Identity] = set()
    whole = [_add_stored(part, datasets) for part in parts]
    virtual = False
    for part in parts:
        with part.inspect() as (_, layout):
            virtual |= layout.kind == "virtual"
    return _Contents(os.path.realpath(path), datasets, all(whole), virtual)


def _add_stored(part: NamedDataset, datasets: set[_Identity]) -> bool:
    """Add the stored datasets behind a part, and tell whether it uses all their values."""
    import h5py

    try:
        reader = part.reader()
        if isinstance(reader, Virtual):
            whole = [_add_stored(source, datasets) for source in part.sources()]
            return all(whole) and reader.uses_whole_sources()
        with part.inspect() as (dataset, layout):
            datasets.add((os.path.realpath(layout.path), h5py.h5g.get_objinfo(dataset.id).objno))
    except DataError:
        return False  # It fails the reads of its own rows.
    return True
