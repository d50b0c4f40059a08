"""The geometry in a NeXus file, against pyFAI and positions that are worked out here."""

import h5py
import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels
from trainmap.geometry.matching import Geometry, pixel_centres

pyFAI = pytest.importorskip("pyFAI")

SHAPE = (12, 20)
DETECTOR = "entry/instrument/detector"
PLAIN = {
    "x_pixel_size": (1.0, {"units": "mm"}),
    "y_pixel_size": (2000, {"units": "microns"}),
    "beam_center_x": (7.3, {"units": "pixel"}),
    "beam_center_y": (0.009, {"units": "m"}),
    "detector_distance": ([50.0, 50.0], {"units": np.bytes_("mm")}),
    "/entry/instrument/beam/incident_wavelength": (1.3, {"units": "Angstrom"}),
}


def axis(value, kind, vector, units, depends_on, **more):
    attrs = {"transformation_type": kind, "vector": vector, "units": units}
    return value, attrs | {"depends_on": depends_on, **more}


def module(name, origin, size, x):
    arm = f"/{DETECTOR}/transformations/z"
    offset = {"offset": [0, 0.5, 0], "offset_units": "cm"}
    return {
        f"{name}/data_origin": (origin, {}),
        f"{name}/data_size": (size, {}),
        f"{name}/module_offset": axis(x, "translation", [1, 0, 0], "mm", arm, **offset),
        f"{name}/fast_pixel_direction": axis(1, "translation", [-1, 0, 0], "mm", "module_offset"),
        f"{name}/slow_pixel_direction": axis(1, "translation", [0, -1, 0], "mm", "module_offset"),
    }


def arm(degrees):
    return {
        "transformations/z": axis(0.05, "translation", [0, 0, 1], "m", "two_theta"),
        "transformations/two_theta": axis(degrees, "rotation", [-1, 0, 0], "deg", "."),
        "/entry/instrument/monochromator/energy": (10, {"units": "keV"}),
    }


def write(path, fields):
    with h5py.File(path, "w") as file:
        detector = file.create_group(DETECTOR)
        for name, (value, attrs) in fields.items():
            detector[name] = value
            detector[name].attrs.update(attrs)
            if name.endswith("data_origin"):
                detector[name].parent.attrs["NX_class"] = "NXdetector_module"
    return path


@pytest.mark.parametrize("has_mask", [False, True])
def test_plain_fields_give_what_pyfai_gives(tmp_path, has_mask):
    image = np.random.default_rng(0).uniform(1, 9, SHAPE)
    hidden, fields = image > 8, PLAIN | {"saturation_value": (8, {})}
    if has_mask:
        fields |= {"pixel_mask": (np.where(np.eye(*SHAPE), 2, 1 << 31).astype("u4"), {})}
    step = kernels.Azimuthal(write(tmp_path / "master.h5", fields), 6, sectors=2)
    found = next(iter(tm.trains(image[None]).apply_frames(step)))[2]["intensity"]
    theirs = pyFAI.load({"dist": 0.05, "poni1": 0.009, "poni2": 0.0073, "wavelength": 1.3e-10})
    theirs.detector = pyFAI.detectors.Detector(2e-3, 1e-3)
    expected = theirs.integrate2d(
        np.where(hidden, np.nan, image),
        6,
        2,
        mask=np.eye(*SHAPE) * has_mask,
        method=("no", "csr", "cython"),
    )
    np.testing.assert_allclose(np.nan_to_num(found), expected.intensity, rtol=1e-5)


@pytest.mark.parametrize("degrees", [0, 30, 90, 120])
@pytest.mark.parametrize("layout", ["one", "swapped", "two", "stacked"])
def test_chains_of_transformations(tmp_path, degrees, layout):
    x = np.full((12, 1), 8.0)
    rows, columns = np.indices(SHAPE) + 0.5
    modules = module("module", [0, 0], SHAPE, 8)
    if layout == "swapped":
        modules = module("module", [0, 0], SHAPE[::-1], 8) | {"data": (np.ones((1, *SHAPE)), {})}
    elif layout != "one":
        x[6:], rows[6:] = 30, rows[:6]
        modules = module("a", [0, 0], [6, 20], 8) | module("b", [6, 0], [6, 20], 30)
    if layout == "stacked":
        modules = module("a", [0, 0, 0], [1, 6, 20], 8) | module("b", [1, 0, 0], [1, 6, 20], 30)
    y, (cos, sin) = 5 - rows, (np.cos(np.radians(degrees)), np.sin(np.radians(degrees)))
    expected = np.stack([x - columns, y * cos + 50 * sin, 50 * cos - y * sin], axis=-1) / 1000
    if layout == "stacked":
        expected = expected.reshape(2, 6, 20, 3)
    path = write(tmp_path / "master.h5", arm(degrees) | modules)
    found = pixel_centres(path, tm.Field(expected.shape[:-1], np.dtype("f4")))
    np.testing.assert_allclose(found, expected, atol=1e-7)
    assert Geometry.of(path).integrator.wavelength == pytest.approx(1.239842e-10, abs=1e-16)


CHAIN = arm(0) | module("module", [0, 0], SHAPE, 8)
REFUSED = {
    "has no geometry": {"x_pixel_size": (1, {})},
    "detector_distance in .* has the units ''": PLAIN | {"detector_distance": (50, {})},
    "distance comes to 200 metres": PLAIN | {"detector_distance": (200, {"units": "m"})},
    "runs from 50 to 60": PLAIN | {"detector_distance": ([50, 60], {"units": "mm"})},
    "turned away": PLAIN | arm(30) | {"depends_on": ("transformations/z", {})},
    "in a circle": CHAIN | {"transformations/z": axis(1, "translation", [0, 0, 1], "m", "z")},
    "depends on y": CHAIN | {"transformations/z": axis(1, "translation", [0, 0, 1], "m", "y")},
}


@pytest.mark.parametrize("message", REFUSED)
def test_doubtful_files_are_refused(tmp_path, message):
    with pytest.raises(tm.DataError, match=message):
        kernels.Azimuthal(write(tmp_path / "master.h5", REFUSED[message]), 5)


def test_one_of_several_detectors_is_named(tmp_path):
    path = write(tmp_path / "master.h5", PLAIN)
    with h5py.File(path, "a") as file:
        file[DETECTOR].attrs["NX_class"] = "NXdetector"
        file.copy(DETECTOR, "entry/instrument/far")
        file["entry/instrument/far/detector_distance"][:] = 900
    with pytest.raises(tm.DataError, match="Name one"):
        Geometry.of(path)
    assert Geometry.of(f"{path}::/entry/instrument/far").integrator.dist == pytest.approx(0.9)
