"""tm.combine gives what one pass over all the data gives, or refuses."""

import dataclasses
import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray

import trainmap as tm


def run(reducers, source):
    return tm.reduce(reducers, source, backend="serial")


def test_loaded_runs_combine_by_label(tmp_path):
    reducers = {"n": tm.MeanStd(by="state", ddof=1), "low": tm.Min(by="state")}
    runs = [([1, 3, 7], ["on", "on", "dark"]), ([2, 9], ["off", "dark"])]
    for number, (data, state) in enumerate(runs):
        with h5py.File(tmp_path / f"run{number}.h5", "w") as file:
            file["data"] = data
        source = {"data": tm.hdf5(tmp_path / f"run{number}.h5", "data"), "state": np.array(state)}
        run(reducers, source).save(tmp_path / f"{number}.h5")
    both = tm.combine(tm.load(tmp_path / f"{number}.h5") for number in range(2))
    assert both["n"]["state"].values.tolist() == ["dark", "off", "on"]
    np.testing.assert_allclose(both["n"]["std"], [2**0.5, np.nan, 2**0.5])
    np.testing.assert_array_equal(both["low"]["min"].values, [7, 2, 1], strict=True)
    assert [Path(path).name for path in json.loads(both["n"].files)] == ["run0.h5", "run1.h5"]
    assert (both.report.trains, both.coverage) == (5, 1)
    both.save(tmp_path / "both.h5")
    xarray.testing.assert_identical(tm.load(tmp_path / "both.h5")["n"], both["n"])


@pytest.mark.parametrize("shape", [(1,), (1, 2)])
def test_combined_integer_sums_never_wrap(shape):
    result = run({"s": tm.Sum()}, np.full(shape, 2**62 + 1))
    assert (tm.combine([result] * 5)["s"]["sum"].values == 5 * (2**62 + 1)).all()


class Own(tm.Sum):
    def finish(self, state, groups):
        outputs = super().finish(state, groups)
        return outputs | {"sum": np.sqrt(outputs["sum"])}


def binned(edges):
    return tm.Sum(by=tm.Bins("x", edges))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (tm.Median(), tm.Median(), "Median, whose outputs cannot.*tm.concat"),
        (Own(), Own(), "Own, whose outputs cannot"),
        (tm.Min(), tm.Max(), "the reducer Max.*have Min"),
        (tm.MeanStd(), tm.MeanStd(ddof=1), "ddof=1"),
        (tm.Sum(), tm.Sum(weights="x"), "weights='x'"),
        (
            binned(np.arange(2000.0)),
            binned(np.arange(2000) + 0.5 * (np.arange(2000) == 999)),
            "Bins",
        ),
        (
            tm.Histogram(bins=np.arange(2000)),
            tm.Histogram(bins=np.delete(np.arange(2000), 9)),
            "bin",
        ),
    ],
)
def test_unlike_reducers_are_refused(first, second, message):
    source = {"data": np.ones(2), "x": np.ones(2)}
    with pytest.raises(ValueError, match=message):
        tm.combine(run({"r": reducer}, source) for reducer in (first, second))


def test_unlike_data_is_refused():
    def total(size=2, units="V", start=0, name="s"):
        coords, attrs = {"q": start + np.arange(size)}, {"units": units}
        return run(
            {name: tm.Sum()},
            xarray.DataArray(np.ones((1, size)), coords, ("trainId", "q"), attrs=attrs),
        )

    changes = {"shape": {"size": 3}, "units": {"units": "mV"}, "'q' differs": {"start": 1}}
    for message, change in (changes | {"names": {"name": "t"}}).items():
        with pytest.raises(ValueError, match=message):
            tm.combine([total(), total(**change)])
    derived = total()
    derived["s"]["mean"] = derived["s"]["sum"] / derived["s"]["count"]
    with pytest.raises(ValueError, match="before you change them"):
        tm.combine([derived, derived])
    with pytest.raises(ValueError, match="at least one"):
        tm.combine([])
    with pytest.raises(TypeError, match="list of results"):
        tm.combine(total())


class Squares(tm.Sum):
    def update(self, state, batch):
        super().update(state, dataclasses.replace(batch, values=batch.values**2))


class Highest(tm.Reducer):
    def state(self, field):
        return {"highest": tm.Slot(field.shape, fill=-np.inf)}

    def update(self, state, batch):
        np.maximum.at(state["highest"], batch.group, batch.values)

    def merge(self, state, other):
        np.maximum(state["highest"], other["highest"], out=state["highest"])

    @classmethod
    def combine_outputs(cls, first, second, attrs):
        np.maximum(first["highest"], second["highest"], out=first["highest"])
        return first


RUNS = [
    {"data": np.array([-1.0, -2, -3]), "cell": np.array([0, 1, 1])},
    {"data": np.array([-1.5, -5]), "cell": np.array([1, 2])},
]


def saved(reducers, folder):
    for number, source in enumerate(RUNS):
        run(reducers, source).save(folder / f"{number}.h5")
    return [tm.load(folder / f"{number}.h5") for number in range(len(RUNS))]


def test_a_subclass_inherits_the_rule_and_any_reducer_may_declare_one(tmp_path):
    both = tm.combine(saved({"s": Squares(by="cell"), "h": Highest(by="cell")}, tmp_path))
    assert both["s"]["sum"].values.tolist() == [1, 4 + 9 + 2.25, 25]
    assert both["h"]["highest"].values.tolist() == [-1, -1.5, -5]


def test_a_saved_rule_is_found_by_the_name_of_its_class(tmp_path):
    results = saved({"s": Squares(), "h": Highest()}, tmp_path)
    for result in results:
        del result["s"].attrs["combines_as"]  # As release 0.1.0 saved it.
        result["h"].attrs["combines_as"] = "__main__.Highest"
    both = tm.combine(results)
    assert (both["s"]["sum"], both["h"]["highest"]) == (41.25, -1)
    results[0]["h"].attrs["combines_as"] = "elsewhere.Unknown"
    with pytest.raises(ValueError, match="Import or define elsewhere.Unknown"):
        tm.combine(results)


def test_a_namesake_or_a_changed_subclass_gets_no_rule_that_is_not_its_own():
    class Sum(Own):
        pass

    class Lowered(Highest):
        def finish(self, state, groups):
            return {"highest": -state["highest"]}

    for reducer in (Sum(), Lowered()):
        with pytest.raises(ValueError, match="whose outputs cannot be combined"):
            tm.combine(run({"r": reducer}, source) for source in RUNS)


def test_a_rule_must_give_every_output():
    class Forgetful(tm.Sum):
        @classmethod
        def combine_outputs(cls, first, second, attrs):
            return {"sum": first["sum"] + second["sum"]}

    with pytest.raises(ValueError, match=r"Forgetful must return.*\['sum', 'count'\]"):
        tm.combine(run({"r": Forgetful()}, source) for source in RUNS)


def test_reports_add_up():
    first = tm.Report(trains=3, processed=2, missing=[7], resumed=1.0, lost={"a": 1}, workers=4)
    second = tm.Report(
        trains=1, processed=1, missing=[9], coverage=0.0, lost={"a": 2, "b": 1}, skipped={5: "bad"}
    )
    both = first + second
    assert (both.trains, both.processed, both.missing, both.workers) == (4, 3, [7, 9], 4)
    assert (both.coverage, both.resumed) == (0.75, 0.75)
    assert (both.lost, both.skipped) == ({"a": 3, "b": 1}, {5: "bad"})


def test_results_that_share_a_train_are_refused(tmp_path):
    source = tm.trains(np.arange(100), train_ids=1000 + np.arange(100))
    total = {"s": tm.Sum()}
    even, odd = (run(total, source.filter(lambda i, t, x, n=n: x % 2 == n)) for n in (0, 1))
    tm.combine([even, odd]).save(tmp_path / "both.h5")
    both = tm.load(tmp_path / "both.h5")
    assert both["s"]["sum"] == 4950
    with pytest.raises(ValueError, match="results 0 and 1 both hold train 1070"):
        tm.combine([both, run(total, source[70:])])


def test_ids_that_count_rows_hold_within_their_dataset(tmp_path):
    for name in ("a.h5", "b.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["x"] = file["y"] = np.ones(10)
    (tmp_path / "link.h5").symlink_to(tmp_path / "a.h5")

    def total(name, dataset, part=slice(None)):
        return run({"s": tm.Sum()}, tm.hdf5(tmp_path / name, dataset)[part])

    parts = [total("a.h5", "x", slice(6)), total("a.h5", "y"), total("b.h5", "x")]
    assert tm.combine([*parts, total("a.h5", "x", slice(6, None))])["s"]["sum"] == 30
    with pytest.raises(ValueError, match="results 0 and 3 both hold train 5"):
        tm.combine([*parts, total("link.h5", "x", slice(5, None))])


def test_other_regions_and_settings_are_refused():
    frames = tm.trains(np.ones((4, 6)))
    left, right = (run({"s": tm.Sum()}, frames.roi(part)) for part in np.s_[:3, 3:])
    with pytest.raises(ValueError, match=r"another region.*roi\(3:\).*roi\(:3\)"):
        tm.combine([left, right])
    steps = (frames.apply_frames(tm.kernels.LitPixels(threshold)) for threshold in (0.5, 2))
    results = [run({"s": tm.Sum("lit")}, source) for source in steps]
    with pytest.raises(ValueError, match="threshold=2"):
        tm.combine(results)
    assert tm.combine(results, label="try")["s"]["sum"].values.tolist() == [24, 0]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cache_hides_neither_trains_nor_settings(tmp_path, on_disk):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.ones((4, 6))
    frames = tm.hdf5(tmp_path / "a.h5", "x")
    left = frames.roi(np.s_[:3])
    cached = run({"s": tm.Sum()}, left[:2].cache(tmp_path / "cache" if on_disk else None))
    assert "a.h5" in cached["s"].attrs["files"]
    assert tm.combine([cached, run({"s": tm.Sum()}, left[2:])])["s"]["sum"].sum() == 12
    with pytest.raises(ValueError, match="both hold train 1"):
        tm.combine([cached, run({"s": tm.Sum()}, left[1:].cache())])
    with pytest.raises(ValueError, match="another region"):
        tm.combine([cached, run({"s": tm.Sum()}, frames.roi(np.s_[3:])[2:].cache())])


def test_steps_that_jitter_are_one():
    def scan(seed, positions):
        delay = np.repeat(positions, 20) + np.random.default_rng(seed).normal(0, 1e-4, 40)
        return run({"n": tm.Count("x", by=tm.Steps("delay"))}, {"x": np.ones(40), "delay": delay})

    results = [scan(0, [0, 1]), scan(1, [1, 2]), scan(2, [2, 0])]
    assert tm.combine(results)["n"]["count"].values.tolist() == [40, 40, 40]
    found = tm.combine(results, label="run")["n"]["count"].values
    assert found.tolist() == [[20, 20, 0], [0, 20, 20], [20, 0, 20]]


def test_weights_below_ddof_keep_their_spread():
    x, w = np.random.default_rng(0).normal(5, 2, 40), np.full(40, 0.04)
    source = tm.trains({"data": x, "w": w})
    reducers = {"m": tm.MeanStd(weights="w", ddof=1), "c": tm.Covariance(weights="w", ddof=1)}
    both = tm.combine(run(reducers, part) for part in (source[:20], source[20:]))
    expected = (w * (x - x.mean()) ** 2).sum() / (w.sum() - 1)
    np.testing.assert_allclose([both["m"]["std"] ** 2, both["c"]["covariance"]], expected)


def test_side_by_side_equals_grouping_by_run(tmp_path):
    def reducers(by):
        kinds = {"mean": tm.MeanStd, "low": tm.Min, "median": tm.Median, "rows": tm.Collect}
        top = tm.TopK(k=2, by=by)
        return {"top": top} | {name: kind(by=by) for name, kind in kinds.items()}

    runs = dict(zip((42, 43), RUNS, strict=True))
    results = {number: run(reducers("cell"), source) for number, source in runs.items()}
    tm.combine(results, label="run").save(tmp_path / "a.h5")
    found = tm.load(tmp_path / "a.h5")
    for name, expected in run(reducers(["run", "cell"]), tm.concat(runs, label="run")).items():
        xarray.testing.assert_equal(found[name], expected)
    with pytest.raises(TypeError, match="pass label='run'"):
        tm.combine(results)
    with pytest.raises(ValueError, match="'top' of run 43 cannot be combined.*shape"):
        wide = {"data": np.ones((2, 3)), "cell": np.zeros(2)}
        tm.combine(results | {43: run(reducers("cell"), wide)}, label="run")


def test_many_results_are_not_copied_for_each_further_one():
    copied = []

    class Counted(tm.Collect):
        @classmethod
        def combine_outputs(cls, first, second, attrs):
            copied.append(len(first["value"]) + len(second["value"]))
            return super().combine_outputs(first, second, attrs)

    rows = tm.combine([run({"r": Counted()}, np.arange(3))] * 64)["r"]
    assert rows["value"].values.tolist() == [0, 1, 2] * 64
    assert sum(copied) <= 6 * len(rows["value"])


def test_a_copy_of_a_run_shares_its_trains_and_another_run_does_not(tmp_path):
    def total(name):
        with h5py.File(tmp_path / name, "w") as file:
            file["x"], file["train"] = np.ones(3), [7, 8, 9]
        return run({"s": tm.Sum()}, tm.hdf5(tmp_path / name, "x", train_ids="train"))

    first = total("RAW-R0042-DA01-S00000.h5")
    assert tm.combine([first, total("RAW-R0043-DA01-S00000.h5")])["s"]["sum"] == 6
    for name in ("CORR-R0042-DA01-S00000.h5", "hits.h5"):
        with pytest.raises(ValueError, match="both hold train 7"):
            tm.combine([first, total(name)])
