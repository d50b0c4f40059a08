"""Steps, reducers and plans together, where each alone looks right."""

import h5py
import numpy as np
import pandas as pd
import pytest

import trainmap as tm

ON_OFF = tm.Pattern(["on", "off"])


def reduced(reducer, source, **options):
    return tm.reduce({"r": reducer}, source, backend="serial", **options)["r"]


def large_run(cells=352, shape=(16, 512, 128), trains=200):
    rows = {
        "data": np.broadcast_to(np.float32(0), (trains * cells, *shape)),
        "cellId": np.tile(np.arange(cells), trains),
    }
    fields = {name: tm.trains(value, rows_per_train=cells) for name, value in rows.items()}
    return tm.trains({**fields, "motor": np.arange(trains) * 10 // trains})


class Corrected(tm.Step):
    def __call__(self, data):
        return data


class Hits(tm.Step):
    def __call__(self, data):
        return {"hit": data.max(axis=tuple(range(1, data.ndim))) > 0}


class HitsByCell(Hits):
    needs = ("cellId",)
    sweep = "cellId"

    def __call__(self, data, **beside):
        return super().__call__(data)


@pytest.mark.parametrize("by", [None, "cellId"])
def test_regions_do_not_repeat_the_step_behind_where(by):
    source = large_run(trains=20).apply_frames(Hits())
    plan = tm.plan({"m": tm.MeanStd(by=by, where="hit")}, source, memory="100 GB")
    assert all(len(sweep.regions) == 1 for sweep in plan.passes)
    assert plan.bytes_to_read == pytest.approx(20 * 352 * 4 * 2**20, rel=0.01)


def test_the_plan_counts_rows_that_each_tile_reads_whole():
    plan = tm.plan({"m": tm.Median()}, large_run(trains=1).roi(np.s_[::-1]), memory="100 GB")
    assert plan.bytes_to_read == len(plan.shares) * 352 * 4 * 2**20


def test_the_plan_counts_compressed_rows_for_each_tile(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset(
            "x", (200, 256, 256), "f4", chunks=(1, 256, 256), compression=1
        )
        plan = tm.plan({"m": tm.Median()}, stored, memory="1 GB")
        assert plan.bytes_to_read == len(plan.shares) * stored.nbytes > stored.nbytes


@pytest.mark.parametrize("by", [ON_OFF, ["motor", ON_OFF]])
def test_a_few_large_groups_still_give_many_shares(by):
    source = large_run(trains=1000).apply_frames(Corrected())
    plan = tm.plan({"s": tm.Sum(by=by)}, source, workers=256, memory="100 GB")
    assert plan.workers == 256 and plan.bytes_to_read < 1.01 * 1000 * 352 * 4 * 2**20


def test_sixteen_cells_fill_more_than_sixteen_workers():
    source = large_run(cells=16, trains=400).apply_frames(HitsByCell())
    assert tm.plan({"c": tm.Collect("hit")}, source, workers=256, memory="100 GB").workers == 256


def test_the_hits_fit_where_all_frames_would_not():
    frames = np.broadcast_to(np.arange(400, dtype="f4")[:, None], (400, 100_000))
    source = {"data": frames, "hit": np.arange(400) % 100 == 7, "all": np.ones(400, bool)}
    value = reduced(tm.Collect(where="hit"), source, memory="60 MB")["value"]
    assert value[:, -1].values.tolist() == [7, 107, 207, 307]
    with pytest.raises(MemoryError, match="has grown to"):
        reduced(tm.Collect(where="all"), source, memory="60 MB")


def test_a_cache_behind_a_filter_keeps_the_places_of_frames(tmp_path):
    source = tm.trains(np.arange(12), rows_per_train=4).frames(np.s_[1:])
    cached = source.filter(lambda index, *_: index != 1)[::-1].cache(tmp_path)
    for _ in range(2):
        assert reduced(tm.Sum(by=ON_OFF), cached)["sum"].sel(pattern="on") == 2 + 10


def test_written_frames_keep_their_places(tmp_path):
    source = tm.trains(np.arange(8)[:, None], rows_per_train=4).frames(np.s_[1:])
    reduced(tm.Write(tmp_path / "out.h5"), source)
    again = tm.hdf5(tmp_path / "out.h5").roi(0)[::-1]
    assert reduced(tm.Sum(by=ON_OFF), again)["sum"].sel(pattern="on") == 2 + 6


def test_a_mask_over_all_frames_does_not_repeat():
    values = np.arange(6)
    source = tm.trains(values, rows_per_train=3)
    assert reduced(tm.Collect(), source.frames(values > 3))["value"].values.tolist() == [4, 5]
    with pytest.raises(IndexError, match="5 flags.* 6 frames"):
        source.frames(values[1:] > 3)


def test_frames_of_an_outer_join_stay_where_the_named_field_is_absent():
    a = tm.trains(np.arange(2), train_ids=[1], rows_per_train=2)
    b = tm.trains(np.arange(4), train_ids=[1, 2], rows_per_train=2)
    source = tm.trains({"a": a, "b": b}, join="outer").frames([1], field="a")
    assert reduced(tm.Collect("b"), source)["value"].values.tolist() == [1, 3]


def test_text_is_no_condition():
    with pytest.raises(TypeError, match="where= needs true or false"):
        reduced(tm.Sum(where="good"), {"data": np.ones(2), "good": ["yes", "no"]})


@pytest.mark.parametrize(
    "labels", [np.array([1, "NaT", 2], "M8[s]"), pd.Series(["a", None, "b"], dtype="string")]
)
def test_every_kind_of_missing_label_is_left_out(labels):
    total = reduced(tm.Sum(by="x"), {"data": np.array([1, 2, 4]), "x": labels})
    assert total["sum"].values.tolist() == [1, 4]


def test_a_first_train_with_nothing_does_not_fix_the_type():
    def peaks(index, train_id, n):
        return {"xy": tm.Rows([(1, 2)] * n), "height": 2.5 if n > 1 else None}

    source = tm.trains([0, 1, 2]).apply(peaks)
    assert reduced(tm.Sum("xy"), source)["sum"].values.tolist() == [3, 6]
    assert reduced(tm.Sum("height"), source)["sum"] == 2.5


def test_masks_survive_what_a_step_returns():
    source = tm.trains(np.ma.masked_greater(np.arange(6).reshape(3, 2), 2))
    total = reduced(tm.Sum(), source.apply(lambda index, train_id, row: row.sum()))
    assert (total["sum"], total["count"]) == (3, 2)
    twice = reduced(tm.Sum(), source.apply(lambda index, train_id, row: tm.Rows([row, row])))
    assert twice["count"].values.tolist() == [4, 2]


def test_a_step_may_change_a_list():
    source = tm.trains([[1], [2]]).apply(lambda index, train_id, x: x.append(0) or len(x))
    assert [n for _, _, n in source] == [2, 2]


def test_a_light_outlier_costs_the_spread_no_precision():
    source = {"data": np.array([1e12, 1, 2, 3]), "w": np.array([1e-40, 1, 1, 1])}
    assert reduced(tm.MeanStd(weights="w"), source)["std"] == pytest.approx(np.std([1, 2, 3]))
