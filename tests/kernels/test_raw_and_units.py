"""Photons are never counted in raw words, ADU or keV, and each detector's habits are known."""

import h5py
import numpy as np
import pytest
from command_line import cli  # noqa: F401
from extra_data import RunDirectory
from extra_data.components import AGIPD1M, JUNGFRAU

import trainmap as tm
from trainmap import kernels
from trainmap.kernels import BadPixel, Constants, Correct
from trainmap.kernels.steps import gain_pages

SERIAL = {"backend": "serial"}
SMALL = {"module_shape": (16, 8), "trains": 4, "peaks": False}


def collect(source, field=None):
    return tm.reduce({"x": tm.Collect(field)}, source, **SERIAL)["x"]["value"].values


def run_of(truth):
    return RunDirectory(truth.folder, parallelize=False)


@pytest.mark.parametrize("detector", ["agipd", "jungfrau", "dssc"])
def test_raw_frames_are_refused_however_they_were_opened(tmp_path, detector):
    truth = tm.testing.write_run(tmp_path / "r", detector, "raw", frames=1, **SMALL)
    key = run_of(truth)[truth.sources[0], truth.key]
    source = tm.trains(key)
    tm.reduce({"w": tm.Write(tmp_path / "w.h5")}, source, **SERIAL)
    ways = [
        source,
        source.roi(np.s_[..., [1, 0], :]),
        source.cache(tmp_path / "cache"),
        source.apply_frames(kernels.Mask(mask=np.zeros((16, 8)))),
        tm.concat([source[:2], source[2:]]),
        source.batch(2),
        tm.trains(key.xarray()),
        tm.hdf5(key.files[0].filename, key.hdf5_data_path),
        tm.hdf5(tmp_path / "w.h5"),
    ]
    uses = [
        kernels.find_hits,
        lambda frames: kernels.scan(frames, None, np.zeros(4), pattern=None),
        lambda frames: kernels.photon_list(frames, 60).fields,
        lambda frames: frames.apply_frames(kernels.LitPixels(0.7)).fields,
        lambda frames: frames.apply_frames(kernels.CommonMode((2, 8))).fields,
    ]
    for frames in ways:
        for use in uses:
            with pytest.raises(tm.DataError, match=f"raw {detector.upper()} data.*Correct"):
                use(frames)
    own_correction = source.apply_frames(lambda rows: rows // 1000)
    assert own_correction.apply_frames(kernels.Photons()).fields["data"].units == "photons"


@pytest.mark.parametrize(
    ("place", "value", "units", "is_known"),
    [
        ("entry/instrument/beam/incident_wavelength", 12.39842 / 9.5, "angstrom", True),
        ("entry/instrument/monochromator/energy", [9.5, 9.51, 0], "keV", True),
        ("entry/instrument/detector/detectorSpecific/photon_energy", 9500, "eV", True),
        ("entry/instrument_1/source_1/energy", 9500 * 1.602177e-19, None, True),
        ("entry/instrument_1/source_1/energy", 9500, None, False),
        ("entry/instrument/monochromator/energy", [7, 8, 9.5], "keV", False),
    ],
)
def test_the_photon_energy_of_a_file_converts_its_frames(tmp_path, place, value, units, is_known):
    photons = np.arange(12.0).reshape(3, 2, 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["entry/data/data"], file["entry/data/counts"] = photons * 9.5, photons
        file["entry/data/data"].attrs["units"] = "keV"
        file[place] = value
        file[place].attrs.update({"units": units} if units else {})
    counts = tm.hdf5(tmp_path / "a.h5", "entry/data/counts").apply_frames(kernels.Photons())
    np.testing.assert_array_equal(collect(counts), photons)
    source = tm.hdf5(tmp_path / "a.h5", "entry/data/data")
    if not is_known:
        with pytest.raises(tm.DataError, match="photon_energy="):
            source.apply_frames(kernels.Photons())
        return
    changed = tm.concat([source[:1], source[1:]]).roi(np.s_[[0, 1], :]).cache()
    np.testing.assert_array_equal(collect(changed.apply_frames(kernels.Photons())), photons)
    own = source.apply_frames(kernels.Photons(photon_energy=4.75))
    np.testing.assert_array_equal(collect(own), 2 * photons)


def test_a_corrected_jungfrau_without_units_is_in_kev(tmp_path, cli):  # noqa: F811
    truth = tm.testing.write_run(tmp_path / "r", "jungfrau", frames=1, **SMALL)
    [path] = (tmp_path / "r").glob("*JNG*.h5")
    with h5py.File(path, "r+") as file:
        group = file[f"INSTRUMENT/{truth.sources[0]}/data"]
        group["adc"][...], group["mask"][...] = 1, 0
        group["adc"][..., 0, :2] = 9.5, 2  # The second is above the noise, but no photon.
        del group["adc"].attrs["unitSymbol"]
        name = group["adc"].name
    source = tm.trains(JUNGFRAU(run_of(truth)))
    for frames in (source, source.apply_frames(kernels.Mask()), tm.hdf5(path, name)):
        with pytest.raises(tm.DataError, match="are in keV"):
            frames.apply_frames(kernels.Photons()).fields  # noqa: B018
    converted = source.apply_frames(lambda rows: rows / 9.5).apply_frames(kernels.Photons())
    assert collect(converted, "data").sum() == 4

    cli("hits", "r", "--backend", "serial", "-o", "unknown.h5")
    assert tm.load("unknown.h5")["hits"]["lit"].values.tolist() == [2] * 4
    with h5py.File(next((tmp_path / "r").glob("*DA*.h5")), "r+") as file:
        motor = truth.motor[0]
        file.copy(f"CONTROL/{motor}/actualPosition", f"CONTROL/{motor}/pulseEnergy/wavelengthUsed")
        file[f"CONTROL/{motor}/pulseEnergy/wavelengthUsed/value"][...] = 1.239842 / 9.5
    cli("hits", "r", "--backend", "serial", "-o", "hits.h5")
    assert tm.load("hits.h5")["hits"]["lit"].values.tolist() == [1] * 4


@pytest.mark.parametrize(("units", "photon"), [("keV", 9.5), ("eV", 9500), ("ADU", 60)])
def test_other_units_are_converted_or_refused(units, photon):
    photons = np.zeros((4, 4, 4))
    photons[:, 0, :2] = 1, 2
    constants = Constants(np.zeros((1, 1, 4, 4)), gain=1, units=units)
    frames = tm.trains((photons + 0.25) * photon).apply_frames(Correct(constants))
    uses = [
        (lambda **how: collect(frames.apply_frames(kernels.Photons(**how))), photons),
        (lambda **how: kernels.find_hits(frames, **how, **SERIAL)["hits"]["lit"], 2),
        (
            lambda **how: collect(frames.apply_frames(kernels.CommonMode((4, 4), **how))),
            photons * photon,
        ),
    ]
    for use, expected in uses:
        with pytest.raises(tm.DataError, match=f"the frames are in {units}"):
            use()
        if units != "ADU":
            np.testing.assert_array_equal(use(photon_energy=9.5), expected)
    np.testing.assert_array_equal(collect(frames.apply_frames(kernels.Photons(photon))), photons)
    with pytest.raises(ValueError, match="in keV, such as"):
        kernels.Photons(photon_energy=9500)


@pytest.mark.parametrize("lit_pixels", [3, 400])
def test_pixels_in_a_stage_without_constants_stay_lit(tmp_path, lit_pixels):
    raw = np.full((6, 32 * 32), 1000, "u2")
    raw[2, : lit_pixels + 1] = 1 << 14 | 1300
    raw[2, -1] = 2 << 14  # This code is of no stage.
    bad = np.zeros((1, 1, 32, 32), "u4")
    bad[..., 0, 0] = 1
    constants = Constants(np.full(bad.shape, 1000), gain=40, mask=bad, layout="jungfrau-packed")
    frames = tm.trains(raw.reshape(6, 32, 32)).apply_frames(Correct(constants))
    assert np.isnan(collect(frames)[2]).sum() == lit_pixels + 2
    counted = frames.apply_frames(kernels.CommonMode((8, 8))).apply_frames(kernels.Photons())
    tm.reduce({"w": tm.Write(tmp_path / "w.h5")}, counted, **SERIAL)
    for each in (frames, counted, tm.hdf5(tmp_path / "w.h5")):
        lit = collect(each.apply_frames(kernels.LitPixels(0.7)), "lit")
        assert lit.tolist() == [0, 0, lit_pixels, 0, 0, 0]


def test_jungfraus_larger_pixels_are_bad_unless_their_bit_is_off():
    large = np.zeros((512, 1024), bool)
    large[255:257] = large[:, 255:257] = large[:, 511:513] = large[:, 767:769] = True
    raw = tm.trains(np.ones((1, 512, 1024), "u2"))

    def corrected(frames, shape=large.shape, **options):
        constants = Constants(np.zeros((1, 1, *shape)), mask=0, layout="jungfrau-packed")
        return np.isnan(collect(frames.apply_frames(Correct(constants, **options)))[0])

    np.testing.assert_array_equal(corrected(raw), large)
    part = np.s_[250:260, 500:520]
    for shape in (large.shape, (10, 20)):
        np.testing.assert_array_equal(corrected(raw.roi(part), shape), large[part])
    assert not corrected(raw, mask_bits=~BadPixel.NON_STANDARD_SIZE).any()
    fields = {"data": np.ones((1, 512, 1024), "u2"), "mask": np.zeros((1, 512, 1024), "u4")}
    assert not corrected(tm.trains(fields, mask_bits=~BadPixel.NON_STANDARD_SIZE)).any()


def test_a_renumbered_jungfrau_module_gets_its_own_constants(tmp_path):
    run = run_of(tm.testing.write_run(tmp_path, "jungfrau", "dark", modules=[2, 3], **SMALL))
    renumbered = JUNGFRAU(run, first_modno=2, raw=True)
    constants = kernels.darks(renumbered, **SERIAL)
    assert constants.modules == (2, 3)
    expected = collect(
        tm.trains(JUNGFRAU(run, raw=True), modules=3).apply_frames(Correct(constants))
    )
    for each in (constants, constants.replace(modules=[1, 2])):
        found = collect(tm.trains(renumbered, modules=2).apply_frames(Correct(each)))
        np.testing.assert_array_equal(found, expected)


def test_jungfraus_cells_are_not_taken_for_modules(tmp_path):
    truth = tm.testing.write_run(tmp_path, "jungfrau", **SMALL)
    key = run_of(truth)[truth.sources[0], truth.key]
    for use in (kernels.find_hits, lambda frames: kernels.write_cxi(frames, tmp_path / "a.cxi")):
        with pytest.raises(tm.DataError, match="memory cells of a train for one frame"):
            use(key)


def test_agipd_in_one_stage_needs_no_gain_plane(tmp_path):
    truth = tm.testing.write_run(tmp_path, kind="dark", **SMALL)
    whole = tm.trains(AGIPD1M(run_of(truth), raw=True))
    step = Correct(kernels.darks(whole, **SERIAL), stage=0)
    expected = collect(whole.apply_frames(step))
    for plane in (1, np.s_[1:]):
        with pytest.raises(tm.DataError, match="plane"):
            collect(whole.roi(plane).apply_frames(step))
    truth = tm.testing.write_run(tmp_path / "reduced", kind="dark", **SMALL)
    with h5py.File(next(truth.folder.glob("*AGIPD*.h5")), "r+") as file:
        image = file[f"INSTRUMENT/{truth.sources[0]}/image"]
        image["data"] = image.pop("data")[:, :1]
    reduced = tm.trains(AGIPD1M(run_of(truth), raw=True))
    np.testing.assert_array_equal(collect(reduced.apply_frames(step)), expected)


def test_a_region_copies_a_page_of_cells_at_a_time(monkeypatch):
    rng = np.random.default_rng(0)
    cells, offset = rng.permutation(20), rng.random((1, 20, 8, 8), "f4")
    places = rng.integers(20, size=50)
    source = tm.trains({"data": np.zeros((50, 8, 8), "u2"), "cellId": cells[places]})
    monkeypatch.setattr(gain_pages, "_PAGE_BYTES", 3 * 8 * 4 * 4)
    made, make = [], gain_pages.gain_tables
    monkeypatch.setattr(gain_pages, "gain_tables", lambda *a: made.append(make(*a)) or made[-1])
    corrected = source.apply_frames(Correct(Constants(offset, cells=cells))).roi(np.s_[:, 2:6])
    np.testing.assert_array_equal(collect(corrected), -offset[0, places, :, 2:6])
    copies = [
        each.offset.values for each in made if not np.shares_memory(each.offset.values, offset)
    ]
    assert max(map(len, copies)) == 3 * 8 * 4


def test_cell_ids_that_a_file_only_claims_are_not_read_ahead(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (10**11, 2, 2), "u2", chunks=(1000, 2, 2))
        file.create_dataset("cellId", (10**11,), "u2", chunks=(1000,))
    raw = tm.hdf5(tmp_path / "a.h5", ["data", "cellId"], rows_per_train=10**7)
    step = Correct(Constants(np.zeros((1, 4, 2, 2))))
    assert raw.apply_frames(step).fields["data"].dtype == np.float32


@pytest.mark.parametrize(
    ("grid", "axes", "options"),
    [((3, 5), ["y", "x"], {}), ((2, 3, 2), ["z", "y", "x"], {"compression": 1})],
)
def test_each_point_of_a_mesh_scan_is_a_frame(tmp_path, grid, axes, options):
    images = np.random.default_rng(0).random((*grid, 4, 6))
    with h5py.File(tmp_path / "a.nxs", "w") as file:
        file.create_dataset("scan/images", data=images, **options)
        file["scan/i0"], file["modules/images"] = images[..., 0, 0], images
        file["scan"].attrs["axes"] = [*axes, ".", "."]
        file["modules"].attrs["axes"] = [*axes[:-1], "module", ".", "."]
    source = tm.hdf5(tmp_path / "a.nxs", {"data": "scan/images", "i0": "scan/i0"})
    np.testing.assert_array_equal(collect(source, "data"), images.reshape(-1, 4, 6))
    np.testing.assert_array_equal(collect(source, "i0"), images[..., 0, 0].ravel())
    np.testing.assert_array_equal(collect(tm.hdf5(tmp_path / "a.nxs", "modules/images")), images)
