"""What code reads by itself: environment variables, files, and names that it computes."""

from __future__ import annotations

import dis
import os
from collections.abc import Collection
from types import CodeType

from ..runtime.bytecode import ATTRIBUTE_LOADS, OUTER_LOADS, instructions, nested_codes
from .contents import Contents

# `opened.py` sees the files that are opened through Python or h5py. These calls read in other ways,
# and are known by name alone, since the library may be imported within the function.
_UNSEEN_READERS = {"listdir", "scandir", "glob", "rglob", "iterdir", "open_run", "RunDirectory"}
_UNSEEN_READERS |= {"read_hdf", "read_parquet", "read_sql", "urlopen", "connect", "check_output"}
_UNSEEN_READERS |= {"open_dataset", "open_dataarray", "load_dataset", "load_dataarray"}
_UNSEEN_READERS |= {"open_zarr", "open_array", "open_group"}
_UNSEEN_METHODS = {("zarr", "open"), ("zarr", "load"), ("netCDF4", "Dataset"), ("cv2", "imread")}
_UNSEEN_METHODS |= {("tables", "open_file"), ("subprocess", "run"), ("subprocess", "Popen")}
_NAMING = (*OUTER_LOADS, *ATTRIBUTE_LOADS, "IMPORT_FROM", "LOAD_FAST")
_DYNAMIC_BUILTINS = {"eval", "exec", "globals", "__import__"}


def read_from_outside(code: CodeType, users_names: Collection[str] = ()) -> Contents:
    """The environment variables that code names, and a phrase for all else that it reads.

    `users_names` are known to mean the user's own functions, which are looked into separately.
    """
    contents = Contents()
    for inner in nested_codes(code):
        steps = instructions(inner)
        for at, step in enumerate(steps):
            if step.opname in _NAMING and step.argval not in users_names:
                _note(steps, at, contents)
    return contents


def is_reader(name: str) -> bool:
    """Whether a library's function of this name reads in a way that cannot be seen."""
    return name in _UNSEEN_READERS


def _note(steps: list[dis.Instruction], at: int, contents: Contents) -> None:
    step, name = steps[at], steps[at].argval
    owner = steps[at - 1].argval if step.opname in ATTRIBUTE_LOADS else None
    if owner in ("self", "cls"):
        return
    if name in ("environ", "getenv") and step.opname != "IMPORT_FROM":
        variable = _literal_argument(steps[at + 1 : at + 4])
        if variable is None:
            contents.unseen.append("reads an environment variable whose name it computes")
        else:
            contents.second[f"the environment variable {variable}"] = os.environ.get(variable)
    elif step.opname == "LOAD_FAST":
        return  # Any other local variable may have such a name by chance.
    elif name in _UNSEEN_READERS or (owner, name) in _UNSEEN_METHODS:
        contents.unseen.append(f"reads with {name}()")
    elif name == "import_module" or (name in _DYNAMIC_BUILTINS and step.opname in OUTER_LOADS):
        contents.unseen.append(f"finds its values with {name}()")
    elif (owner, name) == ("sys", "modules"):
        contents.unseen.append("finds its values in sys.modules")


def _literal_argument(following: list[dis.Instruction]) -> str | None:
    """The text in ``["TEXT"]``, ``("TEXT")`` or ``.get("TEXT")``, if that is what follows."""
    steps = [step for step in following if step.opname not in (*ATTRIBUTE_LOADS, "PUSH_NULL")]
    if len(steps) < 2 or steps[0].opname != "LOAD_CONST" or not isinstance(steps[0].argval, str):
        return None
    return steps[0].argval
