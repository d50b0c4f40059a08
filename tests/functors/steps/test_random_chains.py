"""Random chains of steps against a model made of plain lists."""

import functools
import itertools
import json
import math
import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import trainmap as tm
from trainmap.functors.columns.column import Selection

MISSING, DROPPED = "missing", "dropped"


class Model:
    """Trains as ``(id, nested list of numbers or None)``, or a reason in place of the list."""

    def __init__(self, trains, drops=False, stream=False):
        self.drops, self.stream = drops, stream
        self.trains = [train for train in trains if not stream or has(train)]

    def then(self, trains, drops=False, stream=False):
        return Model(trains, self.drops or drops, self.stream or stream)

    @property
    def items(self):
        return [train for train in self.trains if has(train)]


def has(train):
    return isinstance(train[1], list)


def leaves(value):
    if isinstance(value, list):
        return [leaf for part in value for leaf in leaves(part)]
    return [] if value is None else [value]


def nested(function, value):
    return (
        [nested(function, part) for part in value] if isinstance(value, list) else function(value)
    )


def plain(data):
    listed = np.ma.filled(np.ma.asarray(data).astype(float), np.nan).tolist()
    return nested(lambda leaf: None if math.isnan(leaf) else leaf, listed)


def shape(value):
    return (len(value), *shape(value[0])) if isinstance(value, list) else ()


def odd_id(index, train_id, data):
    return train_id % 3 != 1


def doubled(index, train_id, data):
    return None if train_id % 4 == 2 else data * 2


def plus_one(data):
    return data + 1


def step_slice(source, model, n, flag):
    if model.stream:
        return source, model
    which = slice(n - 1, None, -1 if flag else 2)
    return source[which], model.then(model.trains[which])


def step_repeat(source, model, n, flag):
    return source.repeat(n - 1), model.then(model.trains * (n - 1))


def step_repeat_each(source, model, n, flag):
    return source.repeat_each(n), model.then([t for t in model.trains for _ in range(n)])


def step_cycle(source, model, n, flag):
    if not model.items:
        return source, model
    trains = list(itertools.islice(itertools.cycle(model.items), 3 * n))
    return source.cycle(3 * n), model.then(trains, stream=model.drops)


def step_shuffle(source, model, n, flag):
    if model.stream:
        return source, model
    order = tm.trains(range(len(model.trains))).shuffle(n).train_ids
    assert sorted(order) == list(range(len(model.trains)))
    return source.shuffle(n), model.then([model.trains[at] for at in order])


def step_filter(source, model, n, flag):
    trains = [(i, DROPPED if has((i, v)) and i % 3 == 1 else v) for i, v in model.trains]
    return source.filter(odd_id, field="data" if flag else None), model.then(trains, drops=True)


def step_apply(source, model, n, flag):
    def double(train_id, value):
        return DROPPED if train_id % 4 == 2 else nested(lambda x: x and x * 2, value)

    trains = [(i, double(i, v) if has((i, v)) else v) for i, v in model.trains]
    return source.apply(doubled), model.then(trains, drops=True)


def step_apply_field(source, model, n, flag):
    add = functools.partial(nested, lambda x: None if x is None else x + 1)
    trains = [(i, add(v) if has((i, v)) else v) for i, v in model.trains]
    return source.apply_field(plus_one), model.then(trains, drops=True)


def step_batch(source, model, n, flag):
    same = len({shape(value) for _, value in model.items}) < 2
    waiting, full = {}, []
    for train in model.items:
        waiting.setdefault(shape(train[1]), []).append(train)
        if len(waiting[shape(train[1])]) == n:
            full.append(waiting.pop(shape(train[1])))
    groups = full + (list(waiting.values()) if flag else [])
    trains = [(group[0][0], [value for _, value in group]) for group in groups]
    source = source.batch(n, remainder=flag, by_shape=not same)
    assert not same or isinstance(source, tm.Stream) == (model.drops or model.stream)
    return source, model.then(trains, stream=isinstance(source, tm.Stream))


def step_windows(source, model, n, flag):
    listed = [train for train in model.trains if train[1] != MISSING]
    if model.stream or len({shape(value) for _, value in model.items}) != 1:
        return source, model
    runs = []
    for train in listed:
        if not runs or (flag and train[0] != runs[-1][-1][0] + 1):
            runs.append([])
        runs[-1].append(train)
    nothing = nested(lambda x: None, model.items[0][1])
    trains = []
    for run in runs:
        for end, train in enumerate(run):
            window = [run[at] if at >= 0 else (0, MISSING) for at in range(end - n + 1, end + 1)]
            values = [member[1] if has(member) else nothing for member in window]
            if flag:
                trains.append((train[0], values if has(train) else DROPPED))
            elif end >= n - 1:
                trains.append((train[0], values if all(map(has, window)) else DROPPED))
    if flag:
        source = source.windows(n, pad="start").apply_field(np.ma.copy).select("data")
        return source.apply(bare), model.then(trains, drops=True)
    return source.windows(n, gaps="bridge"), model.then(trains)


def bare(index, train_id, data):
    return data["data"]


def step_concat(source, model, n, flag):
    if model.stream or flag:
        return tm.concat([source, source]), model.then(model.trains * 2)
    return tm.concat([source[n:], source[:0], source]), model.then(model.trains[n:] + model.trains)


def step_mix(source, model, n, flag):
    if model.stream:
        return source, model
    at = list(range(len(model.trains)))
    order = [data for _, _, data in tm.mix([at[:n], at[n:]], seed=n)]
    assert sorted(order) == at
    return tm.mix([source[:n], source[n:]], seed=n), model.then([model.trains[i] for i in order])


def step_stream(source, model, n, flag):
    return (
        (source, model)
        if model.stream
        else (source.stream(), model.then(model.trains, stream=True))
    )


STEPS = [value for name, value in list(globals().items()) if name.startswith("step_")]


@st.composite
def chains(draw):
    size = draw(st.integers(3, 9))
    ids = np.cumsum(draw(st.lists(st.sampled_from([1, 1, 1, 3]), min_size=size, max_size=size)))
    there = np.array(draw(st.lists(st.sampled_from([1, 1, 1, 0]), min_size=size, max_size=size)))
    values = np.arange(1, 1 + size * 6).reshape(size, 2, 3).astype(draw(st.sampled_from("fi")))
    kind = draw(st.sampled_from(["frames", "rows", "list"]))
    if kind == "frames":
        rows = values[there > 0].reshape(-1, 3)
        source = tm.trains(rows, train_ids=ids, rows_per_train=2 * there)
    else:
        there[:] = 1
        source = tm.trains(values if kind == "rows" else list(values), train_ids=ids)
    entries = zip(ids.tolist(), values.tolist(), there, strict=True)
    model = Model([(i, value if present else MISSING) for i, value, present in entries])
    arguments = st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.booleans())
    for step, n, flag in draw(st.lists(arguments, min_size=1, max_size=5)):
        source, model = step(source, model, n, flag)
    return source, model


def pairs(iterable):
    return [(train_id, plain(data)) for _, train_id, data in iterable]


def regular(model):
    return len({shape(value)[1:] for _, value in model.items}) == 1 and (
        not model.drops or len({shape(value) for _, value in model.items}) == 1
    )


@settings(max_examples=300)
@given(chains())
def test_iteration_equals_the_model(chain):
    source, model = chain
    assert isinstance(source, tm.Stream) == model.stream
    assert pairs(source) == model.items
    assert pairs(pickle.loads(pickle.dumps(source))) == model.items
    if not model.stream:
        assert source.train_ids.tolist() == [train_id for train_id, _ in model.trains]
        assert [index for index, _, _ in source] == [
            i for i, t in enumerate(model.trains) if has(t)
        ]


@settings(max_examples=200)
@given(chains(), st.randoms())
def test_rows_and_regions_agree_with_whole_trains(chain, random):
    source, model = chain
    if model.stream or not regular(model):
        return
    column = source._bind().column("data")
    everything = Selection(np.arange(len(source)))
    array, counts = everything.get(column)
    assert leaves(plain(array)) == leaves([value for _, value in model.items])
    assert all(len(cost) == len(source) for cost in column.reads().values())
    column.advise(everything)
    for index in (np.s_[..., 1:], np.s_[-1]):
        narrowed = source.roi(index)._bind().column("data")
        wanted = array[(slice(None), *np.index_exp[index])]
        assert plain(Selection(everything.index).get(narrowed).array) == plain(wanted)
    if column.counts is not None:
        assert column.counts.tolist() == counts.tolist()
        rows = list(enumerate((at, row) for at, n in enumerate(counts) for row in range(n)))
        chosen = random.choices(rows, k=6)
        index, row = np.array([place for _, place in chosen]).T
        found = Selection(index, row).get(column)
        assert plain(found.array) == plain(array[[at for at, _ in chosen]])


@settings(max_examples=25)
@given(chains(), st.integers(1, 3))
def test_prefetch_equals_the_model(chain, workers):
    source, model = chain
    assert pairs(source.prefetch(workers)) == model.items


@settings(max_examples=25)
@given(chains())
def test_map_and_reduce_equal_the_model(chain):
    source, model = chain
    if model.stream or not len(source):  # A choice of no trains is refused.
        return
    seen = tm.alloc(len(source), "S20000")

    def kernel(index, train_id, data):
        seen[index] = json.dumps([train_id, plain(data)])

    report = tm.map(kernel, source, workers=2)
    assert [tuple(json.loads(text)) for text in seen if text] == model.items
    assert sorted(report.dropped) == sorted(i for i, value in model.trains if value == DROPPED)
    if regular(model) and list(leaves([value for _, value in model.items])):
        total = tm.reduce({"x": tm.Sum()}, source, workers=2)["x"]["sum"]
        assert float(total.sum()) == sum(leaves([value for _, value in model.items]))
