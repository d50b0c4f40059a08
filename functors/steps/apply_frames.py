"""Adding a function on blocks of rows to a bundle: its inputs, and the fields that it gives."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..columns.align import beside
from ..columns.bundle import Bundle, Prober
from ..columns.column import Column, Mapped, Selection
from ..columns.field import Field, Name, Region, narrowed, position_in_detector, whole
from ..columns.masks import (
    MASK,
    Gaps,
    any_mask,
    fits,
    flags_like,
    has_pixels,
    heeding_masks,
    is_label,
    mask_beside,
    valid_column,
    valid_columns,
    with_own_masks,
)
from ..columns.stored import array_column
from ..columns.valid import ValidValues
from ..errors import DataError
from ..runtime.arrays import Array
from .apply import with_fields
from .arguments import check_parameters
from .frame_call import FrameCall, Output
from .gaps import Images, Lacking, Origin, may_be_image, with_own_gaps
from .held import held_in_probe
from .outputs import Outputs, Results, checked
from .pixel_paths import TRIAL_BYTES_FOR_A_PIXEL
from .regions import Cutting, Function, Stored, is_built_in
from .roi import field_names
from .step import Step

Call = TypeVar("Call", bound=FrameCall)

_MOST_ROWS_READ_AHEAD = 1 << 24


class _Found(NamedTuple):
    """A function's outputs, and the paths of the images that lack the gaps of its input."""

    outputs: Outputs
    lacking: Lacking | None = None


def apply_frames(
    bundle: Bundle, function: Function, field: Name | Sequence[Name] | None, probe: Prober | None
) -> Bundle:
    if not isinstance(function, Step):
        check_parameters(function, "apply_frames()", ("rows",), "For a kernel, use apply().")
    if field is None and isinstance(function, Step):
        field = function.field
    names = field_names(bundle, field)
    if any(name not in bundle.columns for name in names):  # An earlier step gave no values.
        return bundle
    given = set(bundle.columns)
    if isinstance(function, Step):
        function, bundle = function._rearranged(bundle, names[0])
    call = call_on(FrameCall, bundle, function, field)
    images = _images(bundle, call)
    if probe is None:
        found: _Found | None = _Found(_outputs_of_no_rows(call, images))
    else:
        there = bundle.present() if call.counts is None else call.counts > 0
        trial = functools.partial(_outputs_of_a_train, call, images)
        found = probe(trial, bundle, there.nonzero()[0])
    if found is None:
        return dataclasses.replace(bundle, fields_unknown=True)
    outputs = found.outputs
    if None in outputs and len(names) > 1:
        raise DataError("A function of several fields must return a dict that names its outputs.")
    # Users choose the names that their own functions give, but not those of a built-in step.
    taken = [key for key in outputs if key in bundle.visible and key not in call.named]
    if taken and isinstance(function, Step) and is_built_in(type(function)):
        raise DataError(
            f"{type(function).__name__} would replace the fields {taken} that the source has "
            "already. Call rename() or select() first, or give the step a name= if it takes one."
        )

    sweep = bundle.columns[names[0]].sweep
    if isinstance(step := call.cutting.function, Step) and (
        label := call.keywords.get(step.sweep or "")
    ):
        sweep = call.named[label]
    call.outputs = outputs
    if probe is None and images is not None and (keys := _with_gaps(outputs)):
        images = dataclasses.replace(images, keys=keys)
        call.cutting = dataclasses.replace(call.cutting, images=images)
    masks = _masks_for(bundle, call, found)
    added = {key or call.main: Output(call, key, each, sweep) for key, each in outputs.items()}
    kept = {name: column for name, column in bundle.columns.items() if name in given}
    bundle = dataclasses.replace(bundle, columns=kept, hidden=bundle.hidden & given)
    return heeding_masks(with_own_masks(with_fields(bundle, added, like=call.main), masks), added)


def _images(bundle: Bundle, call: FrameCall) -> Images | None:
    """How a user's function hears of bad pixels, if there are any. Its outputs are yet unknown."""
    function = call.cutting.function
    if call.adds_up or (isinstance(function, Step) and is_built_in(type(function))):
        return None
    origins = []
    for name in (name for name in call.names if not is_label(name)):
        mask, field = mask_beside(bundle, name), call.named[name].field
        if mask not in call.names:
            mask = MASK if mask is not None and call.keywords.get(MASK) == mask else None
        tells = [each for each in (name if field.has_gaps else None, mask) if each is not None]
        if tells and has_pixels(field) and field.size:
            origins.append(Origin(name, mask, field.mask_bits, tuple(tells)))
    return Images((), call.main, tuple(origins)) if origins else None


def _masked_fields(call: FrameCall, images: Images | None, main: Field) -> list[Field]:
    """The fields that images may be made of, where the main one is described as `main`."""
    names = [] if images is None else [origin.name for origin in images.origins]
    return [main if name == call.main else call.named[name].field for name in names]


def _masks_for(bundle: Bundle, call: FrameCall, found: _Found) -> dict[Name, Column]:
    """The masks of the images that lack the gaps of a plain function's input."""
    parts: dict[Name, list[Column]] = {}
    for (key, origin), paths in (found.lacking or {}).items():
        gaps: Column = Gaps(valid_column(bundle, origin.name))
        if paths.kind != "stay":
            flags = dataclasses.replace(flags_like(found.outputs[key]), framed=gaps.field.framed)
            gaps = Mapped(gaps, paths.follow, flags)
        parts.setdefault(key or call.main, []).append(gaps)
    return {name: any_mask(masks) for name, masks in parts.items()}


def _with_gaps(outputs: Outputs) -> tuple[Name | None, ...]:
    return tuple(key for key, field in outputs.items() if field.has_gaps)


def call_on(
    kind: type[Call], bundle: Bundle, function: Function, field: Name | Sequence[Name] | None
) -> Call:
    """The call of a function on the valid values of some fields, which the bundle must have."""
    names = field_names(bundle, field)
    frames = bundle.columns[names[0]]
    loaded: dict[Name, Column] = {}
    cutting, region = _bound(
        function, frames.field, functools.partial(_stored, bundle, names[0], loaded)
    )
    keywords = _keywords(bundle, names[0], cutting.function)
    step = cutting.function if isinstance(cutting.function, Step) else Step()
    by_row, fixed = not step._reads_mask(), not step._knows_fixed_mask
    valid = valid_columns(bundle, names, by_row=by_row, fixed=fixed)
    columns = {**bundle.columns, **loaded, **valid}
    if by_row and (mask := keywords.get(MASK)) and _is_applied(columns[mask], frames):
        keywords[MASK] = None
    named = {name: columns[name] for name in (*names, *keywords.values()) if name}
    as_dict = isinstance(field, list) or len(names) > 1
    return kind(cutting, region, bundle.ids, named, names, as_dict, keywords)


def _is_applied(mask: Column, frames: Column) -> bool:
    """Whether `valid_columns` has dealt with a mask. A step refuses one that does not fit."""
    return frames.field.mask_bits == 0 or (fits(mask, frames) and mask.field.mask_bits != 0)


def _bound(function: Function, field: Field, stored: Stored) -> tuple[Cutting, Region]:
    """The function as it is to run, and where the frames lie in the field that it knows.

    A step with tables for whole frames refuses frames that `roi` has cut. If it acts on pixels,
    it is bound to the uncut frames instead, and asked for the region.
    """
    if not isinstance(function, Step):
        return Cutting.of(function, field), whole(field.shape)
    acts_on_pixels = Cutting.of(function, field).acts_on == "pixel"
    uncut, region = (position_in_detector(field) if acts_on_pixels else None) or (field, ())
    if function._has_constants and uncut is not field and uncut.shape == field.shape:
        # Whole frames that were flipped fit the constants by their shape, but not by their pixels.
        return Cutting.of(function.bind(uncut, stored), uncut), region
    try:
        return Cutting.of(function.bind(field, stored), field), whole(field.shape)
    except DataError as refusal:
        if uncut.shape == field.shape:
            raise
        try:
            return Cutting.of(function.bind(uncut, stored), uncut), region
        except DataError:
            raise refusal from None


def _keywords(bundle: Bundle, name: Name, step: Function) -> dict[str, Name | None]:
    if not isinstance(step, Step):
        return {}
    keywords = {key: bundle.sibling(name, key) for key in (*step.needs, *step.wants)}
    for key in step.needs:
        if keywords[key] is None:
            raise DataError(
                f"{type(step).__name__} needs a field {key!r} beside {name!r}. Join one in, as "
                f"tm.trains({{'data': ..., {key!r}: ...}})."
            )
    return keywords


def _stored(bundle: Bundle, name: Name, loaded: dict[Name, Column], key: str) -> Array | None:
    """All rows of a field. They go into `loaded` too, so that no block need read them again."""
    found = bundle.sibling(name, key)
    if found is None or bundle.columns[found].traits.computes:
        return None
    rows = bundle.columns[found].counts
    if rows is not None and rows.sum() > _MOST_ROWS_READ_AHEAD:
        return None  # A file may only claim them.
    try:
        array, counts = bundle.columns[found].read(Selection(np.arange(len(bundle.ids))))
    except DataError:  # Left to the train that it belongs to, which the caller may skip.
        return None
    if found != name:  # A loaded column would forget its frames' places.
        loaded[found] = array_column(array, counts, bundle.columns[found].field)
    return array


def empty_rows(call: FrameCall) -> dict[Name, Array]:
    """Zero rows of a step's inputs, in the shape of the field that it was bound to."""
    frames, empty = call.named[call.names[0]].field, {}
    for name, column in call.named.items():
        field = column.field
        shape = call.cutting.field.shape if field.shape == frames.shape else field.shape
        empty[name] = np.empty((0, *shape), field.dtype)
    return empty


def _outputs_of_no_rows(call: FrameCall, images: Images | None) -> Outputs:
    cutting, empty = call.cutting, empty_rows(call)
    results = checked(cutting.after_adding(call.call(cutting.function, empty)), 0)
    frames = call.named[call.main]
    if isinstance(frames, ValidValues) and frames.field.dtype.kind not in "fc":
        # The loops that take masked rows are compiled too, for workers to inherit.
        call.call(cutting.function, empty | {call.main: np.ma.asarray(empty[call.main])})
    if call.region == whole(cutting.field.shape):
        return _described(
            results, call.field, cutting.function, _masked_fields(call, images, call.field)
        )
    outputs = _described(
        results, cutting.field, cutting.function, _masked_fields(call, images, cutting.field)
    )
    return {name: _cut_output(cutting, field, call.region) for name, field in outputs.items()}


def _cut_output(cutting: Cutting, output: Field, region: Region) -> Field:
    made = cutting.output_region(output, region)
    if made is None:
        raise DataError(
            f"{type(cutting.function).__name__} acts on pixels, but gives rows of shape "
            f"{output.shape} for frames of shape {cutting.field.shape}. Use roi() after it."
        )
    return narrowed(output, made)


def _outputs_of_a_train(
    call: FrameCall, images: Images | None, selection: Selection
) -> _Found | None:
    if call.counts is not None:  # One row tells as much as a train of them.
        selection = selection.inner(slice(None), selection.index, np.zeros(1, np.int64))
    held = held_in_probe(call)
    selection.scope.claim(held)
    results, counts = call.results(selection)
    if not counts.any():
        return None
    outputs = _described(
        results, call.field, call.cutting.function, _masked_fields(call, images, call.field)
    )
    if images is None or not (keys := _with_gaps(outputs)):
        return _Found(outputs)
    arrays = {
        name: beside(selection, counts, column, call.ids, (call.main, name))
        for name, column in call.named.items()
    }
    pixels = max(call.field.size, *(outputs[key].size for key in keys))
    selection.scope.claim(held + TRIAL_BYTES_FOR_A_PIXEL * pixels)
    images = dataclasses.replace(images, keys=keys)
    data = arrays if call.as_dict else arrays[call.main]
    lacking = images.lacking_gaps(call.cutting.function, data, {})
    for key, _ in lacking:  # The gaps become a mask beside it, so kernels get what it returned.
        outputs[key] = dataclasses.replace(outputs[key], mask_bits=None)
    return _Found(outputs, lacking)


def _described(
    results: Results, given: Field, function: Function, masked: Sequence[Field]
) -> Outputs:
    """The fields of some results. An image keeps the axes and the modules of the `given` rows."""
    outputs = {}
    for name, array in results.items():
        field = Field(array.shape[1:], array.dtype, given.framed)
        by_module = given.modules is not None and field.shape[:1] == (len(given.modules),)
        if field.shape == given.shape:
            # The function may have corrected them.
            field = dataclasses.replace(given, dtype=array.dtype, raw=None, valid_range=None)
            field = dataclasses.replace(field, units=None, usual_units=None)
        elif by_module and len(field.shape) > 2:
            field = dataclasses.replace(field, modules=given.modules)
        if name is not None and is_label(name):
            field = dataclasses.replace(field.without_mask(), mask_bits=None)
        has_gaps = any(may_be_image(name, field, each) for each in masked)
        if has_gaps:
            field = with_own_gaps(field)
        if isinstance(function, Step):
            field = function.describe(name and str(name), field)
        if has_gaps and field.mask_bits != 0:  # The step has made a description of its own.
            field = with_own_gaps(field)
        outputs[name] = field
    return outputs
