"""The options that every call shares."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable

from ..functors.runtime.machine import default_workers

Progress = bool | Callable[[float, float], object] | None

# More than any node has cores. A mistyped number would otherwise fork until the node gives out.
MOST_LOCAL_WORKERS = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """See `trainmap.map` for their meanings."""

    workers: int | None = None
    backend: object = "processes"
    progress: Progress = None
    on_error: str = "raise"
    timeout: float | None = None
    retries: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        if self.workers is not None:
            self._make_whole("workers", 1)
        self._make_whole("retries", 0)
        self._make_whole("seed", 0)
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {self.on_error!r}.")
        is_positive = isinstance(self.timeout, numbers.Real) and float(self.timeout) > 0
        if self.timeout is not None and not is_positive:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")

    def _make_whole(self, name: str, least: int) -> None:
        """Check that an option is an integer, and turn one of NumPy's into Python's."""
        value = getattr(self, name)
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
        object.__setattr__(self, name, int(value))

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    def local_workers(self) -> int:
        """How many processes or threads to use on this node."""
        if self.workers is None:
            return default_workers()
        if self.workers > MOST_LOCAL_WORKERS:
            raise ValueError(
                f"workers={self.workers} is above the limit of {MOST_LOCAL_WORKERS} on one node. "
                f"This process may use {default_workers()} cores, which is the default."
            )
        return self.workers
