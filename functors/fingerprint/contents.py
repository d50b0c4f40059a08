"""What opening one value gives to a fingerprint."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class Contents:
    """The values within a value, by name, and what else it depends on.

    Attributes
    ----------
    first, files
        The value's own parts and files.
    second, files_behind
        Its surroundings, such as a module's settings, which are walked after all own parts.
    unseen
        A phrase for each thing whose changes cannot be told, to follow the value's name.
    vouched_for
        Whether nothing within the value counts as unseen.
    call
        The public name that made the value, and the names of the arguments that were given.
    draws
        Whether it may draw random numbers that depend on the call's seed.
    """

    first: dict[str, object] = dataclasses.field(default_factory=dict)
    second: dict[str, object] = dataclasses.field(default_factory=dict)
    files: list[str] = dataclasses.field(default_factory=list)
    files_behind: list[str] = dataclasses.field(default_factory=list)
    unseen: list[str] = dataclasses.field(default_factory=list)
    vouched_for: bool = False
    call: tuple[str, list[str]] | None = None
    draws: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class AskedByKey:
    """A dict that a function only asks for single keys, so that its order is no matter."""

    value: object


@dataclasses.dataclass(frozen=True, eq=False)
class UnlessEqual:
    """A value among the surroundings that counts only if it differs from what is expected."""

    value: object
    expected: object
