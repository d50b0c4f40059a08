"""Choosing frames: by position, or by a pandas or xarray object with their trains and pulses."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import ArrayLike

from ..columns import labels
from ..columns.align import beside
from ..columns.bundle import Bundle
from ..columns.column import Column, Selection
from ..columns.event_choice import choosing_frames
from ..columns.field import Name
from ..columns.ids import look_up
from ..columns.keys import Keys, as_keys, find
from ..runtime.arrays import Array, expand
from ..steps import frames as by_position
from ..steps.choose_trains import flagged_by_label
from ..steps.frames import framed, frames_unknown
from ..steps.keep_frames import keep_frames
from .matching import Side, partner_of, stored_places
from .numbering import NumbersById, identity_of_table


def frames(bundle: Bundle, which: ArrayLike | slice, field: Name | None) -> Bundle:
    return choosing_frames(bundle, field, functools.partial(_frames, which))


def _frames(which: ArrayLike | slice, bundle: Bundle, field: Name | None) -> Bundle:
    is_labelled = labels.is_xarray(which) or labels.row_labels(which)
    if is_labelled and not frames_unknown(bundle, field):
        return _labelled_frames(bundle, framed(bundle, field), which)
    return by_position.frames(bundle, which, field)


def _labelled_frames(bundle: Bundle, name: Name, which: labels.Labelled) -> Bundle:
    """Keep the frames that a pandas or xarray object lists, or its true ones if it is a mask."""
    counts = bundle.column(name).most_rows()
    given, flags = _listed_rows(which)
    if not labels.is_per_frame(given):
        if flags is None or not given:
            raise ValueError(
                "A list of frames needs the coordinates trainId and frame, as Collect's, or "
                "trainId and pulseId or pulseIndex."
            )
        by_train = flagged_by_label(given["trainId"], flags, bundle.ids)
        return keep_frames(bundle, name, counts, functools.partial(_in_train, by_train))
    if "frame" in given:  # Results have -1 where they found no frame.
        real = given["frame"] >= 0
        given = {key: values[real] for key, values in given.items()}
        flags = None if flags is None else flags[real]
    table = labels.FrameTable.of(given)
    look_up(table.ids, bundle.ids, "The source")  # Recurring IDs would be ambiguous.
    flags = np.ones(table.counts.sum(), bool) if flags is None else flags
    columns: dict[Name, Column] = {"flags": table.column(flags)}
    if "pulseIndex" in table.labels:
        columns["pulseIndex"] = table.label_column("pulseIndex")
    mask = Bundle(table.ids, columns, identities={"flags": identity_of_table(table)})
    mask = mask.take(look_up(bundle.ids, table.ids, "The mask"), bundle.ids)
    side = Side(str(name), bundle, name)
    partner = partner_of(side, Side("the mask", mask, "flags"), None, None)
    own = partner.frame_keys
    if not (partner.by_id or isinstance(own, NumbersById)):
        own = stored_places(side)  # A mask may also choose among rows that are no frames.
    inputs = (own, partner.keys, mask.columns["flags"])
    test = functools.partial(_is_listed, bundle.ids, name, *inputs)
    return keep_frames(bundle, name, counts, test, inputs)


def _listed_rows(which: labels.Labelled) -> tuple[dict[str, Array], Array | None]:
    """The labels of each entry of a mask or list, and its flags if it is a mask."""
    if labels.is_xarray(which) and "value" in getattr(which, "data_vars", ()):
        which = which["value"]
    flags = labels.flags_of(which)
    if not labels.is_xarray(which):
        return labels.row_labels(which), flags
    found = {*which.coords, *getattr(which, "data_vars", ()), *which.dims}
    train = labels.train_name(found)
    if train is None:
        return {}, flags
    pulse = {"pulse"} & found if train == "train" else set()
    names = [train, *sorted(found & {"frame", "pulseIndex", "pulseId", "pulseTime"} | pulse)]
    # The labels may run along several dimensions, as those of TopK or of an XGM's array do.
    template = which[train]
    for name in names:
        template = template.broadcast_like(which[name])
    if flags is not None:
        if set(template.dims) != set(which.dims):
            raise ValueError(f"A mask of frames needs one flag for each, not shape {which.shape}.")
        flags = which.transpose(*template.dims).values.ravel()
    words = {"train": "trainId", "pulse": "pulseId"}
    spread = {name: which[name].variable.set_dims(template.sizes) for name in names}
    return {words.get(name, name): each.values.ravel() for name, each in spread.items()}, flags


def _is_listed(
    ids: Array,
    name: Name,
    own: Column,
    listed: Column,
    flags: Column,
    selection: Selection,
    counts: Array,
) -> Array:
    keys = as_keys(beside(selection, counts, own, ids, (name, "pulseId")))
    wanted = Keys(expand(counts)[0], keys)
    return find(wanted, Keys.read(listed, selection).only(selection.get(flags).array)) >= 0


def _in_train(flags: Array, selection: Selection, counts: Array) -> Array:
    return flags[selection.index].repeat(counts)
