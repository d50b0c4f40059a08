"""Packing a job for other nodes, and their answers for the way back."""

from __future__ import annotations

import dataclasses
import functools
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

import cloudpickle
import numpy as np

from ...functors.errors import DataError
from ...functors.fingerprint.reach import library
from ...functors.runtime.arrays import Array
from ...workers.job import Job
from ...workers.parcel import Parcel
from ...workers.shared import is_shared
from .reach import reachable_output
from .settings import Settings

# How pickle is to rebuild an object: a function and its arguments.
_Recipe = tuple[Callable[..., object], tuple[object, ...]]
# Gives a recipe for an object, or None to pickle it in the usual way.
_Override = Callable[[object], _Recipe | None]

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# The user's classes that have gone out, by ID, so that their instances come back as themselves.
_shipped_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Shipment:
    """A job on its way. It unpickles anywhere, so a node can tell why the job itself does not.

    Attributes
    ----------
    token
        A name that no other job has.
    python
        The caller's version.
    files
        The paths that workers will open.
    """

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
        packer = _JobPacker()
        try:
            contents = job, Settings.here(), _PickledLast(packer.classes)
            parcel = _pack(contents, packer.override)
        except Exception as error:
            error.add_note(
                "trainmap: on a cluster, kernels and all that they capture must pickle. Open files "
                "inside the kernel, and leave out locks and connections."
            )
            raise
        _shipped_classes.update(packer.classes)
        # A file that is missing here too is no fault of a node, and its reader will tell.
        files = sorted(filter(os.path.exists, packer.files))
        return cls(uuid.uuid4().hex, _PYTHON, files, parcel)

    def open(self) -> tuple[Job, Settings, Mapping[int, type]]:
        """The job, the caller's settings, and the classes for `pack_answer`."""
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


def pack_answer(value: object, classes: Mapping[int, type]) -> Parcel:
    """Pack something for the caller who sent these classes, which go back as references."""
    callers_ids = {id(copy): callers_id for callers_id, copy in classes.items()}

    def override(item: object) -> _Recipe | None:
        if id(item) in callers_ids:
            return _shipped_class, (callers_ids[id(item)],)
        return None

    return _pack(value, override)


def _shipped_class(callers_id: int) -> type:
    return _shipped_classes[callers_id]


def _pack(value: object, override: _Override) -> Parcel:
    return Parcel.of(value, functools.partial(_dumps, override))


def _dumps(
    override: _Override,
    value: object,
    protocol: int,
    *,
    buffer_callback: Callable[[pickle.PickleBuffer], bool],
) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file, protocol, buffer_callback)
    pickler.override = override
    pickler.dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    override: _Override

    def reducer_override(self, value: object) -> object:
        return self.override(value) or super().reducer_override(value)


@dataclasses.dataclass
class _PickledLast:
    """A dict that is still being filled while the things before it are pickled."""

    classes: dict[int, type]

    def __reduce__(self) -> _Recipe:
        return dict, (list(self.classes.items()),)


class _JobPacker:
    """Notes the files and the user's classes in a job, as it is pickled."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self.classes: dict[int, type] = {}
        self._compiled: set[types.CodeType] = set()

    def override(self, value: object) -> _Recipe | None:
        if isinstance(value, np.ndarray):
            return self._shared_array(value) if is_shared(value) else None
        if isinstance(value, types.CodeType):
            return self._code(value)
        if hasattr(type(value), "_numba_type_") and hasattr(value, "__wrapped__"):
            self._compiled.add(value.__wrapped__.__code__)
        elif isinstance(value, type):
            if library(value.__module__) is None:
                self.classes[id(value)] = value
        elif callable(files := getattr(type(value), "files", None)) and _is_ours(value):
            self.files.update(files(value))
        return None

    def _code(self, code: types.CodeType) -> _Recipe | None:
        """Keep the name of its file for tracebacks and logs, which cloudpickle would drop."""
        # A compiled loop is better without, or numba would cache it under a module that only
        # this worker has.
        if code in self._compiled:
            return None
        return marshal.loads, (marshal.dumps(code),)

    def _shared_array(self, array: Array) -> _Recipe | None:
        if array.flags.writeable:  # Should a write get past the refusal, it fails and is not lost.
            return _read_only, (_read_only(array),)

        # A view of a mapped file travels as its place there, since it may exceed the memory.
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not isinstance(whole, np.memmap) or whole.mode != "r":
            return None
        path = str(whole.filename)
        is_plain = type(array) in (np.ndarray, np.memmap)
        if not is_plain or not array.size or not os.path.isfile(path):
            return None
        self.files.add(path)
        start = whole.offset + array.ctypes.data - whole.ctypes.data
        return _view_of_file, (path, array.shape, array.dtype, start, array.strides)


def _is_ours(value: object) -> bool:
    return any(library(kind.__module__) == "trainmap" for kind in type(value).__mro__)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _view_of_file(
    path: str,
    shape: tuple[int, ...],
    dtype: np.dtype[np.generic],
    start: int,
    strides: tuple[int, ...],
) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), start, strides)
