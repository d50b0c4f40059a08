"""Multi-module detectors: one row a frame, whatever their layout in the files."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...columns.bundle import Bundle
from ...columns.column import Column
from ...columns.field import Field, Name, whole
from ...columns.stored import Stored
from ...errors import DataError
from ...runtime.arrays import Array, expand
from ...steps.frames import keep_rows, pulses
from .cells import Cells
from .frame_labels import FromAnyModule, GainStage
from .models import frames_key, model_of_component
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
    """

    name: str
    main: str
    stages: int
    model: str | None

    @classmethod
    def of(cls, component: Any) -> Detector:
        """The layout of one of EXtra-data's components."""
        model = model_of_component(component)
        main = getattr(component, "_main_data_key", frames_key(model))
        stages = 3 if getattr(component, "parallel_gain", False) else 1
        return cls(component.detector_name, main, stages, "lpd-parallel" if stages > 1 else model)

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
        self, ids: Array, stored: Mapping[int, Mapping[str, Key]], key: str, keyed: Any
    ) -> Bundle:
        """The fields of the detector, or with EXtra-data's `keyed` object those of one key."""
        numbers, extras = tuple(stored), self.extras(key)
        filled = {n: keys for n, keys in stored.items() if keys[key].column.counts.any()}
        filled = filled or {numbers[0]: stored[numbers[0]]}
        example = next(iter(filled.values()))
        counts = self._agreed(ids, {n: keys[key].column for n, keys in stored.items()})
        cells = None
        if self.folded and extras:
            cells = example[extras["data"]].header.shape[1:2]
            if example[key].header.shape[1:2] != cells:  # One value for the whole train.
                cells, extras = None, {}
            else:
                counts = counts * cells[0]

        def parts(key: str) -> list[Stored]:
            self._check_alike(key, filled)
            columns = {n: self._frames(keys[key], key, cells) for n, keys in filled.items()}
            nothing = next(iter(columns.values())).take(np.full(len(ids), -1))
            return [columns.get(number, nothing) for number in numbers]

        def side_by_side(key: str, blank: int | None) -> Modules:
            return self._side_by_side(key, parts(key), numbers, counts, blank)

        data = side_by_side(key, ABSENT_BITS if key == extras.get("mask") else None)
        columns: dict[Name, Column] = {"data": data}
        for name, extra in extras.items():
            if name != "data" and any(extra in keys for keys in filled.values()):
                if name.endswith("Id"):
                    columns[name] = FromAnyModule(parts(extra), self.stages)
                else:
                    columns[name] = side_by_side(extra, ABSENT_BITS if name == "mask" else None)
        if extras and "mask" not in columns:
            absent = np.stack([part.counts != counts for part in data.inputs], axis=1)
            columns["mask"] = Absence(
                dataclasses.replace(data.field, detector=None), counts, absent
            )
        if extras and self.stages > 1:
            columns["gainStage"] = GainStage(counts, self.stages)
        if keyed is None:
            return Bundle(ids, columns, hidden=frozenset(columns) & {"gainStage"})
        if "Masked" in type(keyed).__name__:
            mask_key, bits, value = _settings(keyed, "_mask_key", "_mask_bits", "_masked_value")
            columns["data"] = self._masked(data, side_by_side(mask_key, 0), bits, value)
        bundle = Bundle(ids, columns, "bare", frozenset(columns) - {"data"})
        if hasattr(keyed, "select_pulses"):
            return self._pulses(bundle, counts, *_settings(keyed, "_pulse_sel"))
        return bundle

    def _side_by_side(
        self,
        key: str,
        parts: Sequence[Stored],
        numbers: tuple[int, ...],
        counts: Array,
        blank: int | None,
    ) -> Modules:
        one = parts[0].field
        field = Field(
            shape=(len(parts), *one.shape),
            dtype=one.dtype,
            framed=any(part.field.framed for part in parts),
            modules=numbers,
            units=one.units,
            dims=("module", *_AXES.get(len(one.shape), one.axes)),
            detector=self.model if key == self.main else None,
        )
        return Modules(field, counts, parts, blank)

    def _agreed(self, ids: Array, columns: Mapping[int, Stored]) -> Array:
        """The rows in each train, which all modules that have the train must agree on."""
        each = np.stack([column.counts for column in columns.values()])
        counts: Array = each.max(axis=0)
        wrong = (each != counts) & (each > 0)
        if wrong.any():
            train = wrong.any(axis=0).argmax()
            places = sorted([each[:, train].argmax(), wrong[:, train].argmax()])
            one, other = (f"{each[at, train]} in module {list(columns)[at]}" for at in places)
            raise DataError(
                f"The modules of {self.name} disagree on the frames of train {ids[train]}: "
                f"{one} and {other}. Leave out that train, or one of the modules with modules=."
            )
        return counts

    def _check_alike(self, key: str, modules: Mapping[int, Mapping[str, Key]]) -> None:
        kinds: dict[str, int] = {}
        for number, keys in modules.items():
            kind = "no such key"
            if key in keys:
                header = keys[key].header
                kind = f"rows of shape {header.shape[1:]} and type {header.dtype}"
            kinds.setdefault(kind, number)
        if len(kinds) > 1:
            found = " and ".join(f"module {number} has {kind}" for kind, number in kinds.items())
            raise DataError(
                f"The modules of {self.name} differ in {key}: {found}. Open them separately, "
                "with modules=."
            )

    def _frames(self, stored: Key, key: str, cells: tuple[int, ...] | None) -> Stored:
        column, header = stored
        if cells is None:
            return frame_labels(column) if key.startswith("image.") else column
        if header.shape[1:2] != cells:
            raise DataError(f"{key} of {self.name} does not have its {cells[0]} frames a train.")
        field = dataclasses.replace(column.field, shape=header.shape[2:], framed=True)
        first, counts = column.first * cells[0], column.counts * cells[0]
        return Stored(Cells(column.store, cells[0], header.packed), field, first, counts)

    def _masked(self, data: Column, mask: Column, bits: Any, value: Any) -> Column:
        if data.field.shape != mask.field.shape:
            raise DataError(f"The mask of {self.name} does not have the shape of this key.")
        if data.field.dtype.kind not in "fc":
            limits = np.iinfo(data.field.dtype)
            if not (limits.min <= value <= limits.max and value == int(value)):
                raise ValueError(
                    f"The {data.field.dtype} data of {self.name} cannot hold {value} in masked "
                    "pixels. Pass masked_value= to masked_data(), or use the mask field."
                )
        return MaskedOut(data, mask, bits, value)

    def _pulses(self, bundle: Bundle, counts: Array, choice: Any) -> Bundle:
        """Follow EXtra-data's ``select_pulses``."""
        which = choice.value
        if type(choice).__name__ == "by_id":
            return pulses(bundle, which, "data")
        if isinstance(which, slice) and which == _ALL_PULSES:
            return bundle
        index, row = expand(counts)
        places = np.arange(counts.max(initial=0))[which] if isinstance(which, slice) else which
        return keep_rows(bundle, counts, np.isin(row % (counts[index] // self.stages), places))


def _settings(keyed: Any, *names: str) -> list[Any]:
    """Pulse selections and masking, which EXtra-data keeps in private attributes only."""
    if not all(hasattr(keyed, name) for name in names):
        raise TypeError(
            "This version of EXtra-data does not show which pulses or pixels of a key are chosen. "
            "Pass the detector itself, and use .frames(), .pulses() and the mask field."
        )
    return [getattr(keyed, name) for name in names]
