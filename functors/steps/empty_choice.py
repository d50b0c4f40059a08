"""Refusing to reduce a source whose frames a choice by position or by ID has all left out."""

from __future__ import annotations

import numpy as np

from ..columns.recipe import recipe_of
from ..columns.source import Source
from ..errors import DataError


def refuse_empty_choice(source: Source) -> None:
    """Flags that were computed, such as hits, may rightly choose nothing."""
    if _frames_in(source):
        return
    recipe, had_frames = recipe_of(source), any(map(_frames_in, source._parents))
    if (
        recipe is not None
        and recipe.name in ("frames", "pulses")
        and had_frames
        and _is_known(source)
    ):
        which = recipe.arguments.get("which", recipe.arguments.get("pulse_ids"))
        is_listed = isinstance(which, list | tuple | range) and np.asarray(which).dtype.kind in "iu"
        if is_listed or isinstance(which, slice):
            raise DataError(
                f"The choice {recipe.name}({which}) leaves no frame of any train. frames() takes "
                "positions in the train, from 0, and pulses() takes pulse IDs."
            )
    for parent in source._parents:
        refuse_empty_choice(parent)


def _frames_in(source: Source) -> int:
    """How many rows the fields with frames have in all, or 0 if that is unknown."""
    if source._fixed is None:
        return 0
    columns = [column for column in source._fixed.columns.values() if column.field.framed]
    return sum(int(column.counts.sum()) for column in columns if column.counts is not None)


def _is_known(source: Source) -> bool:
    bundle = source._fixed
    return bundle is not None and all(each.counts is not None for each in bundle.columns.values())
