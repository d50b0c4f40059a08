"""The options that every call shares."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

Progress = bool | Callable[[float, float], object] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """See `trainmap.map` for their meanings."""

    workers: int | None = None
    backend: Any = "processes"
    progress: Progress = None
    on_error: str = "raise"
    timeout: float | None = None
    retries: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        if self.workers is not None:
            self._whole("workers", 1)
        self._whole("retries", 0)
        self._whole("seed", 0)
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {self.on_error!r}.")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout}.")

    def _whole(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
        object.__setattr__(self, name, int(value))

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"
