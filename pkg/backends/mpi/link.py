"""Messages between MPI ranks. Waiting for one sleeps, where MPI's own calls would spin."""

from __future__ import annotations

import contextlib
import enum
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...functors.runtime.arrays import Array
from ...functors.runtime.buffers import scratch
from ..cluster.shipping import Parcel
from .abort import abort

T = TypeVar("T")

# Libraries before MPI 4 count bytes in 32 bits.
PIECE = 1 << 30
_INLINE = 1 << 15
_HEAD, _BUFFER = 1, 2
_SHORTEST_NAP = 2e-5


class Kind(enum.IntEnum):
    """What a message says. The first four go to rank 0, the next four from it, `GONE` both ways."""

    HERE = enum.auto()  # The rank has entered a call.
    EVENT = enum.auto()
    ENDED = enum.auto()  # An event that ends a share.
    STOPPED = enum.auto()
    JOB = enum.auto()  # A job is about to be broadcast.
    TASK = enum.auto()
    STOP = enum.auto()
    RETURN = enum.auto()  # The call is over, perhaps with an error.
    GONE = enum.auto()  # The rank's program has ended.


class Message(NamedTuple):
    rank: int
    kind: Kind
    value: Any


def wait_for(poll: Callable[[], T], timeout: float = np.inf, longest_nap: float = 0.02) -> T:
    """Poll until something is true or time is up. Naps grow with the wait, so they add little."""
    start = time.monotonic()
    while not (found := poll()) and (waited := time.monotonic() - start) < timeout:
        time.sleep(min(max(waited / 16, _SHORTEST_NAP), longest_nap))
    return found


@contextlib.contextmanager
def unbroken() -> Iterator[None]:
    """For an exchange that, if left half done, would keep another rank waiting for ever."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        abort()
        raise


class Link:
    """A communicator of our own, so that no message mixes with the program's."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._comm, ready = mpi.COMM_WORLD.Idup()
        wait_for(ready.Test)
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self._sending: list[Any] = []

    def post(self, rank: int, kind: Kind, value: Any = None) -> None:
        """Send a small value, without waiting for it to arrive."""
        head = pickle.dumps((int(kind), value, None), 5)
        self._sending.append(self._comm.Isend(head, rank, _HEAD))

    def send(self, rank: int, kind: Kind, parcel: Parcel) -> None:
        """Send a parcel, with its arrays as they lie in memory."""
        sizes = [len(buffer) for buffer in parcel.buffers]
        with unbroken():
            if sum(sizes) < _INLINE:
                self.post(rank, kind, parcel)
                wait_for(self.sent)
                return
            # Only when the other rank has taken the head do both give their cores to the copying.
            head = pickle.dumps((int(kind), None, sizes), 5)
            wait_for(self._comm.Issend(head, rank, _HEAD).Test, longest_nap=0.002)
            for piece in _pieces(parcel.buffers):
                self._comm.Send(piece, rank, _BUFFER)

    def sent(self) -> bool:
        """Whether all that was posted has left."""
        self._sending = [request for request in self._sending if not request.Test()]
        return not self._sending

    def receive(self) -> Message | None:
        """The next message, if one has come."""
        self.sent()
        status, anyone = self._mpi.Status(), self._mpi.ANY_SOURCE
        # The first probe may only bring the message in.
        if not any(self._comm.Iprobe(anyone, _HEAD, status) for _ in range(2)):
            return None
        with unbroken():
            rank, head = status.source, bytearray(status.count)
            self._comm.Recv(head, rank, _HEAD)
            kind, value, sizes = pickle.loads(head)
            if sizes is not None:
                value = Parcel([scratch((size,), np.uint8) for size in sizes])
                for piece in _pieces(value.buffers):
                    self._comm.Recv(piece, rank, _BUFFER)
        return Message(rank, Kind(kind), value)

    def broadcast(self, buffers: list[Array]) -> None:
        """Fill the buffers of all ranks from those of rank 0."""
        with unbroken():
            wait_for(self._comm.Ibarrier().Test, longest_nap=0.002)
            for piece in _pieces(buffers):
                self._comm.Bcast(piece, 0)


def _pieces(buffers: list[Array]) -> list[Array]:
    return [buffer[at : at + PIECE] for buffer in buffers for at in range(0, len(buffer), PIECE)]
