"""A call as the ranks other than 0 see it: they run the shares that they are sent.

leader.py shows the exchange.
"""

from __future__ import annotations

import collections
import time

import numpy as np

from ...workers.blas import one_blas_thread
from ...workers.job import Worker
from ...workers.messages import Event
from ...workers.parcel import Parcel
from ..cluster.runner import Runner
from ..cluster.shipping import Shipment
from .link import Kind, Message, RankLink, abort_if_broken, wait_for

# How often a rank that is in a share looks for the order to stop.
_LOOK_EVERY_SECONDS = 0.02


def follow(link: RankLink) -> Message:
    """Work on job after job until rank 0 says `RETURN` or `GONE`, and give that message."""
    inbox = _Inbox(link)
    with abort_if_broken():
        link.post(0, Kind.HERE)
        while (message := inbox.next()).kind is Kind.JOB:
            _work(_receive_job(link, sizes=message.value), link, inbox)
        return message


def _receive_job(link: RankLink, sizes: list[int]) -> Shipment:
    parcel = Parcel([np.empty(size, np.uint8) for size in sizes])
    link.broadcast(parcel)
    shipment: Shipment = parcel.open()
    return shipment


def _work(shipment: Shipment, link: RankLink, inbox: _Inbox) -> None:
    """Run a job's tasks until `STOP`."""
    runner = Runner(shipment)

    def emit(event: Event) -> None:
        link.send(0, Kind.EVENT, runner.pack(event))

    worker = Worker(link.rank - 1, emit, stop=inbox)
    with one_blas_thread():  # Held between shares, since lifting it wakes BLAS threads.
        while (message := inbox.next()).kind is Kind.TASK:
            if not worker.stop[0]:
                link.send(0, Kind.ENDED, runner.pack(runner.run(message.value, worker)))
    runner.close()
    link.post(0, Kind.STOPPED)


class _Inbox:
    """Rank 0's messages in their order. It is also a `StopFlag`, which sees `STOP` behind tasks."""

    def __init__(self, link: RankLink) -> None:
        self._link = link
        self._messages: collections.deque[Message] = collections.deque()
        self._looked_at = 0.0

    def next(self) -> Message:
        """Wait for the next message."""
        wait_for(lambda: bool(self._messages) or self._look())
        return self._messages.popleft()

    def _look(self) -> bool:
        """Take in what has come, but nothing that belongs to the time after this job."""
        self._looked_at = time.monotonic()
        while not self._messages or self._messages[-1].kind is Kind.TASK:
            message = self._link.receive()
            if message is None:
                break
            self._messages.append(message)
        return bool(self._messages)

    def __getitem__(self, zero: int) -> bool:
        """Whether the order to stop has come. A `Worker` asks before each train."""
        if time.monotonic() - self._looked_at > _LOOK_EVERY_SECONDS:
            self._look()
        return bool(self._messages) and self._messages[-1].kind is Kind.STOP
