"""The base of steps that declare what they need."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from ..columns.bundle import Bundle
from ..columns.field import Field, Name
from ..columns.program import Buffer, Program
from ..columns.recipe import Recorded
from ..runtime.arrays import Array
from ..runtime.workspace import current


class Step(Recorded):
    """A function for `Functor.apply_frames` that declares what it needs.

    When the step is added it is called on zero rows. That tells its fields, raises its errors
    before any work, and compiles its loops before the workers start. It must not change its input.

    Bad pixels arrive as NaN, or masked in a type without NaN. A step that needs or wants ``"mask"``
    gets the stored values with that field beside them instead. They stay bad in the images that it
    returns, wherever it moves them. To fill them, have `describe` give ``field.without_mask()``.

    Attributes
    ----------
    field
        The field to work on, unless `apply_frames` is given one.
    needs, wants
        Keys such as ``"cellId"`` or ``"mask"``. The fields of those names beside `field` arrive
        as keyword arguments, one row for each row. A wanted one that does not exist is None.
    sweep
        One of those keys, if rows with the same value should be processed together.
    acts_on
        How much of a frame the step needs at once: ``"frame"``, ``"module"`` or ``"pixel"``. A
        chain of steps that need less runs on one module's frames while they are in the cache. A
        subclass of a built-in step gets whole frames unless it sets this itself.
    adds_up
        Whether it returns sums over its region, such as a count of lit pixels. It then gets one
        module at a time, and `after_adding` gets the totals.

    Examples
    --------
    >>> class Brightest(tm.Step):
    ...     def __call__(self, data):
    ...         return {"peak": data.max(axis=1)}
    >>> tm.trains(np.ones((5, 3), np.uint16)).apply_frames(Brightest()).fields["peak"].dtype
    dtype('uint16')
    """

    field: Name | Sequence[Name] | None = None
    needs: tuple[str, ...] = ()
    wants: tuple[str, ...] = ()
    sweep: str | None = None
    acts_on: Literal["frame", "module", "pixel"] = "frame"
    adds_up: bool = False
    _has_constants = False  # Whether its tables describe the frames as they were recorded.
    _changes_values = False  # Whether it hides the values by which a file marks bad pixels.
    _knows_fixed_mask = False  # Whether it leaves out `Field.bad_pixels` itself.

    def __call__(self, data: Any, *args: Any, **beside: Any) -> Any:
        raise NotImplementedError

    def _emit(self, program: Program, data: Buffer, **beside: Buffer | None) -> Buffer:
        """Add the op that runs the step. A built-in step may know a quicker way than this one."""
        return emit_call(program, self, data, beside)

    def _rearranged(self, bundle: Bundle, name: Name) -> tuple[Step, Bundle]:
        """The step and its input, if it merges several rows into one. New fields are its own."""
        return self, bundle

    def _reads_mask(self) -> bool:
        """Whether it applies the field ``mask`` itself, and so gets the values as stored."""
        return "mask" in (*self.needs, *self.wants)

    def bind(self, field: Field, stored: Callable[[str], Array | None]) -> Step:
        """Refuse data that does not suit the step, and return the step to run on it.

        ``stored(key)`` reads all rows of a small field beside `field`, or gives None if there is
        none or a step computes it. This runs in the caller, so leave large tables and devices to
        `for_region`.
        """
        return self

    def for_region(self, region: tuple[slice, ...], stored: Callable[[str], Array | None]) -> Step:
        """The step for one region of the frames, with its tables. It runs in the worker.

        Parameters
        ----------
        region
            A slice for each axis of the field that `bind` got, so ``table[region]`` fits the rows.
        stored
            Gives the stored rows of a key in `needs` or `wants`. It may give only the rows that the
            returned step will see. A step that never calls it is set up once for each region.
        """
        return self

    def after_adding(self, sums: Any) -> Any:
        """The outputs of whole frames, from what the step returned, added over the modules."""
        return sums

    @staticmethod
    def tally(name: str, count: int) -> None:
        """Add to ``report.counted[name]``, for things that users should hear of."""
        if count and current.scope is not None:
            current.scope.tallies[name] += int(count)

    def describe(self, name: str | None, field: Field) -> Field:
        """Add units, dimension names or coordinates to an output. A bare one's name is None."""
        return field


def emit_call(
    program: Program, step: Callable[..., Any], data: Buffer, beside: Mapping[str, Buffer | None]
) -> Buffer:
    """Add an op that calls a step on each block, with the fields beside it as keywords."""
    absent = {key: None for key, buffer in beside.items() if buffer is None}
    given = [(key, buffer) for key, buffer in beside.items() if buffer is not None]
    result = program.buffer()

    def call(block: slice) -> None:
        keywords = absent.copy()
        for key, buffer in given:
            keywords[key] = buffer.rows
        result.rows = step(data.rows, **keywords)

    program.add(call)
    return result
