"""``trainmap bench`` and ``trainmap demo``. Nothing here depends on how fast the machine is."""

import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from command_line import cli, corrected  # noqa: F401

import trainmap as tm
from trainmap.cli import demo_experiment as story
from trainmap.cli.measuring import Bench, Row, Timing, verdict
from trainmap.cli.read_limit import Bare

# ruff: noqa: F811

FRAMES = np.random.default_rng(0).integers(0, 4, (8, 64, 256), np.uint16)


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_the_bare_read_has_the_same_bytes(cli, compression):
    with h5py.File("a.h5", "w") as file:
        stored = file.create_dataset("a", data=FRAMES, chunks=(1, 64, 256), compression=compression)
        sizes = [stored.id.get_chunk_info(number).size for number in range(2, 6)]
    (row,) = cli("bench", "a.h5", "--trains", "2:6", "--roi", ":32", "-j", 1, "--json").json["rows"]
    assert (row["trains"], row["frames"], row["bytes"]) == (4, 4, FRAMES[2:6, :32].nbytes)
    assert row["stored_bytes"] == (sum(sizes) if compression else row["bytes"])
    warm = row["warm"]
    assert warm["bytes_per_second"] * warm["seconds"] == pytest.approx(row["bytes"])
    assert warm["frames_per_second"] * warm["seconds"] == pytest.approx(4)


def test_bench_with_a_kernel(cli, corrected):
    Path("a.py").write_text("import time\nkernel = lambda *train: time.sleep(0.05) or 1")
    words = ["--script", "a.py", "--trains", "2:4", "-j", 2, "-o", "b.json", "--plot"]
    text = cli("bench", corrected.folder, *words).out
    facts = json.loads(Path("b.json").read_text())
    assert [(row["workers"], row["frames"]) for row in facts["rows"]] == [(1, 8), (2, 8)]
    assert "Warm: bound by kernel" in text and "frames/s" in text and os.path.exists("b.png")
    assert facts["cache_dropped"] == (facts["rows"][0]["cold"] is not None)


def test_bench_says_when_the_cache_stays(cli):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no file system in memory")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with h5py.File(f"{folder}/a.h5", "w") as file:
            file["a"] = FRAMES
        assert "cache cannot be dropped" in cli("bench", f"{folder}/a.h5", "-j", 1).out


@pytest.mark.parametrize(
    ("after_forgetting", "forgets"),
    [([1, 0.1, 0.1, 0.1], False), ([1, 1, 1, 0.1], False), ([1, 1, 1, 1], True)],
)
def test_a_stall_is_not_taken_for_a_cold_read(after_forgetting, forgets):
    seconds = iter([0.1, 0.1, *after_forgetting])

    class Silent(Bare):
        """Storage that does not tell what it has in memory."""

        def cached(self):
            return 0.0

        def read(self, workers):
            return next(seconds)

    assert Silent([]).can_forget() is forgets


def test_a_huge_run_is_sampled():
    source, asked = tm.trains(np.broadcast_to(np.uint8(0), (100_000, 10**7))), []

    def job(positions, workers):
        asked.append(len(positions) * 0.01 / workers)
        return tm.Report(trains=0, processed=0, bytes_read=len(positions), seconds=asked[-1])

    rows = list(Bench(source, job).rows([1, 2, 4, 8, 16], 60))
    assert sum(asked) < 60 and rows[-1].trains == pytest.approx(16 * rows[0].trains, rel=0.05)


@pytest.mark.parametrize(
    ("busy", "compressed", "bound"),
    [
        ({"reading": 3}, False, "disk"),
        ({"reading": 3}, True, "decompression"),
        ({"decoding": 3}, True, "decompression"),
        ({"kernel": 3}, False, "kernel"),
        ({"merging": 0.6, "kernel": 2}, False, "merging"),
    ],
)
def test_the_verdict(busy, compressed, bound):
    def row(workers, size):
        times = dict.fromkeys(["reading", "decoding", "kernel", "merging"], 0.0) | busy
        facts = {"workers": workers, "bytes_read": size, "seconds": 1, "times": times}
        return Row(workers, 1, 1, 1, Timing(tm.Report(trains=1, processed=1, **facts), 0.1), None)

    rows = [row(2, 60), row(4, 95), row(8, 100), row(16, 80)]
    found = verdict(rows, "warm", compressed)
    assert (found.bound, found.workers) == (bound, 4) and verdict(rows, "cold", False) is None


@pytest.mark.parametrize(("seconds", "bound"), [(1.1, "kernel"), (3, "disk")])
def test_what_a_cold_run_adds_is_the_disk(seconds, bound):
    times = {"reading": 0.1, "decoding": 0, "kernel": 0.9, "merging": 0}
    warm = tm.Report(trains=1, processed=1, bytes_read=1, seconds=1, times=times)
    cold = dataclasses.replace(warm, seconds=seconds)
    assert (
        verdict([Row(1, 1, 1, 1, Timing(warm, 0.1), Timing(cold, 0.3))], "cold", False)[0] == bound
    )


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(story, "SIZE", story.Size(2, (64, 64), 24, 4, 8, 0.3))
    monkeypatch.setitem(sys.modules, "extra_geom", None)


def test_the_demo_without_the_geometry_extra(cli, small):
    text = cli("demo").out
    assert "5 of 5 checks passed" in text and "trainmap[geometry]" in text and "B/s" in text
    assert os.listdir("trainmap-demo") == ["demo.png"]
    cli("demo", ok=False).refused(1, "demo.png exists", "--force")


def test_the_demo_fails_on_a_wrong_answer(cli, small, monkeypatch):
    write = tm.testing.write_run

    def misleading(*args, **options):
        truth = write(*args, **options)
        return dataclasses.replace(truth, curve=truth.curve * 1.1)

    monkeypatch.setattr(tm.testing, "write_run", misleading)
    ended = cli("demo", "-o", "out", "--keep", "--json", ok=False)
    assert [check["name"] for check in ended.json["checks"] if not check["passed"]] == [
        "pump-probe"
    ]
    assert ended.code == 1 and cli("info", "out/scan", "--json").json["trains"] == 32


def test_the_demo_with_geometry(cli, monkeypatch):
    if not story.has_geometry():
        pytest.skip("the geometry extra is not installed")
    monkeypatch.setattr(story, "SIZE", story.Size(4, (512, 128), 10, 2, 6))
    found = cli("demo", "--json").json
    assert found["passed"] and len(found["checks"]) == 6 and found["notes"] == []
