"""Packing a job for other nodes, and their answers for the way back."""

from __future__ import annotations

import dataclasses
import io
import marshal
import os
import pickle
import socket
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ...functors.errors import DataError
from ...functors.fingerprint.bytecode import library
from ...functors.runtime.arrays import Array
from ...workers.job import Job
from ...workers.shared import is_shared
from .reach import reachable_output
from .settings import Settings

_IN_BAND = 1 << 14
_ALIGNMENT = 16
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# The user's classes that have gone out, so that their instances come back as themselves.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Parcel(NamedTuple):
    """A pickle, and then its large arrays, which are not copied. All are arrays of bytes."""

    buffers: list[Array]

    @classmethod
    def of(cls, value: object, override: Callable[[Any], Any] | None = None) -> Parcel:
        """`override` may give a reduction for an object, or else None."""
        buffers: list[Array] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            small = buffer.raw().nbytes < _IN_BAND
            if not small:
                buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return small

        file = io.BytesIO()
        pickler = _Pickler(file, 5, in_band)
        pickler.override = override
        pickler.dump(value)
        return cls([np.frombuffer(file.getbuffer(), np.uint8), *buffers])

    def open(self) -> Any:
        body, *buffers = self.buffers
        return pickle.loads(body.data, buffers=map(_usable, buffers))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    override: Callable[[Any], Any] | None = None

    def reducer_override(self, value: Any) -> Any:
        return (self.override and self.override(value)) or super().reducer_override(value)


def _usable(buffer: Array) -> Array:
    """A network's buffer may be read-only or begin anywhere."""
    fit = buffer.flags.writeable and buffer.ctypes.data % _ALIGNMENT == 0
    return buffer if fit else buffer.copy()


@dataclasses.dataclass(frozen=True, eq=False)
class Shipment:
    """A job on its way. It opens anywhere, even where the job itself does not."""

    token: str
    python: str
    files: list[str]
    parcel: Parcel

    @classmethod
    def of(cls, job: Job) -> Shipment:
        name = reachable_output(job)
        if name is not None:
            raise ValueError(
                f"A kernel or step reaches a shared array through {name!r}. Shared arrays do not "
                "cross nodes, so what it wrote there would be lost. Return the values from an "
                "apply() step and gather them with tm.reduce and tm.Collect. If the array is "
                "only read, use a .copy() of it."
            )
        packer = _Packer()
        try:
            # The pickler reaches the classes last, when all of them have been met.
            parcel = Parcel.of((job, Settings.here(), _Late(packer.classes)), packer.override)
        except Exception as error:
            error.add_note(
                "trainmap: on a cluster, kernels and all that they capture must pickle. Open files "
                "inside the kernel, and leave out locks and connections."
            )
            raise
        _classes.update(packer.classes)
        return cls(uuid.uuid4().hex, _PYTHON, sorted(filter(os.path.exists, packer.files)), parcel)

    def open(self) -> tuple[Job, Settings, Mapping[int, type]]:
        """The job, the caller's settings, and the classes for `answer`."""
        node = socket.gethostname()
        if self.python != _PYTHON:
            raise RuntimeError(
                f"The node {node} runs Python {_PYTHON}, and the caller {self.python}. Kernels "
                "travel as bytecode, so use the same version everywhere."
            )
        unseen = [path for path in self.files if not os.access(path, os.R_OK)]
        if unseen:
            more = f" (nor {len(unseen) - 1:,} more of the files)" if unseen[1:] else ""
            raise DataError(
                f"The node {node} cannot see {unseen[0]}{more}. Workers open the files "
                "themselves, so these must have the same path on every node."
            )
        try:
            job, settings, classes = self.parcel.open()
        except Exception as error:
            error.add_note(
                f"trainmap: the node {node} cannot load the job. Every node needs the same "
                "versions of Python and of the packages, and your own modules on its path."
            )
            raise
        return job, settings, classes


def answer(value: object, classes: Mapping[int, type]) -> Parcel:
    """Pack something for the caller who sent these classes."""
    keys = {id(kind): key for key, kind in classes.items()}
    return Parcel.of(value, lambda item: id(item) in keys and (_class, (keys[id(item)],)))


def _class(key: int) -> type:
    return _classes[key]


@dataclasses.dataclass
class _Late:
    classes: dict[int, type]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.classes.items()),)


class _Packer:
    """Notes the files and the user's classes in a job, as it is pickled."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self.classes: dict[int, type] = {}
        self._compiled: set[types.CodeType] = set()

    def override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, types.CodeType):
            # cloudpickle would drop the file's name from tracebacks and logs. A compiled loop is
            # better without, or numba would cache it under a module that only this worker has.
            return value not in self._compiled and (marshal.loads, (marshal.dumps(value),))
        if hasattr(type(value), "_numba_type_") and hasattr(value, "__wrapped__"):
            self._compiled.add(value.__wrapped__.__code__)
        elif isinstance(value, type):
            if library(value.__module__) is None:
                self.classes[id(value)] = value
        elif callable(getattr(type(value), "files", None)) and _is_ours(value):
            self.files.update(value.files())
        return None

    def _array(self, array: Array) -> Any:
        if not is_shared(array):
            return None
        if array.flags.writeable:  # Should a write get past the refusal, it fails and is not lost.
            return _read_only, (_read_only(array),)
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if (
            isinstance(root, np.memmap)
            and root.mode == "r"
            and type(array) in (np.ndarray, np.memmap)
        ):
            path = str(root.filename)
            if array.size and os.path.isfile(path):  # It may be far larger than the memory.
                self.files.add(path)
                start = root.offset + array.ctypes.data - root.ctypes.data
                return _mapped, (path, array.shape, array.dtype, start, array.strides)
        return None


def _is_ours(value: object) -> bool:
    return any(library(kind.__module__) == "trainmap" for kind in type(value).__mro__)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _mapped(path: str, shape: Any, dtype: Any, start: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), start, strides)
