"""A kernel's writes that stay in its worker draw a warning."""

import warnings

import h5py
import numpy as np
import pytest

import trainmap as tm

module_level = np.zeros(4)


def test_writes_to_ordinary_arrays_are_noticed():
    lost, shared, constants = np.zeros(4), tm.alloc(4), np.ones(4)
    nested = {"large": np.zeros((4, 1 << 19))}

    def kernel(index, train_id, data):
        shared[index] = module_level[index] = constants[index]
        nested["large"][index] = 1
        if index == 3:
            np.add(lost, 1, out=lost)

    with pytest.warns(RuntimeWarning, match="tm.alloc") as caught:
        tm.map(kernel, range(4), workers=2)
    texts = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    named = {each.split(" wrote to ")[1].split(",")[0] for each in texts}
    assert named == {"'lost'", "'module_level'", "\"nested['large']\""}
    with warnings.catch_warnings(action="error"):
        tm.map(kernel, range(4), backend="threads")


def test_writes_to_an_inherited_dataset_are_noticed(tmp_path):
    with h5py.File(tmp_path / "out.h5", "w") as file:
        output = file.create_dataset("x", (4,), float)

        def kernel(index, train_id, data):
            output[index] = 1

        with pytest.warns(RuntimeWarning, match="'output'.*tm.alloc"):
            tm.map(kernel, range(4))
