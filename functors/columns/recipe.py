"""What the user asked for: the public calls that made a source, a step or a reducer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Public = TypeVar("Public", bound=Callable[..., object])


def recorded(public: Public) -> Public:
    """Marks a public function or method whose call is the recipe of the source that it gives."""
    return public


class Recorded:
    """The base of steps and reducers, whose recipe is their constructor's call."""
