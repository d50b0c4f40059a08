"""What a column says about itself, so that plans need not know its class."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Protocol

SLIGHT_BYTES = 256


class Packing(Protocol):
    """How rows are stored. A store may have to open a file to tell."""

    @property
    def compressed(self) -> bool: ...

    @property
    def multi_row_chunks(self) -> bool: ...


@dataclasses.dataclass(frozen=True)
class Traits:
    """A column has its own traits, and those of all that it reads.

    Attributes
    ----------
    computes
        Whether reading it runs a step, which the planning process must not do.
    opaque
        Whether that step is a user's function, whose cost is unknown.
    largest_row
        The bytes of its own rows, or of the largest rows behind them.
    stores
        Where its rows come from. They are asked only when a plan needs to know.
    """

    computes: bool = False
    opaque: bool = False
    largest_row: int = 0
    stores: tuple[Packing, ...] = ()

    @classmethod
    def combined(cls, parts: Sequence[Traits]) -> Traits:
        """The traits of a column that has all of these."""
        stores = {id(store): store for part in parts for store in part.stores}
        return cls(
            computes=any(part.computes for part in parts),
            opaque=any(part.opaque for part in parts),
            largest_row=max(part.largest_row for part in parts),
            stores=tuple(stores.values()),
        )

    @property
    def slight(self) -> bool:
        """Whether it is a small stored value such as a cell ID, best read for many rows at once."""
        return not self.computes and self.largest_row <= SLIGHT_BYTES

    @property
    def multi_row_chunks(self) -> bool:
        """Whether neighbouring rows are decoded together, so that scattered rows are dear."""
        return any(store.multi_row_chunks for store in self.stores)

    @property
    def compressed(self) -> bool:
        """Whether a whole chunk must be decoded to give part of a row."""
        return self.multi_row_chunks or any(store.compressed for store in self.stores)


PLAIN = Traits()
