"""With default settings, each of these gives the right answer or is refused."""

import h5py
import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels
from trainmap.cli.main import main

SHAPE = (6, 8)
COUNTS = np.random.default_rng(0).poisson(1, (12, *SHAPE))
RING = np.ones(SHAPE, int)
BAD = np.arange(48).reshape(SHAPE) % 3 == 0
GEOM = """photon_energy = 10000\nres = 1000\nclen = 0.02\nmask = /flags\nmask_bad = 0x2
p/min_ss = 0\np/max_ss = 5\np/min_fs = 0\np/max_fs = 7
p/corner_x = -4\np/corner_y = -3\np/fs = x\np/ss = y
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frames(array=COUNTS, first=0):
    return tm.trains(array, rows_per_train=3, train_ids=first + np.arange(4))


def with_mask(mask):
    return tm.trains({"data": frames(), "mask": frames(np.broadcast_to(mask, COUNTS.shape))})


def run(reducer, source):
    return tm.reduce({"x": reducer}, source, backend="serial")["x"]


def correlation(source, rings=RING, **options):
    return kernels.xpcs(source, rings, backend="serial", **options)["xpcs"]["correlation"].values[0]


def correlation_without(bad):
    trains = COUNTS[:, ~bad].reshape(4, 3, -1)
    relative = trains / trains.mean(axis=2, keepdims=True)
    return np.einsum("tap,tbp->ab", relative, relative) / relative[:, 0].size


def in_all_forms(events):
    run(tm.Write("list.h5", ["pixel", "photons"], overwrite=True), events)
    return [events, events.cache(), tm.hdf5("list.h5")]


def test_a_photon_list_records_its_fixed_mask():
    for events in in_all_forms(kernels.photon_list(frames(), mask=BAD)):
        np.testing.assert_allclose(correlation(events), correlation_without(BAD), rtol=1e-6)
        assert (run(tm.Sum(), kernels.to_frames(events))["count"] == 12 * ~BAD).all()


def test_a_photon_list_cuts_a_mask_of_whole_frames():
    events = kernels.photon_list(frames().roi(np.s_[2:]), mask=BAD)
    expected = correlation_without(BAD | (np.arange(6) < 2)[:, None])
    np.testing.assert_allclose(correlation(events, RING[2:]), expected, rtol=1e-6)


@pytest.mark.parametrize("cleaned", [False, True])
def test_a_photon_list_records_the_field_mask(cleaned):
    source = with_mask(BAD).apply_frames(kernels.Mask()) if cleaned else with_mask(BAD)
    for events in in_all_forms(kernels.photon_list(source)):
        np.testing.assert_allclose(correlation(events), correlation_without(BAD), rtol=1e-6)


def test_photon_lists_end_to_end_keep_their_own_masks():
    lists = [kernels.photon_list(frames()), kernels.photon_list(frames(first=4), mask=BAD)]
    expected = (correlation_without(np.zeros(SHAPE, bool)) + correlation_without(BAD)) / 2
    np.testing.assert_allclose(correlation(tm.concat(lists)), expected, rtol=1e-6)


def test_what_a_left_join_lacks_is_written_as_absent():
    other = tm.trains(np.ones(6), rows_per_train=3, train_ids=[0, 2])
    joined = tm.trains({"data": frames(), "other": other}, join="left")
    source = joined.apply_frames(lambda x: {"real": x, "whole": x.astype(int)}, field="other")
    run(tm.Write("out.h5", ["data", "real", "whole"]), source)
    for name in ("real", "whole"):
        assert run(tm.Sum(name), tm.hdf5("out.h5", ["real", "whole"]))["count"] == 6


@pytest.fixture
def geom(tmp_path):
    pytest.importorskip("pyFAI")
    (tmp_path / "a.geom").write_text(GEOM)
    return "a.geom"


@pytest.mark.parametrize("cleaned", [False, True])
def test_a_mask_that_a_geometry_names_must_be_there(geom, cleaned):
    source = frames().apply_frames(kernels.Mask(mask=BAD)) if cleaned else frames()
    with pytest.raises(tm.DataError, match="/flags"):
        source.apply_frames(kernels.Azimuthal(geom, 2))
    with pytest.raises(tm.DataError, match="/flags"):
        run(tm.Sum("ss"), kernels.peaks(source, geom, threshold=5))
    with pytest.raises(tm.DataError, match="/flags"):
        correlation(source, kernels.Rings(geom, [0, 100]))
    assert "signal" in source.apply_frames(kernels.Azimuthal(geom, 2, mask_bits=0)).fields


def test_xpcs_applies_a_geometry_s_bits_after_another_mask(geom):
    source = with_mask(1 + 2 * BAD).apply_frames(kernels.Mask(0, mask=np.zeros(SHAPE)))
    found = correlation(source, kernels.Rings(geom, [0, 100]))
    np.testing.assert_allclose(found, correlation_without(BAD), rtol=1e-5)


@pytest.mark.parametrize("command", [["azimuthal"], ["hits", "--peaks", "--threshold", "5"]])
def test_commands_refuse_to_pass_over_a_geometry_s_mask(geom, command, capsys):
    with h5py.File("frames.h5", "w") as file:
        file["data"] = COUNTS
    np.save("bad.npy", BAD)
    assert main([*command, "frames.h5", "--geometry", geom, "--mask", "bad.npy"]) == 1
    assert "/flags" in capsys.readouterr().err


def test_a_cache_or_a_file_knows_that_it_mixes_two_beamlines():
    options = {"trains": 3, "frames": 3, "modules": 1, "module_shape": (8, 8)}
    truth = tm.testing.write_run("run", shared_tunnel=True, **options)
    data = RunDirectory("run", parallelize=False)
    mixed = tm.trains(data[truth.xgm[0], "data.intensityTD"])
    run(tm.Write("xgm.h5"), mixed.roi(np.s_[:20]))
    assert tm.hdf5("xgm.h5").fields["data"].padding == 1
    for kept in (mixed.cache(), mixed.cache("cache"), mixed.cache("cache"), tm.hdf5("xgm.h5")):
        sources = {"det": AGIPD1M(data), "i0": kept}
        with pytest.raises(tm.DataError, match="SASE1 and SASE3.*intensitySa1TD"):
            run(tm.Sum("i0"), tm.trains(sources, on="pulseIndex"))
        assert run(tm.Sum("i0"), tm.trains(sources, on="pulseIndex", slots=[0, 1, 2]))["count"] == 9


def nexus(**detector):
    with h5py.File("master.h5", "w") as file:
        file["entry/data/data"] = COUNTS.astype("f4")
        for key, value in detector.items():
            file[f"entry/instrument/detector/{key}"] = value
    return "master.h5", "entry/data/data"


def test_packed_values_keep_their_saturation_limit():
    path, name = nexus(saturation_value=2)
    with h5py.File(path, "a") as file:
        file[name].attrs["scale_factor"] = -0.5
    found = run(tm.Collect(), tm.hdf5(path, name))["value"]
    np.testing.assert_array_equal(found, np.where(COUNTS > 2, np.nan, COUNTS * -0.5))


def test_a_change_of_a_linked_pixel_mask_is_noticed(tmp_path):
    for path, mask in (("mask.h5", BAD), ("new.h5", ~BAD)):
        with h5py.File(path, "w") as file:
            file["mask"] = mask.astype("u4")
    source = tm.hdf5(*nexus(pixel_mask=h5py.ExternalLink("mask.h5", "mask")))
    assert (run(tm.Sum(), source)["count"] == 12 * ~BAD).all()
    (tmp_path / "new.h5").replace("mask.h5")
    with pytest.raises(tm.DataError, match="bad pixels in .*mask.h5 have changed"):
        run(tm.Sum(), source)


def test_bare_arrays_of_unequal_length_are_not_joined():
    with pytest.raises(tm.DataError, match="'data': 12, 'delay': 4"):
        tm.trains({"data": COUNTS, "delay": np.arange(4)})
    assert len(tm.trains({"data": frames(), "delay": np.arange(4)})) == 4


@pytest.mark.parametrize("function", [np.nan_to_num, lambda rows: rows > 0])
def test_a_function_that_erases_nan_does_not_make_bad_pixels_good(function):
    cleaned = frames().apply_frames(kernels.Mask(mask=BAD))
    saturated = tm.hdf5(*nexus(saturation_value=2))
    for source, bad in ((cleaned, BAD), (saturated, COUNTS > 2)):
        good = np.broadcast_to(~bad, COUNTS.shape)
        once = source.apply_frames(function)
        for made in (once, once.apply_frames(function), once.cache()):
            np.testing.assert_array_equal(run(tm.Sum(), made)["count"], good.sum(axis=0))
        np.testing.assert_array_equal(run(tm.Sum(), once.roi(1))["count"], good.sum(axis=0)[1])
        flipped = once.apply_frames(lambda rows: rows[:, ::-1])
        np.testing.assert_array_equal(run(tm.Sum(), flipped)["count"], good.sum(axis=0)[::-1])
