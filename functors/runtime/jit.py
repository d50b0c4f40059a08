"""Compiling loops with numba, on first use.

numba builds the globals that a loop reads, and the helpers that it calls, into the machine code.
Its cache on disk does not notice when they change. So a loop is cached under a name that holds a
digest of them, and a user's loop checks them on each call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import hashlib
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .arrays import Array, is_masked
from .bytecode import essence, reads
from .garbage import collector_paused

_PROJECT = __name__.partition(".")[0]
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# From Python 3.14, a slice such as ``[1:]`` is among the constants of the code.
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, type(Ellipsis), slice)
_SCALARS = (*_CONSTANTS, np.generic, np.dtype)
_MOST_BYTES_COPIED = 10**6  # numba reads a larger array where it lies, and cannot cache that.
_UNSET = object()


@dataclasses.dataclass
class _Inputs:
    """All that numba builds into a loop and its helpers.

    Attributes
    ----------
    variables
        A function that gives each one's value, and the value that it had.
    arrays
        Each small array, and the bytes that it had.
    dispatchers
        The helpers that the user compiled with numba itself, callers first.
    texts
        They identify all this to another process, unless `cacheable` is False.
    """

    variables: list[tuple[Callable[[], object], object]] = dataclasses.field(default_factory=list)
    arrays: list[tuple[Array, bytes]] = dataclasses.field(default_factory=list)
    dispatchers: list[Any] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)
    cacheable: bool = True
    _functions: set[FunctionType] = dataclasses.field(default_factory=set)

    def changed(self) -> bool:
        if any(current() is not value for current, value in self.variables):
            return True
        return any(array.tobytes() != contents for array, contents in self.arrays)

    def digest(self) -> str:
        return hashlib.sha256(repr(self.texts).encode()).hexdigest()[:16]

    def add_function(self, function: FunctionType) -> None:
        self.texts.append(function.__qualname__)
        if function in self._functions:
            return
        self._functions.add(function)
        self._add_value((essence(function.__code__), function.__defaults__))
        for name, attributes in sorted({read[:2] for read in reads(function.__code__)}):
            value = self._watch(_getter(function, name))
            for attribute in attributes:
                if isinstance(value, ModuleType):
                    self._add_value(value)
                    getattr(value, attribute, None)  # It may be loaded on first use.
                    value = self._watch(functools.partial(vars(value).get, attribute, _UNSET))
            self._add_value(value)

    def _watch(self, current: Callable[[], object]) -> object:
        self.variables.append((current, current()))
        return self.variables[-1][1]

    def _add_value(self, value: Any) -> None:
        if isinstance(value, (*_SCALARS, enum.Enum, np.ufunc)):
            self.texts.append(repr(value))
        elif isinstance(value, tuple | frozenset):
            self.texts.append(f"{len(value)} of {getattr(value, '_fields', None)}")
            for item in value if isinstance(value, tuple) else sorted(value, key=repr):
                self._add_value(item)
        elif isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES_COPIED:
            self.arrays.append((value, value.tobytes()))
            contents = hashlib.sha256(self.arrays[-1][1]).hexdigest()
            self.texts.append(f"{value.dtype} {value.shape} {value.strides} {contents}")
            self.cacheable &= value.flags.c_contiguous or value.flags.f_contiguous
        elif isinstance(value, ModuleType):
            self.texts.append(f"{value.__name__} {vars(value).get('__version__')}")
        elif isinstance(value, _Loop):
            self.add_function(value.function)
        elif callable(value) and _is_ours(value):
            # An intrinsic writes machine code with the help of its module, so all of that counts.
            source = Path(str(sys.modules[value.__module__].__file__)).read_bytes()
            self.texts.append(
                f"{getattr(value, '__name__', '')} {hashlib.sha256(source).hexdigest()}"
            )
        elif _is_built_in(value):
            self.texts.append(str(getattr(value, "__qualname__", value is _UNSET or value)))
        else:
            self.cacheable = False
            self._add_foreign(value)

    def _add_foreign(self, value: Any) -> None:
        """Watch what can be watched of a helper that another tool compiles."""
        if isinstance(getattr(value, "py_func", None), FunctionType):
            if value.py_func not in self._functions and hasattr(value, "recompile"):
                self.dispatchers.append(value)
            self.add_function(value.py_func)


def _getter(function: FunctionType, name: str) -> Callable[[], object]:
    """A function that gives the present value of one of a function's outer variables."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        return functools.partial(getattr, cells[name], "cell_contents")
    return functools.partial(function.__globals__.get, name, _UNSET)


def _is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == _PROJECT


def _is_built_in(value: object) -> bool:
    """Whether numba has its own form of this function or type, which its version stands for."""
    if value is _UNSET:  # A built-in such as ``range``.
        return True
    home = getattr(value, "__module__", None) or ""
    package = home.partition(".")[0]
    return callable(value) and (package in ("numpy", "numba") or package in sys.stdlib_module_names)


class _LabelledFiles:
    """numba's files of one function, where the code itself says what it was compiled for.

    numba numbers those files, and lists their types in an index. Two processes can take the same
    number for different types, after which the index of one points to the code of the other.
    """

    def __init__(self, files: Any, version: str) -> None:
        self._files = files
        self._version = version

    def save(self, key: object, code: object) -> None:
        self._files.save(key, ((self._version, key), code))

    def load(self, key: object) -> object:
        found = self._files.load(key)
        if found is None or found[0] != (self._version, key):
            return None
        return found[1]

    def flush(self) -> None:
        self._files.flush()


class _ForgivingCache:
    """numba's cache of one function, where a file that cannot be used counts as absent."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return self._cache.load_overload(signature, context)
        except Exception:
            with contextlib.suppress(Exception):
                self._cache.flush()  # An empty index takes the place of the damaged one.
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(Exception):
            self._cache.save_overload(signature, compiled)


def _compile(function: FunctionType, inputs: _Inputs, **more_options: bool) -> Any:
    import numba

    from .wide_vectors import WideCompiler

    options = {**_OPTIONS, **more_options, "pipeline_class": WideCompiler}
    if inputs.cacheable:
        named = FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        named.__qualname__ = f"{function.__qualname__}_{inputs.digest()}"  # It names the files.
        # The error means that no folder can hold the cache, or that the function has no file.
        with contextlib.suppress(RuntimeError, OSError):
            cached = numba.njit(cache=True, **options)(named)
            cache: Any = getattr(cached, "_cache", None)
            if hasattr(cache, "_cache_file"):  # Should numba rename these, loops go uncached.
                cache._cache_file = _LabelledFiles(cache._cache_file, numba.__version__)
                cached._cache = _ForgivingCache(cache)
                return cached
    return numba.njit(**options)(function)


class _Loop:
    """A function that is compiled on its first call, and again when its inputs have changed."""

    def __init__(self, function: FunctionType) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._compiled: Any = None
        self._inputs = _Inputs()
        # The project's own loops read only constants, and are called too often to check.
        self._may_change = not _is_ours(function)
        self._run: Callable[..., Any] = self._check_and_run

    def _current(self) -> Any:
        if self._compiled is None or (self._may_change and self._inputs.changed()):
            inputs = _Inputs()
            inputs.add_function(self.function)
            if self._compiled is not None:
                for helper in reversed(inputs.dispatchers):
                    helper.recompile()
            self._compiled = _compile(self.function, inputs)
            self._inputs = inputs
        return self._compiled

    @property
    def _numba_type_(self) -> object:
        """Lets one compiled loop call another."""
        return (self._current() if self._may_change else self._helper)._numba_type_

    @functools.cached_property
    def _helper(self) -> Any:
        """The loop without its entry from Python, which takes as long to compile as the rest."""
        return _compile(self.function, _Inputs(cacheable=False), no_cpython_wrapper=True)

    def _check_and_run(self, *args: Any) -> Any:
        if self._may_change:
            # numba takes no masked arrays. Those of trainmap hold 0 in their bad pixels.
            plain = [each.filled(0) if is_masked(each) else each for each in args]
            return self._current()(*plain)
        with collector_paused():
            self._run = self._current()
            return self._run(*args)

    # Loops are called for every block. Unlike a method, this adds no Python call to theirs.
    __call__: Callable[..., Any] = property(operator.attrgetter("_run"))  # type: ignore[assignment]

    def __fingerprint__(self) -> dict[str, object]:
        return {"function": self.function}

    def __reduce__(self) -> str | tuple[object, ...]:
        name = self.function.__qualname__
        # Scripts, however they were started, have names like __main__.
        importable = not self.function.__module__.startswith("__") and "<" not in name
        return name if importable else (_Loop, (self.function,))


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop with numba in the way that is safe for forked workers.

    The loop is compiled on its first call and cached on disk. It releases the GIL, starts no
    threads and keeps the order of its float additions, so its bits do not depend on the CPU.

    It is compiled again when a global that it reads, or a helper that it calls, has changed. Each
    call checks that, so pass large arrays and values that change often as arguments.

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
    if not isinstance(function, FunctionType):
        raise TypeError(f"tm.jit compiles a plain function, not a {type(function).__name__}.")
    return _Loop(function)


def dispatcher(loop: Callable[..., Any]) -> Callable[..., Any]:
    """numba's own form of one of the project's loops. Calling it runs no Python."""
    assert isinstance(loop, _Loop)
    compiled: Callable[..., Any] = loop._current()
    return compiled
