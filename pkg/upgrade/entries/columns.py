"""What earlier releases recorded of the columns."""

from __future__ import annotations

import copy
import dataclasses
import functools

from ...functors.columns import (
    bundle,
    column,
    field,
    frames,
    identity,
    keys,
    objects,
    reindex,
    source,
    stored,
)
from ...functors.runtime import jit
from ..declared import OMITTED, declare


def _without_new_units(given: stored.Stored) -> stored.Stored:
    """A Series or a table with a row for each train had no units. xarray's fields have dims."""
    own = given.field
    in_memory = isinstance(given.store, stored.ArrayStore)
    if not in_memory or own.units is None or own.framed or own.dims is not None:
        return given
    earlier = copy.copy(given)
    earlier.field = dataclasses.replace(own, units=None)
    earlier.stored_field = dataclasses.replace(given.stored_field, units=None)
    return earlier


declare(bundle.Bundle, "Bundle", added="identities", derived="unpaired")
declare(bundle.Bundle.take, "Bundle.take", "positions")
declare(
    column.Column,
    "Column",
    "computes counts field inputs opaque",
    found={
        "computes": lambda column: column.traits.computes if column.inputs else OMITTED,
        "opaque": lambda column: column.traits.opaque if column.inputs else OMITTED,
    },
    derived="traits zero_part",
)
declare(column.Cropped, "Cropped", "region sweep")
declare(
    column.Rerouted,
    "Rerouted",
    derived="uncut region sweep",
    counts_as=lambda rerouted: column.Cropped(rerouted.uncut, rerouted.region),
)
declare(column.Mapped, "Mapped", "function")
declare(
    field.Field,
    "Field",
    "coords dims dtype framed modules shape units",
    added="detector",
    derived="bad_pixels padding beamlines crops valid_range mask_bits stored_dtype has_gaps "
    "usual_units photon_energy",
)
declare(frames.Places, "Places", "frames")
declare(frames._real_places, "_real_places")
declare(frames.frame_numbers, "frame_numbers")
declare(frames._IfAsMany, "IfAsMany")
declare(identity.Identity, "Identity", "labelled_by places pulse_ids")
declare(keys.masked_keys, "masked_keys")
declare(objects.Rows, "Rows", "array", options={"frames": None})
declare(objects.Loose, "Loose", "ids name")
declare(reindex.Reindexed, "Reindexed", "change sweep")
declare(reindex.Take, "Take", "_again _holes positions")
declare(reindex.Pick, "Pick", "_first had kept rows")
declare(reindex.Drop, "Drop", "gate", found={"gate": "dropped"})
declare(reindex._Gated, "Gated")
declare(
    source.Source,
    "Source",
    derived="_label _present _probes _drops _depth _empties _uneven _held _damaged _learnt",
)
declare(source._same, "_same")
declare(
    stored.Stored,
    "Stored",
    "_box _restore first region store stored_field",
    counts_as=_without_new_units,
)
declare(stored.ArrayStore, "ArrayStore", "array")
declare(stored.Masked, "Masked")
declare(
    jit._Loop,
    "Loop",
    derived=" ".join(
        ["_compiled _inputs _may_change _run __wrapped__", *functools.WRAPPER_ASSIGNMENTS]
    ),
)
