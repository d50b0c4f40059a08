"""Plain HDF5 files that appear one by one, and lie end to end in the order of their names."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
import time
from collections.abc import Iterator

from ..functors.columns.ancestry import made_from, roots
from ..functors.columns.ids import are_positions
from ..functors.functor import Functor
from ..functors.sources import adapters
from ..functors.sources.hdf5.paths import natural_order
from .folder import Pace, Stamp, WatchedFolder
from .locality import files_of

# The order of `tm.hdf5`, in which 9.h5 comes before 10.h5. Every update sorts all the names.
_natural = functools.lru_cache(maxsize=1 << 16)(natural_order)


@functools.lru_cache(maxsize=1 << 16)
def _step(path: str, following: str) -> int | None:
    """By how much the number in the name rises, if two names differ in nothing else."""
    pairs = itertools.zip_longest(_natural(path)[0], _natural(following)[0])
    changes = [(old, new) for old, new in pairs if old != new]
    if len(changes) == 1:
        old, new = changes[0]
        if isinstance(old, int) and isinstance(new, int):
            return new - old
    return None


class PlainFiles:
    """The `Recording` of a pattern of file names."""

    def __init__(self, where: str, pace: Pace) -> None:
        self.where = where
        self.folder = WatchedFolder(
            lambda: glob.glob(where, recursive=True), lambda path: True, pace
        )
        self._pace = pace

    def _in_order(self) -> list[str]:
        return sorted(self.folder.finished(), key=_natural)

    def _unbroken(self) -> tuple[int, str | None]:
        """How many finished files come before the first that is awaited, and which that is."""
        paths = sorted(self.folder.files, key=_natural)
        steps = [_step(*pair) for pair in itertools.pairwise(paths)]
        # Numbers such as times have gaps that nothing will fill.
        counts_in_ones = 1 in steps
        given_up_before = time.monotonic() - self._pace.patience
        finished = 0
        for path, step in zip(paths, [None, *steps], strict=False):
            file = self.folder.files[path]
            if file.changed > given_up_before:
                if counts_in_ones and step is not None and step > 1:
                    return finished, f"the file before {file.name} to appear"
                if file.contents is None:
                    return finished, f"{file.name} to be finished"
            if file.contents is not None:
                finished += 1
        return finished, None

    def ready(self, mark: int) -> int:
        return max(mark, min(self._unbroken()[0], mark + self._pace.most_files))

    def end(self) -> int:
        return len(self.folder.finished())

    def waiting(self, mark: int) -> dict[str, list[int]]:
        """No IDs are listed, since only the source can tell the trains of a plain file."""
        finished, awaited = self._unbroken()
        if mark < finished:
            return {"the next update": []}
        return {awaited: []} if awaited is not None and finished < self.end() else {}

    @contextlib.contextmanager
    def opened(self, after: int, until: int) -> Iterator[list[str]]:
        yield self._in_order()[after:until]

    def going_on(self, source: Functor, after: int, until: int, trains: int) -> Functor | None:
        given = set(map(os.path.abspath, self._in_order()[after:until]))
        if not all(given <= files_of(leaf) for leaf in roots(source)):
            return None  # It picks among the files, and may pair old ones with new ones.
        if not any(are_positions(leaf.train_ids) for leaf in roots(source)):
            return source
        # Without IDs of their own, trains are numbered through all the files.
        if made_from(source):
            return None  # Its steps have gone by the numbers within the new files.
        return adapters.trains(source, shift=trains)

    def files_until(self, mark: int) -> dict[str, Stamp]:
        return {path: self.folder.files[path].stamp for path in self._in_order()[:mark]}

    def matters(self, path: str) -> bool:
        return True

    def is_settling(self) -> bool:
        return False

    def must_learn(self) -> bool:
        return False

    def learn(self, source: Functor) -> None:
        """Every file that matches the pattern is needed."""

    def note_restart(self) -> None:
        """Waiting longer would not help, as no burst of files is expected."""
