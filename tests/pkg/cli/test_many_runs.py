"""Commands on several runs at once, joins by ID, and hits that leave as a CXI file."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from command_line import cli  # noqa: F401

import trainmap as tm

# ruff: noqa: F811

SERIAL = ["--backend", "serial"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs with the very same train IDs, which nothing may mix up."""
    folder = tmp_path_factory.mktemp("runs")
    options = {"modules": [0, 3], "module_shape": (16, 8), "trains": 16, "rate": 0.1}
    return [tm.testing.write_run(folder / f"r00{n}", run=n, **options) for n in (42, 43)]


def folders(runs):
    return [run.folder for run in runs]


def test_reduce_takes_several_runs_and_tells_them_apart(cli, runs):
    words = ["--join", "delay=DELAY", "--sum", "--trains", "0:4", *SERIAL]
    cli("reduce", *folders(runs), *words, "--by", "run", "-o", "both.h5")
    both = tm.load("both.h5")["sum"]
    for run, number in zip(runs, (42, 43), strict=True):
        cli("reduce", run.folder, *words, "-o", f"{number}.h5")
        xarray.testing.assert_allclose(
            both.sel(run=number, drop=True), tm.load(f"{number}.h5")["sum"]
        )
    assert both["count"].max() == 16


def test_runs_that_do_not_go_together_are_refused(cli, runs):
    first, second = folders(runs)
    count = ["--count", *SERIAL]
    cli("reduce", first, f"{first}/", *count, ok=False).refused(2, "twice")
    cli("reduce", first, next(second.iterdir()), *count, ok=False).refused(2, "with files")
    cli("reduce", first, second, "--train-ids", "7", *count, ok=False).refused(2, "runs")
    cli("scan", first, second, "--aux", first, ok=False).refused(2, "an --aux for each")
    cli("dark", first, second, ok=False).refused(2, "--medium")


def test_an_error_names_its_run(cli, runs):
    shutil.copytree(runs[1].folder, "r0757", ignore=shutil.ignore_patterns("*DA01*"))
    cli("scan", runs[0].folder, "r0757", ok=False).refused(1, "no XGM", "r0757")
    words = ["--sum", "--join", "delay=DELAY"]
    cli("reduce", runs[0].folder, "r0757", *words, ok=False).refused(2, "no source", "r0757")


@pytest.mark.parametrize("command", ["hits", "scan", "scan --pattern none --per-pixel"])
def test_an_analysis_of_several_runs_equals_their_results_combined(cli, command):
    small = {"modules": [0, 3], "module_shape": (16, 8), "trains": 16, "rate": 0.1}
    runs = [tm.testing.write_run(f"r00{n}", run=n, first_train=100 * n, **small) for n in (42, 43)]
    name, *words = command.split()
    cli(name, *folders(runs), *words, *SERIAL, "--plot")
    assert os.path.exists(f"{name}-r0042-r0043.png")
    for run in runs:
        cli(name, run.folder, *words, *SERIAL)
    combined = tm.combine(tm.load(f"{name}-r00{number}.h5") for number in (42, 43))
    for key, whole in tm.load(f"{name}-r0042-r0043.h5").items():
        found, whole = (
            x.drop_vars(["run", "delay"], errors="ignore") for x in (combined[key], whole)
        )
        xarray.testing.assert_allclose(found, whole, rtol=1e-5, atol=1e-7)


def test_a_script_sees_each_run_as_it_would_alone(cli, runs):
    Path("own.py").write_text(
        "import trainmap as tm\n"
        "kernel = lambda index, train_id, data: {'frames': len(data)}\n"
        "reducers = {'n': tm.Sum('frames', by='run')}\n"
    )
    cli("run", "own.py", *folders(runs), "-o", "n.h5", *SERIAL)
    assert tm.load("n.h5")["n"]["sum"].to_series().to_dict() == {42: 64, 43: 64}


def test_hits_leave_as_whole_frames_with_an_event_list(cli, runs):
    words = ["--cxi", "hits.cxi", "--event-list", "hits.lst", "--roi", "1:", "-o", "hits.h5"]
    cli("hits", *folders(runs), *words, *SERIAL)
    planted = np.concatenate([run.hits.ravel() for run in runs])
    np.testing.assert_array_equal(tm.load("hits.h5")["hits"]["hit"], planted)
    photons = np.concatenate([run.photons(train) for run in runs for train in run.train_ids])
    with h5py.File("hits.cxi") as file:
        data, mask = (file[f"entry_1/data_1/{name}"][:] for name in ("data", "mask"))
    assert data.shape == (planted.sum(), 16, 16, 8) and np.isnan(data[:, 1]).all()
    good = mask[:, [0, 3]] == 0
    np.testing.assert_allclose(data[:, [0, 3]][good], photons[planted][good], atol=0.7, rtol=0.05)
    assert good.mean() > 0.9
    lines = Path("hits.lst").read_text().splitlines()
    assert lines == [f"hits.cxi //{frame}" for frame in range(planted.sum())]

    cli("reduce", runs[1].folder, "--only-hits", "hits.h5", "--count", "-o", "n.h5", *SERIAL)
    assert tm.load("n.h5")["count"]["count"].max() == runs[1].hits.sum() != runs[0].hits.sum()
    later = ["--only-hits", "hits.h5", "--frames", "1:", "--count", "-o", "later.h5", *SERIAL]
    cli("reduce", runs[1].folder, *later)
    assert tm.load("later.h5")["count"]["count"].max() == runs[1].hits[:, 1:].sum()
    cli("hits", runs[0].folder, "--event-list", "other.lst", ok=False).refused(2, "--cxi")


def test_patterns_follow_the_pulse_ids_where_frames_are_lost(cli):
    truth = tm.testing.write_run("run", module_shape=(4, 4), trains=16, rate=1, vetoes=0.4)
    pumped, ids = (truth.kept & truth.pumped).sum(), ["--pulse-ids", "0:16:4", *SERIAL]
    cli("reduce", "run", "--count", "--by-pattern", "on,off", "-o", "n.h5", *ids)
    assert tm.load("n.h5")["count"]["count"].sel(pattern="on").max() == pumped
    for words in (ids, SERIAL):
        cli("scan", "run", "-o", "scan.h5", "--force", *words)
        assert tm.load("scan.h5")["scan"]["on_count"].sum() == pumped


def test_a_joined_dataset_goes_by_its_own_train_ids(cli):
    with h5py.File("flash.h5", "w") as file:
        file["gmd/index"], file["gmd/value"] = [11, 12, 13, 14], np.ones((4, 3))
        file["motor/index"], file["motor/value"] = [12, 14, 16, 18], [1.2, 1.4, 1.6, 1.8]
        file["gmd/energy"] = [1.1, 1.2, 1.3, 1.4]
    main = ["reduce", "flash.h5", "--dataset", "gmd/value", "--id-dataset", "gmd/index", *SERIAL]
    for joined, trains in (("motor/value", [12, 14]), ("gmd/energy", [11, 12, 13, 14])):
        cli(*main, "--join", f"x={joined}", "--field", "x", "--collect", "-o", "x.h5", "--force")
        found = tm.load("x.h5")["collect"]["value"].to_series().to_dict()
        assert found == {train: train / 10 for train in trains}


@pytest.mark.parametrize(("values", "ids"), [("data", "pulse_id"), ("value", "index")])
def test_a_dataset_in_another_file_is_joined_by_its_own_ids(cli, values, ids):
    with h5py.File("frames.h5", "w") as file:
        file[f"det/{values}"], file[f"det/{ids}"] = np.ones((3, 2)), [10, 11, 13]
    with h5py.File("slow.h5", "w") as file:
        file[f"i0/{values}"], file[f"i0/{ids}"] = [1.0, 1.2, 1.3], [10, 12, 13]
        file["bare/x"] = [1.0, 2.0, 3.0]
    words = ["reduce", "frames.h5", "--aux", "slow.h5", "--dataset", f"det/{values}", *SERIAL]
    words += ["--id-dataset", f"det/{ids}", "--field", "x", "--collect"]
    cli(*words, "--join", f"x=i0/{values}", "-o", "x.h5")
    assert tm.load("x.h5")["collect"]["value"].to_series().to_dict() == {10: 1.0, 13: 1.3}
    cli(*words, "--join", "x=bare/x", ok=False).refused(2, "cannot be joined by ID")


@pytest.mark.parametrize(
    "words",
    [
        "reduce PIPE --sum",
        "reduce RUN --sum --mask PIPE",
        "reduce RUN --sum --constants PIPE",
        "reduce RUN --sum --only-hits PIPE",
        "reduce RUN --sum --scheduler PIPE",
        "reduce RUN --sum --checkpoint PIPE",
        "reduce RUN --sum --log-file PIPE",
        "reduce RUN --write PIPE",
        "scan RUN --aux PIPE",
        "hits RUN --cxi PIPE",
        "run PIPE RUN",
    ],
)
def test_a_pipe_is_refused_at_once(cli, runs, words):
    os.mkfifo("PIPE")
    words = [runs[0].folder if word == "RUN" else word for word in words.split()]
    cli(*words, ok=False).refused(1, "PIPE", "pipe")


@pytest.mark.parametrize("hits", [[], [3, 17]])
def test_hits_of_plain_images_leave_too_and_resume(cli, hits):
    images = np.zeros((40, 4, 4), np.uint16)
    images[hits] = 9
    with h5py.File("images.h5", "w") as file:
        file["images"] = images
    words = ["hits", "images.h5", "--cxi", "a.cxi", "--event-list", "a.lst", "--checkpoint", "ckpt"]
    for again in ([], ["--force"]):
        cli(*words, *again, *SERIAL)
        with h5py.File("a.cxi") as file:
            np.testing.assert_array_equal(file["entry_1/data_1/data"], images[hits], strict=True)
            assert file["entry_1/trainId"][:].tolist() == hits
        assert len(Path("a.lst").read_text().splitlines()) == len(hits)
