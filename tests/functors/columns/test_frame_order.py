"""Frames that a kernel picks or reorders keep their own masks and partners, or are refused."""

import numpy as np
import pandas as pd
import pytest

import trainmap as tm


def rows_of(source, field="data"):
    return tm.reduce({"x": tm.Collect(field)}, source, backend="serial")["x"]["value"].values


def four_frames():
    """Frame n has the value n, and its pixel n is bad."""
    fields = {"data": np.arange(4.0).repeat(4).reshape(4, 4), "mask": np.eye(4, dtype="u4")}
    source = tm.trains({name: tm.trains(x, rows_per_train=4) for name, x in fields.items()})
    return source, np.where(fields["mask"], np.nan, fields["data"])


@pytest.mark.parametrize("kept", [[1, 2, 3], [3, 2, 1, 0]])
@pytest.mark.parametrize("way", ["kernel", "field", "renamed", "concat", "function"])
def test_a_choice_of_frames_after_a_kernel_keeps_each_frames_own_mask(kept, way):
    source, expected = four_frames()
    made = source.apply(lambda index, train_id, data: tm.Rows(data["data"][kept], frames=kept))
    if way == "field":
        made = source.select("data").apply_field(lambda data: tm.Rows(data[kept], frames=kept))
    elif way == "renamed":
        made = tm.trains({"other": made}).rename({"other": "data"})
    elif way == "concat":
        made = tm.concat([made, source.select("data")])
    elif way == "function":
        made = made.apply_frames(np.nan_to_num)
    found = rows_of(made.frames(np.s_[1:]))[: len(kept) - 1]
    np.testing.assert_array_equal(found, expected[sorted(kept[1:])])


def test_a_join_that_reorders_frames_takes_their_masks_and_other_fields_along():
    source, expected = four_frames()

    def backwards(index, train_id, data):
        rows = {"data": data["data"], "first": np.arange(4)}
        return {name: tm.Rows(x[::-1], frames=np.s_[::-1]) for name, x in rows.items()}

    pulses = pd.MultiIndex.from_tuples([(0, 1), (0, 3)], names=["trainId", "pulseIndex"])
    made = source.select("data").apply(backwards)
    joined = tm.trains({"i0": pd.Series(1.0, pulses), "det": made}, join="left")
    np.testing.assert_array_equal(rows_of(joined, "det"), expected[[1, 3]])
    np.testing.assert_array_equal(rows_of(joined, "det.first"), [1, 3])


@pytest.mark.parametrize("way", ["kernel", "cache", "file", "region"])
def test_a_join_does_not_pair_reordered_frames_by_position(way, tmp_path):
    source = tm.trains(np.arange(8.0).repeat(2).reshape(8, 2), rows_per_train=4)
    made = source.apply(lambda index, train_id, data: tm.Rows(data[::-1], frames=np.s_[::-1]))
    if way == "cache":
        made = made.cache(tmp_path / "cache")
        rows_of(made)
    elif way == "file":
        tm.reduce({"out": tm.Write(tmp_path / "rows.h5")}, made)
        made = tm.hdf5(tmp_path / "rows.h5")
    elif way == "region":
        made, source = made.roi(np.s_[:1]), source.roi(np.s_[:1])

    def differences(joined):
        pairs = joined.apply(lambda index, train_id, data: abs(data["a"] - data["b"]).max())
        return rows_of(pairs).tolist()

    for joined in (tm.trains({"a": made, "b": source}), tm.zip({"a": source, "b": made})):
        with pytest.raises(tm.DataError, match="In train 0, .* in another order than those of"):
            differences(joined)
        with pytest.raises(tm.DataError, match="in another order than those of"):
            tm.reduce({"x": tm.Ratio("a", "b")}, joined, backend="serial")
    assert differences(tm.trains({"a": made, "b": made})) == [0, 0]
    assert differences(tm.trains({"a": made, "b": source}, on="pulseIndex")) == [0, 0]
    assert differences(tm.trains({"a": source, "b": made}, on="pulseIndex")) == [0, 0]


def test_a_field_is_not_put_in_another_order_than_those_beside_it():
    source, expected = four_frames()

    def backwards(rows):
        return tm.Rows(rows[::-1], frames=np.s_[::-1])

    def two(name, frames):
        return lambda index, train_id, data: {name: tm.Rows(np.array(frames), frames=frames)}

    alike = source.apply(two("a", [2, 0])).apply(two("b", [2, 0]))
    sums = tm.reduce({"b": tm.Sum("b", by="a")}, alike, backend="serial")["b"]
    assert sums["sum"].values.tolist() == [0, 2]
    for made in (
        source.apply(lambda index, train_id, data: {"data": backwards(data["data"])}),
        source.apply_field(backwards, field="data"),
        source.apply(lambda index, train_id, data: {"new": backwards(data["data"])}),
        source.apply_field(tm.Rows, field="mask").apply_field(backwards, field="data"),
        source.apply(lambda i, t, x: {"data": backwards(x["data"]), "mask": tm.Rows(x["mask"])}),
        source.apply(two("a", [2, 0])).apply(two("b", [0, 2])),
    ):
        with pytest.raises(tm.DataError, match="in another order than those of '(mask|data|a)'"):
            rows_of(made)
    both = source.apply(lambda index, train_id, data: {n: backwards(x) for n, x in data.items()})
    np.testing.assert_array_equal(rows_of(both), expected)
