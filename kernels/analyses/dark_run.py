"""One dark run: the passes over it, and the arrays that they give."""

from __future__ import annotations

import dataclasses

import numpy as np

import trainmap as tm

from ..constants.layout import (
    PARALLEL_GAIN,
    STAGES,
    Layout,
    as_layout,
    codes_of,
    layout_of_detector,
    planes,
    values_of,
    without_planes,
)
from ..pixels import Array, Name, Stored, plain

Pass = tuple[dict[str, tm.Reducer], tm.Functor]


class _Decode(tm.Step):
    """Takes raw words apart into their values and, if they have any, their gain codes."""

    acts_on = "pixel"

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def __call__(self, data: Array) -> dict[str, Array]:
        found = {"dark_value": values_of(self.layout, data)}
        if self.layout.gain == "bits":
            found["dark_code"] = codes_of(self.layout, data)
        return found


class _Cells(tm.Step):
    """Reads the cell IDs when it is added."""

    found: Array | None = None

    def bind(self, field: tm.Field, stored: Stored) -> tm.Step:
        self.found = stored("cellId")
        return self

    def __call__(self, data: Array) -> Array:
        return data

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        return plain(field)


@dataclasses.dataclass(frozen=True)
class DarkRun:
    """The raw frames of one gain stage, or of all three for an LPD in parallel gain.

    Attributes
    ----------
    name, cell, code, stage
        The fields with the frames, their cells, their pixels' gain codes and their own gain stage.
    planes
        The length of the axis of planes before the image, or 0 without one.
    pixels
        The description of one plane.
    """

    source: tm.Functor
    name: Name
    cell: Name | None
    code: Name | None
    stage: Name | None
    layout: Layout
    planes: int
    pixels: tm.Field

    @classmethod
    def of(cls, source: tm.Functor, name: Name | None, stated: Layout | str | None) -> DarkRun:
        name = source.resolve(name)
        field = source.fields[name]
        cell, code = source.sibling(name, "cellId"), source.sibling(name, "gain")
        if stated is None:
            layout = _recognised(field, has_cells=cell is not None, has_codes=code is not None)
        else:
            layout = as_layout(stated)
        if layout.gain != "field":
            code = None
        elif code is None:
            raise tm.DataError(f"There is no field gain beside {name!r}. Pass JUNGFRAU(run).")
        stage = None
        if field.detector == PARALLEL_GAIN:
            stage = source.sibling(name, "gainStage")
            if stage is None:
                raise tm.DataError(
                    f"There is no field gainStage beside {name!r}, so the three stages of parallel "
                    "gain cannot be told apart. Keep it when you select fields."
                )
        count = planes(layout, field)
        pixels = without_planes(field) if count else field
        return cls(source, name, cell, code, stage, layout, count, pixels)

    def cells(self) -> Array | None:
        """The cell IDs that occur, if they can be read ahead of the frames."""
        step = _Cells()
        self.source.apply_frames(step, field=self.name)
        return None if step.found is None else np.unique(step.found)

    def passes(self, stages: int) -> list[Pass]:
        """AGIPD's planes are read in turn, so the median need not keep the gain plane."""
        source, name, code = self._plane(0), self.name, self.code
        if self.layout.decodes:
            source = source.apply_frames(_Decode(self.layout), field=name)
            name = "dark_value"
            # In parallel gain, a frame's place tells its stage whatever its words say.
            if self.layout.gain == "bits" and self.stage is None:
                code = "dark_code"
        by: Name | list[Name] | None = self.cell
        if self.stage is not None:
            by = [self.stage] if self.cell is None else [self.stage, self.cell]
        reducers = {"offset": tm.Median(name, by), "noise": tm.MeanStd(name, by)}
        if code is not None:
            reducers["code"] = tm.MeanStd(code, by)
        passes: list[Pass] = [(reducers, source)]
        if self.layout.gain == "plane" and stages == STAGES:
            passes.append(({"level": tm.MeanStd(self.name, by)}, self._plane(1)))
        return passes

    def _plane(self, plane: int) -> tm.Functor:
        if not self.planes:
            return self.source
        return self.source.roi(np.s_[..., plane, :, :], field=self.name)

    def arrays(self, result: tm.Result) -> dict[str, Array]:
        """What a pass found, as (stage, cell, *frame), and the ``cells``."""

        def array(name: str, output: str) -> Array:
            values = result[name][output]
            if self.stage is None:
                return np.asarray(values, np.float32).reshape(1, -1, *self.pixels.shape)
            every_stage = values.reindex({values.dims[0]: range(STAGES)})
            return np.asarray(every_stage, np.float32).reshape(STAGES, -1, *self.pixels.shape)

        if "level" in result:
            return {"level": array("level", "mean"), "level_noise": array("level", "std")}
        found = {"offset": array("offset", "median"), "noise": array("noise", "std")}
        found["few"] = ~(array("noise", "count") >= 2)  # It is NaN for a stage without frames.
        if "code" in result:
            found["code"] = array("code", "mean")
        if self.cell is not None:
            count = result["noise"]["count"]
            cell_dim = count.dims[0 if self.stage is None else 1]
            found["cells"] = count[cell_dim].values.astype(np.int64)
        return found


def _recognised(field: tm.Field, *, has_cells: bool, has_codes: bool) -> Layout:
    """The layout of the detector that a field names, or else the one that it looks like."""
    known = layout_of_detector(field)
    if known is not None and (known.gain != "field" or has_codes):
        return known
    if field.dtype != np.uint16 or not has_cells:
        return as_layout("plain")
    module = field.shape if field.modules is None else field.shape[1:]
    if len(module) == 3 and module[0] == 2:
        return as_layout("agipd")
    if len(module) == 3 and module[0] == 1 and field.raw != "agipd":
        raise ValueError("This looks like raw LPD or DSSC data. State its layout=.")
    return as_layout("jungfrau" if has_codes else "plain")
