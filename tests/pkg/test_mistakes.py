"""A newcomer's mistakes, each with words that its message must hold."""

import traceback

import numpy as np
import pytest

import trainmap as tm

MISTAKES = [
    ("tm.map(lambda worker_id, index, train_id, data: 0, x)", "pasha.*tm.worker_id"),
    ("tm.map(lambda worker_id, index, value: 0, x)", "pasha.*tm.worker_id"),
    ("tm.map(lambda data: 0, x)", r"\(index, train_id, data\)"),
    ("tm.map(lambda index, data: 0, x)", r"\(index, train_id, data\)"),
    ("tm.map(lambda index, train_id, data, gain: 0, x)", "gain.*functools.partial"),
    ("tm.map(x, kernel)", "kernel first"),
    ("tm.map(tm.Sum(), x)", "tm.reduce"),
    ("tm.map(generator, x)", "yield"),
    ("tm.map(kernel, x, num_workers=2)", "workers"),
    ("tm.map(kernel, x, workers=0)", "workers"),
    ("tm.map(kernel, x, workers='2')", "workers"),
    ("tm.map(kernel, x, backend='process')", "'processes'"),
    ("tm.map(kernel, x, on_error='ignore')", "skip"),
    ("tm.map(kernel, x, timeout='1 s')", "timeout"),
    ("tm.map(kernel, x, only=100)", "100"),
    ("tm.map(kernel, 5)", "int"),
    ("tm.map(kernel, None)", "None"),
    ("tm.alloc()", "shape"),
    ("tm.alloc(3, 4)", r"shape.*\(3, 4\)"),
    ("tm.alloc(2.5)", "shape"),
    ("tm.alloc(x)", "like="),
    ("tm.alloc(s)", r"len\(source\)"),
    ("tm.alloc(3, per_worker=True)", "number of workers"),
    ("tm.alloc(3, int, fill=np.nan)", "cannot hold"),
    ("tm.alloc(3, object)", "tm.Collect"),
    ("tm.alloc(3, fill=[1, 2])", "fill"),
    ("tm.reduce(tm.Sum(), x)", "dict"),
    ("tm.reduce([tm.Sum()], x)", "dict"),
    ("tm.reduce({'a': tm.Sum}, x)", r"Sum\(\)"),
    ("tm.reduce({'a': np.sum}, x)", "'a'.*tm.Sum"),
    ("tm.reduce(x, total)", "first"),
    ("tm.reduce({}, x)", "dict"),
    ("tm.reduce({'a': tm.Sum('dta')}, d)", "Did you mean 'data'"),
    ("tm.reduce({'a': tm.Sum(by='dely')}, d)", "Did you mean 'delay'"),
    ("tm.reduce({'a': tm.Sum(x)}, d)", "name"),
    ("tm.reduce({'a': tm.Sum(by=x[:, 0])}, d)", "name|field"),
    ("tm.reduce({'a': tm.Sum(where=x[:, 0] > 3)}, d)", "name|field"),
    ("tm.reduce({'a': tm.Sum(where=lambda v: v > 3)}, d)", "name|field"),
    ("tm.Sum(axis=0)", "no option axis"),
    ("tm.reduce({'a': tm.Histogram()}, x)", "bins"),
    ("tm.reduce({'a': tm.Histogram(bins=10)}, x)", "range"),
    ("tm.reduce(total, x, memory='lots')", "GB"),
    ("tm.reduce(total, x, checkpoint_every=3)", "checkpoint="),
    ("tm.reduce(total, x, checkpoint=True)", "checkpoint.*path"),
    ("tm.reduce(total, x)['totl']", "total"),
    ("tm.Mean", "MeanStd"),
    ("tm.trains('no-such-folder')", "no-such-folder"),
    ("tm.trains(x, train_ids=[1, 2])", "6.*2|2.*6"),
    ("tm.trains(x, rows_per_train=0)", "rows_per_train"),
    ("tm.hdf5('no-such.h5', 'data')", "no-such.h5"),
    ("d['data']", "select"),
    ("s[100]", "100"),
    ("s[:, 0]", "roi"),
    ("s.by_id([99])", "99"),
    ("s.roi(np.s_[0, 0, 0])", "shape|axes|axis"),
    ("s.pulses([0])", "pulseId|frames"),
    ("d.select(['data'])", r"select\('a', 'b'\)"),
    ("s.shape", "fields"),
    ("s.mean()", "tm.reduce"),
    ("s.map(kernel)", "apply"),
    ("s.batch(0)", "at least 1"),
    ("list(s.apply(lambda data: data))", "apply_field|apply_frames"),
    ("list(s.apply('data'))", "function"),
    ("list(s.apply(Scale()))", "apply_frames"),
    ("list(s.apply_frames(kernel))", r"apply\(\)"),
    ("list(s.apply_frames(Scale))", r"Scale\(\)"),
    ("list(s.apply_frames('data'))", "function"),
    ("list(s.apply_frames(lambda rows: rows.sum()))", "one row for each"),
    ("list(s.apply_frames(lambda rows: rows - rows.mean(axis=0)))", r"apply\(\)"),
    ("list(s.apply_frames(lambda rows: rows + tm.rng().random()))", r"apply\(\)"),
    ("list(s.apply_field(kernel))", r"apply\(\)"),
    ("list(s.filter(lambda data: data.sum() > 3))", r"\(index, train_id, data\)"),
    ("list(s.filter(lambda index, train_id, data: data > 3))", r"filter.*any\(\)"),
    ("d.where(lambda v: v > 3, 'delay')", "field|name"),
    ("s.where('data', kernel)", r"\(values\).*filter"),
    ("s.stream().apply(lambda worker_id, index, train_id, data: 0)", "pasha"),
    ("s.stream().apply_field(kernel)", r"\(value\).*apply"),
    ("s.stream().filter(lambda data: True)", r"\(index, train_id, data\)"),
    ("list(s.stream().filter(lambda index, train_id, data: data > 0))", "one answer"),
]  # fmt: skip


class Scale(tm.Step):
    def __call__(self, data):
        return data * 2


def kernel(index, train_id, data):
    pass


def generator(index, train_id, data):
    yield data


def names():
    x = np.arange(24.0).reshape(6, 4)
    d = tm.trains({"data": x, "delay": np.arange(6)})
    return {**globals(), "x": x, "s": tm.trains(x), "d": d, "total": {"total": tm.Sum()}}


@pytest.mark.parametrize(("mistake", "words"), MISTAKES)
def test_a_mistake_is_explained(mistake, words):
    with pytest.raises(Exception, match=words):
        eval(mistake, names())


@pytest.mark.parametrize("backend", ["processes", "threads", "serial"])
def test_a_mistake_in_a_kernel_shows_the_users_frames(backend):
    def faulty(index, train_id, data):
        return data.no_such_thing

    source = tm.trains(np.ones((4, 2))).apply(faulty)
    with pytest.raises(AttributeError) as caught:
        tm.reduce({"total": tm.Sum()}, source, backend=backend)
    text = "".join(traceback.format_exception(caught.value))
    assert "return data.no_such_thing" in text
    assert text.count('File "') <= 5, text
