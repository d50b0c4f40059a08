"""A call as the ranks other than 0 see it: they run the shares that they are sent."""

from __future__ import annotations

import collections
import time
from typing import Any

import numpy as np

from ...functors.runtime.handles import close_files
from ...workers.blas import one_blas_thread
from ...workers.job import Task, Worker
from ..cluster.runner import Runner
from ..cluster.shipping import Parcel, Shipment
from .link import Kind, Link, Message, unbroken, wait_for

_LOOK_EVERY = 0.02


class Follower:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._inbox: collections.deque[Message] = collections.deque()
        self._stopping = False
        self._looked = 0.0

    def follow(self) -> Message:
        """Work until rank 0 says `RETURN` or `GONE`, and give that message."""
        with unbroken():
            self._link.post(0, Kind.HERE)
            while (message := self._next()).kind is Kind.JOB:
                sizes = message.value
                parcel = Parcel([np.empty(size, np.uint8) for size in sizes])
                self._link.broadcast(parcel.buffers)
                self._work(parcel.open())
                del parcel
            return message

    def _work(self, shipment: Shipment) -> None:
        runner, link = Runner(shipment), self._link

        def emit(event: Any) -> None:
            link.send(0, Kind.EVENT, runner.pack(event))

        orders: Any = self
        worker = Worker(link.rank - 1, emit, orders)
        with one_blas_thread():
            while (message := self._next()).kind is Kind.TASK:
                task: Task = message.value
                if not self[0]:
                    link.send(0, Kind.ENDED, runner.pack(runner.run(task, worker)))
        self._stopping = False
        close_files()
        link.post(0, Kind.STOPPED)

    def _next(self) -> Message:
        wait_for(lambda: self._inbox or self._look())
        return self._inbox.popleft()

    def _look(self) -> bool:
        """Take in what has come, but nothing that belongs to the time after this job."""
        self._looked = time.monotonic()
        while not self._inbox or self._inbox[-1].kind is Kind.TASK:
            if (message := self._link.receive()) is None:
                break
            self._inbox.append(message)
            self._stopping |= message.kind is Kind.STOP
        return bool(self._inbox)

    def __getitem__(self, _: int) -> bool:
        """The order to stop, which a `Worker` asks for before each train."""
        if time.monotonic() - self._looked > _LOOK_EVERY:
            self._look()
        return self._stopping
