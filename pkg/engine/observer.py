"""The calls that a reduction makes to a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from ..functors.columns.bundle import Bundle
from ..planning.inputs import Feed
from ..planning.labels import Labeller
from ..planning.plan import Pass
from ..reducers.base import Reducer

R = TypeVar("R")  # It is `Reduction`, whose file imports this one.


class Observer(Generic[R]):
    """What follows a reduction from outside, as a checkpoint does. This one does nothing."""

    resumable = False

    def stored_feeds(self, reducers: Mapping[Any, Reducer], bundle: Bundle) -> list[Feed] | None:
        """The feeds of an earlier call, if they are not those that a new call would make.

        With these, no filter runs ahead of the reducers.
        """
        return None

    def stored_passes(self, reduction: R, labeller: Labeller) -> list[Pass] | None:
        """The passes that an earlier call has begun, which then stand in for new ones."""
        return None

    def explain(self, refusal: MemoryError) -> None:
        """Add a note to the refusal of a plan."""

    def exclusive(self) -> AbstractContextManager[object]:
        """A context around all of the work, and the publishing of its outputs."""
        return contextlib.nullcontext()

    def restore(self, reduction: R) -> None:
        """Fill the empty collectors with what an earlier call has done."""

    def watching(self, reduction: R) -> AbstractContextManager[object]:
        """A context around the running of the shares."""
        return contextlib.nullcontext()

    def restarted(self) -> None:
        """The collectors are empty again."""

    def stepped(self, reduction: R) -> None:
        """A share may have been added."""
