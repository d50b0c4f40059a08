import extra_data
import h5py
import numpy as np
import pytest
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
@pytest.mark.parametrize("detector", ["agipd", "jungfrau"])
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
