"""Multi-module detectors: one row a frame, whatever their layout in the files."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...columns.bundle import Bundle
from ...columns.column import Column, Selection
from ...columns.field import ALL_BITS, Field, Name, whole
from ...columns.masks import AnyMask, WholeParts
from ...columns.stored import Stored, array_column
from ...errors import DataError
from ...runtime.arrays import Array, expand
from ...runtime.workspace import Workspace
from ...steps.frames import keep_rows, pulses
from .cells import Cells
from .extra_types import Component, ComponentKey
from .file_index import MOST_FRAMES_IN_TRAIN
from .frame_labels import EMPTY_SLOT, AgreedLabels, GainStage, LabelKey
from .models import frames_key, model_of_component, raw_model, usual_units
from .modules import ABSENT_BITS, Absence, MaskedOut, Modules
from .run_index import Key

IMAGE_EXTRAS = {name: f"image.{name}" for name in ("cellId", "pulseId", "mask", "gain")}
_JUNGFRAU_EXTRAS = {"cellId": "data.memoryCell", "mask": "data.mask", "gain": "data.gain"}
_AXES = {2: ("slow_scan", "fast_scan"), 3: ("data_gain", "slow_scan", "fast_scan")}

_ALL_PULSES = slice(0, 2700, 1)


def frame_labels(column: Stored) -> Stored:
    """The column without the leading axis of length 1 that raw data gives its frames."""
    shape = column.field.shape
    return column.narrow((0, *whole(shape[1:]))) if shape[:1] == (1,) else column


@dataclasses.dataclass(frozen=True)
class Detector:
    """How a detector files its frames.

    Attributes
    ----------
    main
        The key of the frames.
    stages
        How often a train repeats its frames: 3 for LPD in parallel-gain mode.
    model
        Its type, as in `Field.detector`.
    sources
        As in `Field.module_sources`.
    """

    name: str
    main: str
    stages: int
    model: str | None
    sources: Mapping[int, str]

    @classmethod
    def of(cls, component: Component) -> Detector:
        """The layout of one of EXtra-data's components."""
        model = model_of_component(component)
        main = getattr(component, "_main_data_key", frames_key(model))
        sources = {int(number): name for number, name in component.modno_to_source.items()}
        if getattr(component, "parallel_gain", False):
            return cls(component.detector_name, main, 3, "lpd-parallel", sources)
        return cls(component.detector_name, main, 1, model, sources)

    @property
    def folded(self) -> bool:
        """Whether a stored row is a train with an axis of cells, as JUNGFRAU's is."""
        return not self.main.startswith("image.")

    def extras(self, key: str) -> dict[str, str]:
        """The keys that belong with this one, by the names of their fields."""
        if key.partition(".")[0] != self.main.partition(".")[0]:
            return {}
        return {"data": self.main} | (_JUNGFRAU_EXTRAS if self.folded else IMAGE_EXTRAS)

    def bundle(
        self,
        ids: Array,
        stored: Mapping[int, Mapping[str, Key]],
        key: str,
        keyed: ComponentKey | None,
    ) -> Bundle:
        """The fields of the detector, or with EXtra-data's `keyed` object those of one key."""
        modules = _ModuleKeys.of(self, ids, stored, key)
        extras = self.extras(key)
        if self.folded and modules.cells is None:
            extras = {}  # The key has one value for the whole train, so it has no frames.

        data = modules.side_by_side(key, ABSENT_BITS if key == extras.get("mask") else None)
        columns: dict[Name, Column] = {"data": data}
        filled = modules.filled_slots() if extras and self.folded else None
        for name, extra in extras.items():
            if name == "data" or not modules.have(extra):
                continue
            if name in ("cellId", "pulseId"):
                about = LabelKey(
                    self.name, extra, tuple(stored), name == "cellId", filled is not None
                )
                columns[name] = AgreedLabels(modules.parts(extra), self.stages, ids, about)
            else:
                columns[name] = modules.side_by_side(extra, ABSENT_BITS if name == "mask" else None)
        if extras and "mask" not in columns:
            absent = np.stack([part.counts != modules.counts for part in data.inputs], axis=1)
            like_data = dataclasses.replace(data.field, detector=None, raw=None)
            columns["mask"] = Absence(like_data, modules.counts, absent)
        if filled is not None:
            columns["mask"] = AnyMask([columns["mask"], WholeParts(filled, data.field)])
        if extras and self.stages > 1:
            columns["gainStage"] = GainStage(modules.counts, self.stages)
        if keyed is None:
            return Bundle(ids, columns, hidden=frozenset(columns) & {"gainStage"})

        if "Masked" in type(keyed).__name__:
            choice = _MaskChoice.of(keyed)
            columns["data"] = self._masked(data, modules.side_by_side(choice.key, 0), choice)
        bundle = Bundle(ids, columns, "bare", frozenset(columns) - {"data"})
        if hasattr(keyed, "select_pulses"):
            return self._select_pulses(bundle, modules.counts, keyed)
        return bundle

    def _masked(self, data: Modules, mask: Column, choice: _MaskChoice) -> Column:
        """Follow EXtra-data's ``masked_data``."""
        if data.field.shape != mask.field.shape:
            raise DataError(f"The mask of {self.name} does not have the shape of this key.")
        value = choice.value
        if data.field.dtype.kind not in "fc":
            limits = np.iinfo(data.field.dtype)
            if not (limits.min <= value <= limits.max and value == int(value)):
                raise ValueError(
                    f"The {data.field.dtype} data of {self.name} cannot hold {value} in masked "
                    "pixels. Pass masked_value= to masked_data(), or use the mask field."
                )
        # Steps and reducers leave out the same pixels. For NaN they need no mask.
        bits = ALL_BITS if choice.bits is None else int(choice.bits) & ALL_BITS
        field = dataclasses.replace(data.field, mask_bits=bits)
        if value != value:
            field = dataclasses.replace(field, mask_bits=0, has_gaps=True)
        data = Modules(field, data.counts, data.inputs, data.blank)
        return MaskedOut(data, mask, choice.bits, value)

    def _select_pulses(self, bundle: Bundle, counts: Array, keyed: ComponentKey) -> Bundle:
        """Follow EXtra-data's ``select_pulses``, which goes by ID or by place."""
        choice = _private(keyed, "_pulse_sel")
        which = choice.value
        if type(choice).__name__ == "by_id":
            return pulses(bundle, which, "data")
        if isinstance(which, slice):
            if which == _ALL_PULSES:
                return bundle
            which = np.arange(counts.max(initial=0))[which]
        index, row = expand(counts)
        place_in_stage = row % (counts[index] // self.stages)
        return keep_rows(bundle, counts, np.isin(place_in_stage, which))


@dataclasses.dataclass(frozen=True)
class _ModuleKeys:
    """The keys of the chosen modules over the same trains.

    Attributes
    ----------
    filled
        The keys of the modules that have any rows. Only these can be asked for their shapes.
    counts
        The frames in each train.
    cells
        The length of the axis of cells that is unfolded into frames, if there is one.
    """

    detector: Detector
    numbers: tuple[int, ...]
    filled: Mapping[int, Mapping[str, Key]]
    counts: Array
    cells: int | None

    @classmethod
    def of(
        cls, detector: Detector, ids: Array, stored: Mapping[int, Mapping[str, Key]], key: str
    ) -> _ModuleKeys:
        numbers = tuple(stored)
        columns = {number: keys[key].column for number, keys in stored.items()}
        with_rows = [number for number in numbers if columns[number].counts.any()]
        filled = {number: stored[number] for number in with_rows or numbers[:1]}
        counts = _agreed_counts(detector.name, ids, columns)
        cells = None
        if detector.folded and detector.extras(key):
            example = next(iter(filled.values()))
            cell_axis = example[detector.main].header.shape[1:2]
            if cell_axis and example[key].header.shape[1:2] == cell_axis:
                (cells,) = cell_axis
                if cells > MOST_FRAMES_IN_TRAIN:
                    files = ", ".join(example[key].column.files()[:1])
                    raise DataError(
                        f"{key} in {files} claims {cells:,} frames in a train, and the limit is "
                        f"{MOST_FRAMES_IN_TRAIN:,}. Copy the file again."
                    )
                counts = counts * cells
        return cls(detector, numbers, filled, counts, cells)

    def have(self, key: str) -> bool:
        return any(key in keys for keys in self.filled.values())

    def parts(self, key: str) -> list[Stored]:
        """A column of the key for each module, with a row for each frame."""
        self._check_alike(key)
        columns = {number: self._frames(keys[key], key) for number, keys in self.filled.items()}
        nothing = next(iter(columns.values())).take(np.full(len(self.counts), -1))
        return [columns.get(number, nothing) for number in self.numbers]

    def side_by_side(self, key: str, blank: int | None) -> Modules:
        """The key of all modules as one column. `blank` fills an absent module."""
        parts = self.parts(key)
        one = parts[0].field
        model = self.detector.model if key == self.detector.main else None
        field = Field(
            shape=(len(parts), *one.shape),
            dtype=one.dtype,
            framed=any(part.field.framed for part in parts),
            modules=self.numbers,
            units=one.units,
            dims=("module", *_AXES.get(len(one.shape), one.axes)),
            detector=model,
            raw=raw_model(model, one.dtype),
            usual_units=usual_units(model, one.dtype),
            module_sources=self.detector.sources,
        )
        return Modules(field, self.counts, parts, blank)

    def filled_slots(self) -> Column | None:
        """For each of JUNGFRAU's slots and modules, whether it holds a frame. None if all do."""
        key = _JUNGFRAU_EXTRAS["cellId"]
        if not self.have(key):
            return None
        index = expand(self.counts)[0]
        filled = np.ones((len(index), len(self.numbers)), bool)
        for place, part in enumerate(self.parts(key)):
            try:
                with Workspace():  # A source whose slots are all filled does not depend on this.
                    cells = part.read(Selection(np.arange(len(self.counts)))).array
            except DataError:  # Left to the train that it belongs to, which the caller may skip.
                continue
            filled[part.counts[index] > 0, place] = cells.reshape(-1) != EMPTY_SLOT
        return None if filled.all() else array_column(filled, self.counts)

    def _check_alike(self, key: str) -> None:
        kinds: dict[str, int] = {}
        for number, keys in self.filled.items():
            kind = "no such key"
            if key in keys:
                header = keys[key].header
                kind = f"rows of shape {header.shape[1:]} and type {header.dtype}"
            kinds.setdefault(kind, number)
        if len(kinds) > 1:
            found = " and ".join(f"module {number} has {kind}" for kind, number in kinds.items())
            raise DataError(
                f"The modules of {self.detector.name} differ in {key}: {found}. Open them "
                "separately, with modules=."
            )

    def _frames(self, stored: Key, key: str) -> Stored:
        column, header = stored
        cells = self.cells
        if cells is None:
            return frame_labels(column) if key.startswith("image.") else column
        if header.shape[1:2] != (cells,):
            raise DataError(
                f"{key} of {self.detector.name} does not have its {cells} frames a train."
            )
        field = dataclasses.replace(column.field, shape=header.shape[2:], framed=True)
        store = Cells(column.store, cells, header.packed)
        return Stored(store, field, column.first * cells, column.counts * cells)


def _agreed_counts(name: str, ids: Array, columns: Mapping[int, Stored]) -> Array:
    """The rows in each train, which all modules that have the train must agree on."""
    each = np.stack([column.counts for column in columns.values()])
    counts: Array = each.max(axis=0)
    wrong = (each != counts) & (each > 0)
    if wrong.any():
        train = wrong.any(axis=0).argmax()
        places = sorted([each[:, train].argmax(), wrong[:, train].argmax()])
        one, other = (f"{each[at, train]} in module {list(columns)[at]}" for at in places)
        raise DataError(
            f"The modules of {name} disagree on the frames of train {ids[train]}: "
            f"{one} and {other}. Leave out that train, or one of the modules with modules=."
        )
    return counts


class _MaskChoice(NamedTuple):
    """The arguments of EXtra-data's ``masked_data``."""

    key: str
    bits: int | None
    value: float

    @classmethod
    def of(cls, keyed: ComponentKey) -> _MaskChoice:
        names = ("_mask_key", "_mask_bits", "_masked_value")
        return cls(*(_private(keyed, name) for name in names))


def _private(keyed: ComponentKey, name: str) -> Any:
    """Pulse selections and masking, which EXtra-data keeps in private attributes only."""
    if not hasattr(keyed, name):
        raise TypeError(
            "This version of EXtra-data does not show which pulses or pixels of a key are chosen. "
            "Pass the detector itself, and use .frames(), .pulses() and the mask field."
        )
    return getattr(keyed, name)
