"""The manifest of a cache: its trains, its fields, and how it is cut into blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from ..columns.ancestry import has_local_ids
from ..columns.bundle import Bundle, cut, train_bytes
from ..columns.column import Column, Selection, walk
from ..columns.field import Field, Name
from ..columns.frames import NUMBERS, identities_for
from ..columns.identity import Identity, Label
from ..columns.source import Source
from ..errors import DataError
from ..pulses.recorded import had_several_frames
from ..pulses.slots import standalone_field
from ..runtime.arrays import Array, expand
from ..steps.batches import ragged
from ..steps.concat import source_numbers

_BLOCK_BYTES = 16 << 20
_BLOCK_TRAINS = 4096
_BLOCKS = 256  # So that many workers can fill even a short cache.
_LABEL_BYTES = 64 << 20  # The most that the manifest itself holds of small stored fields.


class AboutPart(TypedDict):
    """One column of a cache: a field, the identity of its frames, or the dropped trains.

    Attributes
    ----------
    field
        The arguments of its `Field`, with an empty array in place of the type.
    counts, most
        The rows in each train and an upper bound on them, where known.
    numbers
        Each row's place in its recorded train, unless that is its position.
    loose
        Whether kernels may get objects that are not rows of one shape and type.
    rows
        All the rows, if they are here and not in the blocks.
    sources
        For each train, which source of a `concat` it comes from, if there are several.
    had_several_frames
        Whether any train was recorded with more than one.
    zero_part
        That of the column, if any. The blocks then keep the axes that it repeats along at length 1.
    """

    field: dict[str, Any]
    counts: Array | None
    most: Array | None
    numbers: Array | None
    loose: bool
    rows: Array | None
    sources: NotRequired[Array]
    had_several_frames: NotRequired[bool]
    zero_part: NotRequired[float]


class AboutIdentity(TypedDict):
    """A field's `Identity`, with the number of a part in place of each column."""

    places: int | None
    pulse_ids: int | None
    labelled_by: Label | None


class Manifest(TypedDict):
    """It is stored as it is, so the keys are a file format."""

    # The job: see `cache.py`.
    key: str
    files: dict[str, str]
    # The functor.
    label: str
    present: Array
    drops: bool
    has_local_ids: NotRequired[bool]
    # The blocks: the first train of each and then the end, and the bytes that each train costs.
    bounds: Array
    work: Array
    opaque: bool
    # The bundle. The parts of its fields come first, in the order of their names.
    ids: Array
    names: list[Name]
    columns: list[AboutPart]
    form: Literal["bare", "dict", "sparse", "nested"]
    hidden: frozenset[Name]
    aliases: dict[Name, Name]
    lost: dict[str, int]
    vacant: bool
    identities: dict[Name, AboutIdentity]
    unpaired: dict[str, int]


def describe(source: Source, bundle: Bundle, key: str, files: dict[str, str]) -> Manifest:
    """All that is known of a bundle without running a step or reading more than its labels."""
    identities = identity_parts(bundle)
    columns = all_columns(bundle, identities)
    trains = len(bundle.ids)
    kept = [column.row_memory * _rows(column, trains) for column in columns]
    work = np.maximum(train_bytes(columns, trains), sum(kept, np.zeros(trains, np.int64)))
    blocks = cut(work, _BLOCK_BYTES, min(math.ceil(trains / _BLOCKS), _BLOCK_TRAINS))

    parts = [_describe(column) for column in columns]
    room = _LABEL_BYTES
    for column, about, nbytes in zip(columns, parts, kept, strict=True):
        if column.field.size == 1 and (sources := source_numbers(column, trains)).any():
            about["sources"] = sources  # Each run may have its own pattern of pulse IDs.
        if column.zero_part and column.field.size > 1 and not about["loose"]:
            about["zero_part"] = column.zero_part
        stored = column.counts is not None and not column.traits.computes and not about["loose"]
        if stored and column.field.size == 1 and nbytes.sum() <= room:
            # Plans and steps look at labels such as cell IDs ahead of the pass.
            with contextlib.suppress(DataError):
                about["rows"] = column.read(Selection(np.arange(trains))).array
                room -= nbytes.sum()
    return Manifest(
        key=key,
        files=files,
        label=source._label,
        present=source._present,
        drops=source._drops,
        has_local_ids=has_local_ids(source),
        bounds=np.array([block.start for block in blocks] + [trains], np.int64),
        work=work,
        opaque=any(column.traits.opaque for column in columns),
        ids=bundle.ids,
        names=list(bundle.columns),
        columns=parts,
        form=bundle.form,
        hidden=bundle.hidden,
        aliases=dict(bundle.aliases),
        lost=dict(bundle.lost),
        vacant=bundle.fields_unknown,
        identities=identities,
        unpaired=dict(bundle.unpaired),
    )


def kept_bytes(manifest: Manifest) -> Array:
    """About how many bytes the blocks hold for each train."""
    total = np.zeros(len(manifest["ids"]), np.int64)
    at_least: Array | int = 0
    for about in manifest["columns"]:
        if about["rows"] is not None:  # The manifest holds these itself.
            continue
        if "zero_part" in about:  # A few flags for each row.
            continue
        field = about["field"]
        rows = about["counts"] if about["counts"] is not None else about["most"]
        if rows is None:
            rows = manifest["present"]
            if field["framed"]:
                at_least = manifest["work"]
        total += rows * math.prod(field["shape"]) * field["dtype"].itemsize
    kept: Array = np.maximum(total, at_least)
    return kept


def blocks_with_rows(manifest: Manifest, part: int) -> Array:
    """For each block, whether a pass over one field would read from it."""
    about = manifest["columns"][part]
    most = about["counts"] if about["counts"] is not None else about["most"]
    return _in_each_block(manifest, manifest["present"] & (True if most is None else most > 0))


def empty_blocks(manifest: Manifest) -> Array:
    """For each block, whether it is known to hold nothing. No pass reads it, so it has no file."""
    filled = manifest["present"].copy()
    for about in manifest["columns"][: len(manifest["names"])]:
        if about["counts"] is not None:
            filled |= about["counts"] > 0
    return ~_in_each_block(manifest, filled)


def _in_each_block(manifest: Manifest, flags: Array) -> Array:
    """Whether any train of each block is flagged."""
    flagged_before = np.concatenate([[0], flags.cumsum()])
    flagged_within: Array = np.diff(flagged_before[manifest["bounds"]])
    return flagged_within > 0


def identity_parts(bundle: Bundle) -> dict[Name, AboutIdentity]:
    """For each field that needs it, the numbers of the parts that hold its places and pulse IDs.

    Those parts follow the fields' own. Fields with the same frames share them.
    """
    parts: dict[Column, int] = {}

    def part_of(column: Column | None) -> int | None:
        if column is None:
            return None
        return parts.setdefault(column, len(bundle.columns) + len(parts))

    return {
        name: AboutIdentity(
            places=part_of(identity.places),
            pulse_ids=part_of(identity.pulse_ids),
            labelled_by=identity.labelled_by,
        )
        for name, identity in _identities(bundle).items()
    }


def _identities(bundle: Bundle) -> dict[Name, Identity]:
    # After a step that may drop trains, a cached field pulseId shows only as its blocks are read.
    late = [name for name, column in bundle.columns.items() if column.counts is None]
    return {**identities_for(bundle, {name: name for name in late}), **bundle.identities}


def all_columns(bundle: Bundle, identities: Mapping[Name, AboutIdentity]) -> list[Column]:
    """The column of each part. `identities` are those of the manifest, which may be an old one."""
    columns = dict(enumerate(bundle.columns.values()))
    for name, identity in _identities(bundle).items():
        if (about := identities.get(name)) is None:
            continue
        pairs = (about["places"], identity.places), (about["pulse_ids"], identity.pulse_ids)
        for part, column in pairs:
            if part is not None and column is not None:
                columns[part] = column
    ordered = [columns[part] for part in range(len(columns))]
    return ordered if bundle.dropped is None else [*ordered, bundle.dropped]


def _rows(column: Column, trains: int) -> Array:
    return np.ones(trains, np.int64) if column.counts is None else column.counts


def _describe(column: Column) -> AboutPart:
    numbers, most = None, column.most_rows()
    if column.field.framed and most is not None:
        index, row = expand(most)
        numbers = column.numbers(index, row)
        numbers = None if np.array_equal(numbers, row) else numbers
    return {
        "field": _to_plain(standalone_field(column)),
        "counts": column.counts,
        "most": most,
        "numbers": numbers,
        "loose": _is_loose(column),
        "rows": None,
        "had_several_frames": had_several_frames(column),
    }


def _to_plain(field: Field) -> dict[str, Any]:
    plain = {each.name: getattr(field, each.name) for each in dataclasses.fields(Field)}
    plain |= {"dtype": np.empty(0, field.dtype), "coords": dict(field.coords)}
    if field.stored_dtype is not None:
        plain["stored_dtype"] = np.empty(0, field.stored_dtype)
    return plain


def field_of(about: AboutPart) -> Field:
    """The field of a part, as it was before it was cached."""
    arguments = about["field"] | {"dtype": about["field"]["dtype"].dtype}
    if arguments.get("stored_dtype") is not None:
        arguments["stored_dtype"] = arguments["stored_dtype"].dtype
    return Field(**arguments)


def _is_loose(column: Column) -> bool:
    if column.field is NUMBERS:  # Places and pulse IDs, even those of a kernel's rows.
        return False
    return ragged([column]) or any(hasattr(each, "labelled") for each in walk([column]))
