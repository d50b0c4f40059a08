"""write_cxi, against EXtra-data's virtual CXI file of the same run."""

import h5py
import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M, JUNGFRAU

import trainmap as tm
from trainmap import kernels

SERIAL = {"backend": "serial"}


def detector_of(folder, component, **options):
    tm.testing.write_run(folder, trains=8, frames=3, module_shape=(8, 4), rate=2, **options)
    detector = component(RunDirectory(folder))
    detector.module_shape = (8, 4)  # EXtra-data's writer takes the true shape for granted.
    return detector


@pytest.mark.parametrize("kind", ["corrected", "raw"])
def test_hits_are_the_rows_that_extra_data_has(tmp_path, kind):
    detector = detector_of(tmp_path / "run", AGIPD1M, kind=kind, modules=[2, 5], gaps=True)
    detector.write_virtual_cxi(tmp_path / "virtual.cxi")
    kernels.write_cxi(tm.trains(detector).frames([0, 2]), tmp_path / "hits.cxi", workers=2)
    (tmp_path / "home").mkdir()
    moved = (tmp_path / "hits.cxi").rename(tmp_path / "home" / "hits.cxi")
    assert not list(tmp_path.glob("hits*"))
    with h5py.File(tmp_path / "virtual.cxi") as theirs, h5py.File(moved) as ours:
        rows = np.arange(len(theirs["entry_1/trainId"])) % 3 != 1
        groups = ["/", "entry_1", "entry_1/data_1"]
        paths = [f"{group}/{name}" for group in groups for name in theirs[group]]
        datasets = [path for path in paths if isinstance(theirs[path], h5py.Dataset)]
        assert len(datasets) >= 10
        for path in datasets:
            expected = theirs[path][:]
            expected = expected[rows] if len(expected) == len(rows) else expected
            np.testing.assert_array_equal(ours[path][:], expected, path, strict=True)
            assert ours[path].attrs.get("axes") == theirs[path].attrs.get("axes")
        assert ours["entry_1/data_1"] == ours["entry_1/instrument_1/detector_1"]


def test_jungfrau_counts_its_modules_from_1(tmp_path):
    detector = detector_of(tmp_path / "run", JUNGFRAU, detector="jungfrau", modules=[1, 3])
    detector.write_virtual_cxi(tmp_path / "virtual.cxi")
    kernels.write_cxi(tm.trains(detector), tmp_path / "all.cxi", **SERIAL)
    with h5py.File(tmp_path / "virtual.cxi") as theirs, h5py.File(tmp_path / "all.cxi") as ours:
        for name in ("data_1/data", "data_1/mask", "data_1/module_identifier", "cellId", "trainId"):
            np.testing.assert_array_equal(ours["entry_1"][name], theirs["entry_1"][name])


def test_the_file_is_a_source_whose_frames_know_their_pulses(tmp_path):
    source = tm.trains(detector_of(tmp_path / "run", AGIPD1M)).frames([1])
    kernels.write_cxi(source, tmp_path / "a.cxi", modules=[0], **SERIAL)
    reducers = {"rows": tm.Collect()}
    expected = tm.reduce(reducers, source, **SERIAL)["rows"]
    for again in (tm.hdf5(tmp_path / "a.cxi"), tm.hdf5(tmp_path / "a.cxi", "entry_1/data_1/data")):
        assert tm.reduce(reducers, again, **SERIAL)["rows"].equals(expected)
    with pytest.raises(ValueError, match="must name each"):
        kernels.write_cxi(source, tmp_path / "b.cxi", modules=[1, 2])
    with pytest.raises(ValueError, match="places for 256"):
        kernels.write_cxi(source, tmp_path / "b.cxi", modules=10**12)


def test_plain_images_get_a_mask_of_their_nan(tmp_path):
    images = np.ones((3, 2, 2), np.float32)
    images[2, 0, 1] = np.nan
    source = {"data": images, "hit": np.array([True, False, True])}
    kernels.write_cxi(source, tmp_path / "a.cxi", where="hit", **SERIAL)
    with h5py.File(tmp_path / "a.cxi") as file:
        np.testing.assert_array_equal(file["entry_1/data_1/data"], images[::2])
        expected = np.isnan(images[::2]) * int(kernels.BadPixel.NAN)
        np.testing.assert_array_equal(file["entry_1/data_1/mask"], expected)
        assert file["entry_1/experiment_identifier"].asstr()[:].tolist() == ["0", "2"]
    kernels.write_cxi(tm.trains(images)[:0], tmp_path / "none.cxi", **SERIAL)
    with h5py.File(tmp_path / "none.cxi") as file:
        assert file["entry_1/data_1/data"].shape == (0, 2, 2)
    with pytest.raises(tm.DataError, match="writes images"):
        kernels.write_cxi(np.ones(3), tmp_path / "b.cxi")
