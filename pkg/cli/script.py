"""A user's analysis, in a Python file."""

from __future__ import annotations

import dataclasses
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import trainmap as tm

from ..engine.call import Call
from ..workers.options import Options
from .errors import SCRIPT_MODULE, Failure

_FUNCTIONS = ("prepare", "kernel", "plot")
_LARGEST = 16 << 20


@dataclasses.dataclass(frozen=True)
class Script:
    """What the file defines, and None for what it does not."""

    path: str
    prepare: Callable[[tm.Functor], Any] | None
    kernel: Callable[[int, Any, Any], Any] | None
    plot: Callable[[tm.Result, Any], object] | None
    reducers: Any

    @classmethod
    def load(cls, path: str, *, travels: bool = False) -> Script:
        """Run the file. If it `travels`, workers on other nodes need no copy of it."""
        if os.path.isdir(path):
            raise Failure(f"{path} is a folder. Give the Python file first, and then the data.")
        with open(path, "rb") as file:
            text = file.read(_LARGEST + 1)
        if len(text) > _LARGEST or b"\0" in text:
            raise Failure(f"{path} is no Python file in UTF-8. Give that first, then the data.")
        module = sys.modules[SCRIPT_MODULE] = types.ModuleType(SCRIPT_MODULE)
        module.__file__ = path
        sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        if travels:
            import cloudpickle

            cloudpickle.register_pickle_by_value(module)
        found = {name: vars(module).get(name) for name in (*_FUNCTIONS, "reducers")}
        for name in _FUNCTIONS:
            if not (found[name] is None or callable(found[name])):
                raise Failure(f"{name} in {path} must be a function.")
        if all(found[name] is None for name in ("prepare", "kernel", "reducers")):
            raise Failure(
                f"{path} defines none of kernel(index, train_id, data), prepare(source) and "
                "reducers. See 'trainmap run --help'."
            )
        return cls(path, **found)

    def steps(self, source: tm.Functor) -> tm.Functor:
        if self.prepare is not None:
            if (prepared := self.prepare(source)) is None:
                raise Failure(f"prepare(source) in {self.path} must return the new source.")
            source = tm.trains(prepared)
        return source if self.kernel is None else source.apply(self.kernel)

    def reducers_for(
        self, given: tm.Functor, source: tm.Functor, options: Mapping[str, Any]
    ) -> Mapping[Any, tm.Reducer] | None:
        """Its own, or a `Collect` of each field that its steps add to those `given`.

        Under MPI, ranks other than 0 may get None.
        """
        if self.reducers is not None:
            if not isinstance(self.reducers, Mapping):
                raise Failure(
                    f"reducers in {self.path} must be a dict, such as {{'total': tm.Sum()}}."
                )
            return self.reducers
        known = {field.name for field in dataclasses.fields(Options)}
        with Call(Options(**{key: options[key] for key in known & set(options)})) as call:
            if call.backend.follow():
                return None
            bundle = call.bind(source)
        computed = [name for name in bundle.visible if bundle.columns[name].traits.computes]
        before = given.fields
        names = [name for name in computed if name not in before] or computed
        if bundle.fields_unknown or not names:
            raise Failure(
                f"{self.path} computes nothing to keep. Return a value or a dict of values from "
                "kernel(), or define reducers."
            )
        return {name: tm.Collect(name) for name in names}
