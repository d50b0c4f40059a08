"""Messages over a worker's own socket. Arrays travel beside the pickle, without a copy."""

from __future__ import annotations

import os
import pickle
import socket
import struct
import threading
import weakref
from collections.abc import Generator
from typing import Any

import numpy as np

from ...functors.runtime.buffers import scratch

_HEAD = struct.Struct("=QQ")
_IN_BAND = 1 << 14

_open: weakref.WeakSet[Wire] = weakref.WeakSet()


class Wire:
    """One end of a connection. Reading can go piece by piece, so a dying peer blocks nobody."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.ended = False
        self._sending = threading.RLock()
        self._reader = self._read()
        self._wanted = next(self._reader)
        self._messages: list[Any] = []
        _open.add(self)

    def send(self, message: Any) -> None:
        buffers: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _IN_BAND:
                return True
            buffers.append(buffer.raw())
            return False

        body = pickle.dumps(message, 5, buffer_callback=in_band)
        sizes = struct.pack(f"={len(buffers)}Q", *(buffer.nbytes for buffer in buffers))
        with self._sending:
            self.socket.sendall(_HEAD.pack(len(body), len(buffers)) + sizes + body)
            for buffer in buffers:
                self.socket.sendall(buffer)

    def receive(self, *, wait: bool, most: int = 1) -> list[Any]:
        """Up to `most` whole messages. Without `wait`, only those that have arrived."""
        try:
            while not self.ended and len(self._messages) < most:
                self._fill(0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        except BaseException:  # Such as Ctrl-C. The place in the stream is lost.
            self.ended = True
            raise
        messages, self._messages = self._messages, []
        return messages

    def _fill(self, flags: int) -> None:
        try:
            size = self.socket.recv_into(self._wanted, 0, flags)
        except ConnectionError:
            size = 0
        self.ended = size == 0
        self._wanted = self._wanted[size:]
        while not len(self._wanted):
            self._wanted = next(self._reader)

    def _read(self) -> Generator[memoryview]:
        """Yields the memory to fill next."""
        while True:
            yield (head := memoryview(bytearray(_HEAD.size)))
            length, count = _HEAD.unpack(head)
            yield (body := memoryview(bytearray(8 * count + length)))
            buffers = [
                scratch((size,), np.uint8) for size in struct.unpack_from(f"={count}Q", body)
            ]
            yield from (buffer.data for buffer in buffers)
            self._messages.append(pickle.loads(body[8 * count :], buffers=buffers))
            del buffers

    def close(self) -> None:
        self.ended = True
        self.socket.close()
        self._reader.close()


def _close_inherited() -> None:
    """A copy of a socket in another process would hide its owner's death."""
    for wire in list(_open):
        wire.socket.close()


os.register_at_fork(after_in_child=_close_inherited)
