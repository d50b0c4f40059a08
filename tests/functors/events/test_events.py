"""Events against the same lists from NumPy."""

import h5py
import numpy as np
import pandas as pd
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm

IDS = np.arange(100, 106)
PULSES = np.array([0, 4, 8, 12])
# Train, frame, x. The third train and many frames have no events, and one train has 4 of them.
FRAMES = np.random.default_rng(1).integers(1, 9, (6, 4, 7)) * (
    np.random.default_rng(2).random((6, 4, 7)) < 0.2
)
FRAMES[2] = FRAMES[3] = 0
FRAMES[3, 3, :4] = 5
TRAIN, FRAME, X = np.nonzero(FRAMES)
VALUE = FRAMES[TRAIN, FRAME, X]
I0 = np.arange(24.0).reshape(6, 4) + 1


def nonzero(frames):
    frame, x = np.nonzero(frames)
    return {"frame": frame, "x": x, "value": frames[frame, x]}


def by_frame(array):
    return tm.trains(array.reshape(24, *array.shape[2:]), train_ids=IDS, rows_per_train=4)


def frames(**more):
    return tm.trains(
        {"data": by_frame(FRAMES), "pulseId": by_frame(np.tile(PULSES, (6, 1))), **more}
    )


def collect(source, field, **options):
    return tm.reduce({"c": tm.Collect(field)}, source, **{"backend": "serial", **options})["c"]


def assert_events(source, keep=slice(None), field="x", **options):
    found = collect(source, field, **options)
    np.testing.assert_array_equal(found["value"], X[keep])
    np.testing.assert_array_equal(found["trainId"], IDS[TRAIN][keep])
    np.testing.assert_array_equal(found["frame"], FRAME[keep])
    np.testing.assert_array_equal(found["pulseId"], PULSES[FRAME][keep])


def assert_counts(source, keep=np.ones((6, 4), bool)):  # noqa: B008
    found = collect(source.per_frame(), "count")
    train, frame = keep.nonzero()
    np.testing.assert_array_equal(found["value"], (FRAMES > 0).sum(axis=2)[keep])
    np.testing.assert_array_equal(found["trainId"], IDS[train])
    np.testing.assert_array_equal(found["pulseId"], PULSES[frame])


@pytest.mark.parametrize("backend", ["serial", "threads", "processes"])
def test_events_have_the_identity_of_their_frames(backend):
    assert_events(frames().events(nonzero), backend=backend)


def test_a_series_is_indexed_by_train_pulse_and_hit():
    result = tm.reduce({"x": tm.Collect("x")}, frames().events(nonzero), backend="serial")
    table = pd.DataFrame({"trainId": IDS[TRAIN], "pulseId": PULSES[FRAME], "x": X})
    table["hitIndex"] = table.groupby(["trainId", "pulseId"]).cumcount()
    expected = table.set_index(["trainId", "pulseId", "hitIndex"])["x"]
    pd.testing.assert_series_equal(result.series("x"), expected, check_index_type=False)


def test_a_kernel_gets_an_empty_list_for_a_train_without_events():
    found = {train_id: len(data["x"]) for _, train_id, data in frames().events(nonzero)}
    assert found == dict(zip(IDS, np.bincount(TRAIN), strict=True))


def test_groups_and_flags_of_trains_frames_and_events():
    source = frames(i0=by_frame(I0), delay=tm.trains(IDS % 2, train_ids=IDS)).events(nonzero)
    source = source.apply_frames(lambda x: {"left": x < 3}, field="x")
    reducers = {
        "pattern": tm.Sum("value", by=tm.Pattern([0, 1])),
        "delay": tm.Sum("value", by="delay"),
        "weighted": tm.Sum("value", weights="i0", where="left"),
    }
    found = tm.reduce(reducers, source, backend="serial")
    np.testing.assert_array_equal(found["pattern"]["sum"], np.bincount(FRAME % 2, VALUE))
    np.testing.assert_array_equal(found["delay"]["sum"], np.bincount(TRAIN % 2, VALUE))
    assert found["weighted"]["sum"] == (VALUE * I0[TRAIN, FRAME])[X < 3].sum()


CHOICES = {
    "all": (lambda s: s, np.s_[:, :]),
    "trains": (lambda s: s[1:5], np.s_[1:5, :]),
    "frames": (lambda s: s.frames([1, 3]), np.s_[:, 1::2]),
    "pulses": (lambda s: s.pulses([8, 12]), np.s_[:, 2:]),
    "filter": (lambda s: s.filter(lambda index, train_id, data: train_id % 2), np.s_[1::2, :]),
    "concat": (lambda s: tm.concat([s[:2], s[2:]]), np.s_[:, :]),
    "cache": (lambda s: s.cache(), np.s_[:, :]),
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("name", CHOICES)
def test_steps_before_and_after_keep_the_events_with_their_frames(name, first):
    step, index = CHOICES[name]
    source = step(frames()).events(nonzero) if first else step(frames().events(nonzero))
    keep = np.zeros((6, 4), bool)
    keep[index] = True
    assert_events(source, keep[TRAIN, FRAME])
    assert_counts(source, keep)


def test_a_cache_on_disk_replays_events_and_empty_frames(tmp_path):
    assert_events(frames().events(nonzero).cache(tmp_path))
    assert_events(tm.chunks(tmp_path))
    assert_counts(tm.chunks(tmp_path))


def test_per_frame_sums_fields_and_keeps_those_of_the_frames():
    source = frames(i0=by_frame(I0)).events(nonzero).per_frame()
    np.testing.assert_array_equal(collect(source, "value")["value"], FRAMES.sum(axis=2).ravel())
    np.testing.assert_array_equal(collect(source, "i0")["value"], I0.ravel())


def test_per_frame_chooses_frames():
    source = frames()
    hits = source.events(nonzero).per_frame().apply_frames(lambda n: {"hit": n >= 2}, field="count")
    chosen = FRAMES[(FRAMES > 0).sum(axis=2) >= 2]
    joined = tm.trains({"det": source, "peaks": hits})
    total = tm.reduce({"s": tm.Sum("det", where="peaks.hit")}, joined, backend="serial")
    np.testing.assert_array_equal(total["s"]["sum"], chosen.sum(axis=0))
    np.testing.assert_array_equal(
        collect(source.frames(collect(hits, "hit")), "data")["value"], chosen
    )


@pytest.mark.parametrize("kind", ["rows", "slots", "labelled"])
def test_a_join_gives_each_event_the_value_of_its_frame(kind):
    index = pd.MultiIndex.from_product([IDS, PULSES], names=["trainId", "pulseId"])
    i0, options = {
        "rows": (by_frame(I0), {}),
        "slots": (tm.trains(I0, train_ids=IDS), {"on": "pulseIndex"}),
        "labelled": (pd.Series(I0.ravel(), index).drop(12, level="pulseId"), {}),
    }[kind]
    joined = tm.trains({"i0": i0, "ions": frames().events(nonzero)}, **options)
    keep = (3 if kind == "labelled" else 4) > FRAME
    assert_events(joined, keep, "ions.x")
    np.testing.assert_array_equal(collect(joined, "i0")["value"], I0[TRAIN, FRAME][keep])
    back = collect(joined.per_frame(), "i0")["value"]
    np.testing.assert_array_equal(back, I0[:, : 3 if kind == "labelled" else 4].ravel())


def test_events_and_images_are_never_paired_by_position():
    joined = tm.trains({"det": frames()[3:4], "ions": frames().events(nonzero)})
    with pytest.raises(tm.DataError, match="row for each event"):
        tm.reduce({"s": tm.Sum("det", weights="ions.value")}, joined, backend="serial")


def test_one_frame_a_train():
    source = tm.trains(FRAMES[:, 3], train_ids=IDS).events(nonzero)
    np.testing.assert_array_equal(collect(source, "x")["trainId"], IDS[TRAIN[FRAME == 3]])
    counts = collect(source.per_frame(), "count")["value"]
    np.testing.assert_array_equal(counts, (FRAMES[:, 3] > 0).sum(axis=1))


def test_events_may_come_in_any_order_and_as_lists():
    def listed(block):
        found = {name: values[::-1].tolist() for name, values in nonzero(block).items()}
        return {"frame": found["frame"], "x": found["x"]}

    found = collect(by_frame(np.roll(FRAMES, -2, axis=0)).events(listed), "x")
    assert found["value"].dtype == np.int64
    assert sorted(found["value"].values) == sorted(X)
    assert (np.diff(found["trainId"].values.astype(int) * 4 + found["frame"].values) >= 0).all()


class Brightest(tm.Step):
    acts_on = "module"
    module = 0

    def for_region(self, region, stored):
        step = Brightest()
        step.module = region[0].start
        return step

    def __call__(self, data):
        assert data.shape[1] == 1 or not len(data)
        frame, _, y, x = np.nonzero(np.asarray(data) > 1)
        return {"frame": frame, "module": np.full(len(y), self.module), "y": y, "x": x}


@pytest.mark.parametrize(
    "before",
    [
        lambda s: s,
        lambda s: s.apply_frames(lambda frames: frames + 0),
        lambda s: s.filter(lambda index, train_id, data: True),
    ],
)
def test_a_step_finds_events_module_by_module(tmp_path, before):
    tm.testing.write_run(
        tmp_path, kind="photons", modules=3, module_shape=(8, 8), trains=3, frames=4, rate=0.5
    )
    source = before(tm.trains(AGIPD1M(RunDirectory(tmp_path, parallelize=False))))
    good = [np.where(data["mask"] == 0, data["data"], 0) for _, _, data in source]
    frame, *where = np.nonzero(np.concatenate(good) > 1)
    assert len(frame)
    for name, expected in zip(("module", "y", "x"), where, strict=True):
        found = collect(source.events(Brightest()), name)
        np.testing.assert_array_equal(found["value"], expected)
        np.testing.assert_array_equal(found["frame"], frame % 4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda block: block, "must return a dict"),
        (lambda block: {"x": [1]}, "must return a dict"),
        (lambda block: {"frame": [0], "x": [1, 2]}, "same length"),
        (lambda block: {"frame": [len(block)], "x": [1]}, "outside the block"),
        (lambda block: {"frame": [-1], "x": [1]}, "outside the block"),
        (lambda block: {"frame": [0.0], "x": [1]}, "one integer"),
        (lambda b: {"frame": range(len(b)), "x" * min(len(b), 2): [1] * len(b)}, "the same ones"),
        (lambda block: nonzero(block > block.max() / 2), "depends on the other rows"),
    ],
)
def test_bad_functions_are_refused(function, message):
    source = by_frame((FRAMES + 1) * np.arange(1, 25).reshape(6, 4, 1) ** 4)
    with pytest.raises(Exception, match=message):
        collect(source.events(function), "x")


@pytest.mark.parametrize("numbers", [[3, 4, 5, 4, 4, 4], [4, 4, 4, 4, 4, 5], [4, 4, 4, 1, 4, 4]])
def test_rows_do_not_become_frames_by_chance(numbers):
    source = frames().apply(lambda index, train_id, data: tm.Rows(np.arange(numbers[index])))
    assert "pulseId" not in collect(source, "data").coords


def test_rows_that_turn_out_to_be_no_frames_are_refused_their_pulse_ids():
    source = frames().apply(lambda index, train_id, data: tm.Rows(np.arange(4 + (index == 1))))
    assert tm.reduce({"s": tm.Sum()}, source, backend="serial")["s"]["sum"] == 40
    with pytest.raises(Exception, match="unknown whether rows are frames"):
        collect(source, "data")


def test_a_kernel_with_a_row_for_each_event_keeps_their_frames():
    source = frames().events(nonzero).apply(lambda i, train_id, data: {"y": tm.Rows(data["x"])})
    assert_events(source, field="y")
    assert_counts(source)
    assert_counts(frames().events(nonzero).apply(lambda i, train_id, data: tm.Rows(data["x"])))


def test_places_are_given_to_each_event():
    trains = [data["place"] for _, _, data in frames().events(nonzero).with_places("place")]
    np.testing.assert_array_equal(np.concatenate(trains), FRAME)


@pytest.mark.parametrize("weights", [None, "i0"])
def test_a_histogram_of_several_fields_is_numpys(tmp_path, weights):
    bins, ends = (3, [1, 2.5, 8]), [(0, 6), None]
    source = frames(i0=by_frame(I0)).events(nonzero)
    reducer = tm.Histogram(["x", "value"], bins, tm.Pattern([0, 1]), range=ends, weights=weights)
    parts = [tm.reduce({"h": reducer}, part, backend="serial") for part in (source[:2], source[2:])]
    parts[0].save(tmp_path / "first.h5")
    found = tm.combine([tm.load(tmp_path / "first.h5"), parts[1]])["h"]
    assert found["count"].dims == ("pattern", "x", "value")
    for parity in (0, 1):
        own = parity == FRAME % 2
        own_weights = weights and I0[TRAIN, FRAME][own]
        counts, edges = np.histogramdd([X[own], VALUE[own]], bins, ends, weights=own_weights)
        np.testing.assert_array_equal(found["count"][parity], counts)
    np.testing.assert_array_equal(found["x_edges"], edges[0])


@pytest.mark.parametrize(
    ("bins", "ends"), [((4,), [(0, 1)] * 2), (4, (0, 1)), (4, None), (1 << 13, [(0, 1)] * 2)]
)
def test_bad_bins_in_several_dimensions(bins, ends):
    with pytest.raises(ValueError, match="Histogram"):
        tm.Histogram(["y", "x"], bins, range=ends)


def test_a_delay_line_detector_gives_extras_hits(tmp_path):
    components = pytest.importorskip("extra.components")
    hits = np.zeros((24, 7), [("x", "f8"), ("y", "f8"), ("t", "f8"), ("m", "i4")])
    for name in "xyt":
        hits[name] = np.where(FRAMES > 0, FRAMES, np.nan).reshape(24, 7)
    triggers = np.zeros(24, [("start", "i4"), ("pulse", "i2"), ("fel", "?"), ("ppl", "?")])
    triggers["pulse"], triggers["fel"] = np.tile(PULSES + 200, 6), True
    source = "SQS_REMI_DLD6/DET/TOP:output"
    with h5py.File(tmp_path / "CORR-R0001-REMI01-S00000.h5", "w") as file:
        groups = [f"INSTRUMENT/{source}/raw", f"INSTRUMENT/{source}/rec"]
        file["METADATA/dataSourceId"] = np.array(groups, "S")
        file["INDEX/trainId"] = IDS.astype("u8")
        for group, key, rows in (("raw", "triggers", triggers), ("rec", "hits", hits)):
            file[f"INDEX/{source}/{group}/first"] = np.arange(0, 24, 4, dtype="u8")
            file[f"INDEX/{source}/{group}/count"] = np.full(6, 4, "u8")
            file[f"INSTRUMENT/{source}/{group}/{key}"] = rows
    detector = components.DelayLineDetector(RunDirectory(tmp_path, parallelize=False))
    result = tm.reduce({"t": tm.Collect("t")}, detector, checkpoint=tmp_path / "ckpt")
    expected = detector.hits()["t"].droplevel(["fel", "ppl"])
    pd.testing.assert_series_equal(result.series("t"), expected, check_index_type=False)
    counts = collect(tm.trains(detector).per_frame(), "count")["value"]
    np.testing.assert_array_equal(counts, (FRAMES > 0).sum(axis=2).ravel())
    joined = tm.trains({"hits": detector, "i0": tm.trains(I0, train_ids=IDS)}, on="pulseIndex")
    np.testing.assert_array_equal(collect(joined, "i0")["value"], I0[TRAIN, FRAME])


def test_events_beyond_the_memory_are_refused():
    def every_pixel(rows):
        frame, y, x = np.nonzero(rows)
        return {"frame": frame, "y": y, "x": x}

    frames = np.ones((128, 256, 256), np.uint8)
    frames[:64, 1:] = 0  # The first train has few events.
    events, job = tm.trains(frames, rows_per_train=64).events(every_pixel), {"n": tm.Count("y")}
    with pytest.raises(MemoryError, match="events of one train take over"):
        tm.reduce(job, events, backend="serial", memory="30 MB", on_error="skip")
    assert tm.reduce(job, events[:1], backend="serial", memory="30 MB")["n"]["count"] == 64 * 256
