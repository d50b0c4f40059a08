"""The methods of a functor that gather, repeat and order its trains, as to feed a model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from .columns.field import Name
from .columns.recipe import recorded
from .columns.source import Source
from .runtime.public import suggests_options
from .steps import batches, order, row_windows
from .steps.arguments import count
from .streams.stream import Stream
from .streams.torch import Dataset

_DROPS = (
    "{} follows apply() or filter(), which may drop trains. For a functor, put it before that "
    "step, or choose trains with where()."
)


class Dataflow(Source):
    """The base of `Functor`. Where only reading can tell the items, a method gives a `Stream`."""

    @suggests_options()
    @recorded
    def batch(
        self,
        size: int,
        *,
        remainder: bool = True,
        stack: bool = True,
        by_shape: bool | Name = False,
    ) -> Any:
        """Gather the trains that have data into batches, each with the ID of its first train.

        A batch has one row for each of its trains. Where a train lacks a field, that row is NaN or
        masked. The result is a functor, or a `Stream` if only reading can tell the batches.

        Parameters
        ----------
        size
            The number of trains in a batch.
        remainder
            Whether to keep the last, smaller batch.
        stack
            Whether each field comes as one array, or as a list.
        by_shape
            Batch only trains whose fields, or whose field of this name, have the same shapes.

        Examples
        --------
        >>> list(tm.trains(range(5)).batch(2))
        [(0, 0, array([0, 1])), (1, 2, array([2, 3])), (2, 4, array([4]))]
        """
        made = batches.batch_groups(self, count(size, "size"), remainder, by_shape)
        if made is None:
            why = _DROPS.format("batch()") if self._drops else "only reading tells its shapes."
            stream = Stream._of(self, why)
            return stream.batch(size, remainder=remainder, stack=stack, by_shape=by_shape)
        ids = self._ids[made.members[made.first]]
        build = functools.partial(batches.grouped, groups=made, ids=ids, stacked=stack)
        return type(self)(ids, build, f"{self._label}.batch({size})", [self])

    @suggests_options()
    @recorded
    def windows(
        self,
        length: int,
        step: int = 1,
        *,
        pad: order.Pad = False,
        fill: object = None,
        valid: str = "valid",
        gaps: Literal["split", "bridge"] = "split",
        stack: bool = True,
    ) -> Self:
        """Windows of `length` consecutive trains, one every `step` trains.

        A window is one row, with a first axis over its trains. It has the ID of its last train,
        or with padding at the end, of its first. A window that lacks a train which a step has
        dropped is dropped too, unless it may be padded.

        Parameters
        ----------
        length, step
            The trains in a window, and the trains from the start of one window to the next.
        pad
            ``"start"`` or ``"end"`` (or True) to keep the windows that overhang that end.
        fill
            The value for padding and absent fields. By default they are NaN or masked.
        valid
            The name of the field that `pad` adds, which is false for padding.
        gaps
            ``"split"`` starts anew after each gap in the IDs or the data, and ``"bridge"`` takes
            the trains as they come.
        stack
            Whether each field comes as one array, or as a list with None for padding.

        Examples
        --------
        >>> list(tm.trains([1, 2, 4, 8], train_ids=[10, 11, 20, 21]).windows(2))
        [(0, 11, array([1, 2])), (1, 21, array([4, 8]))]
        """
        spacing = order.Spacing.of(length, step, pad)
        made = batches.window_groups(self, spacing, gaps)
        ids = self._ids[made.members[made.first + batches.anchor(spacing)]]
        build = functools.partial(
            batches.windows,
            groups=made,
            ids=ids,
            spacing=spacing,
            stacked=stack,
            fill=fill,
            valid=valid,
        )
        label = f"{self._label}.windows({length}, {step})"
        return type(self)(ids, build, label, [self], probes=self._drops)

    @suggests_options()
    @recorded
    def row_windows(
        self,
        length: int,
        step: int = 1,
        *,
        pad: order.Pad = False,
        fill: object = None,
        valid: str = "valid",
        field: Name | Sequence[Name] | None = None,
    ) -> Self:
        """Cut the rows of each train into windows, which become its rows.

        Parameters
        ----------
        length, step
            The rows in a window, and the rows from the start of one window to the next.
        pad
            ``"start"`` or ``"end"`` (or True) to keep the windows that overhang that end.
        fill
            The value for padding. By default it is NaN or masked.
        valid
            The name of the field that `pad` adds, which is false for padding.
        field
            The fields to cut. By default they are all that have rows.

        Examples
        --------
        >>> source = tm.trains(np.arange(1, 4), rows_per_train=3)
        >>> print(source.row_windows(2, 2, pad=True, fill=0).peek())
        index 0, train 0: dict of 2
          data: int64 (2, 2), 0 to 3
          valid: bool (2, 2), False to True
        """
        spacing = order.Spacing.of(length, step, pad)
        build = functools.partial(
            row_windows.row_windows, spacing=spacing, field=field, fill=fill, valid=valid
        )
        return self._derive(build, f".row_windows({length}, {step})")

    @suggests_options()
    @recorded
    def clip(
        self,
        length: int,
        *,
        seed: int = 0,
        pad: order.Pad = False,
        fill: object = None,
        valid: str = "valid",
        field: Name | Sequence[Name] | None = None,
    ) -> Self:
        """One window of each train's rows, at random. Only those rows are read.

        It is another in each epoch, and each time that the train comes again.

        Parameters
        ----------
        length
            The rows in the window.
        seed
            Fixes where the windows lie.
        pad
            ``"start"`` or ``"end"`` (or True) to pad a train with too few rows at that end.
            Without it, such a train is an error.
        fill
            The value for padding. By default it is NaN or masked.
        valid
            The name of the field that `pad` adds, which is false for padding.
        field
            The fields to cut. By default they are all that have rows.

        Examples
        --------
        >>> source = tm.trains(np.arange(200), rows_per_train=100).clip(3, seed=1)
        >>> [np.diff(data) for index, train_id, data in source]
        [array([1, 1]), array([1, 1])]
        """
        spacing, seed = order.Spacing.of(length, 1, pad), count(seed, "seed", 0)
        build = functools.partial(
            row_windows.row_windows, spacing=spacing, seed=seed, field=field, fill=fill, valid=valid
        )
        return self._derive(build, f".clip({length})")

    @overload
    def repeat(self, times: int) -> Self: ...
    @overload
    def repeat(self, times: None = None) -> Stream: ...
    @suggests_options()
    def repeat(self, times: int | None = None) -> Self | Stream:
        """All the trains `times` times over, or without a number for ever, as a `Stream`.

        Examples
        --------
        >>> tm.trains([5, 6]).repeat(2).train_ids
        array([0, 1, 0, 1])
        """
        if times is None:
            return Stream._of(self, "repeat() never ends; repeat(times) gives a functor.").repeat()
        size = len(self) * count(times, "times", 0)
        return self._take(order.cycled(np.arange(len(self)), size), f".repeat({times})")

    def repeat_each(self, times: int) -> Self:
        """Each train several times in a row.

        Examples
        --------
        >>> tm.trains([5, 6]).repeat_each(2).train_ids
        array([0, 0, 1, 1])
        """
        each = count(times, "times")
        positions = order.cycled(np.arange(len(self)), len(self) * each, each)
        return self._take(positions, f".repeat_each({times})")

    @suggests_options()
    def cycle(self, size: int, *, resume: bool = False) -> Any:
        """Exactly `size` trains with data, going round the source as often as needed.

        With `resume`, each pass goes on where the last one stopped. The result is then a `Stream`,
        as it is after a step that may drop trains.

        Examples
        --------
        >>> steps = tm.trains([1, 2, 3]).cycle(2, resume=True)
        >>> [[data for index, train_id, data in steps] for epoch in range(2)]
        [[1, 2], [3, 1]]
        """
        if resume or self._drops:
            why = "resume=True differs in each pass." if resume else _DROPS.format("cycle()")
            return Stream._of(self, why).cycle(size, resume=resume)
        positions = order.cycled(self._with_data().nonzero()[0], count(size, "size", 0))
        return self._take(positions, f".cycle({size})")

    @suggests_options()
    def shuffle(self, seed: int = 0, *, buffer: int | None = None, reuse: int = 1) -> Any:
        """The trains in one random order, which `seed` fixes.

        ``stream(shuffle=seed)`` has a new order in each epoch.

        With `buffer` the result is a `Stream` that reads in order, holds that many items, and
        gives them at random, each `reuse` times.

        Examples
        --------
        >>> sorted(data for index, train_id, data in tm.trains([1, 2]).shuffle(buffer=2, reuse=2))
        [1, 1, 2, 2]
        """
        if buffer is not None:
            stream = Stream._of(self, "shuffle() gives a functor only without buffer=.")
            return stream.shuffle(seed, buffer=buffer, reuse=reuse)
        if reuse != 1:
            raise ValueError("reuse= needs buffer=. For a full shuffle, use repeat(n).shuffle().")
        positions = order.shuffled(len(self), count(seed, "seed", 0))
        return self._take(positions, f".shuffle({seed})")

    @suggests_options()
    def stream(self, *, shuffle: int | None = None) -> Stream:
        """The trains as a `Stream`, for which each loop is a new epoch.

        `shuffle` is the seed of a full shuffle that differs in each epoch.

        Examples
        --------
        >>> epochs = tm.trains(range(100)).stream(shuffle=0)
        >>> list(epochs) == list(epochs)
        False
        """
        seed = None if shuffle is None else count(shuffle, "The seed shuffle=", 0)
        return Stream._of(self, "stream() has made it one.", ".stream()", seed)

    @suggests_options()
    def prefetch(self, workers: int | None = None) -> Stream:
        """A `Stream` of the trains in order, which worker processes read and compute meanwhile.

        Arrays come through shared memory, and are yours to keep or change. Leaving the loop stops
        the workers. Each stays at most two blocks ahead, of a few MB or one train each.

        Parameters
        ----------
        workers
            The number of worker processes.

        Examples
        --------
        >>> [float(data.sum()) for index, train_id, data in tm.trains(np.eye(3)).prefetch(2)]
        [1.0, 1.0, 1.0]
        """
        return Stream._of(self, "prefetch() has made it one.").prefetch(workers)

    @suggests_options()
    def torch(self, *, seed: int = 0) -> Dataset:
        """A dataset for PyTorch's ``DataLoader``, of the trains that have data.

        Its items are what kernels get as ``data``. Call its ``set_epoch(n)`` before each epoch:
        `clip` and `rng` depend on `seed`, the epoch and the train, and not on the worker.

        Examples
        --------
        >>> from torch.utils.data import DataLoader
        >>> list(DataLoader(tm.trains(np.arange(3)).torch(), batch_size=2))
        [tensor([0, 1]), tensor([2])]
        """
        return Dataset(self, count(seed, "seed", 0))
