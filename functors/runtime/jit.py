"""Compiling loops with numba, on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .declared import fingerprinted


@fingerprinted("Loop", derived=" ".join([*functools.WRAPPER_ASSIGNMENTS, "__wrapped__"]))
class _Loop:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    @functools.cached_property
    def _compiled(self) -> Any:
        import numba

        options = {"nogil": True, "error_model": "numpy"}
        try:
            return numba.njit(cache=True, **options)(self._function)
        except RuntimeError:  # No folder can hold the cache, or the function has no file.
            return numba.njit(**options)(self._function)

    @property
    def _numba_type_(self) -> Any:
        """Lets one compiled loop call another."""
        return self._compiled._numba_type_

    def __call__(self, *args: Any) -> Any:
        return self._compiled(*args)

    def __fingerprint__(self) -> dict[str, object]:
        return {"function": self._function}

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = self._function.__qualname__
        # Scripts, however they were started, have names like __main__.
        importable = not self._function.__module__.startswith("__") and "<" not in name
        return name if importable else (_Loop, (self._function,))


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop with numba in the way that is safe for forked workers.

    The loop is compiled on its first call and cached on disk. It releases the GIL, starts no
    threads and keeps the order of its float additions, so its bits do not depend on the CPU.

    Examples
    --------
    >>> @tm.jit
    ... def total(values):
    ...     result = 0.0
    ...     for value in values:
    ...         result += value
    ...     return result
    >>> total(np.arange(4.0))
    6.0
    """
    return _Loop(function)
