"""Bringing the totals up to a mark. Each update is an ordinary reduction of the new trains.

An update is merged into the totals only once it is complete, so one that fails changes nothing.

The user's ``source`` gets only the new part of the run if its steps see one train at a time.
Otherwise it gets the whole run so far, and the new trains are taken from its end. Since ``source``
may do anything with the run, the first way is checked against the second whenever the number of
trains has doubled, and at the end. If the trains that are done have changed, all begins again.
"""

from __future__ import annotations

import copy
import dataclasses
import json
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.file import CheckpointFile
from ..engine.call import Call
from ..engine.collectors import Held
from ..engine.reduce import Reduction
from ..functors.columns.column import walk
from ..functors.functor import Functor
from ..functors.runtime.arrays import Array
from ..planning.tuning import Tuning
from ..reducers.base import Reducer
from ..results.provenance import provenance
from ..results.report import Report
from ..results.result import Result
from ..workers.backend import Backend
from ..workers.options import Options
from .lineage import Arguments, Lineage, counted_files, lineage_of
from .locality import imprints, is_local
from .progress import Progress
from .recording import Recording
from .recycler import WaitingRoom
from .scan_steps import with_stand_ins
from .totals import Total, check_feed, check_reducers, in_words, without_regions

log = logging.getLogger("trainmap")

# What EXtra-data, EXtra and joins raise when a source is not in the run, or has no trains yet.
NOT_YET = (LookupError, ValueError, RuntimeError)


def _unchanged(result: Result) -> Result:
    return result


class FollowedWork(NamedTuple):
    """What is to be done with a part of a run. `finish` turns the totals into the result shown."""

    reducers: Mapping[Any, Reducer]
    source: Functor
    finish: Callable[[Result], Result] = _unchanged


class SourceError(Exception):
    """The source could not be made. Its cause says why, and later files may mend that."""


class Updates:
    """The totals of a recording. `make_job` gets what the recording has opened.

    Attributes
    ----------
    changing
        True while the totals do not match the `progress`. It stays so if that is interrupted.
    held_back
        The IDs of the batches and windows that wait for later trains, and of any after them.
    """

    def __init__(
        self,
        options: Options,
        backend: Backend,
        recording: Recording,
        make_job: Callable[[Any], FollowedWork],
        memory: int,
        tuning: Tuning,
        checkpoint: CheckpointFile | None,
    ) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self._backend = backend
        self._recording = recording
        self._make_job = make_job
        self._memory = memory
        self._tuning = tuning
        self.progress = Progress()
        self.changing = False
        self.held_back: list[int] = []
        self._job: FollowedWork | None = None
        self._surveyed: dict[tuple[int, int], FollowedWork] = {}
        self._arguments = Arguments()
        self._totals: dict[str, Total] = {}
        self._waiting_room = WaitingRoom()
        self._saved: Mapping[str, Any] = {}
        self._resumed_trains = 0
        self._proved_not_local = False
        self._whole_rows: set[str] = set()

    def resume(self, progress: Progress, saved: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. Its totals come to life with the first update."""
        self.progress, self._saved = progress, saved
        self._resumed_trains = len(progress.ids)

    @property
    def has_totals(self) -> bool:
        return bool(self._totals)

    def saved_totals(self) -> dict[str, Any]:
        return {name: total.to_plain() for name, total in self._totals.items()}

    def restart(self, reason: str) -> None:
        sentence = f"The follower started again after {len(self.progress.ids)} trains: {reason}."
        log.info("%s", sentence)
        replays = [*self.progress.report.replays, sentence]
        self._totals, self._saved, self._resumed_trains = {}, {}, 0
        self.progress = Progress(report=Report(trains=0, processed=0, replays=replays))

    def survey(self) -> Functor:
        """The source of all finished files. An update that reaches their end uses it again."""
        end = self._recording.end()
        job = self._job_between(0, end)
        self._surveyed = {(self._recording.folder.revision, end): job}
        return job.source

    def _job_between(self, after: int, until: int) -> FollowedWork:
        with self._recording.opened(after, until) as opened:
            try:
                return self._make_job(opened)
            except NOT_YET as error:
                raise SourceError from error

    def advance(self, until: int, *, last: bool = False) -> None:
        """Reduce the trains up to a mark."""
        progress = self.progress
        doubled = len(progress.ids) >= 2 * progress.checked
        if progress.local and self._totals and not (doubled or last) and self._by_part(until):
            return
        while (reason := self._by_whole_run(until, last)) is not None:
            self.restart(reason)

    def _by_part(self, until: int) -> bool:
        """Update from the new part of the run alone, if that gives a source like the last."""
        mark, trains = self.progress.mark, len(self.progress.ids)
        try:
            job = self._job_between(mark, until)
        except SourceError:  # These few trains may lack a whole source.
            return False
        new = self._recording.going_on(job.source, mark, until, trains)
        if new is None:
            self._proved_not_local = True
        if new is None or not is_local(job.source):
            return False
        if self._arguments.digest_of(job.source) != self.progress.arguments:
            self._proved_not_local = True
            return False
        return self._reduce(job, new, until, whole=False) is None

    def _by_whole_run(self, until: int, last: bool) -> str | None:
        """Update from the whole run so far, or say why the totals do not fit its beginning."""
        surveyed, self._surveyed = self._surveyed, {}
        job = surveyed.get((self._recording.folder.revision, until)) or self._job_between(0, until)
        source, progress = job.source, self.progress
        lineage, arguments = lineage_of(source), self._arguments.digest_of(source)
        with_data = source._present.nonzero()[0]
        done = with_data[: progress.present.sum()]
        if (change := self._what_changed(source, done, lineage, arguments)) is not None:
            return f"with more data, the source has {change}"

        is_new = np.arange(len(source)) > done.max(initial=-1)
        if len(progress.ids):
            is_new &= source._present | ~np.isin(source.train_ids, progress.ids)
        must_wait = np.logical_or.accumulate(lineage.incomplete & is_new & (not last))
        self.held_back = source.train_ids[must_wait].tolist()
        is_new &= ~must_wait
        new = source if is_new.all() else source[is_new]
        reason = self._reduce(job, new, until, whole=True)
        if reason is None:
            progress.checked = len(progress.ids)
            progress.imprints = imprints(source, progress.ids)
            progress.lineage = lineage.digest(with_data[: progress.present.sum()])
            progress.counted_files = counted_files(source)
            progress.arguments = arguments
            progress.local = is_local(source) and not self._proved_not_local
            # Files that the source does not need may have brought trains without data since.
            absent = source.train_ids[~source._present].tolist()
            missing = sorted({*progress.report.missing, *absent})
            facts: dict[str, Any] = {"trains": len(source), "missing": missing}
            if source._fixed is not None:
                facts["lost"] = dict(source._fixed.lost)
            progress.report = dataclasses.replace(progress.report, **facts)
        return reason

    def _what_changed(
        self, source: Functor, done: Array, lineage: Lineage, arguments: str
    ) -> str | None:
        """How the source's trains at the positions `done` differ from those in the totals."""
        progress = self.progress
        if source.train_ids[done].tolist() != progress.ids[progress.present].tolist():
            self._proved_not_local = True
            return "other trains in their place"
        if not progress.checked:
            return None
        checked_ids = progress.ids[: progress.checked]
        if imprints(source, checked_ids, progress.imprints) != progress.imprints:
            return "other values for them"
        return progress.change_in_making(source, lineage, arguments)

    def _reduce(self, job: FollowedWork, new: Functor, until: int, *, whole: bool) -> str | None:
        """Add the new trains to the totals, or say why they do not fit.

        `whole` says that they were taken from the source of the whole run.
        """
        if self._totals and not new._present.any():
            report = Report(trains=len(new), processed=0, missing=new.train_ids.tolist())
            self.changing = True
            for total in self._totals.values():
                total.pass_over(len(new))
            self._note(job, new, until, report)
            return None

        with Call(self._options, self._backend) as call:
            reduction = self._planned(call, job, new)
            if self._saved and self._checkpoint is not None:
                self._checkpoint.check_numbers(reduction.columns)
            feeds = [census.feed for census in reduction.censuses]
            shapes = {repr(feed.name): in_words(feed, job.reducers[feed.name]) for feed in feeds}
            if self.progress.shapes not in ({}, shapes):
                self._recording.note_restart()
                return "the rows are of another kind now, as when a module is added"
            with reduction.running():
                self._lend_waiting_room(reduction)
                while not reduction.finished:
                    reduction.step()

        self.changing = True
        if (reason := self._add(reduction)) is not None:
            self.changing = False
            return reason
        self.progress.shapes = shapes
        self._note_opened(reduction.opened)
        self.progress.files.update(
            path for each in walk(reduction.columns) for path in each.files()
        )
        if whole:  # A join has counted these for all its trains, and not only for the new ones.
            self.progress.report = dataclasses.replace(self.progress.report, lost={}, unpaired={})
        self._note(job, new, until, reduction.report())
        return None

    def _lend_waiting_room(self, reduction: Reduction) -> None:
        """The room stays between updates, so it may take only a small part of the memory."""
        held = [each for each in reduction.collectors.values() if isinstance(each, Held)]
        self._waiting_room.clear(
            min(sum(each.census.state_bytes for each in held), self._memory // 8)
        )
        for each in held:
            each.store = self._waiting_room.put

    def _note_opened(self, opened: Mapping[str, str]) -> None:
        """Tell the checkpoint which files the steps have opened for themselves.

        The recording's files have their own stamps. What ``source`` reads needs none: it is read
        anew after a resume, and shows in the values and arguments that are compared then.
        """
        if self._checkpoint is not None:
            for path in opened.keys() - self._recording.folder.files.keys():
                self._checkpoint.opened.setdefault(path, opened[path])

    def _add(self, reduction: Reduction) -> str | None:
        collectors = {repr(each.census.feed.name): each for each in reduction.collectors.values()}
        spare = self._memory / 2 / len(collectors)
        for name, collector in collectors.items():
            if name not in self._totals:
                self._totals[name] = Total(collector.census, spare)
                if name in self._saved:
                    self._totals[name].restore(self._saved[name])
        self._saved = {}
        for name, collector in collectors.items():
            if not self._totals[name].can_take(collector.regions):
                self._whole_rows.add(name)
                return f"the state of {name} cannot be cut into other regions"
        for name, collector in collectors.items():
            self._totals[name].add(collector)
        return None

    def _planned(self, call: Call, job: FollowedWork, new: Functor) -> Reduction:
        check_reducers(job.reducers)
        first_index = len(self.progress.ids)
        reducers = {}
        for name, given in job.reducers.items():
            reducer = without_regions(given) if repr(name) in self._whole_rows else copy.copy(given)
            reducer.by = with_stand_ins(given.by, first_index)
            reducers[name] = reducer
        held = sum(total.nbytes for total in self._totals.values())
        reduction = Reduction(
            call,
            reducers,
            new,
            max(self._memory - held, 1),
            tuning=self._tuning,
            first_index=first_index,
            keeps_states=True,
            notes_opens=self._checkpoint is not None,
        )
        for census in reduction.censuses:
            check_feed(census.feed)
        return reduction

    def _note(self, job: FollowedWork, new: Functor, until: int, report: Report) -> None:
        progress = self.progress
        ids = [progress.ids, new.train_ids] if len(progress.ids) else [new.train_ids]
        progress.ids = np.concatenate(ids)
        progress.present = np.concatenate([progress.present, new._present])
        progress.mark = until
        progress.stamps = self._recording.files_until(until)
        both = progress.report + report
        progress.report = dataclasses.replace(
            both,
            backend=report.backend or progress.report.backend,
            passes=max(report.passes, progress.report.passes),
        )
        self._job = job
        self.changing = False

    def result(self, **facts: Any) -> Result:
        """The result of the totals, with these further facts in its report."""
        assert self._job is not None
        job, progress = self._job, self.progress
        ids = progress.ids
        span = f", IDs {ids[0]} to {ids[-1]}" if len(ids) else ""
        origin = provenance(job.source, ()) | {
            "files": json.dumps(sorted(progress.files)),
            "selection": f"{job.source._label}: {len(ids)} trains{span}",
        }
        datasets = {}
        for name, reducer in job.reducers.items():
            datasets[name] = self._totals[repr(name)].dataset(ids, reducer)
            datasets[name].attrs.update(origin)
        resumed = self._resumed_trains / max(len(ids), 1)
        report = dataclasses.replace(copy.deepcopy(progress.report), resumed=resumed, **facts)
        return job.finish(Result(datasets, report))
