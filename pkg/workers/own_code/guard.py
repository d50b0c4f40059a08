"""Refusing a job whose writes would race or be lost: before it starts, or else in its workers."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import operator
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...functors.cache.columns import Cached
from ...functors.columns.column import Column, walk
from ...functors.columns.foreign import comes_from, is_instance
from ...functors.fingerprint.reach import Reached
from ...functors.runtime.arrays import Array
from ...functors.steps.apply import KernelCall
from ...functors.steps.fields import _mapped
from ...functors.steps.filter import _verdict
from ...functors.steps.frame_call import FrameCall
from ...functors.steps.step import Step
from ...reducers.base import Reducer
from ..errors import KernelError
from ..shared import is_output
from . import rules
from .memory import CallersMemory, checksum, is_mapped_shared
from .reachable import Change, Watch, is_written_file, reachable, takes_lines, watch
from .spans import Trains
from .uses import Uses
from .values import DATA, INDEX, Role, Use, UseKind, Value, adopt, is_users

# Arrays get checksums up to so many bytes in all, and the rest are compared page by page.
_CHECKSUM_BYTES = 2 << 20
# Checks between shares take at most one part in so many of a worker's time.
_WORK_PER_CHECK = 100

_COLLECT = "Return the values from an apply() step, and gather them with tm.Collect or tm.Sum."
_ALLOC = "Make it with tm.alloc, or for a buffer within one train, call tm.scratch in the function."
_WRITE = "Fill an array from tm.alloc and save it after the call, or use tm.Write."


class _Code(NamedTuple):
    """Something of the user's that a job calls. A step may run more than once on a train."""

    function: object
    takes_train: bool
    is_step: bool


class Guard:
    """Watches over the user's code in one job.

    Parameters
    ----------
    runs
        What the job runs: columns, reducers and a kernel.
    ids
        The IDs of its trains.
    """

    def __init__(self, runs: Iterable[object], ids: Array) -> None:
        runs = list(runs)
        code = _users_code(runs)
        self._functions = [each.function for each in code]
        framed = (each for each in runs if isinstance(each, Column) and each.field.framed)
        self._trains = Trains(ids, next((each.counts for each in framed), None))
        self._uses = Uses()
        self._of_steps: list[Use] = []
        for each in code:
            start = len(self._uses)
            self._read_code(each, ids)
            if each.is_step:
                self._of_steps += self._uses[start:]
        self._callers_memory: CallersMemory | None = None
        self._has_last_check = False
        self._reached: list[Reached] = []
        self._checksummed = 0
        self._files: list[Any] = []
        self._each_share: list[Watch] = []
        self._now_and_then: list[Watch] = []
        self._next_check = 0.0

    def _read_code(self, code: _Code, ids: Array) -> None:
        if isinstance(code.function, Reducer):
            self._uses.enter(code.function, [DATA, DATA], "update")
        elif isinstance(code.function, Step):
            self._uses.enter(code.function, [Value(), Value()], "for_region")
            self._uses.enter(code.function, [DATA])
            self._uses.enter(code.function, [DATA], "after_adding")
        elif code.takes_train:
            train_id = replace(INDEX, origins=frozenset({"index.id."}), formula=("id",))
            if not (ids[1:] > ids[:-1]).all():  # An ID may come twice.
                train_id = replace(train_id, role=Role.OTHER)
            self._uses.enter(code.function, [INDEX, train_id, DATA])
        else:
            self._uses.enter(code.function, [DATA])

    def refuse_races(self, workers: int, *, forks: bool) -> None:
        """Raise if the code adds to what workers share, so that some of the sum would be lost."""
        changed = [use.place for use in self._uses if use.kind in rules.CHANGES]
        for place in {place.token: place for place in changed}.values():
            inside = (each.value for each in reachable([place.target]))
            is_shared = any(isinstance(each, np.ndarray) and is_output(each) for each in inside)
            use = rules.repeated_sum(_uses_at(self._of_steps, place))
            if use and (is_shared or isinstance(place.target, np.ndarray)):
                raise KernelError(
                    f"A step adds to {_named(use)}. A step may run more than once "
                    f"on a train, so the sum would be too large. {_COLLECT}"
                )
            if workers < 2 or (forks and not is_shared) or self._takes_lock(forks):
                continue
            uses = _uses_at(self._uses, place)
            # An ordinary array is more likely a table of constants, of which a part was copied.
            sums = [UseKind.ADD, UseKind.MAY_ADD] if is_shared else [UseKind.ADD]
            if rules.is_working_space(uses) and not forks and not is_shared:
                _refuse_shared_scratch(uses)
            elif use := rules.racing_sum(uses, sums, self._trains):
                raise KernelError(
                    f"Several workers would add to {_named(use)} at once, and lose some of the "
                    "sum. Use tm.reduce with tm.Sum, or give each worker its own: make it with "
                    "tm.alloc(shape, per_worker=workers), add to its [tm.worker_id()], and sum "
                    "over the first axis afterwards. Where each place gets one train, assign."
                )

    def _takes_lock(self, forks: bool) -> bool:
        """Whether the code uses a lock that holds between these workers."""
        packages = ["multiprocessing"] if forks else ["multiprocessing", "_thread", "threading"]
        return any(
            comes_from(use.place.target, package, name)
            for use in self._uses
            for package in packages
            for name in ("SemLock", "lock", "RLock", "Condition")
        )

    def before_forks(self, exits: contextlib.ExitStack) -> None:
        """In the caller: get ready for forked workers, until `exits` closes."""
        for use in self._uses:
            if use.kind in rules.CHANGES and _is_writable_hdf5(use.place.target):
                raise KernelError(
                    f"Workers cannot write to {_named(use)}, since its HDF5 file was opened before "
                    f"they were forked. {_WRITE}"
                )
        self._refuse_counts_in_copies()
        if not self._functions:
            return
        self._has_last_check = True
        # Workers inherit this search. In a fork, it would copy each page that it touches.
        self._reached = list(reachable(self._functions))
        exits.callback(self._reached.clear)  # Until then, arrays stay where workers look for them.
        values: list[Any] = [reached.value for reached in self._reached]
        for file in filter(is_written_file, values):
            file.flush()  # Or each worker would write the rest again.
        with contextlib.suppress(OSError):  # Without /proc, all arrays get checksums.
            self._callers_memory = CallersMemory()
            exits.callback(self._callers_memory.close)

    def _refuse_counts_in_copies(self) -> None:
        """`for_region` gives copies of a step, whose attributes no watch would see."""
        steps = [each for each in self._functions if isinstance(each, Step)]
        copied = {id(step) for step in steps if type(step).for_region is not Step.for_region}
        for use in self._uses:
            holder, _ = use.place.variable or (None, "")
            if use.kind is UseKind.ADD and holder in copied and not use.place.keys:
                uses = [each for each in self._uses if each.place.variable == use.place.variable]
                if not rules.is_working_space(uses):
                    raise KernelError(
                        f"A step adds to {_named(use)}, of which each worker has its own copy. "
                        "Return the values as a field, or count with self.tally(name, count)."
                    )

    def start(self) -> None:
        """In a worker that has its own copy of the job: note how things are."""
        for reached in self._reached or reachable(self._functions):
            value = reached.value
            if is_written_file(value):
                self._files.append(value)
                if isinstance(value, io.TextIOWrapper) and takes_lines(value):
                    value.reconfigure(line_buffering=True)
            # On a cluster no share is known to be the last, so each has to be checked.
            can_wait = self._has_last_check or self._is_large_constant(reached)
            watches = self._now_and_then if can_wait else self._each_share
            watches += watch(reached, self._watch_array)

    def _is_large_constant(self, reached: Reached) -> bool:
        if not isinstance(reached.value, np.ndarray) or reached.value.nbytes <= _CHECKSUM_BYTES:
            return False
        uses = self._uses_of(Change(reached.name, reached.value, tuple(reached.path())))
        return all(use.kind in (UseKind.ASK, UseKind.READ) for use in uses)

    def _watch_array(self, array: Array) -> Callable[[], bool]:
        if self._callers_memory and self._checksummed + array.nbytes > _CHECKSUM_BYTES:
            return functools.partial(self._callers_memory.differs, array)
        self._checksummed += array.nbytes
        before = checksum(array)
        return lambda: checksum(array) != before

    def after_share(self) -> None:
        """In a worker: raise if a write is lost. Checks that can wait are made now and then."""
        self._check(self._each_share)
        if (start := time.monotonic()) >= self._next_check:
            self._check(self._now_and_then)
            self._next_check = start + _WORK_PER_CHECK * (time.monotonic() - start)

    def after_last_share(self) -> None:
        self._check(self._now_and_then)

    def _check(self, watches: Sequence[Watch]) -> None:
        for changes in watches:
            for change in changes():
                self._judge(change)
        for file in self._files:
            if not file.closed:
                file.flush()

    def _judge(self, change: Change) -> None:
        value, uses = change.value, self._uses_of(change)
        is_contents = change.variable is None
        if is_contents and isinstance(value, np.ndarray) and is_mapped_shared(value):
            return
        opened = [each.value for each in reachable([value]) if is_written_file(each.value)]
        if opened and not (is_contents and value is opened[0]):
            # A handle that this worker has opened. It ends without closing its files.
            self._files += [file for file in opened if file not in self._files]
            uses = [
                use._replace(kind=UseKind.READ) if use.kind is UseKind.GROW else use for use in uses
            ]
        handles = list(value.values()) if is_contents and isinstance(value, dict) else [value]
        if all(map(_is_read_only_hdf5, handles)):  # What the code changes has been read from them.
            uses = [use for use in uses if _is_no_part(use, int(is_contents))]
        if rules.is_working_space(uses):
            return
        remedy = _COLLECT
        if isinstance(value, np.ndarray) and is_contents:
            remedy = _ALLOC
        elif isinstance(value, io.IOBase):
            remedy = _WRITE
        line = next((use.line for use in uses if use.kind in rules.CHANGES), None)
        raise KernelError(
            f"Your code changed {change.name!r}{f' in line {line}' if line else ''}. Each worker "
            f"has its own copy of that, so the change would be lost. {remedy}"
        )

    def _uses_of(self, change: Change) -> list[Use]:
        """The uses of what has changed, and of its containers' items if none of those writes."""
        if change.variable is not None:
            chosen = [use.place.variable == change.variable for use in self._uses]
        else:
            chosen = [use.place.target is change.value for use in self._uses]
        for holder in change.holders:
            if any(use.kind in rules.CHANGES for use in itertools.compress(self._uses, chosen)):
                break
            inside = (use.place.target is holder and bool(use.place.keys) for use in self._uses)
            chosen = list(map(operator.or_, chosen, inside))
        return list(itertools.compress(self._uses, chosen))


def _is_writable_hdf5(value: Any) -> bool:
    return is_instance(value, "h5py", "HLObject") and bool(value) and value.file.mode != "r"


def _is_read_only_hdf5(value: object) -> bool:
    return is_instance(value, "h5py", "HLObject") and not _is_writable_hdf5(value)


def _is_no_part(use: Use, depth: int) -> bool:
    """Whether a use is other than a change below so many subscripts."""
    return use.kind not in rules.CHANGES or len(use.place.keys) <= depth


def _uses_at(uses: Sequence[Use], place: Value) -> list[Use]:
    return [use for use in uses if use.place.token == place.token]


def _named(use: Use) -> str:
    return f"{use.place.name!r} in line {use.line}"


def _refuse_shared_scratch(uses: Sequence[Use]) -> None:
    first = next(use for use in uses if use.kind is not UseKind.ASK)
    is_buffer = isinstance(first.place.target, np.ndarray) and first.kind is UseKind.WRITE
    if is_buffer and not rules.is_own_place(first.place):
        raise KernelError(
            f"Several threads would overwrite {_named(first)} at once. Get the buffer from "
            "tm.scratch inside the function, or use backend='processes'."
        )


def _users_code(runs: Sequence[object]) -> list[_Code]:
    found = []
    columns = [each for each in runs if isinstance(each, Column)]
    caches = set()
    while columns:
        reached, columns = list(walk(columns)), []
        for column in reached:
            if isinstance(column, KernelCall):
                found.append(_of_kernel(column.kernel))
            elif isinstance(column, FrameCall):
                found.append(_Code(column.cutting.function, False, True))
            elif isinstance(column, Cached) and column.blocks not in caches:
                caches.add(column.blocks)
                columns += column.blocks.columns or ()
    for each in runs:
        if isinstance(each, Reducer):
            found.append(_Code(each, False, True))
        elif callable(each):
            found.append(_Code(each, True, False))
    unique = {id(code.function): code for code in found}.values()
    for code in unique:
        if code.takes_train or isinstance(code.function, Step | Reducer):
            adopt(code.function)
    return [code for code in unique if not _is_built_in(code.function)]


def _of_kernel(kernel: object) -> _Code:
    """`filter` and `apply_field` wrap the user's function, to make a kernel of it."""
    if isinstance(kernel, functools.partial) and kernel.func in (_verdict, _mapped):
        return _Code(kernel.args[0], kernel.func is _verdict, True)
    return _Code(kernel, True, True)


def _is_built_in(function: object) -> bool:
    return isinstance(function, Step | Reducer) and not is_users(type(function))
