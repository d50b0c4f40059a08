"""Seconds that this thread has spent on input, for the report."""

from __future__ import annotations

import threading


class _Clock(threading.local):
    reading = 0.0  # All of a store's read.
    decoding = 0.0  # The part of that which went to decompression.


clock = _Clock()
