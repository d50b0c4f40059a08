"""A field has one mask, of all that its file calls invalid, and everything honours it."""

import h5py
import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M, JUNGFRAU

import trainmap as tm
from trainmap import kernels

DETECTOR = "entry/instrument/detector"
FRAMES = np.arange(1, 73, dtype="i4").reshape(3, 4, 6)
FIXED = np.zeros((4, 6), "u4")
FIXED[1, 2] = 8
MOVING = np.zeros((3, 4, 6), "u4")
MOVING[0, 1, 2] = MOVING[1, 2, 3] = MOVING[2, 3, 4] = 8


def reduced(reducer, source):
    return tm.reduce({"x": reducer}, source, backend="serial")["x"]


def rows_of(source, field="data"):
    return reduced(tm.Collect(field), source)["value"].values


def without(bad, frames=FRAMES):
    return np.where(bad, np.nan, frames)


def written(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


def nexus(path, beside, frames=FRAMES):
    named = {f"{DETECTOR}/{key}": value for key, value in beside.items()}
    return written(path, {"entry/data/data": frames, **named})


@pytest.mark.parametrize(
    ("beside", "bad"),
    [
        ({"pixel_mask": FIXED}, FIXED),
        ({"pixel_mask": FIXED.astype("f4")[None]}, FIXED),
        ({"pixel_mask": 0 * FIXED, "detectorSpecific/pixel_mask_2": FIXED}, FIXED),
        ({"pixel_mask": FIXED << 28}, False),
        ({"pixel_mask": MOVING | (1 << 31)}, MOVING),
        ({"pixel_mask": MOVING.astype("f4"), "pixel_mask_1": FIXED}, MOVING | FIXED),
        ({"saturation_value": 70, "underload_value": 3}, (FRAMES > 70) | (FRAMES < 3)),
        ({"detectorSpecific/countrate_correction_count_cutoff": 70}, FRAMES > 70),
        ({"saturation_value": 0}, False),
    ],
)
def test_what_a_nexus_file_calls_invalid_is_left_out(tmp_path, beside, bad):
    path = nexus(tmp_path / "a.h5", beside)
    source, valid = tm.hdf5(path, "entry/data/data"), without(bad)
    np.testing.assert_array_equal(rows_of(source), valid)
    sums = rows_of(source.apply_frames(kernels.RoiSums(np.s_[:])), "roi_sum")
    np.testing.assert_array_equal(sums[:, 0], np.nansum(valid, axis=(1, 2)))
    np.testing.assert_array_equal([data for _, _, data in source], FRAMES)
    np.testing.assert_array_equal(rows_of(tm.hdf5(path, "entry/data/data", mask_bits=0)), FRAMES)
    np.testing.assert_array_equal(rows_of(tm.trains(source, mask_bits=0)), FRAMES)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(rows_of(file["entry/data/data"]), valid)


@pytest.mark.parametrize("mask", [FIXED, MOVING])
def test_the_bits_are_chosen_once(tmp_path, mask):
    path = nexus(tmp_path / "a.h5", {"pixel_mask": mask | 1})
    source = tm.hdf5(path, "entry/data/data", mask_bits=~1)
    np.testing.assert_array_equal(rows_of(source), without(mask))
    lit = rows_of(source.apply_frames(kernels.LitPixels(0)), "lit")
    assert lit.tolist() == [23] * 3
    with pytest.raises(tm.DataError, match="has none"):
        tm.trains(FRAMES, mask_bits=1)


def test_a_clean_mask_is_a_mask(tmp_path):
    source = tm.hdf5(nexus(tmp_path / "a.h5", {"pixel_mask": 0 * FIXED}), "entry/data/data")
    np.testing.assert_array_equal(rows_of(source.apply_frames(kernels.Mask())), FRAMES)


@pytest.mark.parametrize(
    ("mask", "words"),
    [(h5py.ExternalLink("gone.h5", "/mask"), "gone.h5"), (FIXED.T, r"shape \(6, 4\)")],
)
def test_a_mask_that_cannot_be_used_is_an_error(tmp_path, mask, words):
    path = nexus(tmp_path / "a.h5", {"pixel_mask": mask})
    with pytest.raises(tm.DataError, match=f"(?s){words}.*mask_bits=0"):
        tm.hdf5(path, "entry/data/data")
    np.testing.assert_array_equal(rows_of(tm.hdf5(path, "entry/data/data", mask_bits=0)), FRAMES)


def test_a_mask_of_an_absurd_size_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("entry/data/data", (2, 20_000, 20_000), "u1", chunks=(1, 500, 500))
        file.create_dataset(f"{DETECTOR}/pixel_mask", (20_000, 20_000), "u4", chunks=(500, 500))
    with pytest.raises(tm.DataError, match="limit"):
        tm.hdf5(tmp_path / "a.h5", "entry/data/data")


@pytest.mark.parametrize("mask", [FIXED, MOVING])
def test_the_mask_of_a_cxi_file(tmp_path, mask):
    group = "entry_1/instrument_1/detector_1"
    link = h5py.SoftLink(f"/{group}/data")
    datasets = {f"{group}/data": FRAMES, f"{group}/mask": mask, "entry_1/data_1/data": link}
    source = tm.hdf5(written(tmp_path / "a.cxi", datasets))
    np.testing.assert_array_equal(rows_of(source), without(mask))


def test_swissfel_frames_that_are_not_good(tmp_path):
    datasets = {"data": FRAMES, "pulse_id": [[7], [8], [9]], "is_good_frame": [[1], [0], [1]]}
    path = written(tmp_path / "a.h5", {f"data/JF/{key}": each for key, each in datasets.items()})
    mean = reduced(tm.MeanStd(), tm.hdf5(path, "data/JF/data").roi(np.s_[1:]))
    np.testing.assert_array_equal(mean["mean"], FRAMES[::2, 1:].mean(axis=0))
    assert (mean["count"] == 2).all()


def test_jungfraus_empty_slots_are_no_frames(tmp_path):
    truth = tm.testing.write_run(tmp_path, "jungfrau", "raw", module_shape=(8, 4), trains=3)
    with h5py.File(next(tmp_path.glob("*JNG*.h5")), "r+") as file:
        group = file[f"INSTRUMENT/{truth.sources[0]}/data"]
        group["memoryCell"][1:, 3:], group["adc"][1:, 3:] = 255, 0
        filled = group["memoryCell"][:].ravel() != 255
        stored = group["adc"][:].reshape(-1, 1, 8, 4)
    source = tm.trains(JUNGFRAU(RunDirectory(tmp_path), raw=True))
    np.testing.assert_allclose(reduced(tm.MeanStd(), source)["mean"], stored[filled].mean(axis=0))
    constants = kernels.Constants(truth.offset, gain=truth.gain, cells=truth.cell_ids)
    photons = rows_of(source.apply_frames(kernels.Correct(constants)))
    assert np.isnan(photons[~filled]).all() and not np.isnan(photons[filled]).any()


def test_a_slot_that_is_empty_in_one_module_is_masked_there(tmp_path):
    sizes = {"module_shape": (8, 4), "trains": 3, "modules": 2, "frames": 4}
    truth = tm.testing.write_run(tmp_path, "jungfrau", "raw", **sizes)
    for place, path in enumerate(sorted(tmp_path.glob("*JNG*.h5"))):
        with h5py.File(path, "r+") as file:
            group = file[f"INSTRUMENT/{truth.sources[place]}/data"]
            group["memoryCell"][place, 3:], group["adc"][place, 3:] = 255, 0
    source = tm.trains(JUNGFRAU(RunDirectory(tmp_path, parallelize=False), raw=True))
    assert rows_of(source, "cellId").tolist() == truth.cell_ids.tolist() * 3
    constants = kernels.Constants(truth.offset, gain=truth.gain, cells=truth.cell_ids)
    absent = np.isnan(rows_of(source.apply_frames(kernels.Correct(constants)))).all(axis=(2, 3))
    assert np.argwhere(absent).tolist() == [[3, 0], [7, 1]]


def test_each_source_of_a_concat_keeps_its_own_mask(tmp_path):
    besides = [{"pixel_mask": FIXED}, {}, {"pixel_mask": MOVING}, {"saturation_value": 70}]
    paths = [nexus(tmp_path / f"{at}.h5", beside) for at, beside in enumerate(besides)]
    source = tm.concat([tm.hdf5(path, "entry/data/data") for path in paths])
    expected = np.concatenate([without(bad) for bad in (FIXED, False, MOVING, FRAMES > 70)])
    np.testing.assert_array_equal(rows_of(source.roi(np.s_[1:])), expected[:, 1:])


@pytest.mark.parametrize("mask", [FIXED, MOVING])
def test_batches_windows_and_kernels_keep_the_mask(tmp_path, mask):
    path, valid = nexus(tmp_path / "a.h5", {"pixel_mask": mask}), without(mask)
    source = tm.hdf5(path, "entry/data/data")
    np.testing.assert_array_equal(rows_of(source.windows(3)), valid[None])
    np.testing.assert_array_equal(rows_of(source.apply(lambda i, t, data: data * 2)), valid * 2)
    np.testing.assert_array_equal(rows_of(source.apply_field(np.negative)), -valid)
    framed = tm.hdf5(path, "entry/data/data", rows_per_train=3)
    np.testing.assert_array_equal(rows_of(framed.row_windows(2, step=1)), [valid[:2], valid[1:]])
    unknown = framed.apply(lambda i, t, data: tm.Rows(data[:2]))
    anywhere = np.broadcast_to(mask, FRAMES.shape).any(axis=0)
    np.testing.assert_array_equal(rows_of(unknown), without(anywhere)[:2])


def test_whatever_is_named_with_the_frames_gets_the_stored_values():
    source = tm.trains({"data": FRAMES, "mask": MOVING == 0})
    total = reduced(tm.Sum(where="mask"), source)["sum"]
    np.testing.assert_array_equal(total, np.nansum(without(MOVING), axis=0))

    class Own(tm.Step):
        wants = ("mask",)

        def __call__(self, data, mask):
            return {"all": data.sum(axis=(1, 2)), "flagged": mask.sum(axis=(1, 2))}

    own = tm.trains({"data": FRAMES, "mask": MOVING}).apply_frames(Own())
    assert rows_of(own, "all").tolist() == FRAMES.sum(axis=(1, 2)).tolist()
    assert rows_of(own, "flagged").tolist() == [8] * 3


def test_the_reducers_beside_an_analysis_leave_out_its_mask():
    found = kernels.find_hits(FRAMES, 5, mask=FIXED, also={"x": tm.Max()}, backend="serial")
    np.testing.assert_array_equal(found["x"]["max"], without(FIXED)[-1])


def test_a_mask_of_whole_frames_fits_after_roi():
    step = kernels.RoiSums(np.s_[:], mask=FIXED)
    sums = rows_of(tm.trains(FRAMES).roi(np.s_[::-1, 1:4]).apply_frames(step), "roi_sum")
    np.testing.assert_array_equal(sums[:, 0], np.nansum(without(FIXED)[..., 1:4], axis=(1, 2)))


@pytest.mark.parametrize("way", ["as cut", "cached", "written"])
@pytest.mark.parametrize(
    "index", [np.s_[::-1], np.s_[1:3, ::-2], np.s_[2:3, 1:], np.s_[[0, 2], 1:4]], ids=str
)
def test_constants_fit_the_pixels_wherever_they_went(tmp_path, index, way):
    offset = np.random.default_rng(0).integers(50, size=(4, 6))
    source = tm.hdf5(nexus(tmp_path / "a.h5", {"pixel_mask": FIXED}), "entry/data/data").roi(index)
    if way == "cached":
        source = source.cache(tmp_path / "cache")
    if way == "written":
        reduced(tm.Write(tmp_path / "b.h5"), source)
        source = tm.hdf5(tmp_path / "b.h5")
    corrected = source.apply_frames(kernels.Correct(kernels.Constants(offset[None, None])))
    expected = (without(FIXED) - offset)[:, *np.index_exp[index]]
    np.testing.assert_array_equal(rows_of(corrected), expected)
    np.testing.assert_array_equal(rows_of(corrected.roi(np.s_[:1, 1:])), expected[:, :1, 1:])


def test_darks_of_flipped_frames_fit_flipped_frames():
    dark = tm.trains(np.tile(FRAMES[:2], (40, 1, 1)).astype("u2")).roi(np.s_[::-1])
    constants = kernels.darks(dark, backend="serial")
    corrected = dark.apply_frames(kernels.Correct(constants, mask_bits=0))
    assert (np.abs(rows_of(corrected)) == 12).all()


def test_compressed_masks_that_repeat_are_read_as_stored(tmp_path):
    masks = np.zeros((8, 512, 512), "u4")
    masks[:, 5, 5], masks[3, 7, 7], masks[4:6, 7, 8] = 1, 2, 2
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (1, 512, 512), "compression": "gzip", "shuffle": True}
        file.create_dataset("masks", data=masks, **options)
    np.testing.assert_array_equal(rows_of(tm.hdf5(tmp_path / "a.h5", "masks")), masks)


def test_a_selection_that_leaves_nothing_is_refused():
    source = tm.trains(FRAMES, rows_per_train=3)
    for chosen in (source.frames(np.s_[8:12]).roi(0), source.frames([False] * 3)):
        with pytest.raises(tm.DataError, match="leaves no frame"):
            reduced(tm.MeanStd(), chosen)
    with pytest.raises(tm.DataError, match="leaves no pixel"):
        reduced(tm.Sum(), source.roi(np.s_[7:9]))
    flagged = tm.trains({"data": FRAMES, "hit": np.zeros(3, bool), "group": [0, 1, 1]})
    for chosen in (flagged[5:9], flagged.by_id(np.s_[7:9]), flagged.where("hit", True)):
        with pytest.raises(tm.DataError, match="leaves no train"):
            reduced(tm.Sum(), chosen.apply_frames(np.negative))
        assert not len(rows_of(chosen))
    with pytest.raises(tm.DataError, match="where='hit' is true for no row"):
        reduced(tm.MeanStd(where="hit"), flagged)
    assert not reduced(tm.Count(where="hit"), flagged)["count"].any()
    means = tm.reduce(
        {"hits": tm.MeanStd(where="hit"), "all": tm.MeanStd()}, flagged, backend="serial"
    )
    assert np.isnan(means["hits"]["mean"]).all()
    by_group = reduced(tm.MeanStd(by=tm.Bins("group", [0, 1, 2, 3])), flagged)["mean"]
    assert np.isnan(by_group).all(["dim_0", "dim_1"]).values.tolist() == [False, False, True]

    computed = flagged.apply_frames(lambda rows: {"lit": rows.max(axis=(1, 2)) > 99})
    dropped = flagged.filter(lambda index, train_id, data: False)
    for chosen, where in ((computed, "lit"), (dropped, None)):
        with pytest.raises(tm.DataError, match="leave no value"):
            reduced(tm.Sum(where=where), chosen)
        assert np.isnan(reduced(tm.MeanStd(where=where), chosen)["mean"]).all()
    both = tm.reduce({"hits": tm.Sum(where="lit"), "all": tm.Sum()}, computed, backend="serial")
    assert not both["hits"]["count"].any() and both["all"]["count"].all()


def test_check_step_tells_what_becomes_of_the_mask():
    class Applies(tm.Step):
        def __init__(self, function, says_so=False):
            self.function, self.says_so = function, says_so

        def __call__(self, data):
            return self.function(data)

        def describe(self, name, field):
            return field.without_mask() if self.says_so else field

    def flip(data):
        return data[:, ::-1]

    source = tm.trains({"data": FRAMES.astype(float), "mask": MOVING})
    for step, verdict, expected in [
        (Applies(np.nan_to_num), "passes on", without(MOVING)),
        (Applies(np.nan_to_num, True), "drops", np.nan_to_num(without(MOVING))),
        (Applies(flip), "changes", flip(without(MOVING))),
    ]:
        assert tm.testing.check_step(step, source) == {"data": verdict}
        np.testing.assert_array_equal(rows_of(source.apply_frames(step)), expected)


# Any composition. Each operation changes a source, and in the same way a list with the valid
# values of each train's frames.


def pick_frames(source, trains, rng, folder):
    return source.frames(np.s_[::2]), [each[::2] for each in trains]


def pick_trains(source, trains, rng, folder):
    order = rng.permutation(len(trains))[: max(len(trains) - 1, 1)]
    return source[order], [trains[at] for at in order]


def cut(source, trains, rng, folder):
    rows = trains[0].shape[2]
    listed = (rng.permutation(rows)[: max(rows - 1, 1)], slice(None))
    index = [np.s_[::-1, :], np.s_[:, ::2], np.s_[rows // 3 :, ::-1], listed][rng.integers(4)]
    return source.roi(index), [each[:, :, *index] for each in trains]


def select(source, trains, rng, folder):
    return source.select("data"), trains


def join_and_rename(source, trains, rng, folder):
    other = tm.trains(np.arange(len(source)), train_ids=source.train_ids)
    if len(set(source.train_ids.tolist())) < len(source):
        return source, trains
    joined = tm.trains({"det": source, "other": other})
    return joined.rename({joined.resolve("det"): "data"}).select("data"), trains


def concat(source, trains, rng, folder):
    cleaned = source.apply_frames(kernels.Mask(mask=np.zeros(trains[0].shape[2:])))
    return tm.concat([source, cleaned if rng.integers(2) else source]), trains * 2


def cache(source, trains, rng, folder):
    return source.cache(), trains


def write(source, trains, rng, folder):
    path = folder / f"{rng.integers(1 << 60)}.h5"
    reduced(tm.Write(path), source)
    return tm.hdf5(path), trains


def double(source, trains, rng, folder):
    return source.apply_frames(lambda rows: np.nan_to_num(np.asarray(rows)) * 2), [
        each * 2 for each in trains
    ]


def flip(source, trains, rng, folder):
    return source.apply_frames(lambda rows: rows[:, :, ::-1]), [each[:, :, ::-1] for each in trains]


def kernel(source, trains, rng, folder):
    def last_frame(index, train_id, data):
        frames = data["data"] if isinstance(data, dict) else data
        return tm.Rows(frames[-1:], frames=[len(frames) - 1])

    return source.apply(last_frame), [each[-1:] for each in trains]


def keep(source, trains, rng, folder):
    return source.filter(lambda index, train_id, data: True), trains


ANYWHERE = [pick_frames, pick_trains, cut, select, join_and_rename, concat, cache, write, flip]


@pytest.fixture(scope="module", params=["corrected", "photons"])
def planted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sizes = {"trains": 8, "frames": 5, "modules": 2, "module_shape": (8, 6), "rate": 2}
    traps = {"flicker": 0.1, "vetoes": 0.2, "dark_frames": 1, "gaps": True, "peaks": False}
    truth = tm.testing.write_run(folder, kind=request.param, **sizes, **traps)
    run = RunDirectory(folder, parallelize=False)
    trains, ids = [], []
    for at, train_id in enumerate(truth.train_ids.tolist()):
        if not truth.present[at].any():
            continue
        bad = truth.masks(train_id)[truth.kept[at]] != 0
        values = np.full(bad.shape, np.nan)
        for place in truth.present[at].nonzero()[0]:
            key = run[truth.sources[place], truth.key]
            values[:, place] = key.train_from_id(train_id, keep_dims=True)[1]
        trains.append(np.where(bad, np.nan, values))
        ids.append(train_id)
    return truth, run, ids, trains


@pytest.mark.parametrize("seed", range(12))
def test_any_composition_equals_numpy_on_the_valid_values(planted, seed, tmp_path):
    _, run, ids, trains = planted
    rng = np.random.default_rng(seed)
    detector = AGIPD1M(run, min_modules=1)
    source = tm.trains(detector if seed % 2 else detector["image.data"]).by_id(ids)
    operations = [*rng.choice(ANYWHERE, 4), rng.choice([kernel, keep, select])]
    if seed % 3 == 0:  # A function that ignores the gaps can tell only those of a stored mask.
        operations.insert(0, double)
    for operation in operations:
        source, trains = operation(source, trains, rng, tmp_path)
    frames = np.concatenate(trains)
    counted = source.apply_frames(kernels.LitPixels(1.5))
    reducers = {"sum": tm.Sum(), "max": tm.Max(), "lit": tm.Collect("lit")}
    reducers |= {"h": tm.Histogram(bins=[-9.5, 0.5, 2.5, 500])}
    found, told = tm.reduce(reducers, counted, backend="serial"), [f.__name__ for f in operations]
    there = ~np.isnan(frames)
    assert (found["sum"]["count"].values == there.sum(axis=0)).all(), told
    np.testing.assert_allclose(found["sum"]["sum"], np.nansum(frames, axis=0), atol=1e-9)
    np.testing.assert_array_equal(found["max"]["max"], np.fmax.reduce(frames))
    np.testing.assert_array_equal(found["lit"]["value"], (frames > 1.5).sum(axis=(1, 2, 3)))
    expected = np.histogram(frames[there], [-9.5, 0.5, 2.5, 500])[0]
    np.testing.assert_array_equal(found["h"]["count"], expected)


def test_a_join_by_pulse_leaves_out_bad_pixels_padding_and_vetoes(planted):
    truth, run, ids, trains = planted
    sources = {"det": AGIPD1M(run, min_modules=1), "i0": run[truth.xgm]}
    total = reduced(tm.Sum("det", weights="i0"), tm.trains(sources, on="pulseIndex"))["sum"]
    expected = 0
    for train_id, frames in zip(ids, trains, strict=True):
        at = truth.train_ids.tolist().index(train_id)
        i0 = truth.i0[at, truth.kept[at]] * truth.xgm_present[at]
        expected = expected + np.nansum(frames * i0[:, None, None, None], axis=0)
    np.testing.assert_allclose(total, expected, atol=1e-9)


@pytest.mark.parametrize("pulse_ids", [None, [0, 4, 8, 12]])
def test_a_pattern_follows_the_pulse_ids_of_masked_frames(tmp_path, pulse_ids):
    truth = tm.testing.write_run(tmp_path, module_shape=(4, 4), trains=16, vetoes=0.4)
    source = tm.trains(AGIPD1M(RunDirectory(tmp_path, parallelize=False)))
    job = {"n": tm.Count(by=tm.Pattern(["on", "off"], pulse_ids=pulse_ids))}
    count = tm.reduce(job, source, backend="serial")["n"]["count"].sel(pattern="on")
    good = truth.masks(truth.train_ids[0])[0] == 0
    np.testing.assert_array_equal(count, (truth.kept & truth.pumped).sum() * good)
