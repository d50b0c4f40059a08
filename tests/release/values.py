"""Results and outputs as plain arrays, which NumPy stores and compares without trainmap."""

import h5py
import numpy as np


def of_result(result):
    """Each output and coordinate under a name with its dimensions, and the trains left out."""
    arrays = {}
    for name, dataset in result.items():
        for key, variable in dataset.variables.items():
            values = variable.values
            arrays[f"{name}: {key}{variable.dims}"] = (
                values.astype(str) if values.dtype.hasobject else values
            )
    for fact in ("missing", "dropped", "skipped"):
        arrays[f"report: {fact}"] = np.array(list(getattr(result.report, fact)), np.int64)
    return arrays


def of_output(path):
    """The datasets of rows in a file from `tm.Write`."""
    with h5py.File(path) as file:
        datasets = {name: item for name, item in file.items() if isinstance(item, h5py.Dataset)}
        return {f"output: {name}": dataset[:] for name, dataset in datasets.items()}


def load(path):
    with np.load(path) as file:
        return dict(file)


def differing(found, expected, exact=True):
    """The names of the expected arrays that are absent or differ. Further arrays do no harm."""
    return [
        name
        for name, array in expected.items()
        if name not in found or not _same(found[name], array, exact)
    ]


def _same(found, expected, exact):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    floats = expected.dtype.kind == "f"
    if np.array_equal(found, expected, equal_nan=floats):
        return True
    if exact or not floats:
        return False
    tolerance = 1e-11 if expected.dtype == np.float64 else 1e-6
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, tolerance, tolerance * scale, equal_nan=True)
