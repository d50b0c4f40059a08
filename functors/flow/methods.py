"""The dataflow steps of a functor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from ..base import Source
from ..core.field import Name
from ..h5.files import close_files
from ..steps.select import summary
from . import clips, fields, groups, order
from .look import Speed
from .pytorch import Dataset
from .stream import Stream, function, named, new_names

_DROPS = (
    "{} follows apply() or filter(), which may drop trains. For a functor, put it before that "
    "step, or choose trains with where()."
)


class FlowSteps(Source):
    """Steps that change fields and order. Those that need to give up random access say so."""

    def select(self, *names: Name) -> Self:
        """Keep these fields, in this order. The others are not read.

        Examples
        --------
        >>> list(tm.trains({"a": [1], "b": [2], "c": [3]}).select("c", "a"))
        [(0, 0, {'c': 3, 'a': 1})]
        """
        build = functools.partial(fields.select, fields=named(names))
        return self._derive(build, f".select({summary(names)})")

    def rename(self, names: Mapping[Name, str] | None = None, /, **more: str) -> Self:
        """Give fields new names, as ``{old: new}`` or ``old=new``. A bare field joins a dict.

        Examples
        --------
        >>> list(tm.trains([5]).rename(data="energy"))
        [(0, 0, {'energy': 5})]
        """
        build = functools.partial(fields.rename, names=new_names(names, more))
        return self._derive(build, ".rename(...)")

    def with_ids(self, name: str = "train_id") -> Self:
        """Add the train ID as a field, so that batches, windows and datasets carry it along.

        Examples
        --------
        >>> list(tm.trains([5, 6], train_ids=[10, 11]).with_ids().batch(2))
        [(0, 10, {'data': array([5, 6]), 'train_id': array([10, 11])})]
        """
        return self._derive(functools.partial(fields.with_ids, name=name), ".with_ids()")

    def apply_field(self, mapping: Callable[[Any], Any], *, field: Name | None = None) -> Self:
        """Replace one field by ``mapping(value)``, once a train. None drops the train.

        As with `apply`, return `Rows` for a value that is to have rows.

        Examples
        --------
        >>> list(tm.trains({"a": [-1], "b": [-2]}).apply_field(abs, field="b"))
        [(0, 0, {'a': -1, 'b': 2})]
        """
        build = functools.partial(
            fields.apply_field, function=function(mapping), field=field, stream=self._depth + 1
        )
        return self._derive(build, f".apply_field({summary(mapping)})", probes=True, drops=True)

    def filter(
        self, predicate: Callable[[int, Any, Any], Any], *, field: Name | None = None
    ) -> Self:
        """Drop the trains for which ``predicate(index, train_id, data)`` is false.

        They stay in `train_ids`. With `field` the predicate gets that field alone, and the others
        are read only for the trains that pass.

        Examples
        --------
        >>> list(tm.trains([3, 8, 5]).filter(lambda index, train_id, x: x > 4))
        [(1, 1, 8), (2, 2, 5)]
        """
        build = functools.partial(
            fields.keep_if, predicate=function(predicate), field=field, stream=self._depth + 1
        )
        return self._derive(build, f".filter({summary(predicate)})", drops=True)

    def where(self, field: Name, test: Any) -> Self:
        """Keep the trains where a small field passes a test. The field is read now.

        Unlike `filter`, this keeps an exact length. `test` is a value, a list of values, or a
        function from the array of all trains' values to a mask.

        Examples
        --------
        >>> source = tm.trains({"x": [1, 2, 3], "split": ["train", "test", "train"]})
        >>> source.where("split", "train").train_ids, source.where("x", lambda x: x > 2).train_ids
        (array([0, 2]), array([2]))
        """
        try:
            positions = fields.matching(self._bind(), field, test)
        finally:
            close_files()
        return self._take(positions, f".where({field!r}, {summary(test)})")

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
        made = groups.batch_groups(self, order.count(size, "size"), remainder, by_shape)
        if made is None:
            why = _DROPS.format("batch()") if self._drops else "only reading tells its shapes."
            stream = Stream._of(self, why)
            return stream.batch(size, remainder=remainder, stack=stack, by_shape=by_shape)
        ids = self._ids[made.members[made.first]]
        build = functools.partial(groups.grouped, groups=made, ids=ids, stacked=stack)
        return type(self)(ids, build, f"{self._label}.batch({size})", [self])

    def windows(
        self,
        length: int,
        step: int = 1,
        *,
        pad: order.Pad = False,
        fill: Any = None,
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
        made = groups.window_groups(self, spacing, gaps)
        ids = self._ids[made.members[made.first + groups.anchor(spacing)]]
        options = {"spacing": spacing, "stacked": stack, "fill": fill, "valid": valid}
        build = functools.partial(groups.windows, groups=made, ids=ids, **options)
        label = f"{self._label}.windows({length}, {step})"
        return type(self)(ids, build, label, [self], probes=self._drops)

    def row_windows(
        self,
        length: int,
        step: int = 1,
        *,
        pad: order.Pad = False,
        fill: Any = None,
        valid: str = "valid",
        field: Name | Sequence[Name] | None = None,
    ) -> Self:
        """Cut the rows of each train into windows, which become its rows.

        `field` names the fields to cut, which are by default all that have rows. The other
        parameters are those of `windows`.

        Examples
        --------
        >>> source = tm.trains(np.arange(1, 4), rows_per_train=3)
        >>> print(source.row_windows(2, 2, pad=True, fill=0).peek())
        index 0, train 0: dict of 2
          data: int64 (2, 2), 0 to 3
          valid: bool (2, 2), False to True
        """
        options = {"field": field, "fill": fill, "valid": valid}
        spacing = order.Spacing.of(length, step, pad)
        build = functools.partial(clips.row_windows, spacing=spacing, **options)
        return self._derive(build, f".row_windows({length}, {step})")

    def clip(
        self,
        length: int,
        *,
        seed: int = 0,
        pad: order.Pad = False,
        fill: Any = None,
        valid: str = "valid",
        field: Name | Sequence[Name] | None = None,
    ) -> Self:
        """One window of each train's rows, at random. Only those rows are read.

        It is another in each epoch, and each time that the train comes again. A train with too
        few rows is an error without `pad`. The other parameters are those of `row_windows`.

        Examples
        --------
        >>> source = tm.trains(np.arange(200), rows_per_train=100).clip(3, seed=1)
        >>> [np.diff(data) for index, train_id, data in source]
        [array([1, 1]), array([1, 1])]
        """
        options = {"field": field, "fill": fill, "valid": valid}
        spacing, seed = order.Spacing.of(length, 1, pad), order.count(seed, "seed", 0)
        build = functools.partial(clips.row_windows, spacing=spacing, seed=seed, **options)
        return self._derive(build, f".clip({length})")

    @overload
    def repeat(self, times: int) -> Self: ...
    @overload
    def repeat(self, times: None = None) -> Stream: ...
    def repeat(self, times: int | None = None) -> Self | Stream:
        """All the trains several times over, or for ever as a `Stream`.

        Examples
        --------
        >>> tm.trains([5, 6]).repeat(2).train_ids
        array([0, 1, 0, 1])
        """
        if times is None:
            return Stream._of(self, "repeat() never ends; repeat(times) gives a functor.").repeat()
        size = len(self) * order.count(times, "times", 0)
        return self._take(order.cycled(np.arange(len(self)), size), f".repeat({times})")

    def repeat_each(self, times: int) -> Self:
        """Each train several times in a row.

        Examples
        --------
        >>> tm.trains([5, 6]).repeat_each(2).train_ids
        array([0, 0, 1, 1])
        """
        order.entries(len(self) * order.count(times, "times"))
        return self._take(np.arange(len(self)).repeat(times), f".repeat_each({times})")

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
        positions = order.cycled(self._present.nonzero()[0], order.count(size, "size", 0))
        return self._take(positions, f".cycle({size})")

    def shuffle(self, seed: int = 0, *, buffer: int | None = None, reuse: int = 1) -> Any:
        """The trains in one random order. ``stream(shuffle=seed)`` has a new one in each epoch.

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
        positions = order.shuffled(len(self), order.count(seed, "seed", 0))
        return self._take(positions, f".shuffle({seed})")

    def stream(self, *, shuffle: int | None = None) -> Stream:
        """The trains as a `Stream`, for which each loop is a new epoch.

        `shuffle` is the seed of a full shuffle that differs in each epoch.

        Examples
        --------
        >>> epochs = tm.trains(range(100)).stream(shuffle=0)
        >>> list(epochs) == list(epochs)
        False
        """
        seed = None if shuffle is None else order.count(shuffle, "The seed shuffle=", 0)
        return Stream._of(self, "stream() has made it one.", ".stream()", seed)

    def prefetch(self, workers: int | None = None) -> Stream:
        """A `Stream` of the trains in order, which worker processes read and compute meanwhile.

        Arrays come through shared memory, and are yours to keep or change. Leaving the loop stops
        the workers. Each stays at most two blocks ahead, of a few MB or one train each.

        Examples
        --------
        >>> [float(data.sum()) for index, train_id, data in tm.trains(np.eye(3)).prefetch(2)]
        [1.0, 1.0, 1.0]
        """
        return Stream._of(self, "prefetch() has made it one.").prefetch(workers)

    def peek(self, items: int = 3) -> str:
        """The structure, types, shapes and ranges of the first items, as text.

        Examples
        --------
        >>> tm.trains(np.array([[0.5, np.nan, 2]])).peek()
        index 0, train 0: float64 (3,), 0.5 to 2, 1 absent
        """
        return self.stream().peek(items)

    def speed(self, items: int = 1000, *, warmup: int = 10) -> Speed:
        """Time `items` items after `warmup` others, going round the source if it is shorter.

        The result has ``items``, ``nbytes``, ``seconds``, ``items_per_s`` and ``gb_per_s``.

        Examples
        --------
        >>> tm.trains(np.zeros((10, 100))).speed(50)
        50 items in ... s: ... items/s, ... GB/s
        """
        return self.stream().speed(items, warmup=warmup)

    def torch(self, *, seed: int = 0) -> Dataset:
        """A dataset for PyTorch's ``DataLoader``, of the trains that have data.

        Its items are what kernels get as ``data``. Call its ``set_epoch(n)`` before each epoch:
        `clip` and `rng` depend on the seed, the epoch and the train, and not on the worker.

        Examples
        --------
        >>> from torch.utils.data import DataLoader
        >>> list(DataLoader(tm.trains(np.arange(3)).torch(), batch_size=2))
        [tensor([0, 1]), tensor([2])]
        """
        return Dataset(self, order.count(seed, "seed", 0))
