"""pasha's own serial context is the reference for what a kernel gets."""

import os

import extra_data
import numpy as np
import pasha
import pytest
import xarray as xr

import trainmap as tm


class Countdown(pasha.functor.Functor):
    """Entries of its own kind, in shares that interleave and do not pickle."""

    def split(self, num_workers):
        return [lambda first=first: range(first, 7, num_workers) for first in range(num_workers)]

    def iterate(self, share):
        for index in share():
            yield index, 100 - index, index * 1.5


class Wrapped:
    def _pasha_functor_(self):
        return Countdown()


def entries(context, collection, folder):
    """What each call got, written down by whichever process made it."""
    folder.mkdir()

    def kernel(worker_id, *entry):
        assert 0 <= worker_id < context.num_workers
        with np.printoptions(threshold=20):
            (folder / f"{entry[0]:05}").write_text(repr(canonical(entry)))

    assert context.map(kernel, collection) is None
    return [path.read_text() for path in sorted(folder.iterdir())]


def canonical(value):
    if isinstance(value, dict):
        return sorted((key, canonical(item)) for key, item in value.items())
    if isinstance(value, tuple):
        return tuple(map(canonical, value))
    return (
        (value.shape, value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value
    )


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return tm.testing.write_run(folder, trains=6, frames=[2, 1, 0, 3, 1, 2], module_shape=(4, 4))


COLLECTIONS = {
    "list": lambda truth: ["a", None, 3],
    "empty": lambda truth: [],
    "array": lambda truth: np.arange(12).reshape(4, 3),
    "axis": lambda truth: pasha.NdarrayFunctor(np.arange(24).reshape(2, 3, 4), axis=2),
    "xarray": lambda truth: xr.DataArray(np.eye(3), dims=("trainId", "x")),
    "custom": lambda truth: Countdown(),
    "wrapped": lambda truth: Wrapped(),
    "key": lambda truth: extra_data.RunDirectory(truth.folder)[truth.sources[0], "image.data"],
    "run": lambda truth: extra_data.RunDirectory(truth.folder),
    "ours": lambda truth: tm.trains(np.arange(6), rows_per_train=2).apply_frames(np.negative),
}


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_kernels_get_what_pasha_gives(kind, truth, tmp_path):
    collection = COLLECTIONS[kind](truth)
    expected = entries(pasha.SerialContext(), collection, tmp_path / "pasha")
    assert entries(tm.PashaContext(3), collection, tmp_path / "ours") == expected
    assert expected or kind == "empty"


def test_indices_are_right_across_every_kind_of_gap(tmp_path):
    truth = tm.testing.write_run(
        tmp_path, trains=24, trains_per_file=4, module_shape=(4, 4), gaps=True
    )
    key = extra_data.RunDirectory(tmp_path)[truth.sources[0], "image.trainId"]
    context = tm.PashaContext(3)
    seen = context.alloc(shape=len(key.train_ids), dtype=int, fill=-1)

    def kernel(worker_id, index, train_id, data):
        seen[index] = 0 if data is None else data.ravel()[0]

    context.map(kernel, key)
    expected = np.where(key.data_counts(labelled=False) > 0, key.train_ids, 0)
    assert (seen == expected).all() and (expected == 0).any()


@pytest.mark.parametrize(
    "arguments",
    [
        {"shape": (2, 3), "per_worker": True, "fill": 2},
        {"shape": (2, 3), "per_worker": True, "order": "F", "fill": 0},
        {"like": np.ones((2, 3), np.int16, order="F"), "fill": 1},
        {"shape": 0, "dtype": bool},
    ],
)
def test_alloc_is_pashas(arguments):
    ours, theirs = (kind(2).alloc(**arguments) for kind in (tm.PashaContext, pasha.ProcessContext))
    assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    assert ours.flags.f_contiguous == theirs.flags.f_contiguous


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_unchanged_program(monkeypatch):
    monkeypatch.setattr(pasha, "_default_context", None)
    pasha.set_default_context(tm.PashaContext(2))
    assert isinstance(pasha.get_default_context(), pasha.ProcessContext)
    totals, scratch = pasha.alloc(shape=3, per_worker=True), np.zeros(3)

    def kernel(worker_id, index, row):
        scratch[:] = row
        totals[worker_id] += scratch

    pasha.map(kernel, np.ones((500, 3)))
    assert totals.sum(axis=0).tolist() == [500] * 3 and not scratch.any()
    with pytest.raises(tm.WorkerDied, match="index 7"):
        pasha.map(lambda worker_id, index, value: index == 7 and os._exit(1), range(20))


@pytest.mark.parametrize("kind", [pasha.SerialContext, pasha.ThreadContext, pasha.ProcessContext])
def test_our_functors_run_under_pashas_contexts(kind, truth):
    key = COLLECTIONS["key"](truth)
    source = tm.trains(key).roi(0).apply_frames(lambda rows: rows.sum(axis=1))
    context = kind(7)
    sums = context.alloc(shape=len(source), fill=0)
    context.map(lambda worker, index, train_id, data: sums.__setitem__(index, data.sum()), source)
    expected = [data[:, 0].sum() for _, data in key.trains(keep_dims=True, include_empty=True)]
    assert np.allclose(sums, expected) and len(source.split(7)) == 7


@pytest.mark.parametrize("collection", [Countdown(), Wrapped()])
def test_pashas_functors_are_sources(collection):
    ids = tm.alloc(7, int)
    report = tm.map(lambda index, train_id, data: ids.__setitem__(index, train_id), collection)
    assert ids.tolist() == list(range(100, 93, -1)) and report.processed == 7
    value = tm.reduce({"c": tm.Collect()}, collection)["c"]["value"]
    assert (value == np.arange(7) * 1.5).all() and (value["trainId"] == ids).all()


def test_a_crash_in_a_functor_is_not_laid_on_the_entry_before():
    class Crashing(Countdown):
        def iterate(self, share):
            yield 0, 100, 0.0
            os._exit(1)

    with pytest.raises(tm.WorkerDied, match="the entry after index 0"):
        tm.PashaContext(1).map(lambda *entry: None, Crashing())
