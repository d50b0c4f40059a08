"""Reducers whose rows leave the engine in the workers, such as `trainmap.Write`.

A share hands back a small *receipt* in place of a state. Only receipts that reach the collector
count, so whatever a discarded or replayed attempt has put out is never used.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ..functors.columns.field import Field
from ..functors.events.frame_list import FrameList
from ..reducers.base import Arrays, Batch, Reducer, Slot

if TYPE_CHECKING:
    import xarray

    from ..planning.inputs import Feed


@runtime_checkable
class ShareWriter(Protocol):
    """One attempt at a share. It stands in for the reducer's state."""

    def update(self, batch: Batch) -> None:
        """Take a batch. An error here would be laid at a train's door, so do nothing else."""

    def add_frames(self, frames: FrameList) -> None:
        """Take the frames of some trains' events, also those without any.

        They label the rows of the next batch, whose own `Batch.index` and `Batch.frame` are 0.
        """

    def flush(self) -> None:
        """Put out the batches taken so far."""

    def receipt(self) -> Arrays:
        """Make all that was put out last."""


WriterMaker = Callable[[int], AbstractContextManager[ShareWriter]]


class OpenSink(Protocol):
    """A sink during one call. `writers` travels to the workers, and takes a share's number."""

    @property
    def writers(self) -> WriterMaker: ...

    def resume(self, receipts: Sequence[Arrays], finished: bool) -> None:
        """Raise unless the work can go on from these receipts, which may be none."""

    def take(self, receipts: Sequence[Arrays]) -> None:
        """Put the shares that are done into the output, while the workers go on."""

    def publish(self, receipts: Sequence[Arrays], facts: Mapping[str, Any]) -> None:
        """Complete the output."""

    def dataset(self, receipts: Sequence[Arrays], final: bool) -> xarray.Dataset:
        """The reducer's entry in the result."""


class Sink(Reducer):
    """A reducer without a state. Its `update` serves only the trials that look for a bad train."""

    ordered = True

    def state(self, field: Field) -> Mapping[str, Slot]:
        return {}

    def update(self, state: Arrays, batch: Batch) -> None:
        pass

    def open(self, feed: Feed, shares: int, resumable: bool) -> AbstractContextManager[OpenSink]:
        """Get ready for a call. If `resumable`, a later call may come with its receipts."""
        raise NotImplementedError
