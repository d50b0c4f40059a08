"""Chunk lists and headers are kept from call to call, and never outlive their file's contents."""

import sys

import h5py
import numpy as np
import pytest

import trainmap as tm
from trainmap.functors.h5 import chunks, remembered

FRAMES = np.arange(6 * 4096, dtype="u2").reshape(6, 4096)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(remembered, "_SETTLING_NS", 0)
    with h5py.File(tmp_path / "stack.h5", "w") as file:
        file.create_dataset("data", data=FRAMES, chunks=(1, 4096), maxshape=(None, 4096))
    return tmp_path / "stack.h5"


def total(path):
    """The sum of a newly opened stack, and how often its chunks were listed for that."""
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        result = tm.reduce({"s": tm.Sum()}, tm.hdf5(path, "data"), backend="serial")
    finally:
        sys.setprofile(None)
    return result["s"]["sum"].values.tolist(), called.count(chunks.list_chunks.__code__)


def test_an_unchanged_file_is_listed_once(path):
    assert [total(path) for _ in range(2)] == [(FRAMES.sum(0).tolist(), n) for n in (1, 0)]


def test_a_file_that_is_too_new_to_tell_is_listed_again(path, monkeypatch):
    monkeypatch.setattr(remembered, "_SETTLING_NS", 10**12)
    assert [total(path)[1] for _ in range(2)] == [1, 1]


def test_chunks_that_have_moved_are_found(path):
    total(path)
    with h5py.File(path, "r+") as file:
        file.move("data", "old")
        file.create_dataset("data", data=FRAMES // 2, chunks=(1, 4096))
    assert total(path) == ((FRAMES // 2).sum(0).tolist(), 1)


def test_what_this_process_has_not_flushed_counts(path):
    with h5py.File(path, "r+") as file:
        file.flush()
    total(path)
    with h5py.File(path, "r+") as file:
        file["data"][0, :8] = 100
        assert total(path)[0] == file["data"][:].sum(0).tolist()


def test_the_file_behind_a_link_is_not_taken_for_unchanged(path):
    with h5py.File(link := path.with_name("link.h5"), "w") as file:
        file["data"] = h5py.ExternalLink(path, "data")
    assert [total(link)[1] for _ in range(2)] == [1, 1]


def test_the_memory_is_bounded():
    kept = remembered.Remembered(most=10, size=len)
    for key, answer in enumerate(["four", "four", "far too long", "four"]):
        kept.put(key, answer)
    assert [kept.get(key) for key in range(4)] == [None, None, None, "four"]
