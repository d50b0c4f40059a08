"""The base of steps that declare what they need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..columns.field import Field, Name
from ..runtime.arrays import Array
from ..runtime.declared import fingerprinted


@fingerprinted("Step")
class Step:
    """A function for `Functor.apply_frames` that declares what it needs.

    When the step is added it is called on zero rows. That tells its fields, raises its errors
    before any work, and compiles its loops before the workers start. It must not change its input.

    Attributes
    ----------
    field
        The field to work on, unless `apply_frames` is given one.
    needs, wants
        Keys such as ``"cellId"`` or ``"mask"``. The fields of those names beside `field` arrive
        as keyword arguments, one row for each row. A wanted one that does not exist is None.
    sweep
        One of those keys, if rows with the same value should be processed together.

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

    def __call__(self, data: Any, *args: Any, **beside: Any) -> Any:
        raise NotImplementedError

    def bind(self, field: Field, stored: Callable[[str], Array | None]) -> Step:
        """Refuse data that does not suit the step, and return the step to run on it.

        ``stored(key)`` reads all rows of a small field beside `field`, or gives None if there is
        none or a step computes it.
        """
        return self

    def describe(self, name: str | None, field: Field) -> Field:
        """Add units, dimension names or coordinates to an output. A bare one's name is None."""
        return field
