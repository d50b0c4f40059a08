"""What earlier releases recorded of the steps."""

from __future__ import annotations

import copy

from ...functors import combine, functor
from ...functors.columns.valid import ValidValues
from ...functors.steps import (
    apply,
    apply_frames,
    batches,
    concat,
    fields,
    filter,
    frame_call,
    frames,
    hold,
    keep_frames,
    keep_modules,
    order,
    rearrange,
    roi,
    row_windows,
    step,
    traced_rows,
)
from ..declared import declare


def _with_stored_mask(call: frame_call.FrameCall) -> frame_call.FrameCall:
    """A step on pixels got the stored values and their mask, and gave the same numbers."""
    values = call.named[call.main]
    if not isinstance(values, ValidValues) or call.keywords.get("mask", "") is not None:
        return call
    name = values.names[1]
    if values.mask is None or name is None or values.field.valid_range is not None:
        return call
    then = copy.copy(call)
    then.keywords = call.keywords | {"mask": name}
    columns = call.named | {call.main: values.inputs[0], name: values.mask}
    then.named = {key: columns[key] for key in (*call.names, *then.keywords.values()) if key}
    then.inputs, then.field = tuple(then.named.values()), values.inputs[0].field
    return then


declare(combine._zipped, "_zipped", "keys")
declare(functor.Functor, "Functor")
declare(apply.KernelCall, "Call", "bundle kernel outputs stream")
declare(apply._Output, "Output", "call key")
declare(apply.apply, "apply", "kernel stream")
declare(apply_frames.apply_frames, "apply_frames", "field function probe")
declare(batches.Groups, "Groups", "first length members sizes")
declare(batches.Grouped, "Grouped", "fill frames groups ids name ragged stacked")
declare(batches.grouped, "grouped", "groups ids stacked")
declare(batches.windows, "windows", "fill groups ids spacing stacked valid")
declare(batches._lacks, "_lacks")
declare(concat._Parts, "Parts", "again first sizes")
declare(concat._Chained, "Chained", "columns name parts sweep")
declare(concat.chained, "chained", "ids")
declare(concat.with_source_labels, "with_source_labels", "labels name sizes")
declare(fields.select, "select", "fields")
declare(fields.rename, "rename", "names")
declare(fields.with_ids, "with_ids", "name")
declare(fields._HasData, "HasData", "cheap_first gate", found={"gate": "dropped"})
declare(fields.apply_field, "apply_field", "field function stream")
declare(fields._mapped, "_mapped")
declare(filter.keep_if, "keep_if", "field predicate stream")
declare(filter._verdict, "_verdict")
declare(
    filter._Failed,
    "Untested",
    "call present",
    found={"call": lambda failed: failed.inputs[0]},
    derived="passes",
)
declare(
    frame_call.FrameCall,
    "Call",
    "as_dict function ids keywords lead named names outputs",
    found={"lead": "main", "function": lambda call: call.cutting.function},
    derived="cutting region",
    counts_as=_with_stored_mask,
)
declare(frame_call.Output, "Output", "call key sweep")
declare(frames.with_places, "with_places", "field name")
declare(frames._has_no_rows, "_has_no_rows")
declare(frames.frames, "frames", "field which")
declare(frames._in_slice, "_in_slice")
declare(frames._in_list, "_in_list")
declare(frames._in_cycle, "_in_cycle")
declare(frames._in_cycle_of_made_rows, "_in_cycle_of_made_rows")
declare(frames.pulses, "pulses", "field pulse_ids")
declare(frames._has_id, "_has_id")
declare(hold.hold, "hold")
declare(keep_frames._passing_rows, "_passing_rows")
declare(keep_frames._following_rows, "_following_rows")
declare(keep_modules.keep_modules, "keep_modules", "numbers")
declare(keep_modules._SideBySide, "ModulesSideBySide", derived="sweep")
declare(order.Spacing, "Spacing", "length pad step")
declare(rearrange.WhenRead, "WhenRead", "function")
declare(rearrange.Rearranged, "Rearranged")
declare(rearrange.Unreadable, "Unreadable", "errors")
declare(roi.roi, "roi", "field index")
declare(roi._gather, "_gather")
declare(row_windows._Cutter, "Cutter", "again columns ids seed sizes spacing")
declare(row_windows._Windows, "Windows", "cutter fill")
declare(row_windows._Valid, "Valid", "cutter")
declare(row_windows.row_windows, "row_windows", "field fill seed spacing valid")
declare(step.Step, "Step")
declare(traced_rows._places, "_traced_places")
declare(traced_rows._pulse_ids, "_traced_pulse_ids")
