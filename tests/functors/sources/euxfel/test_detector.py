import pickle

import extra_data
import h5py
import numpy as np
import pytest
from extra_data import by_id, components
from extra_data.tests.mockdata import write_file
from extra_data.tests.mockdata.detectors import AGIPDModule, DSSCModule, LPDModule
from extra_data.tests.mockdata.jungfrau import JUNGFRAUModule

import trainmap as tm
from trainmap.functors.columns.column import Selection, walk

pytestmark = pytest.mark.filterwarnings("ignore:Falling back to raw")

FRAMES = [3, 2, 1, 3, 0, 2, 3, 3, 1, 2, 3, 3]
KINDS = [
    ("agipd", "raw", (6, 4)),
    ("agipd", "corrected", (6, 4)),
    ("agipd", "photons", (6, 4)),
    ("jungfrau", "raw", (6, 4)),
    ("jungfrau", "raw", (128, 128)),
    ("jungfrau", "corrected", (128, 64)),
]


def open_run(folder):
    return extra_data.RunDirectory(folder, parallelize=False)


def synthetic(folder, detector, kind, shape, **options):
    options = {"frames": FRAMES if detector == "agipd" else 3, "rate": 2, "gaps": True} | options
    truth = tm.testing.write_run(
        folder, detector, kind, modules=[1, 2, 5], module_shape=shape, **options
    )
    component = components.AGIPD1M if detector == "agipd" else components.JUNGFRAU
    return truth, component(open_run(folder))


@pytest.fixture(scope="module", params=KINDS, ids=str)
def any_run(request, tmp_path_factory):
    return synthetic(tmp_path_factory.mktemp("run"), *request.param)


@pytest.fixture(scope="module")
def corrected(tmp_path_factory):
    return synthetic(tmp_path_factory.mktemp("run"), "agipd", "corrected", (6, 4))


def expected(keyed, **options):
    """EXtra-data's array as (frame, module, ...) floats, with NaN for absent modules."""
    low, high = (keyed.ndarray(fill_value=fill, astype=keyed.dtype, **options) for fill in (0, 1))
    array = np.where(low == high, low.astype(float), np.nan)
    if not keyed.key.startswith("image."):
        array = array.reshape(len(array), -1, *array.shape[3:])
    return array.swapaxes(0, 1)


def expected_pulses(detector, key, pulses):
    """EXtra-data's own array misplaces a file's frames if it keeps them all and others' not."""
    every, some = detector[key], detector[key].select_pulses(pulses)
    names = [k.train_id_coordinates() * 1000 + k.pulse_id_coordinates() for k in (every, some)]
    return expected(every)[np.isin(*names)]


def floats(array):
    return np.ma.filled(array.astype(float), np.nan)


def stacked(source, field=None):
    rows = [data if field is None else data[field] for _, _, data in tm.trains(source)]
    return np.concatenate([floats(row) for row in rows])


def test_fields_match_extra_data(any_run):
    truth, detector = any_run
    source = pickle.loads(pickle.dumps(tm.trains(detector)))
    data, field = expected(detector[truth.key]), source.fields["data"]
    np.testing.assert_equal(stacked(source, "data"), data)
    np.testing.assert_equal(stacked(detector[truth.key]), data)
    assert field.modules == (1, 2, 5)
    assert field.axes[0] == "module"
    assert field.axes[-2:] == ("slow_scan", "fast_scan")
    frames = truth.frames[truth.present.any(axis=1)]
    cells = np.concatenate([truth.cell_ids[:count] for count in frames])
    np.testing.assert_equal(stacked(source, "cellId"), cells)
    stored = truth.key.partition(".")[0] + ".mask" in detector
    bits = np.where(np.isnan(data), 2**32 - 1, truth.mask if stored else 0)
    np.testing.assert_equal(stacked(source, "mask"), bits)
    if "gain" in source.fields:
        gain = expected(detector[truth.key.partition(".")[0] + ".gain"])
        np.testing.assert_equal(stacked(source, "gain"), gain)


def test_only_incomplete_integer_trains_are_masked_arrays(any_run):
    truth, detector = any_run
    for _, train_id, data in tm.trains(detector):
        incomplete = not truth.present[train_id - 10000].all()
        assert np.ma.is_masked(data["data"]) == (incomplete and data["data"].dtype.kind != "f")
        assert type(data["mask"]) is np.ndarray
        data["mask"] |= 1


def test_modules_roi_and_frames(any_run):
    truth, detector = any_run
    data = expected(detector[truth.key])
    source = tm.trains(detector, modules=[5, 2])
    assert source.fields["data"].modules == (5, 2)
    last = np.cumsum(truth.frames[truth.present.any(axis=1)]) - 1
    part = source.roi(np.s_[..., 1:5:2, 3]).frames([-1])
    np.testing.assert_equal(stacked(part, "data"), data[last][:, [2, 1]][..., 1:5:2, 3])
    assert stacked(part, "mask").shape == stacked(part, "data").shape


def test_scattered_rows_of_a_tile_read_only_its_modules(any_run):
    truth, detector = any_run
    source = tm.trains(detector)
    bundle = source._bind()
    counts = bundle.columns["data"].counts
    order = np.random.default_rng(0).integers(counts.sum(), size=40)
    index = np.arange(len(counts)).repeat(counts)[order]
    selection = Selection(index, order - (counts.cumsum() - counts)[index])
    for name in ("data", "mask"):
        column = bundle.columns[name]
        whole = stacked(source, name)[order]
        for place in (0, 2, range(1, 3), range(2, 3)):
            tile = column.narrow((place, *map(range, column.field.shape[1:])))
            found = floats(selection.get(tile).array)
            np.testing.assert_equal(found, whole[:, place], f"{name} at {place}")
            tile.advise(selection)
            numbers = {int(path[-12:-10]) for each in walk([tile]) for path in each.files()}
            assert numbers <= set(np.atleast_1d(np.array(truth.modules)[place])), (name, place)


def test_an_absent_module_is_counted_rightly(any_run):
    truth, detector = any_run
    result = tm.reduce({"s": tm.Sum(by="cellId")}, tm.trains(detector, mask_bits=0), workers=2)["s"]
    data, cells = expected(detector[truth.key]), stacked(detector, "cellId")
    assert result["module"].values.tolist() == [1, 2, 5]
    for cell in range(3):
        np.testing.assert_equal(
            result["count"].values[cell], np.isfinite(data[cells == cell]).sum(0)
        )
        np.testing.assert_allclose(result["sum"].values[cell], np.nansum(data[cells == cell], 0))


@pytest.mark.parametrize("pulses", [np.s_[1:], [0, 2, 7], 1, by_id[[4, 8]], by_id[:5]], ids=str)
def test_select_pulses(corrected, pulses):
    keyed = corrected[1]["image.data"].select_pulses(pulses)
    np.testing.assert_equal(stacked(keyed), expected_pulses(corrected[1], "image.data", pulses))


@pytest.mark.parametrize("options", [{}, {"mask_bits": 1, "masked_value": -7}])
def test_masked_data(corrected, options):
    keyed = corrected[1].masked_data(**options).select_pulses(np.s_[:2])
    mask = expected_pulses(corrected[1], "image.mask", np.s_[:2])
    data = expected_pulses(corrected[1], "image.data", np.s_[:2])
    bad = np.nan_to_num(mask).astype(int) & options.get("mask_bits", -1) > 0
    data[bad] = options.get("masked_value", np.nan)
    np.testing.assert_equal(stacked(keyed), data)
    np.testing.assert_equal(stacked(tm.trains(keyed)[:].roi(np.s_[2:])), data[:, :, 2:])


def test_masked_integers(tmp_path):
    truth, detector = synthetic(tmp_path, "jungfrau", "photons", (6, 4))
    with pytest.raises(ValueError, match="int16 data .* cannot hold nan"):
        tm.trains(detector.masked_data())
    data = expected(detector[truth.key])
    data[(truth.mask > 0) & np.isfinite(data)] = -1
    np.testing.assert_equal(stacked(detector.masked_data(masked_value=-1)), data)


def test_unknown_modules(corrected):
    with pytest.raises(ValueError, match=r"modules \[1, 2, 5\], each once, not \[3\]"):
        tm.trains(corrected[1], modules=3)


def test_modules_that_disagree_are_both_named(tmp_path):
    truth, detector = synthetic(tmp_path, "agipd", "raw", (4, 2), gaps=False)
    for file in detector.data.files:
        file.close()
    with h5py.File(tmp_path / "RAW-R0001-AGIPD05-S00000.h5", "r+") as file:
        file[f"INDEX/{truth.sources[2]}/image/count"][3] = 2
    with pytest.raises(tm.DataError, match="train 10003: 3 in module 1 and 2 in module 5"):
        tm.trains(detector)
    assert len(stacked(tm.trains(detector, modules=[1, 2]), "cellId")) == sum(FRAMES)


def test_modules_of_different_shapes_are_both_named(tmp_path):
    for module in (0, 1):
        tm.testing.write_run(tmp_path / str(module), modules=[module], module_shape=(4, 2 + module))
    files = [str(path) for path in tmp_path.glob("*/*AGIPD*.h5")]
    detector = components.AGIPD1M(extra_data.DataCollection.from_paths(files))
    with pytest.raises(tm.DataError, match=r"module 0 has .*\(4, 2\).* module 1 has .*\(4, 3\)"):
        tm.trains(detector)


def mock_run(folder, device, frames):
    """Two modules of EXtra-data's own mock detector, with values planted in a corner."""
    rng = np.random.default_rng(0)
    for number in (1, 2):
        path = folder / f"RAW-R0001-DET{number:02}-S00000.h5"
        write_file(str(path), [device(number)], ntrains=2, chunksize=2, format_version="1.0")
        with h5py.File(path, "r+") as file:
            names = []
            file.visit(names.append)
            dataset = file[next(name for name in names if name.endswith(frames))]
            dataset[..., :2, :3] = rng.integers(1, 999, size=(*dataset.shape[:-2], 2, 3))
    return open_run(folder)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    ("module", "name"), [(AGIPDModule, "AGIPD1M"), (LPDModule, "LPD1M"), (DSSCModule, "DSSC1M")]
)
def test_mock_detectors(tmp_path, module, name, raw):
    def device(number):
        return module(f"FXE_DET_{name}-1/DET/{number}CH0", frames_per_train=3, raw=raw)

    detector = getattr(components, name)(mock_run(tmp_path, device, "image/data"))
    source, keyed = tm.trains(detector), detector["image.data"]
    assert expected(keyed).any()
    np.testing.assert_equal(stacked(source, "data"), expected(keyed))
    np.testing.assert_equal(stacked(source, "pulseId"), keyed.pulse_id_coordinates())
    np.testing.assert_equal(stacked(source, "cellId"), keyed.cell_id_coordinates())
    assert source.fields["mask"].shape == source.fields["data"].shape
    header = tm.trains(detector["header.pulseCount"])
    assert [data.shape for _, _, data in header] == [(2,), (2,)]


def test_lpd_with_parallel_gain(tmp_path):
    def device(number):
        return LPDModule(f"FXE_DET_LPD1M-1/DET/{number}CH0", frames_per_train=6)

    detector = components.LPD1M(mock_run(tmp_path, device, "image/data"), parallel_gain=True)
    np.testing.assert_equal(stacked(detector, "pulseId"), [0, 1] * 6)
    for pulses in ([1], by_id[[0]]):
        keyed = detector["image.data"].select_pulses(pulses)
        assert len(expected(keyed)) == 6
        np.testing.assert_equal(stacked(keyed), expected(keyed))


def test_mock_jungfrau(tmp_path):
    def device(number):
        return JUNGFRAUModule(f"SPB_IRDA_JF4M/DET/JNGFR{number:02}")

    detector = components.JUNGFRAU(mock_run(tmp_path, device, "data/adc"))
    source = tm.trains(detector).roi(np.s_[:4, :4])
    planted = expected(detector["data.adc"], roi=np.s_[:, :4, :4])
    assert planted.shape == (32, 2, 4, 4)
    np.testing.assert_equal(stacked(source, "data"), planted)
    assert tm.trains(detector["data.frameNumber"]).fields["data"].framed
    ids = [data.tolist() for _, _, data in tm.trains(detector["data.trainId"])]
    assert ids == detector["data.trainId"].ndarray().T.tolist()


def test_a_join_pairs_each_frame_with_its_pulse(corrected):
    truth, detector = corrected
    run = open_run(truth.folder)
    joined = tm.trains({"det": detector, "i0": run[truth.xgm], "delay": run[truth.motor]})
    found = list(joined.pulses([0, 8], field="det").per_pulse("i0", like="det"))
    there = truth.present.any(axis=1) & truth.xgm_present & truth.motor_present
    assert [train_id for _, train_id, _ in found] == truth.train_ids[there].tolist()
    for _, train_id, data in found:
        at = train_id - 10000
        assert data["delay"] == truth.position[at]
        np.testing.assert_equal(data["i0"], truth.i0[at, : truth.frames[at] : 2])
        planted = truth.photons(train_id)[::2, 1][:, truth.mask[1] == 0]
        ours = data["det.data"][:, 1][:, truth.mask[1] == 0]
        np.testing.assert_allclose(ours, planted, rtol=0.05, atol=0.6)


def test_the_planner_learns_what_is_compressed(corrected):
    columns = tm.trains(corrected[1])._bind().columns
    assert (columns["data"].traits.compressed, columns["mask"].traits.compressed) == (False, True)
