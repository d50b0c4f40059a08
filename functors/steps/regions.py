"""How much of a frame a step needs, and the step that a worker has set up for each region."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ..columns.field import Field, Region, as_slice, whole
from ..runtime.arrays import Array
from ..runtime.workspace import current
from .gaps import Images, KeepsGaps
from .step import Step

Stored = Callable[[str], Array | None]
Function = Callable[..., Any]

_PACKAGE = __name__.partition(".")[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Cutting:
    """A function, the `field` that it was bound to, and how those rows may be cut for it.

    Attributes
    ----------
    step
        The function, if it is a step whose `Step.for_region` and `Step.after_adding` apply.
    images
        The outputs of a user's step in which bad pixels must stay bad.
    """

    function: Function
    field: Field
    step: Step | None = None
    acts_on: str = "frame"
    adds_up: bool = False
    images: Images | None = None

    @classmethod
    def of(cls, function: Function, field: Field) -> Cutting:
        if not isinstance(function, Step) or _overrides_built_in(function):
            return cls(function, field)
        name = type(function).__name__
        if function.acts_on not in ("frame", "module", "pixel"):
            raise ValueError(
                f"{name}.acts_on must be 'frame', 'module' or 'pixel', not {function.acts_on!r}."
            )
        if function.adds_up and function.acts_on == "frame":
            raise ValueError(f"{name} adds up over modules, so it needs acts_on = 'module'.")
        return cls(function, field, function, function.acts_on, bool(function.adds_up))

    @property
    def band(self) -> int:
        """The lines of an image that a built-in step needs together. 0 if it declares none."""
        return int(getattr(self.step, "_band", 0)) if is_built_in(type(self.function)) else 0

    def modules(self, region: Region) -> list[Region]:
        """The parts of a region that are added up, in their order."""
        modules = region[0] if self.field.modules is not None else None
        if not isinstance(modules, range):
            return [region]
        return [(range(module, module + 1), *region[1:]) for module in modules]

    def after_adding(self, sums: object) -> object:
        if self.step is None or not self.adds_up:
            return sums
        return self.step.after_adding(sums)

    def input_region(self, output: Field, region: tuple[range, ...]) -> Region | None:
        """The least of the input that gives a region of an output. None if all of it is needed."""
        if self.acts_on == "frame" or self.adds_up:
            return None
        needed = list(whole(self.field.shape))
        if self.band:
            return (*region[:-2], _whole_bands(region[-2], self.band), needed[-1])
        axes = self.output_axes(output)
        if self.acts_on == "pixel" and axes is not None:
            for axis, part in zip(axes, region, strict=True):
                needed[axis] = part
            return tuple(needed)
        if self.field.modules is not None and output.modules == self.field.modules:
            return (region[0], *needed[1:])
        return None

    def output_region(self, output: Field, region: Region) -> Region | None:
        """The region of an output that a region of the input gives, if that can be told."""
        axes = self.output_axes(output)
        if (self.acts_on == "pixel" or self.band) and axes is not None:
            return tuple(region[axis] for axis in axes)
        if self.field.modules is not None and output.modules == self.field.modules:
            return (region[0], *whole(output.shape[1:]))
        return None

    def output_axes(self, output: Field) -> list[int] | None:
        """For each axis of an image, the input's axis that it follows.

        Raw data may have a further axis just before the last two, such as AGIPD's gain plane.
        """
        given = self.field.shape
        axes = list(range(len(given)))
        if len(output.shape) == len(given) - 1 >= 2:
            del axes[-3]
        return axes if output.shape == tuple(given[axis] for axis in axes) else None

    def for_region(self, region: Region, stored: Stored, *, all_rows: bool) -> Function:
        """The function for a region. It is kept, unless it is made for only some of the rows."""
        function = self._set_up(region, stored, all_rows)
        return function if self.images is None else KeepsGaps(function, self.images, region)

    def _set_up(self, region: Region, stored: Stored, all_rows: bool) -> Function:
        if self.step is None or type(self.step).for_region is Step.for_region:
            return self.function
        kept: dict[Region, Function] = current.memos[_SetUp].steps.setdefault(self, {})
        if region in kept:
            return kept[region]
        asked = []

        def noting(key: str) -> Array | None:
            asked.append(key)
            return stored(key)

        slices = tuple(_as_slice(part) for part in region)
        step = self.step.for_region(slices, noting)
        if all_rows or not asked:
            # So a worker holds the tables of one frame at most, however it is cut.
            if len(kept) >= len(self.field.modules or [0]):
                del kept[next(iter(kept))]
            kept[region] = step
        return step


def _whole_bands(lines: range, band: int) -> range:
    first, last = sorted((lines[0], lines[-1]))
    return range(first - first % band, last - last % band + band)


def _as_slice(part: int | range) -> slice:
    if isinstance(part, int):
        return slice(part, part + 1)
    return slice(part.start, part.stop) if part.step == 1 else as_slice(part)


def _overrides_built_in(step: Step) -> bool:
    """Whether a user's class inherits `acts_on` from ours. Its code may expect whole frames."""
    if is_built_in(type(step)):
        return False
    declaring = next(kind for kind in type(step).__mro__ if "acts_on" in vars(kind))
    inherited = "acts_on" not in getattr(step, "__dict__", {})
    return inherited and declaring is not Step and is_built_in(declaring)


def is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == _PACKAGE


class _SetUp:
    """The steps that this thread has set up during the call."""

    def __init__(self) -> None:
        self.steps: dict[Cutting, dict[Region, Function]] = {}
