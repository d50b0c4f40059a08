"""A raw detector's mask only flags absent modules, so its zeros must cost nothing."""

import tracemalloc

import extra_data
import numpy as np
import pytest
from extra_data.components import AGIPD1M

import trainmap as tm

FRAMES = 4
WAYS = {
    "plain": lambda source: source,
    "frames": lambda source: source.frames(np.s_[::2]),
    "filter": lambda source: source.filter(change_mask),
    "concat": lambda source: tm.concat([source[:3], source[3:]]),
    "batch": lambda source: source.batch(2),
    "cache": lambda source: source.cache(),
}


def change_mask(index, train_id, data):
    data["mask"] |= 1
    return True


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """A source, and for each of its trains the modules that are absent."""
    folder = tmp_path_factory.mktemp("raw")
    options = {"frames": FRAMES, "modules": 3, "module_shape": (256, 128), "gaps": True}
    truth = tm.testing.write_run(folder, kind="raw", **options)
    detector = AGIPD1M(extra_data.RunDirectory(folder, parallelize=False), raw=True)
    present = truth.present[truth.present.any(axis=1)]
    source = tm.trains(detector).select("cellId", "mask")
    source = source[[index for index, _, _ in source]]
    assert not present.all() and len(source) == len(present)
    return source, ~present


def check_and_change(masks, absent):
    masks = [mask.reshape(-1, *mask.shape[-5:]) for mask in masks]
    trains = [train for mask in masks for train in mask]
    assert len(trains) == len(absent)
    for mask, flags in zip(trains, absent, strict=True):
        assert type(mask) is np.ndarray
        assert (mask == np.where(flags, 2**32 - 1, 0)[:, None, None, None]).all()
        mask |= 1


@pytest.mark.parametrize("way", WAYS)
def test_a_loop_gets_the_flags_and_may_change_and_keep_them(raw, way):
    source = WAYS[way](raw[0])
    for loop in (source, source.prefetch(workers=2), source):
        check_and_change([data["mask"] for _, _, data in loop], raw[1])


@pytest.mark.parametrize("way", WAYS)
def test_no_kernel_costs_a_dense_copy(raw, way):
    source = WAYS[way](raw[0]).filter(change_mask)
    tm.map(change_mask, source[:1], backend="serial")
    tracemalloc.start()
    try:
        tm.map(change_mask, source, backend="serial")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < source.fields["mask"].nbytes


def test_a_cache_stores_only_the_flags(raw, tmp_path):
    source = raw[0].cache(tmp_path, compress=False)
    check_and_change([data["mask"] for _, _, data in source], raw[1])
    check_and_change([data["mask"] for _, _, data in tm.trains(tmp_path)], raw[1])
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert stored < source.fields["mask"].nbytes
