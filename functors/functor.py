"""The functor: a source of trains, and the steps that make new ones from it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .columns.field import Name
from .columns.recipe import record, recorded
from .columns.source import Kernel, reads_ahead
from .dataflow import Dataflow
from .events.make import events
from .events.per_frame import per_frame
from .pulses import choose, per_pulse
from .pulses.recorded import RecordedFrames
from .runtime.arrays import Array
from .runtime.public import suggests_options
from .steps import apply, choose_trains, fields, frames, roi
from .steps.apply_frames import apply_frames
from .steps.arguments import field_names, function, new_names, summary
from .steps.as_xarray import as_xarray
from .steps.filter import keep_if, passing
from .steps.step import Step
from .streams.peek import Speed

if TYPE_CHECKING:
    from xarray import DataArray
    from xarray import Dataset as XarrayDataset


class Functor(Dataflow):
    """A collection of trains that workers can share. Make one with `trains` or `hdf5`.

    It has `train_ids`, `fields` and a length, and iterates as ``(index, train_id, data)`` over
    the trains that have data. Its steps are lazy, and each returns a new functor.

    Examples
    --------
    >>> source = tm.trains(np.arange(12).reshape(3, 4)).roi(np.s_[:2])[1:]
    >>> list(source)
    [(0, 1, array([4, 5])), (1, 2, array([8, 9]))]
    """

    def _take(self, positions: Array, label: str) -> Self:
        """However trains were chosen, the recipe is the public call ``self[positions]``."""
        taken = super()._take(positions, label)
        record(taken, "selection", [self], positions=np.asarray(positions, np.int64))
        return taken

    def __getitem__(self, which: Any) -> Functor:
        """The trains at some positions: a slice, a list of positions, or a mask.

        A pandas or xarray mask that is labelled by train ID goes by those labels.
        """
        positions = choose_trains.positions(which, self.train_ids)
        return self._take(positions, f"[{summary(which)}]")

    def by_id(self, ids: ArrayLike | slice | Set[int] | Set[str]) -> Functor:
        """The trains with these IDs, in the order given, or those in a half-open slice of IDs.

        Examples
        --------
        >>> tm.trains([1, 2, 3, 4], train_ids=[10, 11, 12, 13]).by_id(np.s_[11:13]).train_ids
        array([11, 12])
        """
        return self._take(choose_trains.with_ids(ids, self.train_ids), f".by_id({summary(ids)})")

    @suggests_options()
    @recorded
    def roi(self, index: Any, *, field: Name | Sequence[Name] | None = None) -> Functor:
        """Narrow each row with a NumPy index, before it is read.

        For a detector the index applies within each module, and to its ``mask`` and ``gain`` too.

        Parameters
        ----------
        index
            Any NumPy index for one row, such as ``np.s_[:64, 10:20]``.
        field
            The field to narrow, or a list of them. By default it is ``"data"``, or the only field.

        Examples
        --------
        >>> tm.trains(np.zeros((3, 2, 512, 128))).roi(np.s_[0, :32]).fields["data"].shape
        (32, 128)
        """
        build = functools.partial(roi.roi, index=index, field=field)
        return self._derive(build, f".roi({summary(index)})")

    @suggests_options()
    @recorded
    def frames(self, which: ArrayLike | slice, *, field: Name | None = None) -> Functor:
        """Keep some frames of each train, and read no others.

        Parameters
        ----------
        which
            A slice or list of positions among the train's frames, a mask that repeats along them,
            or a mask over all frames. Or a pandas or xarray object that is labelled by ``trainId``
            and by ``pulseId``, ``pulseIndex`` or ``frame``, such as a `Collect` result. It goes by
            its labels: a mask keeps its true frames, and any other object all that it lists.
        field
            The field whose frames are meant. All fields with the same frames follow it.

        Examples
        --------
        >>> source = tm.trains(np.arange(6), rows_per_train=3).frames(np.s_[1:])
        >>> [data for index, train_id, data in source]
        [array([1, 2]), array([4, 5])]
        """
        build = functools.partial(choose.frames, which=which, field=field)
        return self._derive(build, f".frames({summary(which)})", empties=True)

    @suggests_options()
    @recorded
    def pulses(self, pulse_ids: ArrayLike | slice, *, field: Name | None = None) -> Functor:
        """Keep the frames whose ``pulseId`` is in a list or a slice, and read no others.

        Parameters
        ----------
        pulse_ids
            The IDs as the source counts them: a list, or a half-open slice of IDs.
        field
            The field whose frames are meant. All fields with the same frames follow it.

        Examples
        --------
        >>> rows = {"data": np.arange(4), "pulseId": np.array([0, 4, 0, 4])}
        >>> source = tm.trains({k: tm.trains(v, rows_per_train=2) for k, v in rows.items()})
        >>> [data["data"] for index, train_id, data in source.pulses([4])]
        [array([1]), array([3])]
        """
        build = functools.partial(frames.pulses, pulse_ids=pulse_ids, field=field)
        return self._derive(build, f".pulses({summary(pulse_ids)})", empties=True)

    @suggests_options()
    @recorded
    def per_pulse(
        self,
        field: Name,
        *,
        like: Name | None = None,
        slots: ArrayLike | slice | None = None,
        pulse_ids: ArrayLike | Name | None = None,
    ) -> Functor:
        """Turn an array with a slot for each pulse, such as the XGM's, into one row a frame.

        By default frame ``k`` of a train gets slot ``k``. Frames keep their slots when others
        have been left out. A slot with padding gives NaN, and vetoed frames go by their pulse IDs.

        Parameters
        ----------
        field
            The field with one array for each train.
        like
            The field whose frames the rows are to match.
        slots
            The slot of each frame in turn, as a slice or list; -1 for a frame without a pulse.
        pulse_ids
            The pulse ID of each slot, as a list or the name of a field. Frames are then matched
            by their ``pulseId``, and those without a slot get NaN.

        Examples
        --------
        >>> det = tm.trains(np.arange(4), rows_per_train=2)
        >>> source = tm.trains({"det": det, "xgm": np.array([[5.0, 6, 1], [7, 8, 1]])})
        >>> [data["xgm"] for index, train_id, data in source.per_pulse("xgm", like="det")]
        [array([5., 6.]), array([7., 8.])]
        """
        build = functools.partial(
            per_pulse.per_pulse, field=field, like=like, slots=slots, pulse_ids=pulse_ids
        )
        return self._derive(build, f".per_pulse({field!r})")

    @recorded
    def apply(self, kernel: Kernel) -> Functor:
        """Call ``kernel(index, train_id, data)`` once a train, when the train is read.

        A returned dict adds fields, and any other value replaces them all. `Rows` gives the
        train several rows, and None drops it. The kernel must be pure: it may run more than once.

        Examples
        --------
        >>> source = tm.trains([1, 2, 3]).apply(lambda index, train_id, x: x * x if x > 1 else None)
        >>> list(source)
        [(1, 1, 4), (2, 2, 9)]
        """
        build = functools.partial(apply.apply, kernel=kernel, stream=self._depth + 1)
        return self._derive(build, f".apply({summary(kernel)})", probes=True, drops=True)

    @suggests_options()
    @recorded
    def apply_frames(
        self, function: Callable[..., Any], *, field: Name | Sequence[Name] | None = None
    ) -> Functor:
        """Call ``function(rows)`` on blocks of rows, for one output row for each input row.

        Blocks have any size and mix trains in any order. One `field` arrives bare, and a list of
        them as a dict. A returned dict adds fields, and any other value replaces the field.

        Examples
        --------
        >>> source = tm.trains(np.ones((2, 3))).apply_frames(lambda rows: rows.sum(axis=1))
        >>> [float(data) for index, train_id, data in source]
        [3.0, 3.0]
        """
        build = functools.partial(apply_frames, function=function, field=field)
        label = f".apply_frames({summary(function)})"
        if isinstance(function, Step):
            return self._derive(functools.partial(build, probe=None), label)
        return self._derive(build, label, probes=True)

    @suggests_options()
    @recorded
    def events(
        self, function: Callable[..., Any], *, field: Name | Sequence[Name] | None = None
    ) -> Functor:
        """Turn frames into events, such as photons or peaks, of which a frame has any number.

        Each event has its frame's train, place and pulse ID, and any field with one number for
        each frame. The source still knows the frames without events: see `per_frame`.

        Parameters
        ----------
        function
            It gets blocks of frames, as in `apply_frames`. It returns a dict of arrays of one
            length, in which ``"frame"`` is each event's position in the block. A `Step` that acts
            on modules gets one module at a time.
        field
            The field with the frames, or a list of fields, which then arrive as a dict.

        Examples
        --------
        >>> def bright(frames):
        ...     frame, x = np.nonzero(frames > 5)
        ...     return {"frame": frame, "x": x}
        >>> frames = tm.trains(np.array([[9, 0, 7], [0, 0, 0], [0, 8, 0]]), rows_per_train=3)
        >>> found = tm.reduce({"x": tm.Collect("x")}, frames.events(bright))["x"]
        >>> found["value"].values, found["frame"].values
        (array([0, 2, 1]), array([0, 0, 2]))
        """
        build = functools.partial(events, function=function, field=field)
        label = f".events({summary(function)})"
        if isinstance(function, Step):
            return self._derive(functools.partial(build, probe=None), label)
        return self._derive(build, label, probes=True)

    @recorded
    def per_frame(self) -> Functor:
        """Go back from events to frames, with their ``count`` and the sum of each numeric field.

        A frame without events has 0.

        Examples
        --------
        >>> frames = tm.trains(np.array([[2, 0, 1], [0, 0, 0]]), rows_per_train=2)
        >>> list(kernels.photon_list(frames).select("photons").per_frame())
        [(0, 0, {'count': array([2, 0]), 'photons': array([3, 0])})]
        """
        return self._derive(per_frame, ".per_frame()")

    @recorded
    def select(self, *names: Name) -> Self:
        """Keep these fields, in this order. The others are not read.

        Examples
        --------
        >>> list(tm.trains({"a": [1], "b": [2], "c": [3]}).select("c", "a"))
        [(0, 0, {'c': 3, 'a': 1})]
        """
        build = functools.partial(fields.select, fields=field_names(names))
        return self._derive(build, f".select({summary(names)})", empties=self._has_uneven_fields())

    @recorded
    def rename(self, names: Mapping[Name, str] | None = None, /, **more: str) -> Self:
        """Give fields new `names`, as ``{old: new}`` or ``old=new``. A bare field joins a dict.

        Examples
        --------
        >>> list(tm.trains([5]).rename(data="energy"))
        [(0, 0, {'energy': 5})]
        """
        build = functools.partial(fields.rename, names=new_names(names, more))
        return self._derive(build, ".rename(...)")

    @suggests_options()
    @recorded
    def with_ids(self, name: str = "train_id") -> Self:
        """Add the train ID as the field `name`, so that batches, windows and datasets carry it.

        Examples
        --------
        >>> list(tm.trains([5, 6], train_ids=[10, 11]).with_ids().batch(2))
        [(0, 10, {'data': array([5, 6]), 'train_id': array([10, 11])})]
        """
        return self._derive(functools.partial(fields.with_ids, name=name), ".with_ids()")

    @suggests_options()
    @recorded
    def with_places(self, name: str = "pulseIndex", *, field: Name | None = None) -> Self:
        """Add each frame's place in its train as recorded, for kernels and for ``by=``.

        Parameters
        ----------
        name
            The name of the new field.
        field
            The field whose frames are meant.

        Examples
        --------
        >>> source = tm.trains(np.array([5, 6, 7]), rows_per_train=3).frames([0, 2])
        >>> list(source.with_places())
        [(0, 0, {'data': array([5, 7]), 'pulseIndex': array([0, 2])})]
        """
        build = functools.partial(frames.with_places, name=name, field=field)
        return self._derive(build, ".with_places()")

    @suggests_options()
    def recorded_frames(self, field: Name | None = None) -> RecordedFrames:
        """What is stored of the frames' identity. It runs no step, and reads no frame.

        Parameters
        ----------
        field
            The field whose frames are meant.

        Returns
        -------
        RecordedFrames
            It has the ``counts`` of the trains' rows, and ``labels`` with each frame's ``index``,
            ``place`` and ``pulse_id``. Both are None where only running a step can tell.
            ``one_a_train`` is whether no train was recorded with more than one frame. ``shift``
            names two frames whose places and pulse IDs disagree, or is None.

        Examples
        --------
        >>> source = tm.trains(np.arange(6), rows_per_train=3).frames([0, 2])
        >>> source.recorded_frames().labels.place
        array([0, 2, 0, 2])
        """
        return RecordedFrames(self._bound(), field)

    @suggests_options()
    @recorded
    def apply_field(self, mapping: Callable[[Any], Any], *, field: Name | None = None) -> Self:
        """Replace one field by ``mapping(value)``, once a train. None drops the train.

        As with `apply`, return `Rows` for a value that is to have rows.

        Parameters
        ----------
        mapping
            A function of the field's value in one train.
        field
            The field to replace. By default it is ``"data"``, or the only field.

        Examples
        --------
        >>> list(tm.trains({"a": [-1], "b": [-2]}).apply_field(abs, field="b"))
        [(0, 0, {'a': -1, 'b': 2})]
        """
        build = functools.partial(
            fields.apply_field, function=function(mapping), field=field, stream=self._depth + 1
        )
        return self._derive(build, f".apply_field({summary(mapping)})", probes=True, drops=True)

    @suggests_options()
    @recorded
    def filter(self, predicate: Kernel, *, field: Name | None = None) -> Self:
        """Drop the trains for which ``predicate(index, train_id, data)`` is false.

        They stay in `train_ids`. With `field` the predicate gets that field alone, and the others
        are read only for the trains that pass.

        Examples
        --------
        >>> list(tm.trains([3, 8, 5]).filter(lambda index, train_id, x: x > 4))
        [(1, 1, 8), (2, 2, 5)]
        """
        build = functools.partial(
            keep_if, predicate=function(predicate), field=field, stream=self._depth + 1
        )
        return self._derive(build, f".filter({summary(predicate)})", drops=True)

    @reads_ahead
    def where(self, field: Name, test: object) -> Self:
        """Keep the trains where a small field passes a test. The field is read now.

        Unlike `filter`, this keeps an exact length. `test` is a value, a list of values, or a
        function from the array of all trains' values to a mask.

        Examples
        --------
        >>> source = tm.trains({"x": [1, 2, 3], "split": ["train", "test", "train"]})
        >>> source.where("split", "train").train_ids, source.where("x", lambda x: x > 2).train_ids
        (array([0, 2]), array([2]))
        """
        positions = passing(self._bind(), field, test)
        return self._take(positions, f".where({field!r}, {summary(test)})")

    @suggests_options()
    def peek(self, items: int = 3) -> str:
        """The structure, types, shapes and ranges of the first `items` items, as text.

        Examples
        --------
        >>> tm.trains(np.array([[0.5, np.nan, 2]])).peek()
        index 0, train 0: float64 (3,), 0.5 to 2, 1 absent
        """
        return self.stream().peek(items)

    @suggests_options()
    def xarray(
        self, field: Name | None = None, *, memory: float | str | None = None
    ) -> DataArray | XarrayDataset:
        """Read a small selection into memory, along ``trainId`` and, for frames, ``frame``.

        One field gives a DataArray, and a dict of fields a Dataset. ``frame`` is the place in the
        train as recorded. Trains without data are left out. Bad pixels and other gaps are NaN.

        Parameters
        ----------
        field
            The one field to read. By default, all that a kernel would get.
        memory
            The budget, as for `reduce`. A selection that does not fit twice is a ``MemoryError``.

        Examples
        --------
        >>> source = tm.trains(np.arange(6), rows_per_train=3, train_ids=[10, 11])
        >>> int(source.xarray().sel(trainId=11, frame=2))
        5
        """
        return as_xarray(self, field, memory)

    @suggests_options()
    def speed(self, items: int = 1000, *, warmup: int = 10) -> Speed:
        """Time `items` items after `warmup` others, going round the source if it is shorter.

        The result has ``items``, ``nbytes``, ``seconds``, ``items_per_s`` and ``gb_per_s``.

        Examples
        --------
        >>> tm.trains(np.zeros((10, 100))).speed(50)
        50 items in ... s: ... items/s, ... GB/s
        """
        return self.stream().speed(items, warmup=warmup)

    @suggests_options()
    def sample(self, rate: float, seed: int = 0) -> Self:
        """Keep each train with the chance `rate`, in order, and read no others.

        The choice depends on `seed` and the train's ID alone, so sources agree on it, and a
        sample holds every smaller one. If no train with data is chosen, one is added.

        Examples
        --------
        >>> tm.trains(np.arange(40)).sample(0.1, seed=1).train_ids
        array([10, 12, 23, 28, 34, 35])
        """
        positions = choose_trains.sample(self._ids, self._with_data(), rate, seed)
        return self._take(positions, f".sample({rate}, seed={seed})")

    @suggests_options()
    def cache(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        version: object = None,
        compress: bool = True,
    ) -> Self:
        """Keep the trains as they are first read, and replay them without the files or the steps.

        A changed file, selection, step, seed or captured value starts a new cache beside the old.

        Parameters
        ----------
        path
            A folder, which several caches and processes may share. Without it the cache is in
            memory, and lasts as long as the functor that is returned.
        version
            Any value. Change it when something changes that cannot be seen from here, such as a
            database that a step asks. A step like that is refused without it.
        compress
            False makes larger files that are quicker to write and read.

        Examples
        --------
        >>> squares = tm.trains(range(4)).apply(lambda index, train_id, x: x * x).cache("kept")
        >>> [data for index, train_id, data in squares]
        [0, 1, 4, 9]
        >>> [data for index, train_id, data in tm.chunks("kept")]
        [0, 1, 4, 9]
        """
        from .cache.cache import cached

        return cached(self, None if path is None else Path(path).absolute(), version, compress)
