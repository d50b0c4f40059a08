"""Files that another of the same source already stands for, as an EIGER's master file does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import DataError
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
        elif file.holds_them_whole:
            raise _counted_twice(others[0].path, file.path)
    remaining = [at for at, path in enumerate(paths) if os.path.realpath(path) not in repeated]
    _check_mappings([contents[at].path for at in remaining], [parts[at] for at in remaining])
    return [paths[at] for at in remaining]


def _counted_twice(first: str, second: str) -> DataError:
    return DataError(
        f"{first} and {second} share some of their data, which would count twice. Open only one "
        "of them."
    )


def _check_mappings(paths: Sequence[str], parts: Sequence[Sequence[NamedDataset]]) -> None:
    """Virtual datasets of several files may each take a part of one source, but not the same."""
    taken: dict[tuple[str, str], dict[str, set[tuple[range, ...]]]] = {}
    for path, own in zip(paths, parts, strict=True):
        for source, picked in _mapped(own):
            boxes = taken.setdefault((os.path.realpath(source.path), source.name.lstrip("/")), {})
            for other in boxes.keys() - {path}:
                if any(_overlap(picked, box) for box in boxes[other]):
                    raise _counted_twice(other, path)
            boxes.setdefault(path, set()).add(picked)


def _mapped(parts: Sequence[NamedDataset]) -> Iterator[tuple[NamedDataset, tuple[range, ...]]]:
    """The source and the box in it of each mapping. A box without axes is the whole source."""
    for part in parts:
        with contextlib.suppress(DataError):  # It fails the reads of its own rows.
            if isinstance(reader := part.reader(), Virtual):
                known = (each for each in reader.mappings if each.picked is not None)
                yield from ((each.part, each.picked or ()) for each in known)


def _overlap(first: tuple[range, ...], second: tuple[range, ...]) -> bool:
    return all(
        a.start < b.stop and b.start < a.stop and any(at in b for at in a)
        for a, b in zip(first, second, strict=False)
    )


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
