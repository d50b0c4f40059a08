"""Field steps, batches and index steps, against NumPy and plain lists."""

# ruff: noqa: F811

import numpy as np
import pytest
from flows import everything, kind, lists, outer, values  # noqa: F401

import trainmap as tm


class Counted:
    """A sequence that notes which of its items are read."""

    def __init__(self, items):
        self.items, self.read = items, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.read.append(index)
        return self.items[index]


def test_field_steps_give_the_same_on_functors_and_streams(kind):
    source = kind(outer())
    assert [list(data) for data in values(source.select("b", "a"))] == [["b", "a"]] * 4
    assert values(source.select("b")) == [{"b": 5}, {"b": 7}]
    assert values(source.rename(a="b", b="a"))[0] == {"b": 0, "a": 5}
    assert values(source.with_ids("id"))[1] == {"a": 1, "b": None, "id": 11}
    mapped = source.apply_field(lambda b: None if b == 7 else -b, field="b")
    assert values(mapped) == [{"a": 0, "b": -5}, {"a": 1, "b": None}, {"a": 3, "b": None}]
    assert values(source.filter(lambda i, t, b: b < 7, field="b")) == [{"a": 0, "b": 5}]
    assert values(source.apply(lambda i, t, d: {"c": t}))[0] == {"a": 0, "b": 5, "c": 10}
    assert values(kind(tm.trains([1])).apply_field(lambda x: {"k": x})) == [{"k": 1}]


def test_wrong_names_are_refused(kind):
    source = kind(outer())
    with pytest.raises(KeyError, match="no field 'c'"):
        list(source.select("c"))
    with pytest.raises(KeyError, match="both be called 'b'"):
        list(source.rename(a="b"))
    with pytest.raises(KeyError, match="'a' already"):
        list(source.with_ids("a"))
    with pytest.raises(TypeError, match="names of fields"):
        source.select(["a", "b"])
    with pytest.raises(TypeError, match="named by field="):
        source.apply_field("a")


def test_steps_read_only_what_they_need():
    big = Counted(list(range(6)))
    source = tm.trains({"big": big, "flag": np.arange(6) % 3 == 0})
    for step, read in [
        (source.select("flag"), []),
        (source.filter(lambda i, t, flag: flag, field="flag"), [0, 3]),
        (source.where("flag", True), [0, 3]),
        (source.batch(2)[1], [2, 3]),
        (source.windows(3), [0, 1, 2, 3, 4, 5]),
    ]:
        big.read.clear()
        list(step)
        assert big.read == read


def test_a_predicate_cannot_change_the_data(kind):
    def spoil(index, train_id, data):
        data[:] = 0
        return True

    assert lists(kind(tm.trains(np.ones((1, 2)))).filter(spoil)) == [[1, 1]]


def test_with_ids_does_not_bring_back_trains_without_data():
    source = tm.trains(np.arange(3), rows_per_train=[1, 0, 2])
    for step in (source, source.filter(everything), source.apply(lambda i, t, d: d.sum())):
        assert [data["train_id"] for data in values(step.with_ids())] == [0, 2]


def test_where():
    source = tm.trains({"split": ["a", "b", "c", "a"], "x": np.arange(4)})
    assert source.where("split", ["a", "c"]).train_ids.tolist() == [0, 2, 3]
    assert outer().where("b", lambda b: b > 0).train_ids.tolist() == [10, 12]
    with pytest.raises(TypeError, match="never '1'"):
        source.where("x", "1")
    with pytest.raises(ValueError, match="one bool for each"):
        source.where("x", lambda x: x % 2)


def test_a_batch_keeps_its_fields_aligned_where_one_is_absent(kind):
    source = kind(outer())
    assert values(source.batch(3))[0]["b"].tolist() == [5, None, 7]
    assert values(source.batch(3))[1]["b"] is None
    assert values(source.batch(3, stack=False))[0] == {"a": [0, 1, 2], "b": [5, None, 7]}


def test_batches_count_only_trains_with_data(kind):
    source = kind(tm.trains(np.arange(4), rows_per_train=[1, 0, 1, 1, 0, 1]))
    assert [(t, d.tolist()) for _, t, d in source.batch(2)] == [(0, [[0], [1]]), (3, [[2], [3]])]


@pytest.mark.parametrize("stored", [True, False])
def test_a_mismatch_names_trains_and_shapes(kind, stored):
    source = tm.trains(np.zeros((7, 4)), train_ids=[10, 11, 12], rows_per_train=[2, 3, 2])
    if not stored:
        source = tm.trains(values(source), train_ids=source.train_ids)
    source = kind(source)
    with pytest.raises(tm.DataError, match=r"\(2, 4\) in train 10, 12; \(3, 4\) in train 11"):
        list(source.batch(3))
    assert [len(part) for part in values(source.batch(3, stack=False))[0]] == [2, 3, 2]
    by_shape = source.batch(2, by_shape="data")
    assert [(t, d.shape) for _, t, d in by_shape] == [(10, (2, 2, 4)), (11, (1, 3, 4))]


def test_batches_of_differing_shapes_are_not_reduced_as_one():
    source = tm.trains(np.zeros(6), rows_per_train=[2, 2, 1, 1]).batch(2)
    with pytest.raises(tm.DataError, match="Train 2 has 1 rows"):
        tm.reduce({"x": tm.Sum()}, source, backend="serial")


def test_stacking_never_rounds_integers():
    source = tm.trains([np.uint64(2**63 + 1), np.int64(-1)]).stream()
    with pytest.raises(tm.DataError, match="do not fit"):
        list(source.batch(2))


def test_index_steps_fold_into_the_index():
    source = tm.trains(np.arange(10))
    chain = source.shuffle(1).repeat(3)[5:].repeat_each(2).cycle(70)
    assert chain._bind().column(None).inputs == ()
    assert values(chain) == chain.train_ids.tolist()


@pytest.mark.parametrize("step", ["repeat", "repeat_each", "cycle", "batch", "windows"])
def test_bad_sizes_are_refused_at_once(step):
    method = getattr(tm.trains(np.arange(10)), step)
    with pytest.raises(ValueError, match="at least"):
        method(-1)
    with pytest.raises(TypeError, match="must be an integer"):
        method(2.0)
    if step != "batch":
        with pytest.raises(ValueError, match="the limit is"):
            method(10**12)


@pytest.mark.parametrize("step", ["apply_frames", "cache"])
def test_trains_that_a_later_selection_empties_are_passed_over(step):
    frames = tm.trains(np.arange(6), rows_per_train=[2, 1, 2, 1])
    motor = tm.trains(np.array([5, 6, 7]), train_ids=[0, 2, 3])

    def unknown(source):
        """Its fields show only when it is used."""
        return source.cache() if step == "cache" else source.apply_frames(abs, field="det")

    chosen = unknown(tm.trains({"det": frames, "motor": motor}, join="left")).select("motor")
    assert [data["motor"].tolist() for _, _, data in chosen.batch(2)] == [[5, 6], [7]]
    assert chosen.cycle(4).train_ids.tolist() == [0, 2, 3, 0]
    assert [train_id for _, train_id, _ in chosen.windows(2)] == [3]
    assert tm.trains({"a": chosen, "b": frames}).train_ids.tolist() == [0, 2, 3]
    second = unknown(tm.trains({"det": frames})).frames([1])
    assert [data["det"].tolist() for _, _, data in second.batch(2)] == [[[1], [4]]]
