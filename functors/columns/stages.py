"""The work on some rows as a flat list of functions, set up once and then run for each block.

Each block sweeps the CPU's caches, so the Python between two blocks runs slowly. Whatever can be
looked up for all the rows is therefore looked up when a stage is added.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from .fusion import Fusion

# Gets a block's place among the rows, and what the earlier stages have made of that block.
Stage = Callable[[slice, list[Any]], object]


class ModuleSums(Protocol):
    """The outputs of a step that adds up over modules, for all the rows."""

    @property
    def modules(self) -> int: ...

    def add_module(self, module: int, stages: Stages) -> None:
        """Add the stages that work out one module's part of the sums."""

    def fuse_module(self, module: int, fusion: Fusion) -> None:
        """The same for a compiled chain, unless it raises `CannotFuseError`."""

    def advise(self, module: int) -> None:
        """Hint that this module's rows will be read soon."""


class Stages:
    """A flat list of stages, each of which may use the outputs of those before it.

    Attributes
    ----------
    sums
        None if every stage works on whole rows. Otherwise a step that adds up does not read its
        frames here. It lists itself, and its sums must be complete before these stages run.
    pulls
        Whether a stage reads a column that could not be set up ahead, and all that is behind it.
    """

    def __init__(self, *, after_sums: bool = False) -> None:
        self.sums: list[ModuleSums] | None = [] if after_sums else None
        self.pulls = False
        self.of_block: dict[Hashable, Any] = {}  # What stages share until their block is done.
        self._stages: list[Stage] = []
        self._places: dict[Hashable, int] = {}

    def add(self, stage: Stage) -> int:
        """Append a stage, and give the place of its output."""
        self._stages.append(stage)
        return len(self._stages) - 1

    def once(self, key: Hashable, add: Callable[[], int]) -> int:
        """``add()``, but only the first time for each key."""
        if key not in self._places:
            self._places[key] = add()
        return self._places[key]

    def run(self, rows: slice) -> None:
        """Take one block through all the stages. Its buffers are free again afterwards."""
        made: list[Any] = []
        for stage in self._stages:
            made.append(stage(rows, made))
        self.of_block.clear()
