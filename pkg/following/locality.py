"""What a source draws on, and whether a train's data depends on the trains around it."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from ..functors.columns.ancestry import ancestry, made_from, roots
from ..functors.columns.bundle import train_bytes
from ..functors.columns.column import Selection, walk
from ..functors.columns.recipe import recipe_of
from ..functors.columns.source import Source
from ..functors.columns.stored import ArrayStore, Stored
from ..functors.runtime.arrays import Array

# The calls that see no other train, and not a train's position either. One that is missing here
# only costs time.
_LOCAL_CALLS = {"apply_frames", "frames", "per_pulse", "pulses", "rename", "roi", "select"}
_LOCAL_CALLS |= {"events", "per_frame", "photon_list", "trains", "with_places"}


def stored_of(leaf: Source) -> list[Stored]:
    columns = () if leaf._fixed is None else leaf._fixed.columns.values()
    return [column for column in walk(columns) if isinstance(column, Stored)]


def files_of(leaf: Source) -> set[str]:
    return {path for column in stored_of(leaf) for path in column.files()}


def files_behind(source: Source) -> set[str] | None:
    """All files that a source depends on, or None if that cannot be told.

    Values in memory may have been loaded from any file, and a module without rows names none.
    """
    for leaf in roots(source):
        columns = stored_of(leaf)
        if not columns or not all(column.files() and column.counts.any() for column in columns):
            return None
    return {path for leaf in roots(source) for path in files_of(leaf)}


def is_local(source: Source) -> bool:
    """Whether the source of some trains gives for them what the source of the whole run would."""
    for step in ancestry(source):
        if made_from(step):
            recipe = recipe_of(step)
            if recipe is None or recipe.name not in _LOCAL_CALLS:
                return False
        elif not _reads_files_alone(step):
            return False
    return True


def _reads_files_alone(leaf: Source) -> bool:
    """Values in memory may have been computed from the whole run."""
    stores = [column.store for column in stored_of(leaf)]
    return bool(stores) and not any(isinstance(store, ArrayStore) for store in stores)


class Imprint(NamedTuple):
    """A leaf's number of trains, and a digest of those that a result may have drawn on."""

    trains: int
    digest: str


def imprints(source: Source, reduced: Array, earlier: list[Imprint] | None = None) -> list[Imprint]:
    """The imprint of each leaf, when the trains with the IDs `reduced` are in the result.

    With `earlier` imprints, trains that a leaf has gained since count only if they are among those.
    """
    found = []
    for number, leaf in enumerate(roots(source)):
        trains = earlier[number].trains if earlier and number < len(earlier) else len(leaf)
        counted = np.arange(len(leaf)) < trains
        if (leaf.train_ids.dtype.kind == "U") == (reduced.dtype.kind == "U"):
            counted |= np.isin(leaf.train_ids, reduced.astype(leaf.train_ids.dtype))
        found.append(Imprint(trains, _digest(leaf, (counted & leaf._present).nonzero()[0])))
    return found


def _digest(leaf: Source, positions: Array) -> str:
    """Of the trains' IDs and sizes, and of values in memory. Files have their own stamps."""
    digest = hashlib.blake2b(leaf.train_ids[positions].tobytes(), digest_size=16)
    if leaf._fixed is not None:
        columns = list(leaf._fixed.columns.values())
        digest.update(train_bytes(columns, len(leaf))[positions].tobytes())
        for column in columns:
            in_memory = not any(each.files() for each in walk([column]))
            if in_memory and column.reads() and not column.field.dtype.hasobject:
                digest.update(np.asarray(column.read(Selection(positions)).array).tobytes())
    return digest.hexdigest()
