"""Peak lists in CXI files, and ``trainmap hits --peaks``."""

import h5py
import numpy as np
import pytest
from command_line import cli  # noqa: F401
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

SERIAL = {"backend": "serial"}
RADII = np.hypot(*np.indices((64, 48)) - 30.3).reshape(2, 32, 48)
COUNTS = np.array([0, 3, 0, 1, 0, 0, 4, 0, 2, 0, 0, 3])
SPOTS = [(0, 5, 10), (0, 20, 40), (1, 9, 30), (1, 25, 7)]


def crystals():
    """Frame i has the first ``COUNTS[i]`` of the spots, each two pixels wide."""
    frames = np.random.default_rng(0).normal(5, 1, (12, 2, 32, 48)).astype(np.float32)
    for frame, count in zip(frames, COUNTS, strict=True):
        for module, ss, fs in SPOTS[:count]:
            frame[module, ss, fs : fs + 2] = 505
    return frames


def search(source):
    return kernels.peaks(source, RADII, threshold=20, snr=4, field="data")


def check_file(path, rows, width=2048):
    """The file holds these of the frames, with their spots."""
    with h5py.File(path) as file:
        slabs = crystals()[rows].reshape(-1, 64, 48)
        np.testing.assert_array_equal(file["entry_1/data_1/data"], slabs)
        assert file["entry_1/data_1/mask"].shape == slabs.shape
        lists = {name: dataset[:] for name, dataset in file["entry_1/result_1"].items()}
    np.testing.assert_array_equal(lists.pop("nPeaks"), COUNTS[rows].astype("i4"), strict=True)
    expected = np.zeros((len(slabs), width, 3))
    for row, count in zip(expected, COUNTS[rows], strict=True):
        for peak, (module, ss, fs) in enumerate(SPOTS[:count]):
            row[peak] = fs + 0.5, 32 * module + ss, 1000
    for column, name in enumerate(("peakXPosRaw", "peakYPosRaw", "peakTotalIntensity")):
        assert lists[name].dtype == np.float32
        np.testing.assert_allclose(lists[name], expected[..., column], rtol=1e-3)


@pytest.mark.parametrize("rows_per_train", [None, 3])
def test_each_written_frame_gets_its_own_peaks(tmp_path, rows_per_train):
    frames = tm.trains(crystals(), rows_per_train=rows_per_train)
    kernels.write_cxi(frames, tmp_path / "all.cxi", peaks=search(frames), max_peaks=4, workers=2)
    check_file(tmp_path / "all.cxi", slice(None), 4)

    wanted = tm.trains(COUNTS >= 2, rows_per_train=rows_per_train)
    both = tm.trains({"data": frames, "wanted": wanted})
    kernels.write_cxi(both, tmp_path / "where.cxi", peaks=search(both), where="wanted", **SERIAL)
    check_file(tmp_path / "where.cxi", COUNTS >= 2)


def test_peaks_of_more_frames_are_matched_by_train_and_place(tmp_path):
    frames = tm.trains(crystals(), rows_per_train=3)
    some = frames[[3, 2, 0]].frames([0, 2])
    kernels.write_cxi(some, tmp_path / "some.cxi", peaks=search(frames), **SERIAL)
    check_file(tmp_path / "some.cxi", [9, 11, 6, 8, 0, 2])


def test_peaks_that_do_not_fit_are_refused(tmp_path):
    frames, single = tm.trains(crystals(), rows_per_train=3), tm.trains(crystals())
    cases = [
        (frames, search(frames.frames([0, 1])), {}, "not searched"),
        (frames, search(frames[:2]), {}, "not searched"),
        (single, search(single[:2]), {}, "not searched"),
        (frames, search(frames.filter(lambda index, *_: index != 1)), {}, "not searched"),
        (frames, search(frames), {"max_peaks": 3}, "has 4 peaks"),
        (frames.roi(np.s_[:, 2:]), search(frames), {}, "Search the same pixels"),
        (frames, frames, {}, "takes events"),
    ]
    for source, peaks, options, message in cases:
        with pytest.raises(Exception, match=message):
            kernels.write_cxi(source, tmp_path / "no.cxi", peaks=peaks, **options, **SERIAL)
        assert not (tmp_path / "no.cxi").exists()


def test_a_peak_s_y_counts_through_absent_modules_too(tmp_path):
    small = {"trains": 4, "modules": [2, 5], "module_shape": (32, 48), "hit_rate": 0.5}
    tm.testing.write_run(tmp_path / "run", **small)
    frames = tm.trains(AGIPD1M(RunDirectory(tmp_path / "run", parallelize=False)))
    peaks = kernels.peaks(frames, RADII, threshold=20, snr=3, min_pixels=1)
    kernels.write_cxi(frames, tmp_path / "run.cxi", peaks=peaks, **SERIAL)
    with h5py.File(tmp_path / "run.cxi") as file:
        entry = file["entry_1"]
        assert entry["data_1/data"].shape == entry["data_1/gain"].shape == (16, 16 * 32, 48)
        assert entry["data_1/data"].attrs["axes"] == "experiment_identifier:y:x"
        assert entry["pulseId"][:4].tolist() == [0, 4, 8, 12] and entry["cellId"].shape == (16, 16)
        listed = np.arange(2048) < entry["result_1/nPeaks"][:][:, None]
        y, x = (entry[f"result_1/peak{axis}PosRaw"][:][listed].astype(int) for axis in "YX")
        assert set(y // 32) == {2, 5}
        assert (entry["data_1/data"][:][listed.nonzero()[0], y, x] > 150).all()


@pytest.fixture
def flags(tmp_path):
    """Those of ``hits --peaks`` for a.h5 and b.h5, whose trains have the same IDs."""
    pytest.importorskip("pyFAI")
    for name in ("a.h5", "b.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["data"] = crystals()
    lines = ["res = 5000", "dim0 = %", "dim2 = ss", "dim3 = fs"]
    for module in range(2):
        panel = {"dim1": module, "min_ss": 0, "max_ss": 31, "min_fs": 0, "max_fs": 47}
        panel |= {"fs": "x", "ss": "y", "corner_x": -30.8, "corner_y": 32 * module - 30.8}
        lines += [f"p{module}/{key} = {value}" for key, value in panel.items()]
    (tmp_path / "two.geom").write_text("\n".join(lines))
    words = "--dataset data --peaks --geometry two.geom --threshold 20 --snr 4 --backend serial"
    return words.split()


@pytest.mark.parametrize(
    "files, more", [(["a.h5"], ["--rows-per-train", 3]), (["a.h5", "b.h5"], [])]
)
def test_the_command_finds_draws_and_writes_crystals(cli, flags, files, more):  # noqa: F811
    outputs = ["-o", "hits.h5", "--plot", "hits.png", "--cxi", "hits.cxi", "--json"]
    ended, runs = cli("hits", *files, *flags, *more, "--min-peaks", 2, *outputs), len(files)
    assert ended.json["hits"] == 4 * runs
    check_file("hits.cxi", np.tile(np.flatnonzero(COUNTS >= 2), runs))
    result = tm.load("hits.h5")
    np.testing.assert_array_equal(result["hits"]["peaks"], np.tile(COUNTS, runs))
    powder = result["powder"]["count"].values / runs
    assert [powder[module, ss, fs + 1] for module, ss, fs in SPOTS] == [4, 4, 3, 1]
    assert powder.sum() == 12
    [dots] = result.plot(geometry="two.geom").axes[0].collections
    in_pixels = [(fs + 1.5 - 30.8, 32 * module + ss + 0.5 - 30.8) for module, ss, fs in SPOTS]
    np.testing.assert_allclose(dots.get_offsets(), np.multiply(in_pixels, 0.2), atol=1e-4)


def test_results_combine_and_a_run_without_hits_gives_an_empty_file(cli, flags):  # noqa: F811
    cli("hits", "a.h5", *flags, "--min-peaks", 2, "--trains", ":5", "-o", "first.h5")
    cli("hits", "a.h5", *flags, "--min-peaks", 2, "--trains", "5:", "-o", "second.h5")
    both = tm.combine([tm.load("first.h5"), tm.load("second.h5")])
    assert (both["hits"]["rate"], both["powder"]["count"].sum()) == (4 / 12, 12)
    cli("hits", "a.h5", *flags, "--cxi", "none.cxi", "--plot", "none.png")
    check_file("none.cxi", slice(0))


def test_flags_that_do_not_go_together(cli, flags):  # noqa: F811
    cli("hits", "a.h5", "--peaks", ok=False).refused(2, "--geometry")
    cli("hits", "a.h5", "--snr", 4, ok=False).refused(2, "goes with --peaks")
    cli("hits", "a.h5", *flags, "--sigmas", 3, ok=False).refused(2, "lit pixels")
