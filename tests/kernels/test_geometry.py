"""One set-up gives one q and one mask, however its file spells it."""

import re

import h5py
import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels
from trainmap.kernels.geometry.matching import Geometry

extra_geom = pytest.importorskip("extra_geom")
pyFAI = pytest.importorskip("pyFAI")

WAVELENGTH = 1.2398419843e-10  # 10 keV.
RES = 13333.333333333334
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


def geom(head="clen = 0.2\n", tail=""):
    """A JUNGFRAU module whose pixel (ss, fs) has its corner at x = fs - 300, y = ss - 100."""
    lines = [f"; 75 µm pixels\n{head}photon_energy = 10000\nres = {RES}\nadu_per_eV = 1"]
    for number, (row, column) in enumerate(np.ndindex(2, 4)):
        ss, fs = 256 * row, 256 * column
        settings = {"min_ss": ss, "max_ss": ss + 255, "min_fs": fs, "max_fs": fs + 255}
        settings |= {"corner_x": fs - 300, "corner_y": ss - 100, "fs": "+1.0x", "ss": "+1.0y"}
        lines += [f"t{number}/{key} = {value}" for key, value in settings.items()]
    return "\n".join(lines) + "\n" + tail


def opened(text, name="a.geom", encoding="utf-8", distance=None):
    with open(name, "w", encoding=encoding) as file:
        file.write(text)
    return Geometry.of(name, distance, None, None).integrator


def check_q(integrator, distances):
    y, x = (np.indices((512, 1024)) + 0.5 - np.reshape([100, 300], (2, 1, 1))) / RES
    q = 4e-9 * np.pi / WAVELENGTH * np.sin(np.arctan2(np.hypot(x, y), distances) / 2)
    found = integrator.array_from_unit((512, 1024), "center", "q_nm^-1", scale=True)
    np.testing.assert_allclose(found, q, rtol=1e-4)


SPELLINGS = {
    "clen": geom(),
    "coffset": geom("clen = 0.12\ncoffset = 0.08\n"),
    "coffset alone": geom("clen = 0\ncoffset = 0.2\n"),
    "negative clen": geom("clen = -1\ncoffset = 1.2\n"),
    "units": geom("clen = 200 mm\n").replace("10000", "10 keV"),
    "wavelength": geom().replace("photon_energy = 10000", "wavelength = 1.2398419843 A"),
    "no spaces": geom("clen = 0.1\ncoffset = 0.1\n").replace(" = ", "="),
    "for each panel": geom(tail="t3/clen = 0.15\nt3/coffset = 0.05\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_distance_is_clen_plus_coffset(spelling):
    check_q(opened(SPELLINGS[spelling], encoding="cp1252"), 0.2)


def test_a_given_distance_is_the_whole_distance_and_panels_keep_their_differences():
    text = geom("clen = /motor\ncoffset = 0.08\n", "t0/coffset = 0.088\n")
    distances = np.full((512, 1024), 0.299)
    distances[:256, :256] = 0.307
    check_q(opened(text, distance=0.3), distances)
    with pytest.raises(ValueError, match="does not tell how far"):
        opened(text)


def test_a_geometry_that_the_user_has_loaded_counts_alike():
    opened(geom("clen = 0.12\ncoffset = 0.08\n"))
    loaded = extra_geom.JUNGFRAUGeometry.from_crystfel_geom("a.geom")
    check_q(Geometry.of(loaded, None, None, None).integrator, 0.2)
    check_q(Geometry.of(loaded, 0.5, None, None).integrator, 0.5)


def region(name, **settings):
    return "".join(f"bad_{name}/{key} = {value}\n" for key, value in settings.items())


def test_bad_regions():
    tail = region("a", panel="t1", min_ss=3, max_ss=5, min_fs=500, max_fs=600)
    tail += region("b", min_ss=250, max_ss=260, min_fs=10, max_fs=10)
    tail += region("c", min_x=-10, max_x=10, min_y=0.5, max_y=4.5)
    tail += "t7/no_index = 1\nt6/no_index = 0\n"
    expected = np.zeros((512, 1024), bool)
    expected[3:6, 500:512] = expected[250:261, 10] = expected[101:105, 291:310] = True
    expected[256:, 768:] = True
    np.testing.assert_array_equal(opened(geom(tail=tail)).detector.mask, expected)

    frames = np.where(expected, 1000.0, 1.0)[None]
    step = kernels.Azimuthal("a.geom", 20, solid_angle=False)
    intensity = kernels.integrate(frames, step, backend="serial")["profile"]["intensity"]
    np.testing.assert_allclose(intensity.dropna("q"), 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (geom("clen = 0,2\n"), "clen = 0,2"),
        (geom(tail="t1/coffset = 0,1\n"), "t1 in a.geom has a coffset"),
        (geom(tail=region("a", panel="t9", min_ss=0)), "t9, which is no panel"),
        (geom(tail=region("a", min_x=0, max_x=1)), "bad_a in a.geom needs"),
        (re.sub("t5/.*\n", "", geom()), "a.geom is no CrystFEL geometry of JUNGFRAU"),
        (PONI, "describes no panel"),
    ],
    ids=range(6),
)
def test_doubtful_geom_files_are_refused(text, message):
    with pytest.raises(tm.DataError, match=message):
        opened(text)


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
        ("Distance", "Distanz", "gives no Distance"),
        ("Poni2", "#Poni2", "gives no Poni2"),
        ("0.05", "0,05", "line 3: Distance is '0,05'"),
        ("0.05", "50 mm", "line 3"),
        ("0.05", "0", "not positive"),
        ("1e-10", "1.3", "must be in metres"),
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
    assert next(iter(source))[2].sum() == 24

    lit = source.apply_frames(kernels.LitPixels(0.5, mask=own))
    assert int(next(iter(lit))[2]["lit"]) == 21
