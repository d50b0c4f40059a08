"""The manifest of a cache: its trains, its fields, and how it is cut into blocks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.bundle import Bundle, cut, train_bytes
from ..columns.column import Column, Selection, walk
from ..columns.field import Name
from ..columns.frames import NUMBERS, identities_for
from ..columns.identity import Identity
from ..errors import DataError
from ..runtime.arrays import Array, expand
from ..steps.batches import ragged

_BLOCK_BYTES = 16 << 20
_LABEL_BYTES = 64 << 20
_BLOCK_TRAINS = 4096
_IDENTITY_COLUMNS = ("places", "pulse_ids")
_BLOCKS = 256  # So that many workers can fill even a short cache.


def describe(bundle: Bundle, key: str) -> dict[str, Any]:
    """All that is known of a bundle without running a step or reading more than its labels."""
    identities = identity_parts(bundle)
    columns = all_columns(bundle, identities)
    trains = len(bundle.ids)
    costs = [column.field.nbytes * _rows(column, trains) for column in columns]
    work = np.maximum(train_bytes(columns, trains), sum(costs, np.zeros(trains, np.int64)))
    blocks = cut(work, _BLOCK_BYTES, min(-(-trains // _BLOCKS), _BLOCK_TRAINS))
    described = [_describe(column) for column in columns]
    room = _LABEL_BYTES
    for column, about, cost in zip(columns, described, costs, strict=True):
        stored = column.counts is not None and not column.traits.computes and not about["loose"]
        if stored and column.field.size == 1 and cost.sum() <= room:
            # Plans and steps look at labels such as cell IDs ahead of the pass.
            with contextlib.suppress(DataError):
                about["rows"] = column.read(Selection(np.arange(trains))).array
                room -= cost.sum()
    return {
        "key": key,
        "ids": bundle.ids,
        "bounds": np.array([block.start for block in blocks] + [trains], np.int64),
        "work": work,
        "opaque": any(column.traits.opaque for column in columns),
        "names": list(bundle.columns),
        "columns": described,
        "form": bundle.form,
        "hidden": bundle.hidden,
        "aliases": dict(bundle.aliases),
        "lost": dict(bundle.lost),
        "vacant": bundle.fields_unknown,
        "identities": identities,
        "unpaired": dict(bundle.unpaired),
    }


def kept_bytes(manifest: Mapping[str, Any]) -> Array:
    """About how many bytes the blocks hold for each train."""
    total = np.zeros(len(manifest["ids"]), np.int64)
    at_least = 0
    for about in manifest["columns"]:
        if about["rows"] is not None:  # The manifest holds these itself.
            continue
        field = about["field"]
        rows = about["counts"] if about["counts"] is not None else about.get("most")
        if rows is None:
            rows = manifest["present"]
            if field["framed"]:
                at_least = manifest["work"]
        total += rows * math.prod(field["shape"]) * field["dtype"].itemsize
    kept: Array = np.maximum(total, at_least)
    return kept


def blocks_with_rows(manifest: Mapping[str, Any], part: int) -> Array:
    """For each block, whether a pass over one field would read from it."""
    about = manifest["columns"][part]
    most = about["counts"] if about["counts"] is not None else about.get("most")
    return _in_each_block(manifest, manifest["present"] & (True if most is None else most > 0))


def empty_blocks(manifest: Mapping[str, Any]) -> Array:
    """For each block, whether it is known to hold nothing. No pass reads it, so it has no file."""
    filled = manifest["present"].copy()
    for about in manifest["columns"][: len(manifest["names"])]:
        if about["counts"] is not None:
            filled |= about["counts"] > 0
    return ~_in_each_block(manifest, filled)


def _in_each_block(manifest: Mapping[str, Any], flags: Array) -> Array:
    """Whether any train of each block is flagged."""
    flagged_before = np.concatenate([[0], flags.cumsum()])
    flagged_within: Array = np.diff(flagged_before[manifest["bounds"]])
    return flagged_within > 0


def identity_parts(bundle: Bundle) -> dict[Name, dict[str, Any]]:
    """For each field that needs it, the numbers of the parts that hold its places and pulse IDs.

    Those parts follow the fields' own. Fields with the same frames share them.
    """
    parts: dict[Column, int] = {}
    described = {}
    for name, identity in _identities(bundle).items():
        about: dict[str, Any] = {"labelled_by": identity.labelled_by}
        for key in _IDENTITY_COLUMNS:
            column = getattr(identity, key)
            about[key] = column and parts.setdefault(column, len(bundle.columns) + len(parts))
        described[name] = about
    return described


def _identities(bundle: Bundle) -> dict[Name, Identity]:
    # After a step that may drop trains, a cached field pulseId shows only as its blocks are read.
    late = [name for name, column in bundle.columns.items() if column.counts is None]
    return {**identities_for(bundle, {name: name for name in late}), **bundle.identities}


def all_columns(bundle: Bundle, identities: Mapping[Name, Mapping[str, Any]]) -> list[Column]:
    """The column of each part. `identities` are those of the manifest, which may be an old one."""
    columns = dict(enumerate(bundle.columns.values()))
    for name, identity in _identities(bundle).items():
        for key in _IDENTITY_COLUMNS:
            if (part := identities.get(name, {}).get(key)) is not None:
                columns[part] = getattr(identity, key)
    ordered = [columns[part] for part in range(len(columns))]
    return ordered if bundle.dropped is None else [*ordered, bundle.dropped]


def _rows(column: Column, trains: int) -> Array:
    return np.ones(trains, np.int64) if column.counts is None else column.counts


def _describe(column: Column) -> dict[str, Any]:
    numbers, most = None, column.most_rows()
    if column.field.framed and most is not None:
        index, row = expand(most)
        numbers = column.numbers(index, row)
        numbers = None if np.array_equal(numbers, row) else numbers
    field = column.field
    return {
        "field": vars(field) | {"dtype": np.empty(0, field.dtype), "coords": dict(field.coords)},
        "counts": column.counts,
        "most": most,
        "numbers": numbers,
        "loose": _is_loose(column),
        "rows": None,
    }


def _is_loose(column: Column) -> bool:
    """Whether kernels may get objects that are not rows of one shape and type."""
    if column.field is NUMBERS:  # Places and pulse IDs, even those of a kernel's rows.
        return False
    return ragged([column]) or any(hasattr(each, "labelled") for each in walk([column]))
