"""CrystFEL's geometry files, against positions that are worked out here and by EXtra-geom."""

import h5py
import numpy as np
import pytest

import trainmap as tm
from trainmap import kernels
from trainmap.geometry.matching import Geometry, pixel_centres

pytest.importorskip("pyFAI")
pytestmark = pytest.mark.usefixtures("in_a_folder")

WAVELENGTH = 1.2398419843e-10  # 10 keV.
SHAPE = (16, 24)


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(name, **settings):
    return "".join(f"{name}/{key} = {value}\n" for key, value in settings.items())


def geom(head="clen = 0.02\n", tail=""):
    """Four panels, in which the pixel (ss, fs) has its corner at x = fs - 10, y = ss - 5."""
    text = f"; 1000 µm pixels\nphoton_energy = 10000\nres = 1000\nadu_per_eV = 1\n{head}"
    for number, (row, column) in enumerate(np.ndindex(2, 2)):
        ss, fs = 8 * row, 12 * column
        text += lines(f"t{number}", min_ss=ss, max_ss=ss + 7, min_fs=fs, max_fs=fs + 11)
        text += lines(f"t{number}", corner_x=fs - 10, corner_y=ss - 5, fs="+1.0x", ss="y")
    return text + tail


def saved(text):
    with open("a.geom", "w", encoding="cp1252") as file:
        file.write(text)
    return "a.geom"


def centres(z=0.02):
    y, x = (np.indices(SHAPE) + 0.5 - np.reshape([5, 10], (2, 1, 1))) / 1000
    return np.stack(np.broadcast_arrays(x, y, z), axis=-1)


def field(shape=SHAPE, modules=None):
    return tm.Field(shape, np.dtype("f4"), modules=modules)


def check_q(geometry, expected, wavelength=WAVELENGTH):
    x, y, z = np.moveaxis(expected, -1, 0)
    q = 4e-9 * np.pi / wavelength * np.sin(np.arctan2(np.hypot(x, y), z) / 2)
    found = geometry.over(field(q.shape)).radial(geometry.unit("q_nm^-1")[0])
    np.testing.assert_allclose(found, q, rtol=1e-4)


SPELLINGS = {
    "clen": geom(),
    "coffset": geom("clen = 0.012\ncoffset = 0.008\n"),
    "negative clen": geom("clen = -1\ncoffset = 1.02\n"),
    "units": geom("clen = 20 mm\n").replace("10000", "10 keV"),
    "no spaces": geom("clen = 0.01\ncoffset = 0.01\n").replace(" = ", "="),
    "for each panel": geom(tail="t3/clen = 0.015\nt3/coffset = 0.005\n"),
    "last clen": geom("clen = 0.3\n", "clen = 0.02\n"),
    "last beam": geom(tail="wavelength = 1.2398419843 A\n").replace("10000", "9000"),
    "other keys": geom(tail="group_all = t0,t1\nt0/badrow_direction = -\nbandwidth = 0.01\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_set_up_gives_one_q_however_it_is_spelled(spelling):
    check_q(Geometry.of(saved(SPELLINGS[spelling])), centres())


def test_shifts_and_electrons():
    text = geom(tail="detector_shift_x = 2 mm\ndetector_shift_y = -1e-3\nelectron_voltage = 200 kV")
    check_q(Geometry.of(saved(text)), centres() + (0.002, -0.001, 0), 2.5079e-12)


def test_a_given_distance_is_the_whole_distance_and_panels_keep_their_differences():
    path = saved(geom("clen = /motor\ncoffset = 0.08\n", "t0/coffset = 0.084\n"))
    z = np.full(SHAPE, 0.029)
    z[:8, :12] = 0.033
    check_q(Geometry.of(path, 0.03), centres(z))
    with pytest.raises(ValueError, match="does not tell how far"):
        kernels.Azimuthal(path, 5)
    radii = np.hypot(*np.moveaxis(centres()[..., :2], -1, 0)) * 1000
    np.testing.assert_allclose(Geometry.of(path).over(field()).radii(), radii, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("mirrored", [False, True])
def test_an_even_glow_gives_a_flat_profile_on_any_tilted_panels(count, mirrored):
    turn = np.linalg.qr(np.eye(3) + np.random.default_rng(3).normal(0, 0.3, (3, 3)))[0]
    fast, slow = (turn * np.sign(np.diag(turn))).T[:2] * [[1], [1 - 2 * mirrored]]
    text, expected, signal = "clen = 0.03\nphoton_energy = 10000\n", [], []
    for number, (size, z) in enumerate([(1e-3, 0.0), (2e-3, 0.02)][:count]):
        steps = {"fs": fast, "ss": slow}
        steps = {key: "{:+.15f}x {:+.15f}y {:+.15f}z".format(*v) for key, v in steps.items()}
        text += lines(f"p{number}", min_fs=0, max_fs=8, min_ss=6 * number, max_ss=6 * number + 5)
        text += lines(f"p{number}", corner_x=-3, corner_y=2, coffset=z, res=1 / size, **steps)
        rows, columns = np.indices((6, 9, 1))[:2] + 0.5
        places = (rows * slow + columns * fast + (-3, 2, 0)) * size + (0, 0, 0.03 + z)
        expected.append(places)
        signal.append(size**2 * abs(places @ np.cross(fast, slow)) / (places**2).sum(-1) ** 1.5)
    found = pixel_centres(saved(text), field((6 * count, 9)))
    np.testing.assert_allclose(found, np.vstack(expected), atol=1e-7)
    source = tm.trains(np.vstack(signal)[None]).apply_frames(kernels.Azimuthal("a.geom", 4))
    profile = next(iter(source))[2]["intensity"]
    np.testing.assert_allclose(profile, profile[0], rtol=1e-4)


def stacked(dims, key):
    """The four panels, each at its own index of an axis, or in its own dataset."""
    tail = "".join(
        lines(f"t{n}", min_ss=0, max_ss=7, min_fs=0, max_fs=11, **{key: n}) for n in range(4)
    )
    return saved(geom("clen = 0.02\n" + dims, tail))


def test_panels_may_be_arranged_in_any_way():
    tiles = centres().reshape(2, 8, 2, 12, 3).swapaxes(1, 2).reshape(4, 8, 12, 3)

    def check(path, expected, modules=None):
        found = pixel_centres(path, field(expected.shape[:-1], modules))
        np.testing.assert_allclose(found, expected, atol=1e-8)

    path = stacked("dim0 = %\ndim2 = ss\ndim3 = fs\n", "dim1")
    check(path, tiles)
    check(path, tiles.reshape(32, 12, 3))
    check(path, tiles[[3, 1]], modules=(3, 1))
    check(stacked("", "data"), tiles)
    check(stacked("dim3 = %\n", "dim2"), np.moveaxis(tiles, 0, 2))
    check(stacked("dim0 = ss\ndim2 = fs\n", "dim1"), np.moveaxis(tiles, 0, 1))
    wider = np.pad(centres(), [(0, 0), (0, 3), (0, 0)], constant_values=np.nan)
    check(saved(geom()), wider)
    wider[8:, 12] = np.nan
    check(saved(geom(tail="t3/min_fs = 13\nt3/corner_x = 3\n")), wider)
    for shape in [(24, 16), (16, 23), (40, 24)]:
        with pytest.raises(tm.DataError, match=r"frames of shape \(16, 24\)"):
            pixel_centres("a.geom", field(shape))


@pytest.mark.parametrize("kind", ["AGIPD_500K2GGeometry", "JUNGFRAUGeometry"])
def test_what_extra_geom_writes_and_reads(kind):
    kind = getattr(pytest.importorskip("extra_geom"), kind)
    geometry = kind.example()
    geometry.write_crystfel_geom("a.geom", clen=0.2, photon_energy=10000, adu_per_ev=1)
    with open("a.geom", "a") as file:
        file.write(lines("bad_a", panel="p0a1", min_ss=70, max_ss=80, min_fs=100, max_fs=300))
    expected = geometry.get_pixel_positions() + (0, 0, 0.2)
    both = Geometry.of("a.geom"), Geometry.of(kind.from_crystfel_geom("a.geom"))
    for each in both:
        check_q(each, expected)
    own, theirs = (each.over(field(expected.shape[:-1])).bad() for each in both)
    assert own.any() and (own == theirs).all()


def check_left_out(text, bad, value=1000, **fields):
    """Exactly the bad pixels are left out of a profile."""
    frames = np.where(bad, value, 1).astype("i4")[None]
    step = kernels.Azimuthal(saved(text), 1, solid_angle=False)
    profile = next(iter(tm.trains({"data": frames, **fields}).apply_frames(step)))[2]
    assert profile["signal"] == profile["norm"] == (~bad).sum()


def test_bad_regions_and_edges():
    tail = lines("bad_a", panel="t1", min_ss=3, max_ss=5, min_fs=20, max_fs=60)
    tail += lines("bad_b", min_ss=6, max_ss=9, min_fs=1, max_fs=1)
    tail += lines("bad_c", min_x=-2, max_x=3, min_y=0.5, max_y=2.5)
    tail += "t3/no_index = true\nt0/no_index = 0\nt2/mask_edge_pixels = 1\n"
    bad = np.zeros(SHAPE, bool)
    bad[8:] = True
    bad[9:15, 1:11] = False
    bad[3:6, 20:] = bad[6:10, 1] = bad[6:8, 9:13] = True
    check_left_out(geom(tail=tail), bad)


SPOTS = np.random.default_rng(0).random(SHAPE) < 0.2


@pytest.mark.parametrize("value", [0, 2, -7])
def test_flagged_values(value):
    flags = "flag_lessthan = 1\nflag_morethan = 1\n"
    if value < 0:
        flags = "flag_equal = -7\nflag_equal = 9\n"
    check_left_out(geom(flags + "clen = 0.02\n"), SPOTS, value)


def test_flags_go_by_the_stored_values_after_a_correction():
    path, stored = saved(geom("flag_lessthan = 0\nclen = 0.02\n")), np.where(SPOTS, -1, 3)
    source = tm.trains(np.stack([stored] * 4), rows_per_train=2)
    step = kernels.Azimuthal(path, 1, solid_angle=False)
    for offset in (-10.0, 10.0):  # The first hides the flags, and the second would flag all.
        correct = kernels.Correct(kernels.Constants(np.full((1, 1, *SHAPE), offset)))
        corrected = source.apply_frames(correct).apply_frames(kernels.Mask(mask=np.zeros(SHAPE)))
        found = tm.reduce({"s": tm.Collect("signal")}, corrected.apply_frames(step))["s"]["value"]
        np.testing.assert_array_equal(found, (3 - offset) * (~SPOTS).sum())
    with pytest.raises(tm.DataError, match="right before this step"):
        corrected[::-1].apply_frames(step)


def test_a_flag_near_the_largest_integer():
    check_left_out(geom("flag_morethan = 2147483645\nclen = 0.02\n"), SPOTS, 2**31 - 1)


def test_a_panel_s_flag_counts_for_it_alone():
    bad = np.zeros(SHAPE, bool)
    bad[:8, 12:] = True
    check_left_out(geom(tail="t1/flag_equal = 1\n"), bad, 1)


def test_mask_files():
    other = np.roll(SPOTS, 1)
    with h5py.File("m.h5", "w") as file:
        file["bad"], file["good"] = np.where(SPOTS, 4, 0x100), np.where(other, 1, 3)
    head = "mask_file = m.h5\nmask = /bad\nmask_bad = 0xff\nmask_good = 0\nclen = 0.02\n"
    head += "mask3_file = m.h5\nmask3_data = /good\nmask3_goodbits = 0x03\n"
    check_left_out(geom(head), SPOTS | other)


def test_the_bits_of_a_mask_in_the_data():
    text = geom("mask = /entry/mask\nmask_good = 0x1\nmask_bad = 0x6\nclen = 0.02\n")
    other = np.roll(SPOTS, 1)
    mask = np.where(SPOTS, 0x10, 0x11) | np.where(other, 4, 0)
    check_left_out(text, SPOTS | other, mask=mask[None].astype("u2"))
    with h5py.File("frames.h5", "w") as file:
        file["data"] = SPOTS[None] * 1
    with pytest.raises(tm.DataError, match="/entry/mask"):
        tm.hdf5("frames.h5", "data").apply_frames(kernels.Azimuthal("a.geom", 1))

    source = tm.trains({"data": np.where(SPOTS, 1000, 1)[None], "mask": mask[None]})
    cleaned = source.apply_frames(kernels.Mask(mask_bits=0, mask=np.zeros(SHAPE)))
    step = kernels.Azimuthal("a.geom", 1, solid_angle=False)
    assert next(iter(cleaned.apply_frames(step)))[2]["signal"] == (~(SPOTS | other)).sum()


def test_a_default_below_all_panels_has_no_effect():
    with pytest.warns(UserWarning, match="coffset = 0.1 has no effect"):
        check_q(Geometry.of(saved(geom(tail="coffset = 0.1\n"))), centres())


REFUSED = {
    "line 5: clen = 0,2": geom("clen = 0,2\n"),
    "line 5: 'clen: 0.2' is no": geom("clen: 0.2\n"),
    "no key 'cofset'. Did you mean coffset": geom("cofset = 0.1\n"),
    "no key 'bad_a/minx'": geom(tail="bad_a/minx = 1\n"),
    "coffset = 0,1": geom(tail="t1/coffset = 0,1\n"),
    "fs = 1.0. Write a direction": geom(tail="t1/fs = 1.0\n"),
    "t11 in a.geom needs a value": geom(tail="t11/corner_x = 1\n"),
    "t0 and t1 in a.geom have the same pixels": geom(tail="t1/min_fs = 11\n"),
    "t1 in a.geom has no two different": geom(tail="t1/ss = x\n"),
    "no such panel": geom(tail=lines("bad_a", panel="t9", min_ss=0)),
    "bad_a in a.geom needs a value for min_y": geom(tail=lines("bad_a", min_x=0, max_x=1)),
    "follow another clen": geom().replace("t2/min_ss", "clen = 0.5\nt2/min_ss"),
    "from frame to frame": geom(tail="detector_shift_x = /shifts mm\n"),
    "absent.h5 does not exist": geom("mask_file = absent.h5\nmask_bad = 1\nclen = 0.02\n"),
    "limits are": geom(tail="t3/max_ss = 1000000000\n"),
    "distance comes to 200 metres": geom("clen = 200\n"),
    "looks like keV": geom().replace("10000", "17.5"),
    "comes to 9.3e.06 eV": geom().replace("10000", "9300 keV"),
    "comes to 1.3 metres": geom(tail="wavelength = 1.3\n"),
    "size of a pixel": geom().replace("res = 1000", "res = 0.001"),
    "describes no panel": "clen = 0.2\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_doubtful_files_are_refused(message):
    with pytest.raises(tm.DataError, match=message):
        Geometry.of(saved(REFUSED[message]))


def test_rings_leave_out_flagged_values():
    frames = np.random.default_rng(0).uniform(1, 2, (8, *SHAPE))
    frames[::3, SPOTS] = -1
    rings = kernels.Rings(saved(geom("flag_lessthan = 0\nclen = 0.02\n")), [0, 15, 40])
    found, expected = (
        kernels.xpcs(tm.trains(each, rows_per_train=4), rings, backend="serial")["xpcs"]["g2"]
        for each in (frames, np.where(frames < 0, np.nan, frames))
    )
    np.testing.assert_allclose(found, expected, equal_nan=False)


def test_the_geometry_follows_modules_and_rois_through_a_correction(tmp_path):
    from extra_data import RunDirectory
    from extra_data.components import AGIPD1M

    options = {"trains": 3, "frames": 1, "modules": [1, 3], "module_shape": (8, 12), "kind": "raw"}
    run = RunDirectory(tm.testing.write_run(tmp_path / "r", **options).folder)
    raw = tm.trains(AGIPD1M(run, raw=True))
    path = stacked("dim0 = %\ndim2 = ss\ndim3 = fs\n", "dim1")
    tiles = pixel_centres(path, field((4, 8, 12)))[[1, 3]]
    cut = raw.roi(np.s_[:, 2:, ::2])
    corrected = cut.apply_frames(kernels.Correct(kernels.darks(raw, backend="serial"), stage=0))
    for source in (cut.roi(0), corrected):
        flipped = source.roi(np.s_[::-1, 1:])
        found = pixel_centres(path, flipped.fields[flipped.resolve(None)])
        np.testing.assert_array_equal(found, tiles[:, :1:-1, 2::2])
