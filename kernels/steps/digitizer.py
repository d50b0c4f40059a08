"""Pulses in digitizer traces."""

from __future__ import annotations

import operator

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ..pixels import Array, Name, Stored, finite, plain, shown
from .pixel_step import PixelStep

# Arguments only claim these sizes, so they are checked before anything is built.
MOST_PULSES = 1 << 20
MOST_VALUES = 1 << 28  # The samples, or the edges, of all pulses in a trace.


@tm.jit
def _level(traces: Array, start: int, stop: int, interleave: int, sign: float, out: Array) -> None:
    """The baseline of each phase, with the sign that the pulses will get."""
    for i in range(len(traces)):
        for phase in range(interleave):
            total, count = 0.0, 0
            for p in range(start + (phase - start) % interleave, stop, interleave):
                if traces[i, p] == traces[i, p]:
                    total += traces[i, p]
                    count += 1
            out[i, phase] = sign * total / count if stop > start else 0.0


@tm.jit
def _cut(
    traces: Array,
    levels: Array,
    sign: float,
    starts: Array,
    first: int,
    last: int,
    pulses: Array,
    integrals: Array,
) -> None:
    """Copy each pulse without its baseline, and add up its samples from `first` to `last`."""
    interleave, length = levels.shape[1], pulses.shape[2]
    repeated = np.empty(length + interleave)
    for i in range(len(traces)):
        for p in range(len(repeated)):
            repeated[p] = levels[i, p % interleave]
        for k in range(len(starts)):
            trace, level = traces[i, starts[k] :], repeated[starts[k] % interleave :]
            pulse = pulses[i, k]
            for p in range(length):
                pulse[p] = sign * trace[p] - level[p]
            total = 0.0
            for p in range(first, last):
                total += pulse[p]
            integrals[i, k] = total


@tm.jit
def _edges(pulses: Array, threshold: float, edges: Array, counts: Array) -> None:
    """Count the rising crossings of the threshold, and keep as many as `edges` has room for."""
    for k in range(len(pulses)):
        pulse, count = pulses[k], 0
        edges[k] = np.nan
        for p in range(1, len(pulse)):
            before, after = np.float64(pulse[p - 1]), np.float64(pulse[p])
            if before < threshold <= after:
                if count < edges.shape[1]:
                    edges[k, count] = p - 1 + (threshold - before) / (after - before)
                count += 1
        counts[k] = count


@suggests_options()
class Digitizer(PixelStep[tuple[int, int], None]):
    """Subtracts a trace's baseline, cuts it into ``pulses``, and adds the ``integral`` of each.

    With a threshold it also adds each pulse's rising ``edges``, interpolated and in samples from
    the pulse's start, padded with NaN, and ``edge_count``, which counts those beyond `max_edges`
    too. An integral over a masked sample is NaN.

    Parameters
    ----------
    starts
        The first sample of each pulse, such as ``range(1000, 9000, 440)``.
    length
        The samples in a pulse. By default, the shortest distance between two starts.
    baseline
        The slice of the trace that has no signal, or None to subtract nothing.
    interleave
        The period of the interleaved converters. Each phase has its own baseline.
    negative
        Whether pulses point down. They are then turned up, so `threshold` is positive too.
    window
        The slice of each pulse to integrate.
    threshold, max_edges
        The height of an edge above the baseline, and how many to keep for each pulse.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        Other bits of the field ``mask`` than those that the source counts, or 0 for none.

    Examples
    --------
    >>> trace = np.array([[5, 5, 5, 9, 5, 5, 7, 5]])
    >>> step = kernels.Digitizer([2, 5], baseline=np.s_[:2], threshold=1)
    >>> found = next(iter(tm.trains(trace).apply_frames(step)))[2]
    >>> found["integral"], found["edges"][:, 0]
    (array([4., 2.]), array([0.25, 0.5 ]))
    """

    acts_on = "frame"

    def __init__(
        self,
        starts: ArrayLike,
        length: int | None = None,
        *,
        baseline: slice | None,
        interleave: int = 1,
        negative: bool = False,
        window: slice = slice(None),
        threshold: float | None = None,
        max_edges: int = 1,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)
        if isinstance(starts, range) and starts[MOST_PULSES:]:
            raise ValueError(f"starts may list {MOST_PULSES} pulses, but {starts} has more.")
        given = np.atleast_1d(starts)
        if given.ndim != 1 or given.dtype.kind not in "iu" or not len(given) or given.min() < 0:
            raise ValueError("starts must list the first sample of each pulse, as integers from 0.")
        self.starts = given.astype(np.int64)
        if length is None:
            if len(given) < 2:
                raise ValueError("A single pulse needs its length=.")
            length = int(np.diff(np.sort(self.starts)).min())
        self.length = operator.index(length)
        if min(self.length, operator.index(interleave), operator.index(max_edges)) < 1:
            raise ValueError("length, interleave and max_edges must be at least 1.")
        if len(given) * max(self.length, int(max_edges)) > MOST_VALUES:
            raise ValueError(
                f"{len(given)} pulses of length={self.length} with max_edges={max_edges} are more "
                f"than the {MOST_VALUES} values that a trace may give."
            )
        self.window = _span(window, self.length, 1, "window")
        self.baseline = baseline
        self.interleave = int(interleave)
        self.sign = -1.0 if negative else 1.0
        self.threshold = None if threshold is None else finite(threshold, "The threshold")
        self.max_edges = int(max_edges)

    def prepare(self, field: tm.Field, stored: Stored) -> tuple[int, int]:
        """The start and the stop of the baseline."""
        end = int(self.starts.max()) + self.length
        if not field.shape or field.shape[-1] < max(end, self.interleave):
            raise tm.DataError(
                f"The last pulse ends at sample {end}, but the data has {shown(field)}."
            )
        if self.baseline is None:
            return 0, 0
        return _span(self.baseline, field.shape[-1], self.interleave, "baseline")

    def __call__(self, data: Array, mask: Array | None = None) -> dict[str, Array]:
        traces = self.cleaned(data, mask).reshape(-1, data.shape[-1])
        shape = (*data.shape[:-1], len(self.starts))
        levels = np.empty((len(traces), self.interleave))
        _level(traces, *self.binding.prepared, self.interleave, self.sign, levels)
        pulses = tm.scratch((len(traces), len(self.starts), self.length), traces.dtype)
        integrals = tm.scratch(pulses.shape[:2], float)
        _cut(traces, levels, self.sign, self.starts, *self.window, pulses, integrals)
        found = {
            "pulses": pulses.reshape(*shape, self.length),
            "integral": integrals.reshape(shape),
        }
        if self.threshold is not None:
            edges, counts = tm.scratch((*shape, self.max_edges), float), tm.scratch(shape, np.int64)
            each = pulses.reshape(-1, self.length)
            _edges(each, self.threshold, edges.reshape(-1, self.max_edges), counts.reshape(-1))
            found |= {"edges": edges, "edge_count": counts}
        return found

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        last = {"pulses": ("sample",), "edges": ("edge",)}.get(name or "", ())
        units = {"edges": "samples", "edge_count": None}.get(name or "", self.pixels.units)
        return plain(
            field,
            *self.pixels.axes[:-1],
            "pulse",
            *last,
            units=units,
            pulse=np.arange(len(self.starts)),
        )


def _span(part: slice, size: int, least: int, name: str) -> tuple[int, int]:
    """The start and the stop of a slice of `size` samples, which must hold `least` of them."""
    if not isinstance(part, slice) or part.step not in (None, 1):
        raise TypeError(f"{name} must be a slice without a step, such as np.s_[:100].")
    start, stop, _ = part.indices(size)
    if stop - start < least or (part.stop or 0) > size:
        raise ValueError(f"{name} must hold at least {least} of the {size} samples, unlike {part}.")
    return start, stop
