"""Values that xarray has packed."""

import warnings

import h5py
import numpy as np
import pytest
import xarray

import trainmap as tm

VALUES = np.array([[1.5, 7.0], [np.nan, 0.0], [99.0, 12.5]])
ENCODINGS = [
    {"dtype": "uint8", "scale_factor": 0.5, "_FillValue": 255},
    {
        "dtype": "int16",
        "scale_factor": np.float32(0.01),
        "add_offset": np.float32(50),
        "_FillValue": -1,
    },
    {"dtype": "int32", "_FillValue": -9999},
    {"dtype": "float32", "_FillValue": -1.0},
]


def rows(source):
    return np.array([data for _, _, data in source])


def save(path, encoding, values=VALUES):
    data = xarray.Dataset({"x": (("t", "p"), values)})
    data.to_netcdf(path, engine="h5netcdf", encoding={"x": encoding})
    return xarray.load_dataset(path, engine="h5netcdf")["x"].values


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_hdf5_gives_what_xarray_gives(tmp_path, encoding):
    path = tmp_path / "a.h5"
    expected = save(path, encoding)
    np.testing.assert_array_equal(rows(tm.hdf5(path, "x", unpack=True)), expected, strict=True)
    with h5py.File(path) as file:
        stored = file["x"][...]
        np.testing.assert_array_equal(rows(tm.trains(file["x"])), expected, strict=True)
    np.testing.assert_array_equal(rows(tm.hdf5(path, "x")), expected, strict=True)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(rows(tm.hdf5(path, "x", unpack=False)), stored)


def test_each_file_has_its_own_scale(tmp_path):
    parts = [save(tmp_path / f"{n}.h5", {**ENCODINGS[0], "scale_factor": n}) for n in (1.0, 3.0)]
    source = tm.hdf5(tmp_path / "*.h5", "x", unpack=True)
    np.testing.assert_array_equal(rows(source[::-1].roi(np.s_[0])), np.vstack(parts)[::-1, 0])


def test_plain_floats_draw_no_warning(tmp_path):
    save(tmp_path / "a.h5", {})
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(rows(tm.hdf5(tmp_path / "a.h5", "x")), VALUES)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_zarr_gives_what_xarray_gives(tmp_path, encoding, version):
    pytest.importorskip("zarr")
    data = xarray.Dataset({"x": (("t", "p"), VALUES), "plain": (("t", "p"), VALUES)})
    # Zarr's attributes are JSON, which has no float32.
    encoding = {key: v.item() if isinstance(v, np.generic) else v for key, v in encoding.items()}
    data.to_zarr(tmp_path, zarr_format=version, encoding={"x": encoding}, consolidated=False)
    expected = xarray.open_zarr(tmp_path, consolidated=False, chunks=None)["x"].values
    np.testing.assert_array_equal(rows(tm.zarr(tmp_path, "x")), expected, strict=True)
    with warnings.catch_warnings(action="error"):
        tm.zarr(tmp_path, "plain")
