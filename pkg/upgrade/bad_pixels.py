"""Whether an earlier release let bad pixels into what a user's own code computed.

Its built-in steps applied a mask themselves. A user's function got the stored values, and what it
returned had no bad pixels unless it kept their NaN.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..functors.columns.ancestry import ancestry
from ..functors.columns.bundle import Bundle
from ..functors.columns.column import Column, Selection, walk
from ..functors.columns.masks import own_mask_name, valid_column
from ..functors.columns.source import Source
from ..functors.columns.valid import ValidValues
from ..functors.runtime.workspace import Workspace, current
from ..functors.steps.frame_call import FrameCall
from ..functors.steps.gaps import KnownPaths
from ..functors.steps.mixed_rows import muted
from ..functors.steps.regions import is_built_in


def reached_users_code(columns: Iterable[Column]) -> bool:
    """Whether a user's function behind these columns now gets or gives other values."""
    for column in walk(columns):
        if isinstance(column, ValidValues) and column.inputs[0].traits.opaque:
            return True
        if isinstance(column, FrameCall) and not is_built_in(type(column.cutting.function)):
            gets_valid = any(isinstance(each, ValidValues) for each in column.inputs)
            if gets_valid or _erases_gaps(column):
                return True
    return False


def _erases_gaps(call: FrameCall) -> bool:
    """Only running a step on a frame tells whether its images lose their NaN."""
    images = call.cutting.images
    if images is None or (call.counts is not None and not call.counts.any()):
        return False
    if call.counts is None:
        first = Selection(np.zeros(1, np.int64))
    else:
        first = Selection(call.counts.nonzero()[0][:1], np.zeros(1, np.int64))
    with Workspace(), muted():
        call.results(first)
        known = current.memos[KnownPaths]
    return any(paths for (own, _), paths in known.items() if own is images)


def reached_cache(source: Source) -> bool:
    """The same for a cache. Binding may run users' steps, so sources without masks are spared."""
    known = [each._fixed for each in ancestry(source) if each._fixed is not None]
    if not any(map(_has_bad_pixels, known)):
        return False
    bundle = source._bound()
    computed = [name for name in bundle.visible if bundle.columns[name].traits.opaque]
    has_gained_mask = any(own_mask_name(name) in bundle.hidden for name in computed)
    return has_gained_mask or reached_users_code(bundle.used())


def _has_bad_pixels(bundle: Bundle) -> bool:
    columns = [valid_column(bundle, name) for name in bundle.visible]
    return any(isinstance(each, ValidValues) or each.field.has_gaps for each in columns)
