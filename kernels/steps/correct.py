"""From raw words to photons."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

import trainmap as tm

from ...functors.columns.bundle import Bundle
from ...functors.columns.program import Buffer, Program
from ...functors.runtime.arrays import is_loop_ready
from ...functors.runtime.public import suggests_options
from ..constants.constants import BadPixel, Constants
from ..constants.layout import (
    PARALLEL_GAIN,
    STAGES,
    Layout,
    planes,
    without_planes,
)
from ..pixels import Array, Name, Region, Stored, cleaned_field, flat
from . import fitting, parallel_gain, too_bright
from .gain_loops import UNKNOWN_CELL, GainRules, correct_module
from .gain_pages import Page, Pages
from .gain_rules import check_thresholds, fields_needed, gain_rules, layout_for
from .gain_tables import FittedConstants, module_views
from .masking import blank
from .pixel_step import PixelStep, RegionSetup

# The name under which the report counts them.
WITHOUT_CONSTANTS = "pixels without constants"
_LPD_BITS = 12
# The words, what tells their stages, the module, and each frame's cell and stage.
_Frames = tuple[Array, Array, int, Array, Array]


@dataclasses.dataclass(frozen=True)
class _Correction:
    """How the frames of one field are corrected.

    Attributes
    ----------
    stage_from
        Where a pixel's stage is: as in `Layout.gain`, or ``"frame"`` for its frame's ``gainStage``.
    planes
        The length of the axis of planes before the image, or 0 without one.
    large
        Flags for JUNGFRAU's larger pixels, if they count as bad.
    overflows
        Whether light can drive a pixel into a stage without constants.
    """

    layout: Layout
    stage_from: str
    planes: int
    constants: FittedConstants
    rules: GainRules
    large: Array | None
    overflows: bool


@dataclasses.dataclass(frozen=True)
class _RegionTables:
    """What the loops need for a region.

    Attributes
    ----------
    shape
        That of the corrected region.
    module_size
        The region's pixels in each of its modules.
    first_stage
        The stage of a pixel that tells no other.
    large
        The flat places of the pixels that are bad for their size.
    """

    shape: tuple[int, ...]
    module_size: int
    planes: int
    modules: list[Pages]
    rules: GainRules
    first_stage: int
    large: Array | None


@suggests_options()
class Correct(PixelStep[_Correction, _RegionTables]):
    """Replaces raw frames by float32 ``(value - offset) / gain`` for each pixel's stage and cell.

    Bad pixels become NaN. So do pixels in a stage without constants, which `LitPixels` still finds
    lit and the report counts as ``counted["pixels without constants"]``. An LPD in parallel gain
    gives one frame for each pulse. Constants that do not fit the data's shape, modules or cells
    are refused when the step is added. A train without cell IDs follows ``on_error``.

    Parameters
    ----------
    constants
        `Constants`, which may hold more modules and cells than the data, and whole modules where
        the data has a region of interest. If they state no layout, the detector's own applies.
    stage
        The stage that the detector was held in. What a pixel says of its stage is then ignored.
    field
        The field with the raw frames.
    mask
        A fixed array, for a frame or one module, that is nonzero at further bad pixels.
    mask_bits
        The bits that make a pixel bad, in the constants' mask and in a ``mask`` field beside the
        frames: by default all, and 0 for none.

    Examples
    --------
    >>> constants = kernels.Constants([[[100, 200, 300]]], gain=10, mask=[[[0, 0, 1]]])
    >>> raw = tm.trains(np.array([[110, 250, 300]], np.uint16))
    >>> next(iter(raw.apply_frames(kernels.Correct(constants))))[2]
    array([ 1.,  5., nan], dtype=float32)
    """

    acts_on = "pixel"
    _has_constants = _changes_values = True
    _merges_stages = False
    _bits_of_source: int | None = None

    def __init__(
        self,
        constants: Constants,
        *,
        stage: int | None = None,
        field: Name | None = None,
        mask: ArrayLike | None = None,
        mask_bits: int | None = None,
    ) -> None:
        super().__init__(field=field, mask=mask, mask_bits=mask_bits)
        if not isinstance(constants, Constants):
            raise TypeError("Correct takes kernels.Constants(...) or Constants.load(path).")
        stages = len(constants.offset)
        if stage is not None and stage not in range(stages):
            raise ValueError(f"The constants have the stages {[*range(stages)]}, not {stage}.")
        self.stage = stage
        self.layout = constants.layout
        self.stage_from = self.layout.gain if stage is None else "none"
        check_thresholds(constants, self.stage_from)
        if stage is None and stages > 1 and constants.gain is None:
            raise ValueError(
                "The stages have different gains, which darks cannot measure. Add them with "
                "constants.replace(gain=...), or pass stage=0 if no pixel leaves the first."
            )
        self.constants: Constants | None = constants
        self.has_own_bits = constants.mask is not None
        self.cells = constants.cells
        self.units = "ADU" if constants.gain is None else constants.units
        self.sweep = None if self.cells is None else "cellId"
        self.needs = fields_needed(self.cells, self.stage_from)

    @property
    def revision(self) -> int:
        """JUNGFRAU's larger pixels once counted as others do, and parallel gain three times."""
        if self._binding is None:
            return 0
        correction = self.binding.prepared
        if correction.large is None:
            return int(self._merges_stages)
        flagged = np.bitwise_and.reduce(correction.constants.mask, axis=(0, 1))
        is_flagged = (flagged & np.uint32(self.bad_bits)) != 0
        return int((correction.large & ~is_flagged).any())

    @property
    def bad_bits(self) -> int:
        """Bits that were chosen for the source hold for the constants' mask too."""
        if self.mask_bits is None and self._bits_of_source:
            return self._bits_of_source
        return super().bad_bits

    def _rearranged(self, bundle: Bundle, name: Name) -> tuple[Self, Bundle]:
        if self.stage is not None or bundle.columns[name].field.detector != PARALLEL_GAIN:
            return self, bundle
        pulses = parallel_gain.by_pulse(bundle, name)
        if pulses is None:
            return self, bundle
        step = copy.copy(self)
        step._merges_stages = True
        step.needs = (*self.needs, *parallel_gain.LATER_STAGES)
        return step, pulses

    def bind(self, field: tm.Field, stored: Stored) -> Self:
        bound = super().bind(field, stored)
        correction = bound.binding.prepared
        bound.constants = None  # The correction has views of all that workers need.
        bound.layout = correction.layout
        bound.stage_from = correction.stage_from
        needed = fields_needed(self.cells, bound.stage_from)
        more = [key for key in needed if key not in bound.needs]
        bound.needs = (*bound.needs, *more)
        return bound

    def prepare(self, field: tm.Field, stored: Stored) -> _Correction:
        constants = self.constants
        if constants is None:
            raise TypeError("This step belongs to another source. Make a new Correct.")
        self._bits_of_source = field.mask_bits
        layout = layout_for(constants, field, self.stage)
        stage_from = layout.gain if self.stage is None else "none"
        if field.detector == PARALLEL_GAIN:
            stage_from = "frame"
        check_thresholds(constants, stage_from)
        if stage_from == "none" and self.stage is None and len(constants.offset) > 1:
            raise ValueError(
                f"The constants have {len(constants.offset)} stages. Give them a layout=."
            )

        plane_count = planes(layout, field, is_held=self.stage is not None)
        if plane_count == 1 and constants.offset.shape[2:] == field.shape:
            plane_count = 0  # The constants have that axis too.
        pixels = without_planes(field) if plane_count else field
        views = fitting.fitted(constants, pixels, with_thresholds=stage_from == "plane")
        if self.cells is not None and (cell_ids := stored("cellId")) is not None:
            fitting.refuse_other_cells(fitting.one_for_each_frame(cell_ids, "cellId"), self.cells)
        rules = gain_rules(layout, stage_from, field.dtype, constants, self.stage, self.bad_bits)
        large = None
        is_jungfrau = "jungfrau" in (field.raw, field.detector) or layout.is_jungfraus
        if is_jungfrau and self.bad_bits & BadPixel.NON_STANDARD_SIZE:
            large = fitting.large_jungfrau_pixels(pixels)
        switches = self._merges_stages or stage_from not in ("none", "frame")
        overflows = switches and not rules.has_constants[1 : len(layout.codes)].all()
        return _Correction(layout, stage_from, plane_count, views, rules, large, overflows)

    def pixels_of(self, field: tm.Field, prepared: _Correction) -> tm.Field:
        return without_planes(field) if prepared.planes else field

    def tables_for(self, region: Region, stored: Stored) -> _RegionTables:
        correction, pixels = self.binding.prepared, self.pixels
        ranges = [range(length)[part] for length, part in zip(pixels.shape, region, strict=True)]
        # The planes of each module lie side by side, so the loops take a module at a time.
        leading = max(len(ranges) - 2, 0 if pixels.modules is None else 1)
        views = [
            module_views(correction.constants, module, region[leading:])
            for module in itertools.product(*ranges[:leading])
        ]

        large = None
        if correction.large is not None:
            large = np.flatnonzero(np.broadcast_to(correction.large, pixels.shape)[region])
        shape = tuple(map(len, ranges))
        return _RegionTables(
            shape,
            module_size=math.prod(shape[leading:]),
            planes=max(correction.planes, 1),
            modules=[Pages(each, self.cells) for each in views],
            rules=correction.rules,
            first_stage=self.stage or 0,
            large=large,
        )

    def __call__(
        self,
        data: Array,
        cellId: Array | None = None,
        gain: Array | None = None,
        mask: Array | None = None,
        gainStage: Array | None = None,
        secondStage: Array | None = None,
        thirdStage: Array | None = None,
    ) -> Array:
        part, frames = self._part, len(data)
        out = tm.scratch((frames, *part.tables.shape), np.float32)
        cells, stages = _frame_labels(frames, cellId, gainStage, part.tables.first_stage)
        if not self._correct(part, data, gain, mask, cells, stages, out):
            self._refuse_cells(cellId)
        if secondStage is not None and thirdStage is not None:
            words, saturated = data, np.ones(out.shape, bool)
            for stage, later in enumerate((secondStage, thirdStage), 1):
                bits = self.layout.value_bits or _LPD_BITS
                saturated &= parallel_gain.is_saturated(words, bits).reshape(out.shape)
                if not saturated.any():
                    break
                words, coarser = later, tm.scratch(out.shape, np.float32)
                self._correct(part, words, gain, mask, cells, stages + stage, coarser)
                if not part.tables.rules.has_constants[stage]:
                    self.tally(WITHOUT_CONSTANTS, int(saturated.sum()))
                    too_bright.mark(coarser, ~np.isnan(out))
                np.copyto(out, coarser, where=saturated)
        return out

    def _emit(self, program: Program, data: Buffer, **beside: Buffer | None) -> Buffer:
        """The frames are corrected straight into their destination, if they have one."""
        if self._merges_stages:
            return super()._emit(program, data, **beside)
        part, result = self._part, program.buffer(private=True)
        shape, first_stage = part.tables.shape, part.tables.first_stage
        absent = Buffer()  # Its rows are None.
        cells, stages, gain, mask = (
            beside.get(key) or absent for key in ("cellId", "gainStage", "gain", "mask")
        )

        def correct(block: slice) -> None:
            result.rows = out = result.memory(block, shape, np.float32)
            labels = _frame_labels(len(out), cells.rows, stages.rows, first_stage)
            if not self._correct(part, data.rows, gain.rows, mask.rows, *labels, out):
                self._refuse_cells(cells.rows)

        tables = part.tables
        is_plain = gain is absent and stages is absent and tables.large is None
        is_plain &= part.masking.has_no_flags(beside.get("mask"))
        is_plain &= all(each.single for each in tables.modules)
        if not is_plain or cells.all_rows is None:
            program.add(correct)
            return result

        # Without a mask, all but the frames can be bound to the loop now.
        cell_ids, stage_of = _frame_labels(len(cells.all_rows), cells.all_rows, None, first_stage)
        pages, dtype = [each.single[0][1] for each in tables.modules], part.masking.dtype
        raw_shape = (-1, 1, tables.planes, tables.module_size)
        out_shape = (-1, len(pages), 1, tables.module_size)
        # Where whole frames are wanted, each module's words are still corrected as they are read.
        field = self.binding.field
        has_modules = field.modules is not None and len(pages) == shape[0] and field.dtype == dtype
        read_module = data.read_part if has_modules and len(pages) > 1 else None
        data.is_taken_in_parts = read_module is not None

        def correct_bound(block: slice) -> None:
            rows = data.rows
            if rows is not None and not (len(pages) == 1 and is_loop_ready(rows, dtype)):
                correct(block)
                return
            result.rows = result.memory(block, shape, np.float32)
            out, by_frame = result.rows.reshape(out_shape), (cell_ids[block], stage_of[block])
            for module, page in enumerate(pages):
                raw = rows if read_module is None else read_module(block, module)
                raw = raw.reshape(raw_shape)
                given = raw, raw, module, *by_frame
                lacking = correct_module(*given, page.cells, page.tables, tables.rules, out)
                if lacking == UNKNOWN_CELL:
                    self._refuse_cells(cells.rows)
                if lacking:
                    self._count_lacking(lacking, given, page, out)
                del raw, given  # So that the next module gets the same memory.

        program.add(correct_bound)
        return result

    def _count_lacking(self, pixels: int, given: _Frames, page: Page, out: Array) -> None:
        """Report the pixels in a stage without constants, and mark them as too bright."""
        self.tally(WITHOUT_CONSTANTS, pixels)
        if self.binding.prepared.overflows:
            _mark_too_bright(*given, page, self.binding.prepared.rules, out)

    def _correct(
        self,
        part: RegionSetup[_RegionTables],
        data: Array,
        gain: Array | None,
        mask: Array | None,
        cell_ids: Array,
        stages: Array,
        out: Array,
    ) -> bool:
        """Fill `out`, and tell whether the constants had the cells of all the frames."""
        frames, tables = len(data), part.tables
        if gain is not None:
            data, gain = self._with_codes(data, gain)
        rows, flags, bits = part.masking.rows_and_flags(data, mask)
        if len(flags) == frames and np.isnan(cell_ids).any():
            # A slot without a frame has no cell, and needs none.
            kept = ~(np.isnan(cell_ids) & (flags & bits).all(axis=1))
            if not kept.all():
                gain = None if gain is None else gain.reshape(data.shape)[kept]
                mask = None if mask is None else mask[kept]
                rest = out[kept]
                known = self._correct(
                    part, data[kept], gain, mask, cell_ids[kept], stages[kept], rest
                )
                out[~kept], out[kept] = np.nan, rest
                return known
        modules = len(tables.modules)
        raw = rows.reshape(frames, modules, tables.planes, tables.module_size)
        told = raw if gain is None else gain.reshape(raw.shape)
        photons = out.reshape(frames, modules, 1, tables.module_size)
        for module, pages in enumerate(tables.modules):
            for run, page in pages.single or pages.for_frames(cell_ids):
                given = raw[run], told[run], module, cell_ids[run], stages[run]
                lacking = correct_module(
                    *given, page.cells, page.tables, tables.rules, photons[run]
                )
                if lacking == UNKNOWN_CELL:
                    return False
                if lacking and not self._merges_stages:
                    self._count_lacking(lacking, given, page, photons[run])
        corrected = out.reshape(frames, modules * tables.module_size)
        if tables.large is not None:
            corrected[:, tables.large] = np.nan
        if len(flags) or not frames:
            blank(corrected, flags, bits, corrected)
        return True

    def _with_codes(self, data: Array, gain: Array) -> tuple[Array, Array]:
        """The data, masked also where no gain code was stored, and the codes for the loops."""
        if gain.shape != data.shape:
            raise tm.DataError(
                f"The field gain has shape {gain.shape[1:]}, but the data {data.shape[1:]}."
            )
        if np.ma.isMaskedArray(gain):
            data = np.ma.masked_where(np.ma.getmaskarray(gain), data)
            gain = np.ma.filled(gain, self.layout.codes[0])
        return data, flat(gain)

    def _refuse_cells(self, cell_ids: Array | None) -> None:
        if cell_ids is None or self.cells is None:
            raise TypeError("These constants differ by cell, so Correct needs cellId=.")
        cell_ids = cell_ids.reshape(len(cell_ids))
        fitting.refuse_missing_cells(fitting.missing_cells(cell_ids, self.cells))
        fitting.refuse_other_cells(cell_ids, self.cells)

    def describe(self, name: str | None, field: tm.Field) -> tm.Field:
        corrected = cleaned_field(self.pixels, field.dtype, self.units)
        return dataclasses.replace(corrected, raw=None, overflows=self.binding.prepared.overflows)


def _mark_too_bright(
    raw: Array,
    told: Array,
    module: int,
    cell_ids: Array,
    stages: Array,
    page: Page,
    rules: GainRules,
    out: Array,
) -> None:
    """Mark the good pixels of one module that are in a later stage without constants.

    A second correction finds them, in which those stages alone have constants: the first stage's.
    """
    is_lacking = ~rules.has_constants
    is_lacking[[0, STAGES]] = False
    offset, gain, mask = (table._replace(stage_step=0) for table in page.tables[:3])
    tables = page.tables._replace(offset=offset, gain=gain, mask=mask)
    rules = rules._replace(has_constants=is_lacking)
    found = tm.scratch(out.shape, out.dtype)
    correct_module(raw, told, module, cell_ids, stages, page.cells, tables, rules, found)
    too_bright.mark(out[:, module], ~np.isnan(found[:, module]))


def _frame_labels(
    frames: int, cell_ids: Array | None, gain_stages: Array | None, first_stage: int
) -> tuple[Array, Array]:
    """Each frame's cell and stage, as the loops take them."""
    if cell_ids is None:
        cells = np.zeros(frames)
    elif type(cell_ids) is np.ndarray and cell_ids.size == frames > 0:
        cells = cell_ids.astype(np.float64).reshape(frames)
    else:
        labels = fitting.one_for_each_frame(cell_ids, "cellId")
        cells = np.ma.filled(labels.astype(np.float64), np.nan)
    if gain_stages is None:
        return cells, np.zeros(frames, np.int64) + first_stage
    labels = fitting.one_for_each_frame(gain_stages, "gainStage")
    return cells, np.ma.filled(labels.astype(np.int64), STAGES)
