"""Messages over a worker's own socket. Arrays travel beside the pickle, without a copy.

A message is a `Parcel`. It goes as a header, the sizes of its arrays, its pickle and its arrays.
"""

from __future__ import annotations

import os
import socket
import struct
import threading
import weakref
from collections.abc import Generator
from typing import Generic, TypeVar

import numpy as np

from ...functors.runtime.buffers import scratch
from ...workers.parcel import Parcel

Sent = TypeVar("Sent")
Received = TypeVar("Received")

_HEADER = struct.Struct("=QQ")  # The bytes of the pickle, and the number of arrays.
_SIZE = struct.Struct("=Q")

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Connection(Generic[Sent, Received]):
    """One end of a socket. Reading can go piece by piece, so a dying peer blocks nobody.

    Attributes
    ----------
    ended
        Whether nothing more can be received.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.ended = False
        self._sending = threading.RLock()  # A kernel's own threads may log.
        self._messages: list[Received] = []
        self._parser = self._parse()
        self._unfilled = next(self._parser)
        _open_sockets.add(end)

    def send(self, message: Sent) -> None:
        pickled, *arrays = Parcel.of(message).buffers
        header = _HEADER.pack(len(pickled), len(arrays))
        for array in arrays:
            header += _SIZE.pack(len(array))
        with self._sending:
            self.socket.sendall(header + pickled.data)  # Most messages are this one write.
            for array in arrays:
                self.socket.sendall(array.data)

    def receive(self, *, wait: bool, most: int = 1) -> list[Received]:
        """Up to `most` whole messages. Without `wait`, only those that have arrived."""
        flags = 0 if wait else socket.MSG_DONTWAIT
        try:
            while not self.ended and len(self._messages) < most:
                self._read_some(flags)
        except BlockingIOError:
            pass
        except BaseException:  # Such as Ctrl-C. The place in the stream is lost.
            self.ended = True
            raise
        messages, self._messages = self._messages, []
        return messages

    def _read_some(self, flags: int) -> None:
        try:
            size = self.socket.recv_into(self._unfilled, 0, flags)
        except ConnectionError:
            size = 0
        self.ended = size == 0
        self._unfilled = self._unfilled[size:]
        while not len(self._unfilled):
            self._unfilled = next(self._parser)

    def _parse(self) -> Generator[memoryview]:
        """Yields the memory to fill next, and goes on when that is full."""
        header = memoryview(bytearray(_HEADER.size))
        while True:
            yield header
            pickle_bytes, array_count = _HEADER.unpack(header)
            pickle_start = array_count * _SIZE.size
            body = memoryview(bytearray(pickle_start + pickle_bytes))
            yield body
            buffers = [np.frombuffer(body[pickle_start:], np.uint8)]
            for (size,) in _SIZE.iter_unpack(body[:pickle_start]):
                buffers.append(scratch((size,), np.uint8))
                yield buffers[-1].data
            self._messages.append(Parcel(buffers).open())
            del buffers  # So that they can be used again as soon as the message is done with.

    def close(self) -> None:
        self.ended = True
        self.socket.close()
        self._parser.close()


def _close_inherited() -> None:
    """A copy of a socket in another process would hide its owner's death."""
    for end in list(_open_sockets):
        end.close()


os.register_at_fork(after_in_child=_close_inherited)
