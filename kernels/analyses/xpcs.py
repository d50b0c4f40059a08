"""X-ray photon correlation spectroscopy within trains."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.events.sources import frame_lists, frames_behind, listed_photons
from ...functors.runtime.public import suggests_options
from ...geometry import Marks
from ...results.analyses.xpcs import MATRICES
from ..pixels import Array, Name, Stored, plain
from ..rings import Rings
from ..steps.marked_step import MarkedStep
from ..steps.regions import labelled
from ..units import refuse_raw
from .analysis import Analysis, one_row_a_train
from .sparse_rings import FIELDS, RingEvents, sparse_kernel
from .two_time import PIXELS, TIME, TwoTime, lags_between
from .xpcs_result import CorrelationMaker, Jumps

# Each train gives a matrix of frames by frames for every ring.
MOST_VALUES = 1 << 27


class _Gather(MarkedStep[None, None]):
    """Keeps the rings' pixels alone, ring after ring."""

    def __init__(
        self,
        order: Array,
        mask: ArrayLike | None,
        mask_bits: int | None,
        marks: Marks | None = None,
    ) -> None:
        super().__init__(mask=mask, mask_bits=mask_bits)
        self.order = order
        self.marks = marks

    def _marks(self) -> tuple[None, Marks | None]:
        return None, self.marks

    def prepare(self, field: tm.Field, stored: Stored) -> None:
        refuse_raw(field, "xpcs()")
        if not field.framed:
            raise tm.DataError(
                "xpcs() correlates the frames within each train, but this source has one frame a "
                "train. Say which belong together with rows_per_train=."
            )

    def __call__(
        self, data: Array, mask: Array | None = None, uncorrected: Array | None = None
    ) -> dict[str, Array]:
        rows = self.cleaned(self._without_marked(data, uncorrected), self._with_bad_bits(mask))
        self._blank_marked(rows)
        out = tm.scratch((len(rows), len(self.order)), rows.dtype)
        return {PIXELS: rows.take(self.order, axis=1, out=out, mode="clip")}

    def good_pixels(self, pixels: tm.Field) -> Array:
        """For each flat pixel of the frames behind a photon list, whether `mask` leaves it."""
        if self.mask_bits:
            raise ValueError(
                "A photon list knows which pixels were bad, but not their bits. Give mask_bits= "
                "to photon_list()."
            )
        if self.marks is not None and self.mask_bits != 0:
            raise tm.DataError(
                "The geometry marks bad pixels by their values or bits, which a photon list does "
                "not record. Give xpcs() the frames, or pass mask_bits=0 to go without those marks."
            )
        ones = np.ones((1, *pixels.shape), np.float32)
        rows = self.bind(pixels, lambda key: None).cleaned(ones, None)
        return np.asarray(~np.isnan(rows[0]))

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field, "pixel")


@dataclasses.dataclass(frozen=True)
class _Axis:
    """The frames along either axis of the matrices.

    Attributes
    ----------
    times
        The rising places or pulse IDs of the frames.
    by_pulse_id
        Whether they are pulse IDs.
    by_position
        Whether they are evenly spaced and no train lacks one but at its end, so that a frame's
        position among those that the kernel gets tells it all.
    """

    times: Array
    by_pulse_id: bool = False
    by_position: bool = False

    @classmethod
    def of(cls, source: tm.Functor, field: Name, most: int | None) -> _Axis:
        frames = source.recorded_frames(field).labels
        if frames is None:
            if most is None:
                raise ValueError("Give xpcs() the frames=, which this source does not tell.")
            return cls(np.arange(most))
        by_pulse_id = _needs_pulse_ids(frames.index, frames.place, frames.pulse_id)
        each = frames.pulse_id if by_pulse_id else frames.place
        times = np.unique(each[each >= 0])
        spacings = np.unique(np.diff(times))
        position = np.arange(len(each)) - frames.index.searchsorted(frames.index)
        by_position = len(spacings) <= 1 and np.array_equal(times.searchsorted(each), position)
        if most is not None and by_position and len(times):  # The axes may be longer than a train.
            times = times[0] + np.arange(most) * (spacings[0] if len(spacings) else 1)
        return cls(times[:most], by_pulse_id, by_position)

    def coords(self) -> dict[str, object]:
        """The labels of the frames and of the lags, both counted in frames."""
        frames = self.times
        if self.by_pulse_id:
            frames = (frames - frames[0]) // np.gcd.reduce(np.diff(frames))
        lags = frames[1:] - frames[0] if self.by_position else lags_between(frames)[0][1:]
        return {"frame_a": frames, "frame_b": frames, "lag": ("lag", lags, {"units": "frames"})}


def _needs_pulse_ids(index: Array, places: Array, pulse_ids: Array) -> bool:
    """Whether the pulse IDs tell other lags than the places do, as in files that lost frames."""
    known = pulse_ids >= 0
    pairs = np.unique(np.stack([index[known], pulse_ids[known]]), axis=1)
    if pairs.shape[1] < known.sum():  # IDs that recur within a train tell no time.
        return False
    # The places will do if they lie on one straight line with the IDs.
    places, pulse_ids = places[known].astype(float), pulse_ids[known].astype(float)
    if not len(places) or np.ptp(places) == 0:
        return False
    low, high = places.argmin(), places.argmax()
    rise, run = pulse_ids[high] - pulse_ids[low], places[high] - places[low]
    return bool(((pulse_ids - pulse_ids[low]) * run != (places - places[low]) * rise).any())


def _pulse_ids(source: tm.Functor, field: Name) -> tm.Functor:
    """A source with each frame's pulse ID."""
    if (name := source.sibling(field, "pulseId")) is not None:
        return source.select(name)  # An ID that cannot be read is then its train's error.
    recorded = source.recorded_frames(field)
    assert recorded.labels is not None
    return tm.trains(recorded.labels.pulse_id, rows_per_train=recorded.counts)


def _previous(ids: Array) -> tuple[Array, Array]:
    """The position of the train before each, or else its own, and whether there is one."""
    if ids.dtype.kind not in "iu":
        raise ValueError("The background needs integer train IDs. Pass background=False.")
    own, order = np.arange(len(ids)), ids.argsort(kind="stable")
    found = order[(ids.searchsorted(ids, sorter=order) - 1).clip(min=0)]
    if len(np.unique(ids)) < len(ids):
        # In runs that were put end to end, only the neighbour is sure to be of the same run.
        found = (own - 1).clip(min=0)
    paired = ids[found] + 1 == ids
    return np.where(paired, found, own), paired


def _with_labels(
    correlated: tm.Functor, source: tm.Functor, by: object
) -> tuple[tm.Functor, list[object]]:
    """The correlations beside the fields of `source` that `by` names, and `by` as a list."""
    is_pair = isinstance(by, tuple) and by in source.fields
    groupings = list(by) if isinstance(by, list | tuple) and not is_pair else [by]
    sides = {"xpcs": correlated}
    for number, grouping in enumerate(groupings):
        name = grouping.field if isinstance(grouping, tm.Bins | tm.Steps) else grouping
        if not isinstance(name, str | tuple):
            continue
        if not one_row_a_train(source, name):
            raise ValueError(
                "xpcs() correlates the frames of a train with each other, so by= takes one label "
                f"a train. {name!r} has one for each frame."
            )
        key = name if isinstance(name, str) else name[1]
        sides[key] = source.select(name)
        groupings[number] = key
        if isinstance(grouping, tm.Bins | tm.Steps):
            groupings[number] = dataclasses.replace(grouping, field=key)
    return tm.zip(sides), groupings


@suggests_options(tm.ReduceOptions)
def xpcs(
    source: object,
    rings: Rings | ArrayLike,
    *,
    frames: int | None = None,
    background: bool = True,
    by: object = None,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
    **options: Unpack[tm.ReduceOptions],
) -> tm.Result:
    """The two-time correlation of the frames within a train, and g2, for each ring.

    For frames a and b it is ``n * sum(a * b) / (sum(a) * sum(b))`` over the n pixels of the ring
    that are good in both. It is averaged over the trains. A frame keeps its place in time when
    others have been left out: by its pulse ID, or else by its place in the train as recorded.

    Parameters
    ----------
    source
        Corrected frames, anything that `tm.trains` takes, or a photon list.
    rings
        `Rings`, or a label image that is 0 outside the rings.
    frames
        How many frames of each train to use. By default, all that any train has.
    background
        Whether to subtract the same quantity against the train whose ID is one less, which
        removes what is static. A train without that one then adds to ``correlation`` alone.
        Otherwise 1 is subtracted.
    by
        What to group the trains by, for a result of each group: the name of a field with one value
        a train, `tm.Bins`, `tm.Steps`, or a list of these.
    field
        The field with the frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits of the stored ``mask`` that make a pixel bad: by default all, and 0 to leave it
        unread.
    **options
        How to run, such as ``workers``, ``backend``, ``on_error`` and ``checkpoint``.

    Returns
    -------
    Result
        Its dataset ``"xpcs"`` has the plain ``correlation`` and the subtracted ``two_time``, of
        (ring, frame_a, frame_b). ``g2`` is 1 plus the mean of ``two_time`` at each ``lag``, in
        frames, with the standard ``g2_error`` over its ``trains``. ``correlation_trains`` and
        ``two_time_trains`` count those in the matrices. Under MPI, ranks other than 0 get None.

    Examples
    --------
    >>> speckle = np.random.default_rng(0).exponential(size=(20, 1, 4000)).repeat(3, axis=1)
    >>> frames = tm.trains(speckle.reshape(60, 4000), rows_per_train=3)
    >>> kernels.xpcs(frames, np.ones(4000, int))["xpcs"]["g2"].values.round(1)
    array([[2., 2.]])
    """
    source = tm.trains(source)
    photons = listed_photons(source, field)
    field = photons or source.resolve(field)
    pixels = frames_behind(source, photons) if photons else source.fields[field]
    names, members = labelled(rings._labels(pixels) if isinstance(rings, Rings) else rings, pixels)
    marks = rings._marks(pixels, mask_bits) if isinstance(rings, Rings) else None
    gather = _Gather(np.concatenate(members), mask=mask, mask_bits=mask_bits, marks=marks)
    coords = {"ring": names, **(rings._centres(names) if isinstance(rings, Rings) else {})}
    if frames is not None:
        _check_size(len(names), operator.index(frames))

    def analysis(gathered: tm.Functor, recorded: tm.Functor, name: Name, sparse: bool) -> Analysis:
        axis = _Axis.of(recorded, name, frames)
        _check_size(len(names), len(axis.times))
        timed = _with_times(gathered, axis, recorded, name)
        size = pixels.size if sparse else None
        return _analysis(timed, source, members, size, axis, coords, background, by)

    if photons:
        good = gather.good_pixels(pixels)
        members = [own[good[own]] for own in members]
        lists = frame_lists(
            source, (_pixel_beside(source, photons), photons), PIXELS, with_bad=True
        )
        return analysis(lists, lists, PIXELS, sparse=True).run(**options)
    dense = source.apply_frames(gather, field=field)
    by_frames = functools.partial(analysis, dense, source, field, sparse=False)
    if marks is not None or not (pixels.dtype.kind in "biu" or pixels.units == "photons"):
        return by_frames().run(**options)
    inside = np.zeros(pixels.shape, bool)
    inside.reshape(-1)[gather.order] = True
    events = source.events(RingEvents(inside, mask, mask_bits), field=field)
    by_events = analysis(
        frame_lists(events, FIELDS, PIXELS, with_bad=True), source, field, sparse=True
    )
    return dataclasses.replace(by_events, by_frames=by_frames).run(**options)


def _pixel_beside(source: tm.Functor, photons: Name) -> Name:
    pixel = source.sibling(photons, "pixel")
    if pixel is None or source.fields[pixel].dtype.kind not in "iu" or source.fields[pixel].shape:
        raise tm.DataError(
            f"xpcs() needs one integer for each event in a field pixel beside {photons!r}, as "
            "photon_list() has."
        )
    return pixel


def _with_times(gathered: tm.Functor, axis: _Axis, source: tm.Functor, field: Name) -> tm.Functor:
    """The rings' pixels, and each frame's time unless its position tells that."""
    if axis.by_position:
        return gathered.select(PIXELS)
    if axis.by_pulse_id:
        sides = {PIXELS: gathered.select(PIXELS), TIME: _pulse_ids(source, field)}
        timed: tm.Functor = tm.zip(sides)
        return timed
    return gathered.with_places(TIME, field=PIXELS).select(PIXELS, TIME)


def _analysis(
    gathered: tm.Functor,
    source: tm.Functor,
    members: list[Array],
    listed_pixels: int | None,
    axis: _Axis,
    coords: Mapping[str, object],
    background: bool,
    by: object,
) -> Analysis:
    """`listed_pixels` is the size of a frame if the frames are lists of events."""
    paired = None
    if background:
        previous, paired = _previous(gathered.train_ids)
        gathered = tm.zip({"now": gathered, "before": gathered[previous]})
    bounds = tuple(np.cumsum([0, *map(len, members)]).tolist())
    kernel = TwoTime(bounds, len(axis.times), paired, None if axis.by_position else axis.times)
    if listed_pixels is not None:
        kernel = sparse_kernel(kernel, members, listed_pixels)
    correlated, prefix = gathered.apply(kernel), ""
    if by is not None:
        (correlated, by), prefix = _with_labels(correlated, source, by), "xpcs."

    reducers: dict[str, tm.Reducer] = {name: tm.Sum(prefix + name, by) for name in MATRICES}
    reducers["g2"] = tm.MeanStd(f"{prefix}g2", by, ddof=1)
    if background:
        reducers["jumps"] = Jumps(f"{prefix}g2", by)
    parameters = f"background={bool(background)}, by={by!r}"
    return Analysis(reducers, correlated, CorrelationMaker({**coords, **axis.coords()}, parameters))


def _check_size(rings: int, frames: int) -> None:
    if frames < 2 or rings * frames**2 > MOST_VALUES:
        raise ValueError(
            f"xpcs() needs at least 2 frames a train, and at most {MOST_VALUES} values of rings by "
            f"frames by frames, not {rings} rings and {frames} frames."
        )
