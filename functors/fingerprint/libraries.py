"""The objects of libraries whose pickled state would not do.

Some hold handles, some fill caches as they are used, and some name a file in place of its data.
No library is imported here unless one of its objects is at hand.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from .contents import Contents
from .hdf5 import open_node
from .reach import attached_to, library

if TYPE_CHECKING:
    import pandas
    import xarray

# What pyFAI fills in as it works, or has in its configuration already.
_PYFAI_WORKING = {"_cached_array", "engines", "_sem", "_lock", "_dssa_order", "param", "shape"}
_PYFAI_WORKING |= {"_mask", "_mask_crc", "_flatfield_crc", "_darkcurrent_crc", "_splineCache"}
_PYFAI_WORKING |= {"_pixel_corners", "_transmission_normal", "_parallax", "_sensor", "spline"}


def of_library(value: Any) -> Contents | None:
    """The contents of an object that is known here, in place of its pickled state."""
    package = type(value).__module__.partition(".")[0]
    if library(package) is not None and (inner := _compiled_or_memoised(value)) is not None:
        return inner
    if package == "h5py" and getattr(value, "id", None) and hasattr(value, "file"):
        return open_node(value)
    if package == "numpy" and type(value).__name__ == "NpzFile":
        return _of_npz(value)
    if package == "extra_data":
        return _of_extra_data(value)
    if package == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "ndim"):
        return _of_pandas(value)
    if package == "xarray" and hasattr(value, "coords"):
        return _of_xarray(value)
    if package == "pyFAI" and hasattr(value, "get_config"):
        return _of_pyfai(value)
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return Contents({"type": str(value.dtype), "shape": tuple(value.shape), "values": flat})
    return None


def beyond_pickle(value: Any) -> Contents:
    """What an object depends on that its pickled state only points to."""
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    if "zarr" in packages and hasattr(value, "store_path"):
        return _of_zarr(value.store_path.store, value.store_path.path)
    if "xarray" in packages and type(value).__name__ == "CachingFileManager":
        paths = [path for path in value._args if isinstance(path, str | os.PathLike)]
        return Contents(files_behind=[os.path.abspath(path) for path in paths])
    if "pyFAI" in packages and hasattr(value, "formula"):
        return Contents(vouched_for=True)  # A unit's compiled equation follows from its formula.
    if "h5py" in packages and isinstance(value, Mapping):  # The attributes of a node.
        return Contents(second={"values": dict(value)}, vouched_for=True)
    if "h5py" in packages and type(value).__name__.endswith("ID"):
        return Contents(unseen=["is a low-level HDF5 handle"])
    if "dask" in packages and hasattr(value, "__dask_graph__"):
        return Contents(unseen=["is a Dask collection, which may read files"])
    if "multiprocessing" in packages and type(value).__name__.endswith(("Proxy", "SharedMemory")):
        return Contents(unseen=["is shared with other processes"])
    if isinstance(value, np.ufunc) and value.__name__.endswith("(vectorized)"):
        # Only the garbage collector can tell the function inside ``np.frompyfunc``.
        functions = [held for held in gc.get_referents(value) if callable(held)]
        if any(isinstance(held, FunctionType) for held in functions):
            return Contents(second={"function": functions})
        return Contents(unseen=["is a ufunc whose function cannot be read"])
    return Contents()


def _compiled_or_memoised(value: Any) -> Contents | None:
    if type(value).__module__.startswith("numba.") and callable(value):
        dispatcher = getattr(value, "_dispatcher", value)
        if hasattr(dispatcher, "py_func"):
            options = getattr(dispatcher, "targetoptions", {})
            first = {"function": dispatcher.py_func, "fastmath": options.get("fastmath")}
            second: dict[str, object] = {"options": repr(sorted(options.items()))}
            if not getattr(dispatcher, "_can_compile", True):  # The user gave the types.
                second["types"] = repr(dispatcher.nopython_signatures)
            return Contents(first, second)
    if type(value).__name__ in ("_lru_cache_wrapper", "_ArrayFunctionDispatcher"):
        return Contents({"function": value.__wrapped__}, attached_to(value))
    return None


def _of_npz(archive: np.lib.npyio.NpzFile) -> Contents:
    if archive.zip is None:  # It is closed.
        return Contents()
    # The checksums come from the archive's directory, so no array is read.
    members = [(member.filename, member.file_size, member.CRC) for member in archive.zip.filelist]
    return Contents({"members": members})


def _of_extra_data(value: Any) -> Contents | None:
    if type(value).__name__ == "FileAccess":
        path = os.path.abspath(value.filename)
        return Contents({"file": path}, files=[path])
    if not (hasattr(value, "files") and hasattr(value, "train_ids")):
        return None
    first: dict[str, object] = {"files": sorted(value.files, key=lambda file: file.filename)}
    for name in ("train_ids", "source", "key", "sel_keys", "selection", "inc_suspect_trains"):
        first[name] = getattr(value, name, None)
    return Contents(first, {"aliases": getattr(value, "_aliases", None)})


def _of_pandas(value: pandas.DataFrame | pandas.Series[Any] | pandas.Index[Any]) -> Contents:
    table: Any = value
    columns = [column for _, column in table.items()] if value.ndim == 2 else [table]
    axes = getattr(value, "axes", ())
    first: dict[str, object] = {
        "values": [np.asarray(column) for column in columns],
        "labels": [np.asarray(axis) for axis in axes],
    }
    second: dict[str, object] = {
        "types": [_pandas_type(each.dtype) for each in (*columns, *axes)],
        "names": [list(each.names) for each in axes or [value] if hasattr(each, "names")],
        "name": getattr(value, "name", None) if value.ndim == 1 else None,
        "attrs": getattr(value, "attrs", None),
        # With a gap among them, NumPy gets large integers as floats, which are not exact.
        "integers": [
            column.to_numpy(column.dtype.numpy_dtype, na_value=0)
            for column in columns
            if column.dtype.kind in "iu" and hasattr(column.dtype, "numpy_dtype")
        ],
    }
    return Contents(first, second)


def _pandas_type(dtype: Any) -> object:
    if hasattr(dtype, "categories"):  # Their order decides the codes.
        return np.asarray(dtype.categories), dtype.ordered
    return str(dtype)


def _of_xarray(value: xarray.DataArray | xarray.Dataset) -> Contents:
    is_dataset = hasattr(type(value), "data_vars")
    variables = value.variables if is_dataset else {None: value.variable}
    every = {**value.coords.variables, **variables}
    first: dict[str, object] = {
        str(name): (variable.dims, variable.values, variable.attrs)
        for name, variable in every.items()
    }
    second: dict[str, object] = {
        "the attributes": value.attrs,
        "the encoding": getattr(value, "encoding", None),
        "the coordinates": sorted(map(str, value.coords)),
    }
    if is_dataset:
        second["the order"] = list(value.data_vars)
    else:
        second["the name"] = value.name
    if hasattr(type(value), "children"):  # It is a DataTree.
        second["the children"] = dict(value.children)
    return Contents(first, second)


def _of_pyfai(value: Any) -> Contents:
    first = {"config": dict(value.get_config()), "mask": getattr(value, "mask", None)}
    second = {
        name: item for name, item in sorted(vars(value).items()) if name not in _PYFAI_WORKING
    }
    contents = Contents(first, second)
    # An even grid follows from the configuration, and asking for its corners would build them.
    if not getattr(value, "uniform_pixel", True) and "_pixel_corners" in vars(value):
        second["pixel corners"] = value.get_pixel_corners()
    if spline := vars(value).get("_splinefile"):
        contents.files_behind.append(os.path.abspath(spline))
    return contents


def _of_zarr(store: Any, path: str) -> Contents:
    kind = type(store).__name__
    if kind == "LocalStore":
        return Contents(files_behind=[os.path.abspath(os.path.join(store.root, path))])
    if kind == "ZipStore":
        return Contents(files_behind=[os.path.abspath(store.path)])
    if kind == "MemoryStore":  # Its pickled state holds the data.
        return Contents()
    return Contents(unseen=[f"is Zarr data in a {kind}"])
