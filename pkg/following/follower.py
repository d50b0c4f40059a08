"""The loop of a follower: look at the folder, update the totals, and give a result.

::

    folder.py        which files are finished
    run_files.py     which trains are complete  (plain_files.py for other HDF5)
    lineage.py       whether the trains that are done are still the same
    updates.py       one reduction of those trains, in train order
    totals.py        merged into the engine's collectors
    progress.py      and kept in a checkpoint

If a file comes late or changes, for trains that are in the totals already, the follower starts
again: a state cannot give a train back.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
import time
import warnings
from collections.abc import Generator, Mapping, Sized

from ..checkpoint.file import CheckpointFile
from ..engine.call import warn_of_skips
from ..functors.errors import DataError
from ..results.result import Result
from .folder import Pace
from .progress import Progress
from .recording import Recording
from .updates import SourceError, Updates

log = logging.getLogger("trainmap")


@dataclasses.dataclass
class Follower:
    """`idle` and `every` are as in `tm.follow`, and `skips` is ``on_error="skip"``."""

    recording: Recording
    updates: Updates
    checkpoint: CheckpointFile | None
    idle: float | None
    every: float
    skips: bool
    pace: Pace

    def __post_init__(self) -> None:
        self._uncommitted = False
        self._grown = False
        self._next_try = 0.0
        self._shown_waiting: dict[str, list[int]] = {}
        # The folder's revisions at which it was last checked, shown, and found to be of no use.
        self._checked_revision = self._shown_revision = self._stuck_revision = -1
        self._told: set[str] = set()

    def results(self) -> Generator[Result]:
        with contextlib.nullcontext() if self.checkpoint is None else self.checkpoint.exclusive():
            self._resume()
            try:
                yield from self._partial_results()
            finally:
                self._commit()
            # The last update takes the trains that still wait as they are. It is not committed, so
            # that a later call can go on if their files do come.
            result = self._last_result()
        yield result

    def _resume(self) -> None:
        if self.checkpoint is None or (values := self.checkpoint.load()) is None:
            return
        with self.checkpoint.reading():
            progress, totals = Progress.from_plain(values["progress"]), values["totals"]
        if progress.report.skipped and not self.skips:
            raise self.checkpoint.mismatch(
                "it has skipped trains, and on_error changed from 'skip'"
            )
        self.updates.resume(progress, totals)

    def _partial_results(self) -> Generator[Result]:
        last_shown = -math.inf
        advanced = False
        while True:
            self.recording.folder.look()
            due = time.monotonic() - last_shown >= self.every
            # A backlog is worked off at once. Otherwise files gather until a result is due.
            backlog = advanced and self._has_backlog()
            advanced = (due or backlog) and self._advance()
            if self.checkpoint is not None and self.checkpoint.due:
                self._commit()
            if due and (result := self._news()) is not None:
                last_shown = time.monotonic()
                yield result
            elif not advanced:
                if self._is_over():
                    return
                time.sleep(self.pace.poll)

    def _has_backlog(self) -> bool:
        mark = self.updates.progress.mark
        return self.recording.ready(mark) > mark

    def _news(self) -> Result | None:
        """A result, if the totals have grown since the last one, or if other trains wait now."""
        progress = self.updates.progress
        grown, self._grown = self._grown, False
        if not (grown or self._checked_revision != self._shown_revision):
            return None
        self._shown_revision = self._checked_revision
        if not (self.updates.has_totals and progress.present.any()):
            return None
        waiting = self.recording.waiting(progress.mark)
        if self.updates.held_back:
            waiting["the rest of their batch or window"] = self.updates.held_back
        if not grown and waiting == self._shown_waiting:
            return None
        self._shown_waiting = waiting
        try:  # It is made anew even of the same totals, as the user may have changed the last.
            return self.updates.result(waiting=waiting, coverage=_coverage(progress.ids, waiting))
        except DataError as error:  # A scan's steps, for one, show only after some time.
            self._tell(f"There is no result yet. {error}")
            return None

    def _is_over(self) -> bool:
        folder = self.recording.folder
        if self.idle is None or time.monotonic() - folder.last_news < max(self.idle, folder.quiet):
            return False
        news = folder.last_news
        folder.look(last=True)
        return folder.last_news == news

    def _advance(self) -> bool:
        """Reduce the trains that are ready, and tell whether there were any."""
        recording, revision = self.recording, self.recording.folder.revision
        if revision in (0, self._stuck_revision) or recording.is_settling():
            return False
        # Without a newly finished file, only the end of the patience for one can make trains ready.
        if revision == self._checked_revision and time.monotonic() < self._next_try:
            return False
        try:
            self._check_old_files()
            mark = self.updates.progress.mark
            until = recording.ready(mark)
            just_resumed = mark > 0 and not self.updates.has_totals
            if until == mark and not just_resumed:
                self._next_try = time.monotonic() + self.pace.recheck / 2
                return False
            self.updates.advance(until)
        except SourceError as error:
            cause = error.__cause__
            self._wait_for_news(f"The source cannot be made yet. {type(cause).__name__}: {cause}")
            return False
        except DataError as error:
            if not (self.skips or self._names_a_file(error)):
                raise
            self._wait_for_news(f"The next trains cannot be read yet. {error}")
            return False
        self._uncommitted = self._grown = True
        self._next_try = 0.0
        return True

    def _names_a_file(self, error: DataError) -> bool:
        """Such a file may have been opened in a pause of its writer."""
        return any(file.name in str(error) for file in self.recording.folder.files.values())

    def _wait_for_news(self, reason: str) -> None:
        self._stuck_revision = self.recording.folder.revision
        self.updates.progress.local = False  # The next try takes the whole run.
        self._tell(reason)

    def _tell(self, sentence: str) -> None:
        if sentence not in self._told:
            self._told.add(sentence)
            log.warning("%s", sentence)

    def _check_old_files(self) -> None:
        """Start again if the files of the trains that are done are no longer the same."""
        recording, progress = self.recording, self.updates.progress
        if self._checked_revision == recording.folder.revision:
            return
        if recording.must_learn():
            recording.learn(self.updates.survey())
        self._checked_revision = recording.folder.revision
        now = recording.files_until(progress.mark)
        differing = [
            path
            for path in sorted(now.keys() | progress.stamps.keys())
            if now.get(path) != progress.stamps.get(path) and recording.matters(path)
        ]
        if late := [path for path in differing if path not in progress.stamps]:
            recording.note_restart()
            self.updates.restart(f"{os.path.basename(late[0])} came late")
        elif differing:
            recording.folder.distrust()
            self.updates.restart(f"{os.path.basename(differing[0])} has changed or gone")

    def _last_result(self) -> Result:
        recording = self.recording
        unreadable = {file.name: file.problem for file in recording.folder.unfinished()}
        if unreadable and not (self.skips and recording.folder.finished()):
            problem = unreadable[min(unreadable)]
            advice = "" if self.skips else ' To go on without it, pass on_error="skip".'
            raise DataError(problem + advice)
        if not recording.folder.finished():
            raise DataError(f"No file has appeared in {recording.where} within {self.idle:g} s.")
        try:
            self._check_old_files()
            self.updates.advance(recording.end(), last=True)
        except SourceError as error:
            assert error.__cause__ is not None
            raise error.__cause__ from None
        report = self.updates.progress.report
        warn_of_skips(report)
        for problem in unreadable.values():
            warnings.warn(f"A file was left out. {problem}", RuntimeWarning, stacklevel=2)
        return self.updates.result(skipped=report.skipped | unreadable)

    def _commit(self) -> None:
        updates = self.updates
        sound = updates.has_totals and not updates.changing
        if self.checkpoint is not None and self._uncommitted and sound:
            self._uncommitted = False
            values = {"progress": updates.progress.to_plain(), "totals": updates.saved_totals()}
            self.checkpoint.save(values)


def _coverage(done: Sized, waiting: Mapping[str, list[int]]) -> float:
    """The part of the known trains that is in the result."""
    held_up = {train_id for ids in waiting.values() for train_id in ids}
    return len(done) / (len(done) + len(held_up))
