"""From an input to the source that the options describe: chosen, corrected and joined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

import trainmap as tm

from ..functors.runtime.arrays import Array
from ..geometry.masks import read_mask
from ..kernels.units import has_gain_plane
from .errors import Failure, UsageError
from .inputs import RUN, Input, described, for_each
from .shared_flags import Correcting, Joining

if TYPE_CHECKING:
    import xarray


def joined_frames(flags: Joining, inputs: Sequence[Input]) -> list[tm.Functor]:
    """For each input, the source that all the input options describe."""
    return for_each(
        inputs, lambda found: _joined(flags, found, prepare(flags, choose_trains(found)))
    )


def corrected_frames(
    flags: Correcting, inputs: Sequence[Input], *, masked: bool
) -> list[tm.Functor]:
    """The frames for an analysis, which itself refuses any other raw data that it cannot use."""

    def corrected(found: Input) -> tm.Functor:
        whole = choose_trains(found)
        kept = whole if flags.roi is None or flags.constants else whole.roi(flags.roi)
        if flags.constants is None and has_gain_plane(described(kept)):
            title = found.name if found.one_of_several else flags.title
            raise UsageError(f"{title} is raw. Correct it with --constants, from 'trainmap dark'.")
        return prepare(flags, whole, masked=masked)

    return for_each(inputs, corrected)


def end_to_end(
    inputs: Sequence[Input], sources: Sequence[tm.Functor], *, may_be_empty: bool = False
) -> tm.Functor:
    """The source of one input as it is, or those of several in turn, with the field ``run``."""
    if len(sources) == 1:
        return sources[0]
    by_label = {found.label: source for found, source in zip(inputs, sources, strict=True)}
    source: tm.Functor = tm.concat(by_label, label=RUN)
    flags = inputs[0].flags
    if not (len(source) or may_be_empty or flags.only_hits or flags.skip_hits):
        raise UsageError(
            "The choice of trains fits none of the runs. --trains takes positions within each run, "
            "and --train-ids takes IDs."
        )
    if isinstance(flags.train_ids, list):
        known = {train for found in inputs for train in found.main().train_ids.tolist()}
        if absent := [train for train in flags.train_ids if train not in known]:
            raise UsageError(f"None of the runs has train {absent[0]}.")
    return source


def choose_trains(found: Input) -> tm.Functor:
    """The input's data, after ``--trains``, ``--train-ids`` and the choices of frames."""
    flags, source = found.flags, found.main()
    ids = source.train_ids
    if not len(ids):
        raise Failure(f"{found.name} has no trains.")
    if isinstance(flags.train_ids, list) and found.one_of_several:
        source = source.by_id([train for train in flags.train_ids if train in ids])
    elif flags.train_ids is not None:
        source = source.by_id(flags.train_ids)
    if flags.trains is not None:
        try:
            source = source[flags.trains]
        except IndexError:
            raise UsageError(_no_such_trains(found, ids)) from None
    if not len(source) and not found.one_of_several:
        raise UsageError(_no_such_trains(found, ids))
    if flags.frames is not None:  # First, as it counts the frames that a train still has.
        source = source.frames(flags.frames)
    for path, wanted in ((flags.only_hits, True), (flags.skip_hits, False)):
        if path is not None:
            source = keep_flagged(found, source, _hits_in(path) == wanted)
    if flags.pulses is not None:
        source = source.pulses(flags.pulses)
    return source


def _no_such_trains(found: Input, ids: Array) -> str:
    where = f"that {found.name} has" if found.one_of_several else "that there are"
    return (
        f"The choice of trains does not fit the {len(ids):,} {where}. --trains takes positions "
        f"from 0, and --train-ids takes IDs, here from {ids[0]} to {ids[-1]}."
    )


def _hits_in(path: str) -> xarray.DataArray:
    hits = tm.load(path).get("hits")
    if hits is None or "hit" not in hits:
        raise Failure(f"{path} is no result of 'trainmap hits'.")
    return hits["hit"]


def keep_flagged(found: Input, source: tm.Functor, wanted: xarray.DataArray) -> tm.Functor:
    """The frames of an input whose flags, from ``trainmap hits``, are true."""
    # Train IDs tell real runs apart, but not plain files, whose trains are counted from 0.
    if RUN in wanted.coords and found.label in wanted[RUN].values.tolist():
        wanted = wanted[wanted[RUN].values == found.label]
    elif _names_a_frame_twice(wanted):
        raise Failure(
            f"The hits are of several runs with the same train IDs, and none is called "
            f"{found.label!r}. Give the runs by the names that 'trainmap hits' got."
        )
    if described(source).framed:
        return source.frames(wanted.drop_vars(RUN, errors="ignore"))
    return source[np.isin(source.train_ids, wanted["trainId"].values[wanted.values])]


def _names_a_frame_twice(wanted: xarray.DataArray) -> bool:
    if RUN not in wanted.coords:
        return False
    trains = set(zip(wanted["trainId"].values.tolist(), wanted[RUN].values.tolist(), strict=True))
    return len({train for train, _ in trains}) < len(trains)


def prepare(
    flags: Correcting, source: tm.Functor, *, masked: bool = False, whole: bool = False
) -> tm.Functor:
    """Correct, mask and narrow the frames.

    Parameters
    ----------
    masked
        Whether to turn the frames into floats, with NaN in the pixels of their stored mask.
    whole
        Whether to ignore ``--roi``.
    """
    roi = None if whole else flags.roi
    if flags.mask_bits == 0 or (flags.mask_bits and flags.constants is None):
        source = tm.trains(source, mask_bits=flags.mask_bits)
    has_mask = source.sibling(None, "mask") or described(source).bad_pixels is not None
    mask = None if flags.mask is None else read_mask(flags.mask)
    # Constants and masks have the shape of whole frames, so the ROI comes after them.
    roi_first = flags.constants is None and mask is None
    if roi is not None and roi_first:
        source = source.roi(roi)
    if flags.constants is not None:
        step = tm.kernels.Correct(
            flags.loaded_constants, stage=flags.stage, mask=mask, mask_bits=flags.mask_bits
        )
        source = source.apply_frames(step)
    elif mask is not None or (masked and has_mask and flags.mask_bits != 0):
        source = source.apply_frames(tm.kernels.Mask(mask=mask))
    if roi is not None and not roi_first:
        source = source.roi(roi)
    return source


def _joined(flags: Joining, found: Input, source: tm.Functor) -> tm.Functor:
    """Add the fields of ``--join``. Those of the source keep their names."""
    joins = flags.join
    if not joins:
        return source
    own = [name for name in source.fields if isinstance(name, str)]
    taken = [*own, "data", *([RUN] if found.one_of_several else [])]
    for name, _ in joins:
        if name in taken:
            raise UsageError(f"--join {name}=...: that name is taken. Choose another.")
        taken.append(name)
    sides = {name: found.aux.beside(wanted, "--join") for name, wanted in joins}
    both = tm.trains({"data": source, **sides})
    return both.rename({f"data.{name}": name for name in own if f"data.{name}" in both.fields})
