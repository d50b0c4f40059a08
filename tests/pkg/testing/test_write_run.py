import extra_data
import h5py
import numpy as np
import pytest
from extra_data.components import AGIPD1M, LPD1M
from extra_data.file_access import FileAccess
from extra_data.validation import FileValidator

from trainmap.testing import write_run

SMALL = {"module_shape": (16, 8), "rate": 0.5}


def read(truth, key=None):
    """Through EXtra-data, as (train, frame, ...)."""
    run = extra_data.RunDirectory(truth.folder, parallelize=False)
    array = run[truth.sources[0], key or truth.key].ndarray()
    if truth.key == "image.data":
        return array.reshape(len(truth.train_ids), -1, *array.shape[1:])
    return array


def planted(truth):
    return np.stack([truth.photons(train_id)[:, 0] for train_id in truth.train_ids])


@pytest.mark.parametrize("kind", ["raw", "dark", "corrected", "photons"])
@pytest.mark.parametrize("detector", ["agipd", "jungfrau", "lpd", "dssc"])
def test_extra_data_validates_a_run_with_gaps(tmp_path, detector, kind):
    truth = write_run(tmp_path, detector, kind, trains=8, modules=2, gaps=True, **SMALL)
    for path in tmp_path.iterdir():
        assert FileValidator(FileAccess(path)).run_checks() == []
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    assert run.train_ids == truth.train_ids.tolist()
    keys = [*((source, truth.key) for source in truth.sources), truth.xgm, truth.motor]
    found = [run[key].data_counts(labelled=False) > 0 for key in keys]
    np.testing.assert_equal(found, [*truth.present.T, truth.xgm_present, truth.motor_present])
    assert sum(len(file.train_ids) for file in run[truth.sources[0]].files) == 7
    second = next(file for file in run[truth.sources[1]].files if "S00001" in file.filename)
    assert not second.get_index(truth.sources[1], truth.key.partition(".")[0])[1].any()


@pytest.mark.parametrize("detector", ["agipd", "jungfrau"])
def test_the_constants_turn_raw_data_into_the_photons(tmp_path, detector):
    truth = write_run(tmp_path, detector, "raw", hit_rate=0.3, **SMALL)
    if detector == "agipd":
        signal, digital = np.moveaxis(read(truth), 2, 0)
        stage = (digital > truth.thresholds[:, None, :, 0]).sum(axis=0)
    else:
        signal, stage = read(truth), read(truth, "data.gain").clip(max=2)
    offset, gain, noise = (
        np.choose(stage, constant[:, truth.cell_ids, 0])
        for constant in (truth.offset, truth.gain, truth.noise)
    )
    assert np.unique(stage).tolist() == [0, 1, 2]
    assert (abs(signal - offset - planted(truth) * gain) <= 5 * noise + 0.501).all()


def test_raw_lpd_has_the_stage_above_a_value_of_12_bits(tmp_path):
    truth = write_run(tmp_path, "lpd", "raw", hit_rate=0.3, **SMALL)
    stage, signal = np.divmod(read(truth)[:, :, 0], 4096)
    offset, gain, noise = (
        np.choose(stage, constant[:, :, 0]) for constant in (truth.offset, truth.gain, truth.noise)
    )
    assert np.unique(stage).tolist() == [0, 1, 2]
    assert (abs(signal - offset - planted(truth) * gain) <= 5 * noise + 0.501).all()


def test_parallel_gain_holds_each_frame_in_each_stage(tmp_path):
    truth = write_run(tmp_path, "lpd", "raw", trains=3, parallel_gain=True, **SMALL)
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    frames = LPD1M(run, raw=True, parallel_gain=True)["image.data"]
    np.testing.assert_equal(frames.cell_id_coordinates(), np.tile(truth.cell_ids, 9))
    assert not np.isin(read(truth, "image.cellId")[:, 4:], truth.cell_ids).any()
    signal = read(truth).reshape(3, 3, 4, 16, 8) % 4096
    expected = truth.offset[:, :, 0] + planted(truth)[:, None] * truth.gain[:, :, 0]
    assert (abs(signal - expected.clip(max=4095)) <= 5 * truth.noise[:, :, 0] + 0.501).all()


def test_raw_dssc_stores_256_as_0(tmp_path):
    truth = write_run(tmp_path, "dssc", "raw", hit_rate=0.3, **SMALL)
    stored = read(truth)[:, :, 0]
    assert (stored[planted(truth) >= 200] == 0).all()
    expected = truth.offset[0, :, 0] + planted(truth) * truth.gain[0, :, 0]
    error = np.where(stored == 0, 256, stored) - expected.clip(max=256)
    assert (abs(error) <= 5 * truth.noise[0, :, 0] + 0.501).all()


def test_vetoed_frames_are_left_out_and_the_others_keep_their_ids(tmp_path):
    truth = write_run(tmp_path, kind="photons", frames=6, vetoes=0.4, **SMALL)
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    frames = AGIPD1M(run)["image.data"]
    train, pulse = truth.kept.nonzero()
    assert len(np.unique(truth.kept, axis=0)) > 3
    np.testing.assert_equal(frames.train_id_coordinates(), truth.train_ids[train])
    np.testing.assert_equal(frames.pulse_id_coordinates(), truth.pulse_ids[pulse])
    good = truth.mask[0] == 0
    stored = run[truth.sources[0], truth.key].ndarray()
    np.testing.assert_equal(stored[:, good], planted(truth)[truth.kept][:, good])


@pytest.mark.parametrize(("detector", "shared"), [("agipd", False), ("lpd", True), ("dssc", True)])
def test_the_components_of_extra_find_what_was_planted(tmp_path, detector, shared):
    extra = pytest.importorskip("extra.components")
    options = {"pumped": 0.5, "first_pulse": 600, "shared_tunnel": shared}
    truth = write_run(tmp_path, detector, trains=40, **options, **SMALL)
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    np.testing.assert_equal(extra.XGM(run).pulse_energy().values, truth.i0)
    pulse_ids = extra.XrayPulses(run).pulse_ids(labelled=False)
    np.testing.assert_equal(pulse_ids, np.tile(truth.machine_pulse_ids, 40))
    index = extra.PumpProbePulses(run, pulse_offset=0).pulse_ids().index
    np.testing.assert_equal(index.get_level_values("ppl").values, truth.pumped.ravel())
    assert len(np.unique(truth.pumped, axis=0)) > 3
    scan = extra.Scan(run[truth.motor[0]])
    np.testing.assert_allclose(scan.positions, truth.delays, atol=2e-3)


def test_holes_have_their_places_in_the_file_and_read_as_zeros(tmp_path):
    truth = write_run(tmp_path, kind="raw", trains=2, frames=8, holes=True)
    (path,) = tmp_path.glob("*AGIPD*")
    assert path.stat().st_size > 16 * 2 * 512 * 128 * 2
    assert read(truth).shape == (2, 8, 2, 512, 128)
    assert not read(truth).any()


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_darks_show_the_offset_the_noise_and_the_defects(tmp_path, stage):
    truth = write_run(tmp_path, kind="dark", trains=200, frames=2, gain_stage=stage, **SMALL)
    signal, digital = np.moveaxis(read(truth), 2, 0)
    noise = truth.noise[stage, :, 0]
    assert (abs(signal.mean(axis=0) - truth.offset[stage, :, 0]) <= 0.4 * noise + 0.5).all()
    np.testing.assert_allclose(signal.std(axis=0), noise, rtol=0.25)
    np.testing.assert_allclose(digital.mean(axis=0), truth.levels[stage, :, 0], atol=8)
    np.testing.assert_equal(noise[0] == 0, truth.dead[0])
    np.testing.assert_equal(noise[0] > 4 * np.median(noise), truth.hot[0])


def test_one_seed_is_one_detector_and_one_run_is_one_light(tmp_path):
    counted, corrected, again = (
        write_run(tmp_path / str(at), kind=kind, peaks=False, **SMALL)
        for at, kind in enumerate(["photons", "corrected", "corrected"])
    )
    good = counted.mask[0] == 0
    np.testing.assert_equal(read(counted)[..., good], planted(corrected)[..., good])
    np.testing.assert_allclose(read(corrected)[..., good], read(counted)[..., good], atol=0.6)
    np.testing.assert_equal(read(corrected), read(again))
    assert (read(counted, "image.mask") == counted.mask[0]).all()
    later, other = (write_run(tmp_path / key, **SMALL, **{key: 2}) for key in ("run", "seed"))
    assert np.array_equal(later.offset, counted.offset)
    assert not np.array_equal(later.i0, counted.i0)
    assert not np.array_equal(other.offset, counted.offset)


def test_the_scan_follows_the_curve(tmp_path):
    truth = write_run(
        tmp_path, kind="photons", module_shape=(32, 16), rate=20, hit_rate=0, moving=True
    )
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    slots, motor = run[truth.xgm].ndarray(), run[truth.motor].ndarray()
    assert (slots[:, 4:] == 1).all()
    assert (truth.step == -1).sum() == 3
    light = read(truth)[..., truth.mask[0] == 0].sum(axis=-1) / slots[:, :4]
    for delay, ratio in zip(truth.delays, truth.curve, strict=True):
        step = light[abs(motor - delay) < 0.01]
        assert step[:, truth.on].mean() / step[:, ~truth.on].mean() == pytest.approx(ratio, 0.02)
    assert light[:, ~truth.on].mean() == pytest.approx(20 * truth.pattern.sum(), 0.02)


def test_full_size_photons_are_stored_as_real_ones(tmp_path):
    truth = write_run(tmp_path, kind="photons", trains=4, frames=8, modules=[3])
    with h5py.File(tmp_path / "CORR-R0001-AGIPD03-S00000.h5") as file:
        data = file[f"INSTRUMENT/{truth.sources[0]}/image/data"]
        assert (data.dtype, data.chunks) == (np.int16, (1, 512, 128))
        assert (data.shuffle, data.compression) == (True, "gzip")
        assert 0.98 < (data[:] == 0).mean() < 0.999


def test_rings_lie_where_extra_geom_puts_the_pixels(tmp_path):
    geometry = pytest.importorskip("extra_geom").AGIPD_1MGeometry.example()
    truth = write_run(tmp_path, kind="photons", trains=1, frames=1, modules=[1, 7, 8, 14])
    positions = geometry.get_pixel_positions()[list(truth.modules)]
    np.testing.assert_allclose(truth.positions, positions, atol=1e-9)
    rings = np.linalg.norm(positions, axis=-1)[truth.pattern == 4] / truth.ring_spacing
    np.testing.assert_allclose(rings, np.rint(rings), atol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"detector": "eiger"},
        {"gain_stage": 1},
        {"modules": 17},
        {"frames": [1, 2]},
        {"gaps": True, "trains": 4},
        {"rate": -1},
        {"detector": "jungfrau", "frames": 17},
        {"detector": "jungfrau", "vetoes": 0.5},
        {"detector": "dssc", "kind": "dark", "gain_stage": 1},
        {"detector": "lpd", "kind": "corrected", "parallel_gain": True},
        {"kind": "photons", "holes": True},
        {"first_pulse": 2690},
    ],
    ids=str,
)
def test_bad_options_write_nothing(tmp_path, options):
    with pytest.raises(ValueError):
        write_run(tmp_path / "run", **options)
    assert not any(tmp_path.iterdir())


def test_an_existing_run_is_kept(tmp_path):
    write_run(tmp_path, None)
    with pytest.raises(FileExistsError, match="holds HDF5 files already"):
        write_run(tmp_path, None)
