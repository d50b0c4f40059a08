"""The functor: a source of trains, and the steps that make new ones from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .core.field import Name
from .declared import fingerprinted
from .flow.methods import FlowSteps
from .steps import apply, frames, pulses, roi, select
from .steps.apply_frames import Step, apply_frames
from .store.methods import StoreSteps


@fingerprinted("Functor")
class Functor(FlowSteps, StoreSteps):
    """A collection of trains that workers can share. Make one with `trains` or `hdf5`.

    It has `train_ids`, `fields` and a length, and iterates as ``(index, train_id, data)`` over
    the trains that have data. Its steps are lazy, and each returns a new functor.

    Examples
    --------
    >>> source = tm.trains(np.arange(12).reshape(3, 4)).roi(np.s_[:2])[1:]
    >>> list(source)
    [(0, 1, array([4, 5])), (1, 2, array([8, 9]))]
    """

    def __getitem__(self, which: Any) -> Functor:
        """The trains at some positions: a slice, a list of positions, or a mask."""
        positions = select.positions(which, self.train_ids)
        return self._take(positions, f"[{select.summary(which)}]")

    def by_id(self, ids: Any) -> Functor:
        """The trains with these IDs, in the order given, or those in a half-open slice of IDs.

        Examples
        --------
        >>> tm.trains([1, 2, 3, 4], train_ids=[10, 11, 12, 13]).by_id(np.s_[11:13]).train_ids
        array([11, 12])
        """
        return self._take(select.with_ids(ids, self.train_ids), f".by_id({select.summary(ids)})")

    def roi(self, index: Any, *, field: Name | Sequence[Name] | None = None) -> Functor:
        """Narrow each row with a NumPy index, before it is read.

        For a detector the index applies within each module, and to its ``mask`` and ``gain`` too.

        Examples
        --------
        >>> tm.trains(np.zeros((3, 2, 512, 128))).roi(np.s_[0, :32]).fields["data"].shape
        (32, 128)
        """
        build = functools.partial(roi.roi, index=index, field=field)
        return self._derive(build, f".roi({select.summary(index)})")

    def frames(self, which: Any, *, field: Name | None = None) -> Functor:
        """Keep some frames of each train, and read no others.

        Parameters
        ----------
        which
            A slice or list of places in a train, a mask that repeats along it, or a mask over all
            frames. Or the hits of a first pass: a `Collect` result, whose rows are kept, or only
            the true ones.
        field
            The field whose frames are meant. All fields with the same frames follow it.

        Examples
        --------
        >>> source = tm.trains(np.arange(6), rows_per_train=3).frames(np.s_[1:])
        >>> [data for index, train_id, data in source]
        [array([1, 2]), array([4, 5])]
        """
        build = functools.partial(frames.frames, which=which, field=field)
        return self._derive(build, f".frames({select.summary(which)})")

    def pulses(self, pulse_ids: Any, *, field: Name | None = None) -> Functor:
        """Keep the frames whose ``pulseId`` is in a list or a slice, and read no others.

        Examples
        --------
        >>> rows = {"data": np.arange(4), "pulseId": np.array([0, 4, 0, 4])}
        >>> source = tm.trains({k: tm.trains(v, rows_per_train=2) for k, v in rows.items()})
        >>> [data["data"] for index, train_id, data in source.pulses([4])]
        [array([1]), array([3])]
        """
        build = functools.partial(frames.pulses, pulse_ids=pulse_ids, field=field)
        return self._derive(build, f".pulses({select.summary(pulse_ids)})")

    def per_pulse(
        self, field: Name, *, like: Name | None = None, slots: Any = None, pulse_ids: Any = None
    ) -> Functor:
        """Turn an array with a slot for each pulse, such as the XGM's, into one row a frame.

        By default frame ``k`` of a train gets slot ``k``. Frames keep their slots when others
        have been left out.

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
            pulses.per_pulse, field=field, like=like, slots=slots, pulse_ids=pulse_ids
        )
        return self._derive(build, f".per_pulse({field!r})")

    def apply(self, kernel: Callable[[int, Any, Any], Any]) -> Functor:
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
        return self._derive(build, f".apply({select.summary(kernel)})", probes=True, drops=True)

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
        label = f".apply_frames({select.summary(function)})"
        if isinstance(function, Step):
            return self._derive(functools.partial(build, probe=None), label)
        return self._derive(build, label, probes=True)
