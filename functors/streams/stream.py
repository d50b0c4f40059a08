"""Streams: trains that can be iterated, but not counted or looked up beforehand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from ..columns.field import Name
from ..columns.source import MOST_STEPS, Item, Kernel, Source
from ..runtime.public import suggests_options
from ..steps.arguments import (
    TRAIN,
    check_parameters,
    count,
    field_names,
    function,
    new_names,
    summary,
)
from . import epochs, items, prefetching
from .epochs import Epoch, Opener
from .items import Aliases
from .peek import Speed, peek, speed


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
        aliases: Aliases | None = None,
    ) -> None:
        self._depth: int = 1 + max(parent._depth for parent in parents)
        if self._depth > MOST_STEPS:
            raise ValueError(f"A stream can be at most {MOST_STEPS} steps deep. Combine steps.")
        self._open = opener
        self._label = label
        self._why = why
        self._endless = endless
        self._aliases: Aliases = aliases or {}
        first = parents[0]
        # It tells which methods only a functor has, so that asking for one gets an explanation.
        self._functor_class: type[Source] = (
            first._functor_class if isinstance(first, Stream) else type(first)
        )
        self.epoch = 0

    @classmethod
    def _of(cls, source: Source, why: str, label: str = "", shuffle: int | None = None) -> Stream:
        """The stream of a functor's trains. `why` says which step needs one, and the way round."""
        opener = functools.partial(epochs.read, source, shuffle)
        aliases = None if source._fixed is None else source._fixed.aliases
        return cls(opener, source._label + label, why, [source], aliases=aliases)

    def _wrap(self, opener: Opener, label: str, endless: bool | None = None) -> Stream:
        endless = self._endless if endless is None else endless
        return Stream(opener, self._label + label, self._why, [self], endless, self._aliases)

    def _step(self, step: Callable[..., Iterator[Item]], label: str, **options: object) -> Stream:
        step = functools.partial(step, **options)
        return self._wrap(functools.partial(epochs.through, self._open, step), label)

    def _call(self, label: str, kernel: Callable[..., object], *arguments: object) -> Stream:
        kernel = functools.partial(kernel, *arguments)
        return self._step(epochs.call, label, kernel=kernel, depth=self._depth)

    def __iter__(self) -> Iterator[Item]:
        self.epoch += 1
        return self._open(Epoch().turn(self.epoch - 1, "epoch"))

    def select(self, *fields: Name) -> Stream:
        """Keep these fields, in this order."""
        return self._call(
            f".select({summary(field_names(fields))})", items.select, fields, self._aliases
        )

    def rename(self, names: Mapping[Name, str] | None = None, /, **more: str) -> Stream:
        """Give fields new `names`, as ``{old: new}`` or ``old=new``. A bare field joins a dict."""
        changes = new_names(names, more)
        stream = self._call(".rename(...)", items.rename, changes, self._aliases)
        # An alias follows its field to the new name.
        by_field = {self._aliases.get(old, old): new for old, new in changes.items()}
        stream._aliases = {alias: by_field.get(name, name) for alias, name in self._aliases.items()}
        return stream

    @suggests_options()
    def with_ids(self, name: str = "train_id") -> Stream:
        """Add the train ID as the field `name`."""
        return self._call(".with_ids()", items.with_id, name)

    def apply(self, kernel: Kernel) -> Stream:
        """Call ``kernel(index, train_id, data)`` on each item.

        A returned dict adds fields, any other value replaces them all, and None drops the item.
        """
        check_parameters(function(kernel), "apply()", TRAIN, "For one value, use apply_field().")
        return self._call(f".apply({summary(kernel)})", items.apply, kernel)

    @suggests_options()
    def apply_field(self, mapping: Callable[[Any], Any], *, field: Name | None = None) -> Stream:
        """Replace one field by ``mapping(value)``. None drops the item.

        Parameters
        ----------
        mapping
            A function of the field's value in one train.
        field
            The field to replace. By default it is ``"data"``, or the only field.
        """
        check_parameters(
            function(mapping), "apply_field()", ("value",), "For a kernel, use apply()."
        )
        label = f".apply_field({summary(mapping)})"
        return self._call(label, items.apply_field, mapping, field, self._aliases)

    @suggests_options()
    def filter(self, predicate: Kernel, *, field: Name | None = None) -> Stream:
        """Keep the items for which ``predicate(index, train_id, data)`` is true.

        With `field`, the predicate gets that field alone as its data.
        """
        check_parameters(function(predicate), "filter()", TRAIN)
        label = f".filter({summary(predicate)})"
        return self._call(label, items.keep_if, predicate, field, self._aliases)

    @suggests_options()
    def batch(
        self,
        size: int,
        *,
        remainder: bool = True,
        stack: bool = True,
        by_shape: bool | Name = False,
    ) -> Stream:
        """Gather items into batches, each with the ID of its first train.

        Parameters
        ----------
        size
            The number of items in a batch.
        remainder
            Whether to keep the last, smaller batch.
        stack
            Whether each field comes as one array, or as a list.
        by_shape
            Batch only items whose fields, or whose field of this name, have the same shapes.
        """
        return self._step(
            epochs.batch,
            f".batch({size})",
            size=count(size, "size"),
            remainder=remainder,
            stacked=stack,
            by_shape=by_shape,
            aliases=self._aliases,
        )

    @suggests_options()
    def repeat(self, times: int | None = None) -> Stream:
        """Run the stream `times` times, or for ever. Each time draws anew, as an epoch does."""
        if times is not None:
            self._must_end("repeated")
            times = count(times, "times", 0)
        opener = functools.partial(epochs.repeat, self._open, times, self._depth)
        return self._wrap(opener, f".repeat({'' if times is None else times})", times is None)

    def repeat_each(self, times: int) -> Stream:
        """Give each item several times in a row."""
        label = f".repeat_each({times})"
        return self._step(epochs.repeat_each, label, times=count(times, "times"))

    @suggests_options()
    def cycle(self, size: int, *, resume: bool = False) -> Stream:
        """Exactly `size` items in each pass. With `resume`, it goes on where the last stopped."""
        size = count(size, "size", 0)
        endless = self.repeat()._open
        opener: Opener = epochs.Resumed(endless, size)
        if not resume:
            head = functools.partial(epochs.head, size=size)
            opener = functools.partial(epochs.through, endless, head)
        return self._wrap(opener, f".cycle({size})", endless=False)

    @suggests_options()
    def shuffle(self, seed: int = 0, *, buffer: int | None = None, reuse: int = 1) -> Stream:
        """Hold `buffer` items, and give them in an order that `seed` fixes, each `reuse` times."""
        if buffer is None:
            self._refuse("A full shuffle", "Pass buffer=, or shuffle")
        return self._step(
            epochs.shuffle,
            f".shuffle({seed}, buffer={buffer})",
            seed=count(seed, "seed", 0),
            size=count(buffer, "buffer"),
            reuse=count(reuse, "reuse"),
        )

    @suggests_options()
    def prefetch(self, workers: int | None = None) -> Stream:
        """Read the functors behind the stream ahead of the loop, in `workers` processes.

        The stream's own steps stay in this process, so put costly steps before the first of them.
        """
        workers = None if workers is None else count(workers, "workers")
        read = functools.partial(prefetching.prefetch, workers=workers)
        opener = functools.partial(epochs.with_reader, self._open, read)
        return self._wrap(opener, f".prefetch({workers or ''})")

    @suggests_options()
    def peek(self, items: int = 3) -> str:
        """The structure, types, shapes and ranges of the first `items` items, as text."""
        return peek(self._open(Epoch(trial=True)), count(items, "items"))

    @suggests_options()
    def speed(self, items: int = 1000, *, warmup: int = 10) -> Speed:
        """Time `items` items after `warmup` others, going round the stream if it is shorter."""
        items, warmup = count(items, "items"), count(warmup, "warmup", 0)
        return speed(self.repeat()._open(Epoch(trial=True)), items, warmup)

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
        if not name.startswith("_") and hasattr(self._functor_class, name):
            raise AttributeError(self._needs_functor(f".{name}", "Use it"))
        raise AttributeError(f"'Stream' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<Stream of {self._label}>"
