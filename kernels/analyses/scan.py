"""Pump-probe scans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.runtime.public import suggests_options
from ...reducers.shaping import joined_units
from ..pixels import Array, Name, finite
from ..steps.mask import Mask
from ..steps.regions import region_mask
from ..units import has_gain_plane, refuse_raw
from .analysis import Analysis
from .scan_curve import CurveMaker
from .scan_inputs import ScanInputs, comes_from_extra
from .scan_outliers import ComparedScanSums, bins_in_range
from .scan_steps import SIGNAL, Flags, MeanOfImage, Renamed, SumOfSlots, Unpadded, sum_of_pulses
from .scan_sums import ScanSums

Slots = slice | Sequence[int] | Array
PulseIds = Name | Sequence[int] | Array

_MOST_FRAMES = 1 << 15
# These take a frame for each pulse, even if a train has only one.
_PULSE_RESOLVED = ("agipd", "dssc", "lpd", "lpd-parallel")


@suggests_options(tm.ReduceOptions)
def scan(
    source: object,
    i0: object,
    delay: object,
    *,
    pattern: object = ("on", "off"),
    bins: ArrayLike | None = None,
    tolerance: float | None = None,
    absorption: bool = False,
    normalise: Sequence[float] | None = None,
    outliers: float | None = None,
    veto: object = None,
    slots: Slots | None = None,
    pulse_ids: PulseIds | None = None,
    padding: float | None = 1.0,
    integrating: bool | None = None,
    per_pixel: bool = False,
    roi: object = None,
    field: Name | None = None,
    mask: ArrayLike | None = None,
    mask_bits: int | None = None,
    **options: Unpack[tm.ReduceOptions],
) -> tm.Result:
    """Pumped minus unpumped signal against delay, each as a ratio of sums of signal and I0.

    `i0`, `delay`, `veto` and `pattern` may each be a source, or the name of a field of `source`.
    Sources are joined by train ID, and trains that lack one are left out.

    Parameters
    ----------
    source
        The signal of each frame. A number, a profile or a cake is used as it is. An image gives the
        mean of its good pixels in `roi`, and is left out if a module of the ROI is absent.
    i0
        The pulse energy: for each frame or train, or the XGM's array of slots for each train.
        EXtra's ``XGM`` gives the pulses of the instrument's own beamline. With None, I0 is 1.
    delay
        The motor's position in each train, or EXtra's ``Scan``.
    pattern
        Labels that repeat along the frames of a train: ``"on"``, ``"off"``, None for a frame to
        leave out, and ``"dark"`` for one without X-rays, whose mean is subtracted and which takes
        no slot. Or a source that is true for the pumped frames or trains, or EXtra's
        ``PumpProbePulses``. If nothing is pumped, give None, or labels without ``"off"``.
    bins, tolerance
        The edges of the delay bins. Without them the motor's steps are found, within a `tolerance`
        that is about seven times its jitter unless given.
    absorption
        Whether the difference is that of ``-log(on)`` and ``-log(off)``.
    normalise
        A range of q, such as ``(12, 18)``. Each profile's or cake's own mean there takes the place
        of its I0.
    outliers
        Leave out the frames that stand out by this many standard deviations, in any bin, from
        those of the same delay and label.
    veto
        A source that is true for the frames, slots or trains to leave out.
    slots
        The slot of each frame in turn, as a slice or a list with -1 for none. By default, frame k
        of a train as it was recorded has slot k.
    pulse_ids
        The detector's pulse ID for each slot, as a list or a field's name. Frames then find their
        slots by ID. In files that have lost frames, the pattern follows the list too.
    padding
        The value in a slot without a pulse. Its frame is left out.
    integrating
        Whether a frame sees all the pulses of its train, and so is divided by their sum. By default
        it does if the detector recorded one frame a train and is no AGIPD, DSSC or LPD, unless
        `slots` or `pulse_ids` names its pulse.
    per_pixel
        Whether to keep images whole, for a curve in each pixel.
    roi
        Slices that apply within each module, or a boolean mask of the pixels to use.
    field
        The field with the signal.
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
        Its dataset ``"scan"`` has ``on``, ``off``, ``difference`` and ``ratio`` along ``delay``,
        each with its standard error as ``on_error`` and so on, and the frames as ``on_count`` and
        ``off_count``. The errors come from the scatter between trains. If nothing is pumped it has
        ``signal`` instead, and on request its ``absorption``. The other variables are sums for
        `tm.combine`. ``report.counted`` has the frames that were left out, by reason. Under MPI,
        ranks other than 0 get None.

    Examples
    --------
    >>> signal = tm.trains(np.array([4, 2, 8, 4, 6, 2, 6, 2]), rows_per_train=2)
    >>> i0 = np.array([[2.0, 2], [4, 4], [2, 2], [2, 2]])
    >>> curve = kernels.scan(signal, i0, np.array([0.0, 0, 1, 1]))["scan"]
    >>> curve["delay"].values, curve["difference"].values
    (array([0., 1.]), array([1., 2.]))
    """
    source = tm.trains(source)
    field = source.resolve(field)
    recorded = source.recorded_frames(field)
    names_pulses = slots is not None or pulse_ids is not None
    first_pulse_only = False
    if integrating is None:
        pulse_resolved = source.fields[field].detector in _PULSE_RESOLVED
        integrating = not (names_pulses or pulse_resolved) and recorded.one_a_train
    elif integrating and names_pulses:
        raise ValueError(
            "An integrating detector sees every pulse. Leave out slots= and pulse_ids=."
        )
    elif not (integrating or names_pulses) and recorded.one_a_train:
        first_pulse_only = True
    labels = _checked_labels(pattern) if isinstance(pattern, list | tuple) else None

    if outliers is not None and not finite(outliers, "outliers") > 0:
        raise ValueError(f"outliers= is a number of deviations, such as 5, not {outliers}.")
    if normalise is not None and labels and "dark" in labels:
        raise ValueError("normalise= cannot subtract 'dark' frames first. Label them None.")

    # The mean of 'dark' frames takes the place of the offsets.
    if has_gain_plane(source.fields[field]) or "dark" not in (labels or ()):
        refuse_raw(source.fields[field], "scan")

    per_pixel = per_pixel or normalise is not None or "chi" in source.fields[field].axes
    inputs = ScanInputs(*_with_signal(source, field, per_pixel, roi, mask, mask_bits))
    if i0 is not None:
        inputs.add("i0", i0)
    if not comes_from_extra(delay, "Scan"):
        inputs.add("delay", delay)
    if veto is not None:
        inputs.add("veto", veto)
    if pattern is not None and labels is None:
        inputs.add("pattern", pattern)
    if inputs.has_slots("i0") and not names_pulses:
        inputs.check_one_beamline("i0")
    if integrating:
        _sum_over_pulses(inputs, padding)
    slotted = [role for role in ("i0", "veto", "pattern") if inputs.has_slots(role)]
    if "i0" in slotted and padding is not None:
        inputs.apply("i0", Unpadded(padding, inputs.field("i0")))
    if "veto" in inputs:
        inputs.apply("veto", Flags(inverted=True))
    if "pattern" in inputs:
        inputs.apply("pattern", Flags(inverted=False))

    pattern_ids = None
    if slots is None and labels and recorded.shift:
        pattern_ids = _ids_for_pattern(recorded.shift, labels, pulse_ids)
    if labels and "dark" in labels and not names_pulses:
        has_pulse = np.resize([label != "dark" for label in labels], _MOST_FRAMES)
        slots = np.where(has_pulse, has_pulse.cumsum() - 1, -1)
    if first_pulse_only:
        slots = [0]
    joined, names = inputs.join()
    if isinstance(pulse_ids, str):
        pulse_ids = inputs.name_in_join(pulse_ids)
    for role in slotted:
        joined = joined.per_pulse(
            names[role], like=names["signal"], slots=slots, pulse_ids=pulse_ids
        )

    delays = _grouping(names.get("delay"), delay, bins, tolerance)
    sides = ["on", "off"] if "pattern" in names else ["signal"]
    side_of_frames: tm.Pattern | Name | None = names.get("pattern")
    if labels:
        present = [label for label in ("on", "off", "dark") if label in labels]
        sides = present if "off" in present else ["signal", *present[1:]]
        places = [None if label is None else present.index(label) for label in labels]
        side_of_frames = tm.Pattern(places, pulse_ids=pattern_ids)
    arguments = names["signal"], delays, sides, side_of_frames, names.get("i0"), names.get("veto")
    reducer = ScanSums(*arguments)
    rows = inputs.field("signal")
    if normalise is not None or outliers is not None:
        flags = None if normalise is None else bins_in_range(rows, normalise)
        reducer = ComparedScanSums(*arguments, normalise=flags, outliers=outliers)

    units = rows.units if normalise is None else None
    if "i0" in inputs and normalise is None:
        units = joined_units(units, "/", inputs.field("i0").units)
    by_what = "I0" if "i0" in inputs else "nothing"
    if normalise is not None:
        by_what = f"q from {normalise[0]:g} to {normalise[1]:g}"
    settings = f"scan(normalised by {by_what}, outliers={outliers and float(outliers)})"
    finish = CurveMaker(bool(absorption), delays, units, settings)
    return Analysis({"scan": reducer}, joined, finish).run(**options)


def _checked_labels(pattern: Sequence[str | None]) -> Sequence[str | None]:
    if "on" not in pattern or not set(pattern) <= {"on", "off", "dark", None}:
        raise ValueError(
            f"The pattern needs 'on' and 'off', or 'on' alone if nothing is pumped, and may have "
            f"'dark' and None: {pattern}."
        )
    return pattern


def _with_signal(
    source: tm.Functor,
    field: Name,
    per_pixel: bool,
    roi: object,
    mask: ArrayLike | None,
    mask_bits: int | None,
) -> tuple[tm.Functor, Name]:
    """The source with the signal of each frame, and the name of that field."""
    rows = source.fields[field]
    if not per_pixel and (len(rows.shape) > 1 or roi is not None or mask is not None):
        step = MeanOfImage(... if roi is None else roi, mask, mask_bits)
        return source.apply_frames(step, field=field), SIGNAL
    by_slices = isinstance(roi, tuple | slice | int)
    if roi is not None and not by_slices:
        mask = ~region_mask(roi, rows, "The ROI") | (mask is not None and np.asarray(mask) != 0)
    flags = source.sibling(field, "mask")
    if mask is not None or (flags and source.fields[flags].shape == rows.shape):
        source = source.apply_frames(Mask(mask_bits, mask=mask), field=field)
    if not per_pixel:
        return source.apply_frames(Renamed(), field=field), SIGNAL
    return source.roi(roi, field=field) if by_slices else source, field


def _sum_over_pulses(inputs: ScanInputs, padding: float | None) -> None:
    """Give I0 and the veto one value a train. One vetoed pulse spoils the whole frame."""
    for role, its_padding in (("i0", padding), ("veto", None)):
        if inputs.has_slots(role):
            inputs.apply(role, SumOfSlots(its_padding, inputs.field(role).units))
        elif inputs.has_pulses(role):
            units = inputs.field(role).units
            inputs.add(role, inputs.alone(role).apply(sum_of_pulses))
            inputs.apply(role, SumOfSlots(None, units))  # It only puts the units back.
    if inputs.has_slots("pattern") or inputs.has_pulses("pattern"):
        raise ValueError(
            "The detector integrates each train, but the pattern has a flag for each pulse. Give "
            "one flag a train, or pass integrating=False if a frame sees the first pulse alone."
        )


def _ids_for_pattern(
    shift: str, labels: Sequence[str | None], pulse_ids: PulseIds | None
) -> Array | None:
    """The pulse IDs along which the pattern repeats, in files that have lost frames."""
    if "dark" in labels:
        raise tm.DataError(
            f"In the signal, {shift}. The pattern can follow the pulse IDs only if no frame is "
            "'dark'. Give the pattern as a source with a flag for each slot."
        )
    listed = np.asarray(pulse_ids)
    return listed if listed.dtype.kind in "iu" else None


def _grouping(
    name: Name | None, given: object, bins: ArrayLike | None, tolerance: float | None
) -> object:
    """How the trains are grouped by their delay. It has no `name` if EXtra's ``Scan`` is given."""
    if name is None:
        if bins is not None or tolerance is not None:
            raise ValueError("EXtra's Scan has its own steps. Leave out bins= and tolerance=.")
        return given
    return tm.Steps(name, tolerance) if bins is None else tm.Bins(name, np.asarray(bins))
