"""A European XFEL run that is being recorded: which of its trains are complete.

Each aggregator writes numbered files, and begins them at trains of its own. A train is complete
once every aggregator that the source needs has finished all its files up to that train.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import io
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..functors.errors import DataError
from ..functors.functor import Functor
from ..functors.runtime.arrays import Array
from ..functors.sources.euxfel.checks import repeated_train
from ..functors.sources.euxfel.file_index import read_index
from ..functors.sources.euxfel.passed_over import own_list_of_files
from .folder import Arrival, Pace, Stamp, WatchedFolder
from .locality import files_behind

if TYPE_CHECKING:
    from extra_data import DataCollection

_SEQUENCE = re.compile(r"(.*)-S(\d+)\.h5")


@dataclasses.dataclass(frozen=True)
class _Trains:
    """The train IDs in a file. A suspect ID may be far off, so it says nothing of `reach`."""

    ids: Array
    lowest: int
    highest: int
    reach: int

    @classmethod
    def of(cls, path: str) -> _Trains:
        index = read_index(path, None)
        if not len(index.ids):
            return cls(index.ids, lowest=1 << 64, highest=0, reach=0)
        reach = int(index.ids[index.trusted].max(initial=0))
        return cls(index.ids, int(index.ids.min()), int(index.ids.max()), reach)


class _Horizon(NamedTuple):
    """The last train that an aggregator has finished with, and what would take it further."""

    train_id: float
    awaited: str


@functools.lru_cache(maxsize=1 << 16)
def _place(path: str) -> tuple[str, int | None]:
    """A file's aggregator and sequence number. Without a number it is an aggregator by itself."""
    name = os.path.basename(path)
    match = _SEQUENCE.fullmatch(name)
    return (name, None) if match is None else (match[1], int(match[2]))


@functools.lru_cache(maxsize=1)
def _run_files(folder: str, names: tuple[str, ...]) -> list[str]:
    # Copying programs hide a file behind a dot until it is whole.
    visible = [name for name in names if name.endswith(".h5") and not name.startswith(".")]
    return [f"{folder}/{name}" for name in visible if name.lower() != "overview.h5"]


class RunFiles:
    """The `Recording` of a run's folder."""

    def __init__(self, where: str, pace: Pace, skips: bool) -> None:
        self.where = where
        self.folder = WatchedFolder(self._listed, _Trains.of, pace)
        self._pace = pace
        self._skips = skips
        self._settling_time = pace.quiet
        self._seen: set[str] = set()
        self._first_seen: dict[str, float] = {}
        self._learnt: set[str] = set()
        self._unneeded: set[str] = set()
        self._last_opened: tuple[DataCollection | None, dict[str, Stamp]] = None, {}

    def _listed(self) -> list[str]:
        try:
            names = os.listdir(self.where)
        except FileNotFoundError:
            return []
        return _run_files(self.where, tuple(names))

    def _aggregators(self) -> dict[str, dict[int | None, Arrival[_Trains]]]:
        found: dict[str, dict[int | None, Arrival[_Trains]]] = collections.defaultdict(dict)
        for path, file in self.folder.files.items():
            aggregator, sequence = _place(path)
            found[aggregator][sequence] = file
        return found

    def _with_finished_files(self) -> set[str]:
        return {_place(path)[0] for path in self.folder.finished()}

    def is_settling(self) -> bool:
        """A detector's modules appear in a burst, and each one changes the shape of a frame."""
        for path in self.folder.files.keys() - self._seen:
            self._first_seen.setdefault(_place(path)[0], self.folder.files[path].changed)
            self._seen.add(path)
        newest = max(self._first_seen.values(), default=math.inf)
        return time.monotonic() - newest < self._settling_time

    def note_restart(self) -> None:
        self._settling_time = min(2 * self._settling_time, self._pace.longest_quiet)

    def must_learn(self) -> bool:
        return not self._with_finished_files() <= self._learnt

    def learn(self, source: Functor) -> None:
        self._learnt = self._with_finished_files()
        files = files_behind(source)
        if files is None:
            self._unneeded = set()
        else:
            self._unneeded = self._learnt - {_place(path)[0] for path in files}

    def matters(self, path: str) -> bool:
        return _place(path)[0] not in self._unneeded

    def _horizons(self) -> list[_Horizon]:
        return [
            self._horizon(aggregator, files)
            for aggregator, files in self._aggregators().items()
            if aggregator not in self._unneeded and None not in files
        ]

    def _horizon(self, aggregator: str, files: Mapping[int | None, Arrival[_Trains]]) -> _Horizon:
        """Follow the sequence up to the first file that is still worth waiting for."""
        patience = self._pace.patience if aggregator in self._learnt else self._pace.first_patience
        given_up_before = time.monotonic() - patience
        last_sign = min(file.changed for file in files.values())
        reach, expected = 0, 0
        for sequence, file in sorted(files.items(), key=lambda pair: pair[0] or 0):
            if sequence != expected and last_sign > given_up_before:
                break
            last_sign = max(last_sign, file.changed)
            if file.contents is not None:
                reach = max(reach, file.contents.reach)
            elif file.changed > given_up_before:
                return _Horizon(reach, f"{file.name} to be finished")
            expected = (sequence or 0) + 1
        if last_sign <= given_up_before:
            return _Horizon(math.inf, "nothing")
        return _Horizon(reach, f"{aggregator}-S{expected:05}.h5 to appear")

    def _trains_after(self, mark: int) -> Array:
        files = self.folder.finished().items()
        lists = [each.ids for path, each in files if each.highest > mark and self.matters(path)]
        ids = np.unique(np.concatenate([np.empty(0, np.uint64), *lists]))
        later: Array = ids[ids > np.uint64(mark)]
        return later

    def ready(self, mark: int) -> int:
        files = self.folder.finished().items()
        reach = max((each.reach for path, each in files if self.matters(path)), default=0)
        horizon = int(min([reach, *(each.train_id for each in self._horizons())]))
        if horizon <= mark:
            return mark
        ids = self._trains_after(mark)[: self._pace.most_trains]
        return int(ids[ids <= np.uint64(horizon)].max(initial=mark))

    def end(self) -> int:
        return max((each.highest for each in self.folder.finished().values()), default=0)

    def waiting(self, mark: int) -> dict[str, list[int]]:
        ids = self._trains_after(mark).tolist()
        found = {}
        for horizon in sorted(self._horizons()):
            if held_up := [train_id for train_id in ids if train_id > horizon.train_id]:
                found[horizon.awaited] = held_up
        first_held_up = min((each[0] for each in found.values()), default=math.inf)
        if ready := [train_id for train_id in ids if train_id < first_held_up]:
            found["the next update"] = ready
        return found

    def files_until(self, mark: int) -> dict[str, Stamp]:
        files = self.folder.finished().items()
        return {path: self.folder.files[path].stamp for path, each in files if each.lowest <= mark}

    def going_on(self, source: Functor, after: int, until: int, trains: int) -> Functor:
        return source

    @contextlib.contextmanager
    def opened(self, after: int, until: int) -> Iterator[DataCollection]:
        from extra_data import by_id

        finished = sorted(self.folder.finished().items())
        paths = [path for path, each in finished if each.highest > after and each.lowest <= until]
        # A module or device without data in these trains must still be there, to keep its place.
        covered = {_place(path)[0] for path in paths}
        latest = {_place(path)[0]: path for path, _ in finished}
        paths += [path for aggregator, path in latest.items() if aggregator not in covered]
        with self._collection(paths) as run, own_list_of_files():
            if after == 0 and until >= self.end():
                yield run
            else:
                ids = [train_id for train_id in run.train_ids if after < int(train_id) <= until]
                yield run.select_trains(by_id[ids])

    def _collection(self, paths: Sequence[str]) -> DataCollection:
        # EXtra-data shares a file's index among all objects that are alive. Keeping the last run
        # thus spares it the reading of those files, but none may outlive a change of its file.
        stamps = {path: self.folder.files[path].stamp for path in paths}
        known = self._last_opened[1]
        if any(known.get(path, stamp) != stamp for path, stamp in stamps.items()):
            self._last_opened = None, known
            gc.collect()
        try:
            run = _open(paths, suspects=True)
        except ValueError:  # Its answer to a train ID that a source has twice.
            repeat = repeated_train(paths)
            if repeat is None:
                raise
            if not (repeat.suspect and self._skips):
                advice = 'Pass on_error="skip".' if repeat.suspect else "Remove one of the files."
                raise DataError(f"{repeat} {advice}") from None
            run = _open(paths, suspects=False)
        known.update(stamps)
        self._last_opened = run, known
        return run


def _open(paths: Sequence[str], *, suspects: bool) -> DataCollection:
    """EXtra-data would leave out a file that it cannot open, and only print that."""
    from extra_data import DataCollection

    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            run = DataCollection.from_paths(
                paths, inc_suspect_trains=suspects, is_single_run=True, parallelize=False
            )
    except Exception as error:
        if type(error) is not Exception:  # Its way to say that no file is usable.
            raise
        run = None
    if run is None or len(run.files) < len(paths):
        raise DataError(f"EXtra-data cannot open a file: {' '.join(printed.getvalue().split())}")
    return run
