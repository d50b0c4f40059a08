"""Azimuthal profiles against pyFAI."""

import pickle

import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

pyFAI = pytest.importorskip("pyFAI")
extra_geom = pytest.importorskip("extra_geom")

SHAPE = (60, 45)


def integrator(**detector):
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

    made = pyFAI.detectors.Detector(1e-3, 1e-3, max_shape=SHAPE)
    for name, value in detector.items():
        setattr(made, name, value)
    return AzimuthalIntegrator(0.05, 0.02, 0.01, 0.1, detector=made, wavelength=1.3e-10)


def profiles(source, step):
    names = ("signal", "norm", "intensity")
    reducers = {name: tm.Collect(name) for name in names}
    result = tm.reduce(reducers, tm.trains(source).apply_frames(step), backend="serial")
    return [result[name]["value"] for name in names]


def frames(count=4, shape=SHAPE):
    return np.random.default_rng(0).uniform(1, 9, (count, *shape)).astype(np.float32)


def assert_equals_pyfai(found, expected):
    signal, norm, intensity = found
    np.testing.assert_allclose(signal[signal.dims[-1]], expected.radial, rtol=1e-6)
    np.testing.assert_allclose(signal, expected.sum_signal, rtol=1e-4)
    np.testing.assert_allclose(norm, expected.sum_normalization, rtol=1e-4)
    filled = np.where(expected.sum_normalization > 0, expected.intensity, np.nan)
    np.testing.assert_allclose(intensity, filled, rtol=1e-4)


@pytest.mark.parametrize("split", ["no", "bbox", "full"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"unit": "2th_deg", "radial_range": (5, 30), "polarization_factor": 0.9},
        {"unit": "q_A^-1", "azimuth_range": (-30, 100), "solid_angle": False},
    ],
    ids=str,
)
def test_profiles_equal_pyfai_s_with_masks_that_change(split, options):
    rng, data = np.random.default_rng(1), frames()
    data[1][rng.random(SHAPE) < 0.2] = np.nan
    bits = np.zeros(data.shape, np.uint32)
    bits[2, :40], bits[3], fixed = 4, 1, rng.random(SHAPE) < 0.1
    step = kernels.Azimuthal(integrator(), 40, split=split, mask=fixed, **options)
    found = profiles({"data": data, "mask": bits}, step)
    theirs = {key.replace("solid_angle", "correctSolidAngle"): v for key, v in options.items()}
    for frame, image in enumerate(np.where(bits, np.nan, data)):
        method = (split, "csr", "cython")
        expected = integrator().integrate1d(image, 40, mask=fixed, method=method, **theirs)
        assert_equals_pyfai([each[frame] for each in found], expected)


@pytest.mark.parametrize("split", ["no", "bbox", "full"])
@pytest.mark.parametrize(
    "options",
    [{}, {"unit": "2th_deg", "radial_range": (5, 30), "azimuth_range": (-30, 100)}],
    ids=str,
)
def test_cakes_equal_pyfai_s(split, options):
    data, fixed = frames(2), np.random.default_rng(1).random(SHAPE) < 0.1
    data[1, 20:30] = np.nan
    step = kernels.Azimuthal(integrator(), 12, sectors=8, split=split, mask=fixed, **options)
    found = profiles(data, step)
    for frame, image in enumerate(data):
        method = (split, "csr", "cython")
        expected = integrator().integrate2d(image, 12, 8, mask=fixed, method=method, **options)
        assert_equals_pyfai([each[frame] for each in found], expected)
        np.testing.assert_allclose(found[0]["chi"], expected.azimuthal, atol=1e-4)


def test_two_profiles_need_names_of_their_own():
    data, halves = frames(1), [(-180, 0), (0, 180)]
    low, high = (kernels.Azimuthal(integrator(), 9, azimuth_range=half) for half in halves)
    first = tm.trains(data).apply_frames(low)
    with pytest.raises(tm.DataError, match="would replace.*name="):
        first.apply_frames(high)
    named = kernels.Azimuthal(integrator(), 9, azimuth_range=halves[1], name="top")
    ((_, _, both),) = first.apply_frames(named)
    np.testing.assert_array_equal(both["intensity"], profiles(data, low)[2][0])
    np.testing.assert_array_equal(both["top_intensity"], profiles(data, high)[2][0])


def test_a_poni_file_and_the_detector_s_own_mask_and_dummy(tmp_path):
    data = frames(1).astype(np.int32)
    integrator().save(str(tmp_path / "beam.poni"))
    found = profiles(data, kernels.Azimuthal(tmp_path / "beam.poni", 30))
    method = ("no", "csr", "cython")
    assert_equals_pyfai([x[0] for x in found], integrator().integrate1d(data[0], 30, method=method))
    data[0, 30:33] = -1
    marked = integrator(mask=np.eye(*SHAPE, dtype=np.int8), dummy=-2, delta_dummy=1.5)
    found = profiles(data, kernels.Azimuthal(marked, 30))
    assert_equals_pyfai([x[0] for x in found], marked.integrate1d(data[0], 30, method=method))


def test_pooling_weighs_each_frame_by_its_good_pixels():
    data = frames(6)
    data[0] *= 50
    data[0, 5:] = np.nan
    source, step = {"data": data, "odd": np.arange(6) % 2}, kernels.Azimuthal(integrator(), 20)
    result = kernels.integrate(source, step, by="odd", per_frame=True, workers=2)
    each = [integrator().integrate1d(x, 20, method=("no", "csr", "cython")) for x in data[::2]]
    pooled = sum(x.sum_signal for x in each) / sum(x.sum_normalization for x in each)
    np.testing.assert_allclose(result["profile"]["intensity"].sel(odd=0), pooled, rtol=1e-4)
    np.testing.assert_allclose(result["frames"]["intensity"][2], each[1].intensity, rtol=1e-4)
    assert result["profile"]["q"].units == "nm^-1"


def test_bits_do_not_depend_on_blocks():
    data = frames(5)
    data[3, 7] = np.nan
    step = kernels.Azimuthal(integrator(), 20).bind(tm.Field(SHAPE, data.dtype), lambda key: None)
    copy = pickle.loads(pickle.dumps(step))
    for name, values in step(data).items():
        np.testing.assert_array_equal(values, [copy(frame[None])[name][0] for frame in data])


def test_extra_geom_shows_the_planted_rings_on_some_modules(tmp_path):
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

    options = {"trains": 2, "frames": 1, "modules": [3, 12], "rate": 1, "hit_rate": 0}
    truth = tm.testing.write_run(tmp_path, kind="photons", compress=False, **options)
    geometry, run = extra_geom.AGIPD_1MGeometry.example(), RunDirectory(truth.folder)
    beam = {"distance": 2.0, "unit": "r_mm", "radial_range": (15.0, 75.0)}
    found = profiles(AGIPD1M(run), kernels.Azimuthal(geometry, 60, **beam))
    intensity = found[2][0]
    for ring in (1, 2):
        radius = ring * truth.ring_spacing * 1e3
        assert abs(intensity.sel(r=slice(radius - 14, radius + 14)).idxmax() - radius) < 1
    image = np.full((16, 512, 128), np.nan, np.float32)
    image[[3, 12]] = np.where(truth.mask, np.nan, truth.photons(10000)[0])
    expected = AzimuthalIntegrator(2.0, detector=geometry.to_pyfai_detector()).integrate1d(
        image.reshape(-1, 128),
        60,
        unit="r_mm",
        radial_range=(15, 75),
        method=("no", "csr", "cython"),
    )
    assert_equals_pyfai([each[0] for each in found], expected)
    with pytest.raises(tm.DataError, match=r"modules \[0, 1, .*\(512, 128\).*modules="):
        profiles(run[truth.sources[0], truth.key], kernels.Azimuthal(geometry, 60, **beam))


def test_jungfrau_s_modules_count_from_one():
    places = [(0, 100), (0, 2000)]
    geometry = extra_geom.JUNGFRAUGeometry.from_module_positions(places, [(1, 1), (1, 1)])
    step = kernels.Azimuthal(geometry, 10, distance=1, unit="r_mm")
    for number in (1, 2):
        field = tm.Field((1, 512, 1024), np.dtype("f4"), modules=(number,))
        radius = np.linalg.norm(geometry.get_pixel_positions()[number - 1], axis=-1) * 1e3
        edges = np.histogram_bin_edges(radius, 10)
        found = step.bind(field, lambda key: None).describe("signal", field).coords["r"]
        np.testing.assert_allclose(found, (edges[1:] + edges[:-1]) / 2, rtol=1e-4)


def test_modules_are_placed_in_pyfai_s_image():
    data = frames(1)
    parts = data.reshape(1, 3, 20, 45)[:, [2, 0]]
    found = profiles(parts, kernels.Azimuthal(integrator(), 25, modules=[2, 0]))
    hidden = np.zeros(SHAPE, bool)
    hidden[20:40] = True
    expected = integrator().integrate1d(data[0], 25, mask=hidden, method=("no", "csr", "cython"))
    assert_equals_pyfai([each[0] for each in found], expected)


def test_rings_hold_the_pixels_between_their_edges():
    q, edges = integrator().array_from_unit(SHAPE, unit="q_nm^-1"), [5, 10, 20]
    source = tm.trains(frames(6), rows_per_train=3)
    found = kernels.xpcs(source, kernels.Rings(integrator(), edges), backend="serial")["xpcs"]
    labels = np.select([q < 5, q < 10, q < 20], [0, 1, 2])
    np.testing.assert_array_equal(
        found["g2"], kernels.xpcs(source, labels, backend="serial")["xpcs"]["g2"]
    )
    assert found["q"].values.tolist() == [7.5, 15]


def test_unusable_geometry(tmp_path):
    for shape in [(45, 60), (30, 45), (2, 60, 45), (2700,)]:
        with pytest.raises(tm.DataError, match=rf"\(60, 45\).*\({shape[0]},"):
            profiles(frames(1, shape), kernels.Azimuthal(integrator(), 10))
    (tmp_path / "other.geom").write_text("clen = 0.2\n")
    for name, message in [("other.geom", "no .poni"), ("absent.poni", "does not exist")]:
        with pytest.raises(tm.DataError, match=message):
            kernels.Azimuthal(tmp_path / name, 10)
    geometry = extra_geom.AGIPD_1MGeometry.example()
    for given, message in [({}, "distance"), ({"distance": 1}, "wavelength")]:
        with pytest.raises(ValueError, match=message):
            kernels.Azimuthal(geometry, 10, **given)
    with pytest.raises(ValueError, match="metres"):
        kernels.Azimuthal(geometry, 10, distance=1, wavelength=1.3)
    with pytest.raises(ValueError, match="npt"):
        kernels.Azimuthal(integrator(), 10**9)
    with pytest.raises(ValueError, match="units"):
        kernels.Azimuthal(integrator(), 10, unit="furlong")


@pytest.mark.parametrize("dtype", ["u2", "u4", "i4"])
def test_an_eiger_s_markers_are_left_out_after_a_mask_too(dtype):
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

    detector = pyFAI.detectors.Eiger(max_shape=SHAPE)
    geometry = AzimuthalIntegrator(0.01, 0.002, 0.001, detector=detector, wavelength=1e-10)
    data, own = np.full((1, *SHAPE), 3, dtype), np.eye(*SHAPE, dtype=bool)
    data[0, own], data[0, 7, 20:30] = 1000, np.array(-1).astype(dtype)
    step = kernels.Azimuthal(geometry, 10, solid_angle=False)
    masked = tm.trains(data).apply_frames(kernels.Mask(mask=own))
    assert (profiles(masked, step)[2] == 3).all()
