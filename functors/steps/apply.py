"""A user's function on whole trains."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..columns.bundle import Bundle, Prober, train_bytes
from ..columns.column import Column, Gap, Selection, Values, walk
from ..columns.events import FRAMES, frames_of, is_event
from ..columns.field import Field, Name
from ..columns.frames import PULSE_ID, identities_for, identity_of, with_own_pulse_ids
from ..columns.identity import Identity
from ..columns.objects import Loose, Rows, as_array, describe
from ..columns.reindex import Drop
from ..columns.source import Kernel
from ..columns.traits import Traits
from ..errors import DataError
from ..runtime.buffers import private_copy
from ..runtime.workspace import current
from .arguments import TRAIN, check_parameters
from .kernel_masks import described, trace_images, with_masks
from .traced_rows import Returned, check_order, has_other_number, places_by_field, traced_identity

# What a kernel returns, by field. The key None stands for a value that replaces all fields.
_Outputs = dict[Name | None, Field]

# A worker holds a train, the kernel's copy of it, and one more for the kernel's own use.
_COPIES_OF_A_TRAIN = 3
# What the kernel returns is kept, joined into rows, given a mask, and has that applied.
_COPIES_OF_A_RESULT = 4


class _Learnt(NamedTuple):
    """A train's outputs, those of them that tell no shape or type, and the bytes of them all."""

    outputs: _Outputs
    vague: set[Name | None]
    size: int


class KernelCall(Column):
    """Runs a kernel on each train. As a column, it flags the trains that are dropped.

    `first_bytes` is the size of what the kernel returned when it was tried. `beside` has the
    places of the fields that are kept next to those that it returns.
    """

    def __init__(
        self,
        bundle: Bundle,
        kernel: Kernel,
        stream: int,
        outputs: _Outputs | None = None,
        first_bytes: int = 0,
        beside: Mapping[Name, Column] | None = None,
    ) -> None:
        super().__init__(
            Field((), np.dtype(bool)), None, bundle.used(), Traits(computes=True, opaque=True)
        )
        self.bundle = bundle
        self.kernel = kernel
        self.stream = stream
        self.outputs = outputs
        self.first_bytes = first_bytes
        self._beside = beside or {}

    @property
    def given_bytes(self) -> int:
        """The largest train that the kernel gets, as read or as steps have made it."""
        read = train_bytes(self.inputs, len(self.bundle.ids)).max(initial=0)
        return max(int(read), sum(most_rows(each) * each.row_memory for each in self.inputs))

    @property
    def result_bytes(self) -> int:
        """The memory for one train's results. Other trains may give more rows than the first.

        So it counts on a row for each frame, as long as that is no more than the kernel gets.
        """
        rows = max([1, *map(most_rows, self.inputs)])
        fields = (self.outputs or {}).values()
        size = sum(field.nbytes * (rows if field.framed else 1) for field in fields)
        return _COPIES_OF_A_RESULT * max(min(size, self.given_bytes), self.first_bytes)

    def read(self, selection: Selection) -> Values:
        dropped = np.array([item is Gap.DROPPED for item in self.results(selection)], bool)
        return Values(dropped, np.ones(len(selection), np.int64))

    def results(self, selection: Selection) -> list[Any]:
        """For each train a `Gap`, or what the kernel returned, by field."""
        return selection.once((self, "results"), self._run)

    def rows(self, key: Name | None, selection: Selection) -> list[Rows | None]:
        """What the kernel returned in a field of rows, for each train."""
        return [
            None if isinstance(each, Gap) else each.get(key) for each in self.results(selection)
        ]

    def identities(self, probe: Prober) -> dict[Name, Identity]:
        """The identity of each field of rows that the kernel returns."""
        keys = [key for key, field in (self.outputs or {}).items() if field.framed]
        of_frames = self._with_a_row_for_each_frame(set(keys), probe)
        identities = {}
        for key in keys:
            returned = Returned(functools.partial(self.rows, key), key in of_frames)
            identities[key or "data"] = traced_identity(self.bundle, key, self, returned)
        return identities

    def _with_a_row_for_each_frame(self, keys: set[Name | None], probe: Prober) -> set[Name | None]:
        """One train may have as many rows as frames by chance, so a few are asked."""
        if not any(self.bundle.columns[name].field.framed for name in self.bundle.visible):
            return keys
        trains = self.bundle.present().nonzero()[0]
        asked = np.unique(trains[[0, len(trains) // 2, -1]]) if keys else trains[:0]
        while keys and (others := probe(functools.partial(self._others, keys), self.bundle, asked)):
            keys = keys - others
        return keys

    def _others(self, keys: set[Name | None], train: Selection) -> set[Name | None] | None:
        """The fields in which a train has more or fewer rows than frames, if there are any."""
        rows = {key: self.rows(key, train)[0] for key in keys}
        return {key for key in keys if has_other_number(self.bundle, rows[key], train)} or None

    def learn(self, wanted: set[Name | None], selection: Selection) -> _Learnt | None:
        """What a train tells of the outputs, unless it tells nothing of the `wanted` ones."""
        selection.scope.claim(held_by_kernels([self]))
        [result] = self.results(selection)
        if isinstance(result, Gap):
            return None
        vague = {name for name in {*result, *wanted} if _vague(result.get(name))}
        if wanted and wanted <= vague:
            return None
        outputs = {name: describe(value) for name, value in result.items()}
        values = (each.array if isinstance(each, Rows) else each for each in result.values())
        size = sum(as_array(each).nbytes for each in values)
        return _Learnt(outputs, vague, size)

    def _run(self, selection: Selection) -> list[Any]:
        if selection.scope.sole_reader is self:
            return self.run_on(self.bundle.items(selection), selection)
        results = self.run_on(self.bundle.items_to_copy(selection), selection)
        if any(key and field.framed for key, field in (self.outputs or {}).items()):
            for entry, result in enumerate(results):
                if not isinstance(result, Gap):
                    check_order(self.bundle, result, self._beside, selection, entry)
        return results

    def run_on(self, results: list[Any], selection: Selection) -> list[Any]:
        """Replace the items of the selected trains in this list by the kernel's results."""
        scope, outer = selection.scope, current.scope
        current.scope = scope
        try:
            for entry, index in enumerate(selection.index.tolist()):
                if isinstance(results[entry], Gap):
                    continue
                train_id = self.bundle.ids[index].item()
                repeat = 0 if selection.repeat is None else int(selection.repeat[entry])
                key = (train_id, int(self.bundle.again[index]), repeat, self.stream)
                scope.enter(int(selection.origin[entry]), key)
                data = results[entry] if scope.sole_reader is self else private_copy(results[entry])
                value = self.kernel(index, train_id, data)
                results[entry] = Gap.DROPPED if value is None else self._fields(value, train_id)
        finally:
            scope.leave()
            current.scope = outer
        return results

    def _fields(self, value: object, train_id: object) -> dict[Name | None, Any]:
        returned = value if isinstance(value, Mapping) else {None: value}
        fields = {name: _kept(item) for name, item in returned.items()}
        if self.outputs is not None:
            for name, item in fields.items():
                known = self.outputs.get(name)
                if known is None or (item is not None and known.framed != isinstance(item, Rows)):
                    raise DataError(
                        f"For train {train_id} the step returns {_outline(fields)}, which is not "
                        "what it returned for the first train. Return the same kind of value, "
                        "with the same keys, for every train."
                    )
        return fields


def most_rows(column: Column) -> int:
    """The rows of a column's largest train. If a kernel makes them, those that the kernel gets."""
    if not column.field.framed:
        return 1
    known = (each.most_rows() for each in walk([column]) if each.field.framed)
    return next((int(rows.max(initial=0)) for rows in known if rows is not None), 1)


def held_by_kernels(columns: Iterable[Column]) -> int:
    """The bytes that a worker holds to take a train through the kernels behind these columns."""
    calls = [column for column in walk(columns) if isinstance(column, KernelCall)]
    return sum(_COPIES_OF_A_TRAIN * call.given_bytes + call.result_bytes for call in calls)


def _vague(value: object) -> bool:
    """Whether a value stands for nothing, and so tells no shape or type: ``Rows([])``, for one."""
    if isinstance(value, Rows):
        array = np.asarray(value.array)
        return array.shape == (0,) and array.dtype == float
    return value is None or value is np.ma.masked


def _kept(value: object) -> object:
    """A value that stays as it is, even if the kernel fills the same array for the next train."""
    if isinstance(value, Rows):
        return Rows(as_array(value.array).copy(), copy.deepcopy(value.frames))
    return private_copy(value)


def _outline(fields: Mapping[Name | None, Any]) -> str:
    kinds = {name: type(value).__name__ for name, value in fields.items()}
    return kinds.get(None) or str(kinds)


class _Output(Loose):
    def __init__(self, call: KernelCall, name: Name | None, field: Field) -> None:
        super().__init__(field, None, call.bundle.ids, name or "data", call)
        self.call = call
        self.key = name

    def items(self, selection: Selection) -> list[Any]:
        items: list[Any] = []
        for result in self.call.results(selection):
            value = None if isinstance(result, Gap) else result.get(self.key)
            if value is None:
                items.append(Gap.MISSING)
            else:
                items.append(value.array if isinstance(value, Rows) else value)
        return items


def apply(
    bundle: Bundle,
    kernel: Kernel,
    stream: int,
    probe: Prober,
    others: Mapping[Name, Column] | None = None,
) -> Bundle:
    """`others` has the places of fields that the kernel does not get, but that stay beside it."""
    advice = "For a function of the data alone, use apply_frames() or apply_field()."
    check_parameters(kernel, "apply()", TRAIN, advice)
    first = KernelCall(bundle, kernel, stream)
    outputs, size = _learn(first, probe)
    # A trial has a train with planted pixels beside the real one.
    held = held_by_kernels([first]) + first.given_bytes + _COPIES_OF_A_RESULT * size
    images = trace_images(bundle, outputs or {}, first.run_on, probe, held)
    if outputs is not None:
        outputs = {key: described(bundle, key, field, images) for key, field in outputs.items()}
    kept = {name: at for name, at in places_by_field(bundle).items() if name not in (outputs or {})}
    call = KernelCall(bundle, kernel, stream, outputs, size, {**kept, **(others or {})})
    if outputs is not None and None in outputs:
        identities = call.identities(probe)
        columns: dict[Name, Column] = {"data": _Output(call, None, outputs[None])}
        if identities.get("data", Identity()).labelled_by == "event":  # They keep their frames.
            frames = frames_of(bundle, next(n for n in bundle.visible if is_event(bundle, n)))
            columns[FRAMES] = Drop(call).apply(bundle.columns[frames])
            identities[FRAMES] = identity_of(bundle, frames)
        bare = Bundle(
            bundle.ids,
            columns,
            "bare",
            hidden=frozenset(columns) - {"data"},
            dropped=call,
            lost=bundle.lost,
            identities=identities,
            unpaired=bundle.unpaired,
        )
        return with_masks(bare, bundle, (), images, call, call.results)
    added = {name: _Output(call, name, field) for name, field in (outputs or {}).items() if name}
    result = with_fields(gated(bundle, call), added)
    result = dataclasses.replace(
        result,
        fields_unknown=bundle.fields_unknown or outputs is None,
        identities={**result.identities, **call.identities(probe)},
    )
    return with_masks(with_own_pulse_ids(result, added), bundle, added, images, call, call.results)


def gated(bundle: Bundle, dropped: Column) -> Bundle:
    """The bundle without the data of the trains that a column flags."""
    drop = Drop(dropped)

    def unless_stored(labels: Column) -> Column:
        # Stored labels stay as they are, so that later steps can read them ahead of the work.
        return drop.apply(labels) if labels.counts is None else labels

    return dataclasses.replace(
        bundle,
        columns={name: drop.apply(column) for name, column in bundle.columns.items()},
        dropped=dropped,
        identities={name: each.changed(unless_stored) for name, each in bundle.identities.items()},
    )


def _learn(call: KernelCall, probe: Prober) -> tuple[_Outputs | None, int]:
    """The fields and bytes of the first train. For a vague field, later trains are asked."""
    positions = call.bundle.present().nonzero()[0]
    first = probe(functools.partial(call.learn, set()), call.bundle, positions)
    if first is None:
        return None, 0
    outputs, vague, size = first
    while vague and (later := probe(functools.partial(call.learn, vague), call.bundle, positions)):
        outputs |= {name: later.outputs[name] for name in vague - later.vague}
        vague, size = vague & later.vague, max(size, later.size)
    return outputs, size


def with_fields(bundle: Bundle, added: Mapping[Name, Column], like: Name | None = None) -> Bundle:
    """The bundle with fields added or replaced. A bare field that gets company joins a dict.

    `like` names the field whose frames the new ones have, if any.
    """
    grows = any(name not in bundle.visible for name in added)
    # Fields that a new pulseId does not fit keep the one that it replaces.
    framed = [name for name in bundle.columns if bundle.sibling(name, PULSE_ID) in added]
    identities = {**bundle.identities, **identities_for(bundle, {name: name for name in framed})}
    identities = {name: each for name, each in identities.items() if name not in added}
    if like is not None:
        identities |= identities_for(bundle, dict.fromkeys(added, like))
        if is_event(bundle, like):  # Even what is made of a frame's value is the event's own.
            own = dataclasses.replace(bundle.identities[like], labelled_by="event")
            identities |= dict.fromkeys(added, own)
    result = dataclasses.replace(
        bundle,
        columns={**bundle.columns, **added},
        form="dict" if bundle.form == "bare" and grows else bundle.form,
        hidden=bundle.hidden - set(added),
        identities=identities,
    )
    return with_own_pulse_ids(result, added)
