"""Messages between MPI ranks. Waiting for one sleeps, where MPI's own calls would spin.

A message starts with a small pickled head. If it has large buffers, the head gives their sizes,
and they follow as they lie in memory.
"""

from __future__ import annotations

import contextlib
import enum
import math
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ...functors.runtime.arrays import Array
from ...functors.runtime.buffers import scratch
from ...workers.parcel import Parcel
from .abort import abort

if TYPE_CHECKING:
    from mpi4py.MPI import Request

T = TypeVar("T")

# A smaller parcel travels inside its head.
_LEAST_APART = 1 << 15
_HEAD_TAG = 1
_BUFFER_TAG = 2
_SHORTEST_NAP_SECONDS = 2e-5
# The longest nap of a rank that another is about to wait for.
_ALERT_NAP_SECONDS = 0.002


class Kind(enum.IntEnum):
    """What a message says, and what its value is. leader.py shows their order."""

    # To rank 0.
    HERE = enum.auto()  # The rank has entered a call.
    EVENT = enum.auto()  # The `Parcel` of an event in a share.
    ENDED = enum.auto()  # The `Parcel` of the event that ends a share.
    STOPPED = enum.auto()  # The rank is done with the job.
    # From rank 0.
    JOB = enum.auto()  # The sizes of a job's buffers, which are about to be broadcast.
    TASK = enum.auto()  # A `Task`.
    STOP = enum.auto()  # The job is over.
    RETURN = enum.auto()  # The call is over, with a `Packed` error or with None.
    # Both ways.
    GONE = enum.auto()  # The rank's program has ended.


class Message(NamedTuple):
    """The type of `value` depends on `kind`."""

    rank: int
    kind: Kind
    value: Any


def wait_for(poll: Callable[[], T], timeout: float = math.inf, longest_nap: float = 0.02) -> T:
    """Poll until something is true or time is up. Naps grow with the wait, so they add little."""
    start = time.monotonic()
    while True:
        found = poll()
        waited = time.monotonic() - start
        if found or waited >= timeout:
            return found
        nap = max(waited / 16, _SHORTEST_NAP_SECONDS)
        time.sleep(min(nap, longest_nap))


@contextlib.contextmanager
def abort_if_broken() -> Iterator[None]:
    """For an exchange that, if left half done, would keep another rank waiting for ever."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        abort()
        raise


class RankLink:
    """A communicator of our own, so that no message mixes with the program's.

    Attributes
    ----------
    piece_bytes
        The most in one transfer, since libraries before MPI 4 count bytes in 32 bits. All ranks
        must have the same.
    """

    piece_bytes = 1 << 30

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._comm, duplication = MPI.COMM_WORLD.Idup()
        wait_for(duplication.Test)
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self._posted: list[Request] = []

    def post(self, rank: int, kind: Kind, value: object = None) -> None:
        """Send a small value, without waiting for it to arrive."""
        head = pickle.dumps((int(kind), value, None), 5)
        self._posted.append(self._comm.Isend(head, rank, _HEAD_TAG))

    def send(self, rank: int, kind: Kind, parcel: Parcel) -> None:
        """Send a parcel, and wait until it has left."""
        with abort_if_broken():
            if sum(parcel.sizes) < _LEAST_APART:
                self.post(rank, kind, parcel)
                wait_for(self.all_sent)
                return
            # Only when the other rank has taken the head do both give their cores to the copying.
            head = pickle.dumps((int(kind), None, parcel.sizes), 5)
            taken = self._comm.Issend(head, rank, _HEAD_TAG)
            wait_for(taken.Test, longest_nap=_ALERT_NAP_SECONDS)
            for piece in self._pieces(parcel):
                self._comm.Send(piece, rank, _BUFFER_TAG)

    def all_sent(self) -> bool:
        """Whether all that was posted has left."""
        self._posted = [request for request in self._posted if not request.Test()]
        return not self._posted

    def receive(self) -> Message | None:
        """The next message, if one has come."""
        self.all_sent()  # MPI moves posted messages only while it is asked about them.
        status = self._mpi.Status()
        # The first probe may only bring the message in.
        if not any(self._comm.Iprobe(self._mpi.ANY_SOURCE, _HEAD_TAG, status) for _ in range(2)):
            return None
        with abort_if_broken():
            rank = status.source
            head = bytearray(status.count)
            self._comm.Recv(head, rank, _HEAD_TAG)
            kind, value, sizes = pickle.loads(head)
            if sizes is not None:
                value = Parcel([scratch((size,), np.uint8) for size in sizes])
                for piece in self._pieces(value):
                    self._comm.Recv(piece, rank, _BUFFER_TAG)
        return Message(rank, Kind(kind), value)

    def broadcast(self, parcel: Parcel) -> None:
        """Fill the buffers of all ranks from those of rank 0."""
        with abort_if_broken():
            # Ranks that come early sleep here, where they would spin in the broadcast.
            wait_for(self._comm.Ibarrier().Test, longest_nap=_ALERT_NAP_SECONDS)
            for piece in self._pieces(parcel):
                self._comm.Bcast(piece, 0)

    def _pieces(self, parcel: Parcel) -> Iterator[Array]:
        for buffer in parcel.buffers:
            for start in range(0, len(buffer), self.piece_bytes):
                yield buffer[start : start + self.piece_bytes]
