"""What earlier releases recorded of the write."""

from __future__ import annotations

from ...functors.columns.recipe import recipe_of
from ...kernels.export.cxi import _CxiWrite
from ...write.write import Write
from ..declared import declare


def _was_single_file(write: Write) -> bool:
    recipe = recipe_of(write)
    was_asked_for = recipe is not None and bool(recipe.arguments.get("single_file"))
    return was_asked_for or isinstance(write, _CxiWrite)


declare(
    Write, "Write", flags={"_single_file": _was_single_file}, derived="needs _storage _overwrite"
)
