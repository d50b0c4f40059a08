"""Streams: trains that can be iterated, but not counted or looked up beforehand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from ..columns.field import Name
from ..columns.source import MOST_STEPS, Source
from ..steps import order
from ..steps.choose_trains import summary
from . import epochs as passes
from . import peek as look
from .epochs import Item, Opener, Pass


class Stream:
    """Trains that come one after another, as ``(index, train_id, data)``.

    A step returns a stream where it cannot tell beforehand which trains come where: a batch after
    a step that may drop trains, an endless repeat, a buffered shuffle. Its steps work like those
    of `Functor`, but run in the process that iterates. It has no length, and `map` and `reduce`
    refuse it.

    Attributes
    ----------
    epoch
        The number of the next pass, which goes up with each loop over the stream. Shuffles, clips
        and `rng` draw anew in each. Set it to run a pass again.

    Examples
    --------
    >>> odd = tm.trains(range(9)).filter(lambda index, train_id, x: x % 2).batch(3)
    >>> odd
    <Stream of range.filter(<lambda>).batch(3)>
    >>> [data for index, train_id, data in odd]
    [array([1, 3, 5]), array([7])]
    """

    def __init__(
        self,
        opener: Opener,
        label: str,
        why: str,
        parents: Sequence[Stream | Source],
        endless: bool = False,
    ) -> None:
        self._depth: int = 1 + max(parent._depth for parent in parents)
        if self._depth > MOST_STEPS:
            raise ValueError(f"A stream can be at most {MOST_STEPS} steps deep. Combine steps.")
        self._open = opener
        self._label = label
        self._why = why
        self._endless = endless
        self.epoch = 0

    @classmethod
    def _of(cls, source: Source, why: str, label: str = "", shuffle: int | None = None) -> Stream:
        """The stream of a functor's trains. `why` says which step needs one, and the way round."""
        opener = functools.partial(passes.read, source, shuffle)
        return cls(opener, source._label + label, why, [source])

    def _wrap(self, opener: Opener, label: str, endless: bool | None = None) -> Stream:
        endless = self._endless if endless is None else endless
        return Stream(opener, self._label + label, self._why, [self], endless)

    def _step(self, step: Callable[..., Iterator[Item]], label: str, **options: Any) -> Stream:
        step = functools.partial(step, **options)
        return self._wrap(functools.partial(passes.through, self._open, step), label)

    def _call(self, label: str, kernel: Callable[..., Any], *arguments: Any) -> Stream:
        kernel = functools.partial(kernel, *arguments)
        return self._step(passes.call, label, kernel=kernel, depth=self._depth)

    def __iter__(self) -> Iterator[Item]:
        self.epoch += 1
        return self._open(Pass().turn(self.epoch - 1, "epoch"))

    def select(self, *fields: Name) -> Stream:
        """Keep these fields, in this order. See `Functor.select`."""
        return self._call(f".select({summary(named(fields))})", passes.selected, fields)

    def rename(self, names: Mapping[Name, str] | None = None, /, **more: str) -> Stream:
        """Give fields new names. See `Functor.rename`."""
        return self._call(".rename(...)", passes.with_names, new_names(names, more))

    def with_ids(self, name: str = "train_id") -> Stream:
        """Add the train ID as a field. See `Functor.with_ids`."""
        return self._call(".with_ids()", passes.with_id, name)

    def apply(self, kernel: Callable[[int, Any, Any], Any]) -> Stream:
        """Call ``kernel(index, train_id, data)`` on each item. See `Functor.apply`."""
        return self._call(f".apply({summary(kernel)})", passes.applied, function(kernel))

    def apply_field(self, mapping: Callable[[Any], Any], *, field: Name | None = None) -> Stream:
        """Replace one field by a function of it. See `Functor.apply_field`."""
        label = f".apply_field({summary(mapping)})"
        return self._call(label, passes.field_applied, function(mapping), field)

    def filter(
        self, predicate: Callable[[int, Any, Any], Any], *, field: Name | None = None
    ) -> Stream:
        """Keep the items that pass a test. See `Functor.filter`."""
        label = f".filter({summary(predicate)})"
        return self._call(label, passes.kept_if, function(predicate), field)

    def batch(
        self,
        size: int,
        *,
        remainder: bool = True,
        stack: bool = True,
        by_shape: bool | Name = False,
    ) -> Stream:
        """Gather items into batches. See `Functor.batch`."""
        options = {"remainder": remainder, "stacked": stack, "by_shape": by_shape}
        return self._step(
            passes.batch, f".batch({size})", size=order.count(size, "size"), **options
        )

    def repeat(self, times: int | None = None) -> Stream:
        """Run the stream several times, or for ever. Each time draws anew, as an epoch does."""
        if times is not None:
            self._must_end("repeated")
            times = order.count(times, "times", 0)
        opener = functools.partial(passes.repeat, self._open, times, self._depth)
        return self._wrap(opener, f".repeat({'' if times is None else times})", times is None)

    def repeat_each(self, times: int) -> Stream:
        """Give each item several times in a row."""
        label = f".repeat_each({times})"
        return self._step(passes.repeat_each, label, times=order.count(times, "times"))

    def cycle(self, size: int, *, resume: bool = False) -> Stream:
        """Exactly `size` items in each pass. See `Functor.cycle`."""
        size = order.count(size, "size", 0)
        endless = self.repeat()._open
        opener: Opener = passes.Resumed(endless, size)
        if not resume:
            head = functools.partial(passes.head, size=size)
            opener = functools.partial(passes.through, endless, head)
        return self._wrap(opener, f".cycle({size})", endless=False)

    def shuffle(self, seed: int = 0, *, buffer: int | None = None, reuse: int = 1) -> Stream:
        """Shuffle within a buffer of items. See `Functor.shuffle`."""
        if buffer is None:
            self._refuse("A full shuffle", "Pass buffer=, or shuffle")
        return self._step(
            passes.shuffle,
            f".shuffle({seed}, buffer={buffer})",
            seed=order.count(seed, "seed", 0),
            size=order.count(buffer, "buffer"),
            reuse=order.count(reuse, "reuse"),
        )

    def prefetch(self, workers: int | None = None) -> Stream:
        """Read the functors behind the stream in worker processes. See `Functor.prefetch`.

        The stream's own steps stay in this process, so put costly steps before the first of them.
        """
        from ...engine.prefetch import prefetch

        workers = None if workers is None else order.count(workers, "workers")
        read = functools.partial(prefetch, workers=workers)
        opener = functools.partial(passes.with_options, self._open, read=read)
        return self._wrap(opener, f".prefetch({workers or ''})")

    def peek(self, items: int = 3) -> str:
        """Describe the first items. See `Functor.peek`."""
        return look.peek(self._open(Pass(trial=True)), order.count(items, "items"))

    def speed(self, items: int = 1000, *, warmup: int = 10) -> look.Speed:
        """Time the iteration. See `Functor.speed`."""
        items, warmup = order.count(items, "items"), order.count(warmup, "warmup", 0)
        return look.speed(self.repeat()._open(Pass(trial=True)), items, warmup)

    def _must_end(self, done: str) -> None:
        if self._endless:
            raise ValueError(
                f"{self._label} never ends, so it cannot be {done}. Limit it with .cycle(size)."
            )

    def _needs_functor(self, what: str, remedy: str) -> str:
        return (
            f"{what} needs random access, but {self._label} is a stream, which can only be "
            f"iterated: {self._why} {remedy} before the step that makes the stream."
        )

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        raise TypeError(self._needs_functor(what, remedy))

    def _pasha_functor_(self) -> NoReturn:
        self._refuse("Sharing trains among workers", "Loop over it, or map, reduce or join")

    def __len__(self) -> NoReturn:
        self._refuse("len()", "Take the length, or make the dataset,")

    def __getitem__(self, which: object) -> NoReturn:
        self._refuse("Indexing", "Use .cycle(size) for the first items, or choose trains")

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        from ..functor import Functor

        if not name.startswith("_") and hasattr(Functor, name):
            raise AttributeError(self._needs_functor(f".{name}", "Use it"))
        raise AttributeError(f"'Stream' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<Stream of {self._label}>"


def function(value: Callable[..., Any]) -> Callable[..., Any]:
    """An argument that must be a function."""
    if not callable(value):
        raise TypeError(f"Expected a function, not {summary(value)}. A field is named by field=.")
    return value


def named(fields: tuple[Name, ...]) -> tuple[Name, ...]:
    """The arguments of `select`, which must be names."""
    if not fields or not all(isinstance(field, str | tuple) for field in fields):
        raise TypeError("select() takes the names of fields, as select('a', 'b').")
    return fields


def new_names(names: Mapping[Name, str] | None, more: Mapping[Any, str]) -> dict[Name, str]:
    """The arguments of `rename`, as one dict."""
    merged = {**(names or {}), **more}
    if not all(isinstance(new, str) for new in merged.values()):
        raise TypeError("rename() takes the new names as strings, as rename(old='new').")
    return merged
