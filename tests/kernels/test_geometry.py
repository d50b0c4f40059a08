"""pyFAI's geometry files, regions of interest, and masks."""

import json

import h5py
import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels
from trainmap.geometry.masks import read_mask
from trainmap.geometry.matching import Geometry

pyFAI = pytest.importorskip("pyFAI")

PONI = """PixelSize1: 0.0002
PixelSize2: 0.0002
Distance: 0.05
Poni1: 0.003
Poni2: 0.004
Rot1: 0.1
Wavelength: 1e-10
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(text, name):
    with open(name, "w", encoding="utf-8") as file:
        file.write(text)
    return Geometry.of(name).integrator


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffDistance: 0.05\n" + PONI.replace("Distance: 0.05\n", ""),
        PONI.replace(":", " ="),
        PONI.replace(": ", "\t").upper().replace("\n", " # m\r\n"),
        PONI.replace("0.05", "0.9") + PONI,
    ],
    ids=["mark", "equals", "typed", "appended"],
)
def test_poni_files_as_people_save_them(text):
    found = opened(text, "a.poni")
    assert (found.dist, found.poni1, found.poni2, found.rot1) == (0.05, 0.003, 0.004, 0.1)
    assert (found.wavelength, found.detector.pixel2) == (1e-10, 0.0002)


def test_what_pyfai_saves_comes_back():
    detector = pyFAI.detector_factory("Eiger500k")
    saved = pyFAI.load({"dist": 0.1, "poni1": 0.02, "poni2": 0.03, "rot2": 0.2})
    saved.detector = detector
    saved.save("a.poni")
    assert Geometry.of("a.poni", None, None, None).integrator.get_config() == saved.get_config()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Distance", "# Distance", "gives no Distance"),
        ("Distance", "Distanz", "line 3.*Did you mean distance"),
        ("Rot1", "Rot 1", "line 6.*Did you mean rot1"),
        ("Rot1: 0.1", "Rot1: 30", "full turn"),
        ("0.05", "200", "distance comes to 200 metres"),
        ("0.0002", "75", "size of a pixel comes to 75"),
        ("Poni2", "#Poni2", "gives no Poni2"),
        ("0.05", "0,05", "line 3: Distance is '0,05'"),
        ("0.05", "50 mm", "line 3"),
        ("0.05", "0", "distance comes to 0"),
        ("1e-10", "1.3", "wavelength comes to 1.3 metres"),
        ("PixelSize", "# PixelSize", "no size of a pixel"),
        (PONI, '{"poni1": 0, "poni2": 0, "dist": null}', "gives no Distance"),
    ],
)
def test_a_poni_file_never_gives_a_default(old, new, message):
    with pytest.raises(tm.DataError, match=f"a.poni.*{message}"):
        opened(PONI.replace(old, new), "a.poni")


@pytest.mark.parametrize("place", ["pixel_mask", "detectorSpecific/pixel_mask"])
def test_an_eigers_pixel_mask_applies_with_the_users(place):
    flags, own = np.zeros((2, 4, 6), "u4")
    flags[0, :3], own[3, 5] = [2, 16, 1 << 31], 1
    with h5py.File("master.h5", "w") as file:
        file["entry/data/data_000001"] = np.ones((2, 4, 6), "u2")
        file[f"entry/instrument/detector/{place}"] = flags
    source = tm.hdf5("master.h5")

    def bad(frames, **masks):
        masked = frames.apply_frames(kernels.Mask(**masks))
        return np.argwhere(np.isnan(next(iter(masked))[2])).tolist()

    assert bad(source, mask=own) == [[0, 0], [0, 1], [3, 5]]
    assert bad(source.roi(np.s_[:, 1:])) == [[0, 0]]
    assert bad(source.roi(np.s_[::-1, 1:])) == [[3, 0]]
    assert bad(source.roi(np.s_[[2, 0], [1, 1]])) == [[1]]
    assert next(iter(source))[2].sum() == 24

    lit = source.apply_frames(kernels.LitPixels(0.5, mask=own))
    assert int(next(iter(lit))[2]["lit"]) == 21


IMAGE = np.random.default_rng(0).uniform(1, 9, (30, 40))


def save_poni(shape=None, version=2.1, tail="", **config):
    config = {"pixel1": 1e-3, "pixel2": 1e-3, "max_shape": shape, "orientation": 3} | config
    with open("a.poni", "w") as file:
        file.write(f"poni_version: {version}\nDetector: Detector\n")
        file.write(f"Detector_config: {json.dumps(config)}\nDistance: 0.05\nPoni1: 0.01\n")
        file.write(f"Poni2: 0.015\nRot1: 0.1\nRot2: -0.2\nRot3: 0\nWavelength: 1e-10\n{tail}")
    return pyFAI.load("a.poni")


def intensity(source, split="no"):
    step = kernels.Azimuthal("a.poni", 9, split=split)
    return next(iter(source.apply_frames(step)))[2]["intensity"]


@pytest.mark.parametrize("shape", [None, IMAGE.shape])
@pytest.mark.parametrize("orientation", [1, 2, 3, 4])
@pytest.mark.parametrize("split", ["no", "full"])
def test_a_poni_gives_what_pyfai_gives_in_every_orientation(shape, orientation, split):
    theirs = save_poni(IMAGE.shape, orientation=orientation)
    expected = theirs.integrate1d(IMAGE, 9, method=(split, "csr", "cython")).intensity
    save_poni(shape, orientation=orientation)
    np.testing.assert_allclose(intensity(tm.trains(IMAGE[None]), split), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [None, IMAGE.shape])
def test_a_poni_of_version_3_corrects_for_parallax(shape):
    sensor = {"version": 3, "tail": "Parallax: True\n"}
    sensor["sensor"] = {"material": "Si", "thickness": 1e-3}
    method = ("no", "csr", "cython")
    plain = save_poni(IMAGE.shape).integrate1d(IMAGE, 9, method=method)
    expected = save_poni(IMAGE.shape, **sensor).integrate1d(IMAGE, 9, method=method)
    assert not np.allclose(plain.radial, expected.radial)
    save_poni(shape, **sensor)
    source = tm.trains(IMAGE[None]).apply_frames(kernels.Azimuthal("a.poni", 9))
    np.testing.assert_allclose(source.fields["intensity"].coords["q"], expected.radial, rtol=1e-6)


@pytest.mark.parametrize("shape", [None, IMAGE.shape])
@pytest.mark.parametrize(
    "rois",
    [
        [np.s_[5:, 10:35]],
        [np.s_[:15]],
        [np.s_[::-1, ::-1]],
        [np.s_[3:, ::2], np.s_[::-3, 4:]],
        [np.s_[7]],
        [IMAGE > 5],
    ],
    ids=["box", "half", "flip", "twice", "row", "flags"],
)
def test_the_geometry_follows_a_roi(shape, rois):
    source, kept = tm.trains(IMAGE[None]), np.arange(IMAGE.size).reshape(IMAGE.shape)
    for roi in rois:
        source, kept = (
            source.roi(roi).apply_frames(kernels.Mask(mask_bits=0, mask=0 * kept[roi])),
            kept[roi],
        )
    hidden = ~np.isin(np.arange(IMAGE.size), kept).reshape(IMAGE.shape)
    theirs = save_poni(IMAGE.shape, orientation=2)
    expected = theirs.integrate1d(IMAGE, 9, mask=hidden, method=("no", "csr", "cython")).intensity
    save_poni(shape, orientation=2)
    np.testing.assert_allclose(intensity(source), expected, rtol=1e-5)


def test_a_geometry_may_describe_the_cut_frames_or_one_of_several_images():
    save_poni((20, 30))
    alone = intensity(tm.trains(IMAGE[None, 10:, 10:]))
    np.testing.assert_array_equal(intensity(tm.trains(IMAGE[None]).roi(np.s_[10:, 10:])), alone)
    save_poni()
    second = tm.trains(np.stack([0 * IMAGE, IMAGE])[None]).roi(1)
    np.testing.assert_array_equal(intensity(second), intensity(tm.trains(IMAGE[None])))


def test_sources_that_were_cut_differently_have_no_one_geometry():
    save_poni()
    source = tm.trains(IMAGE[None])
    with pytest.raises(tm.DataError, match="different roi"):
        intensity(tm.concat([source.roi(np.s_[1:]), source.roi(np.s_[:-1])]))


def test_masks_are_read_as_fabio_and_h5py_read_them():
    import fabio

    bad = IMAGE > 7
    np.save("m.npy", bad)
    for kind, name in [("edfimage", "m.edf"), ("tifimage", "m.tif"), ("fit2dmaskimage", "m.msk")]:
        fabio.factory(kind).__class__(data=bad.astype("u1")).write(name)
    with h5py.File("m.h5", "w") as file:
        file["a/frames"], file["a/pixel_mask"] = IMAGE, np.where(bad, 4, 1 << 31).astype("u4")
    with h5py.File("two.h5", "w") as file:
        file["one"], file["other"] = ~bad, bad
    for name in ["m.npy", "m.edf", "m.tif", "m.msk", "m.h5", "two.h5::/other"]:
        np.testing.assert_array_equal(read_mask(name), bad, name)

    with open("text.edf", "w") as file:
        file.write("no image")
    faults = {"two.h5": "Name the mask", "two.h5::/third": "no dataset", "text.edf": "no array"}
    for name, message in (faults | {"absent.npy": "does not exist"}).items():
        with pytest.raises(tm.DataError, match=message):
            read_mask(name)
