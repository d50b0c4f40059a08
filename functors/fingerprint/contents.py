"""What opening one value gives to a fingerprint."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class Contents:
    """The values within a value, by name, and what else it depends on.

    Attributes
    ----------
    first, files
        What release 5be12cd counted. Stored work matches only while they stay exactly so.
    second, files_behind
        All that has been checked since.
    unseen
        A phrase for each thing whose changes cannot be told, to follow the value's name.
    vouched_for
        Whether nothing within the value needs that warning.
    """

    first: dict[str, object] = dataclasses.field(default_factory=dict)
    second: dict[str, object] = dataclasses.field(default_factory=dict)
    files: list[str] = dataclasses.field(default_factory=list)
    files_behind: list[str] = dataclasses.field(default_factory=list)
    unseen: list[str] = dataclasses.field(default_factory=list)
    vouched_for: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class AskedByKey:
    """A dict that a function only asks for single keys, so that its order is no matter."""

    value: object


@dataclasses.dataclass(frozen=True, eq=False)
class UnlessEqual:
    """A value of the second set that counts only if it differs from what is expected."""

    value: object
    expected: object
