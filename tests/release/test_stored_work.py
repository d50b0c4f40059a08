"""What the releases stored opens as it is. inputs.py tells how kept work is told from new work."""

import functools
import importlib.metadata
import json
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from release import commands, cpu, jobs, later_jobs, values

import trainmap as tm
from trainmap import kernels

pytestmark = pytest.mark.filterwarnings("ignore:1 train was skipped")

FIRST, LAST = "5be12cd", "452db06"
JOBS = {FIRST: jobs.JOBS, LAST: jobs.JOBS | later_jobs.JOBS}
ANALYSES = ["find-hits", "integrate", "scan", "xpcs"]
ALL = list(JOBS[LAST])

# The releases gave wrong numbers for these, so their checkpoints and caches must not be used.
CORRECTED = {"every-reducer", "every-grouping", "scan", "scan-in-bins", "command-scan"}
CORRECTED |= {"per-pulse", "join-by-pulse", "photon-list", "xpcs", "xpcs-rings"}
# Their reducers took in the pixels that the files mask. A cache has the values as stored, and is
# right if it has the mask too.
CACHED_WITH_MASK = {"run-source", "agipd", "join", "outer-join", "pulses", "lit-pixels"}
CACHED_WITH_MASK |= {"chosen-modules"}
CORRECTED |= CACHED_WITH_MASK | {"run-folder", "run", "run-key", "pattern-by-pulse", "write-small"}
CORRECTED |= {"command-reduce", "command-reduce-join"}


def cases(names, releases=(FIRST, LAST), keep=lambda release, name: True):
    """Parameters for each of these jobs in each release that has it."""
    known = [(release, name) for release in releases for name in names if name in JOBS[release]]
    return pytest.mark.parametrize(("release", "name"), [pair for pair in known if keep(*pair)])


def is_right(release, name):
    return name not in CORRECTED


def is_cached(release, name):
    return JOBS[release][name].cached and (is_right(release, name) or name in CACHED_WITH_MASK)


both = pytest.mark.parametrize("release", [FIRST, LAST])


@functools.cache
def facts_of(samples):
    return json.loads((samples / "facts.json").read_text())


class Sample:
    """One job's stored work, and what the release made of it."""

    def __init__(self, name, samples, facts):
        self.job = JOBS[LAST].get(name)  # None for a command or a follower.
        self.is_of_the_first = not (samples / "follow-run").exists()
        self.folder = samples / name
        self.facts = facts["jobs"][name]
        self._written_with = facts

    def restore(self, kind, also_holds=()):
        """Put the stored work into the current folder, if its fingerprint can hold here."""
        python = self._written_with["python"]
        if self.facts["bytecode"] and list(sys.version_info[:2]) != python:
            pytest.skip("its fingerprint holds bytecode of Python {}.{}".format(*python))
        for library in [*self.facts["libraries"], *also_holds]:
            version = self._written_with["libraries"][library]
            if importlib.metadata.version(library) != version:
                pytest.skip(f"its fingerprint holds the version of {library}, {version}")
        if self.folder.name in ("azimuthal", "integrate", "command-azimuthal"):
            cpu.skip_with_avx512()
        shutil.copytree(self.folder / kind, ".", dirs_exist_ok=True)

    def check(self, result, kind, exact=True):
        found = values.of_result(result)
        if Path("out.h5").exists():
            found |= values.of_output("out.h5")
        expected = values.load(self.folder / f"{kind}.npz")
        assert values.differing(found, expected, exact) == []

    def resume(self, **options):
        self.restore("interrupted")
        result = self.job.run(checkpoint="job.ckpt", **options)
        self.check(result, "interrupted", exact=not self.job.uses_blas)
        # The release's report of three dark runs gave the part of the first run alone.
        runs = 3 if self.folder.name == "darks" and self.is_of_the_first else 1
        assert result.report.resumed == pytest.approx(self.facts["resumed"] / runs)
        assert set(jobs.NOTED) <= set(self.facts["noted"]["interrupted"])
        return result

    def replay(self, kind):
        self.restore(kind)
        result = jobs.collect(tm.trains(self.job.source().cache("cache"), mask_bits=0))
        self.check(result, kind, exact=kind == "whole")
        if self.folder.name == "masked-array":  # One train shows where its bad pixels go.
            jobs.NOTED[:] = [index for index in jobs.NOTED if index]
        assert set(jobs.NOTED) <= set(self.facts["noted"][kind])
        assert len(list(Path("cache").iterdir())) == 1, "a new cache was begun"


@pytest.fixture
def sample(name, samples, tmp_path, monkeypatch):
    facts = facts_of(samples)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inputs").symlink_to(samples / "inputs")
    # The digest of a plan of version 1 names NumPy's version, as part of each slot's type.
    # Libraries look at that version when they are imported, so they come first.
    for library in ("numba", "xarray", "extra_data", "matplotlib"):
        importlib.import_module(library)
    monkeypatch.setattr(np, "__version__", facts["libraries"]["numpy"])
    jobs.NOTED.clear()
    yield Sample(name, samples, facts)
    shutil.rmtree(tmp_path)  # Some checkpoints are large.


@cases(ALL, keep=is_right)
def test_an_interrupted_checkpoint_resumes_with_its_work_kept(sample):
    sample.resume()


@cases(["users-reducers", "owned-by-group", "write-parts", "chain"])
def test_a_checkpoint_resumes_on_several_workers(sample):
    sample.resume(backend="processes", workers=2)


class Stop(Exception):
    pass


@cases(["hdf5", "owned-by-region", "cell-by-cell", "write-parts"])
def test_a_resumed_checkpoint_survives_a_second_interruption(sample):
    def stop(done, total):
        if done >= 0.7 * total:
            raise Stop

    sample.restore("interrupted")
    with pytest.raises(Stop):
        sample.job.run(checkpoint="job.ckpt", checkpoint_every=0, progress=stop)
    result = sample.job.run(checkpoint="job.ckpt")
    sample.check(result, "interrupted")
    assert result.report.resumed > sample.facts["resumed"]


@cases([*jobs.REDUCERS, *jobs.WRITES, "darks", "find-hits", "scan"], keep=is_right)
def test_a_finished_checkpoint_gives_its_result_again(sample):
    sample.restore("finished")
    result = sample.job.run(checkpoint="job.ckpt")
    sample.check(result, "finished", exact=not sample.job.uses_blas)
    assert result.report.resumed == 1


@both
@pytest.mark.parametrize("name", sorted(commands.COMMANDS.keys() - CORRECTED))
def test_a_command_finds_its_finished_checkpoint(sample, name):
    sample.restore("finished")
    sample.check(commands.run(name), "finished")


@cases(sorted(CORRECTED))
def test_a_checkpoint_of_wrong_numbers_is_refused(sample):
    sample.restore("interrupted")
    with pytest.raises(tm.CheckpointError, match="another job"):
        sample.job.run(checkpoint="job.ckpt")


@cases(["per-pulse", "join-by-pulse", "photon-list", "run-key"])
def test_a_cache_of_wrong_numbers_is_not_replayed(sample):
    sample.restore("whole")
    jobs.collect(sample.job.source().cache("cache"))
    assert len(list(Path("cache").iterdir())) == 2


@cases(["hdf5"])
def test_a_checkpoint_is_still_refused_for_another_job(sample):
    sample.restore("interrupted")
    with pytest.raises(tm.CheckpointError, match="seed changed"):
        sample.job.run(checkpoint="job.ckpt", seed=1)
    with pytest.raises(tm.CheckpointError, match="another job"):
        jobs.collect(jobs.stored("counts"), checkpoint="job.ckpt")


@cases(ALL, keep=is_cached)
def test_a_whole_cache_replays_without_running_its_steps(sample):
    sample.replay("whole")
    assert jobs.NOTED == []


@cases(["agipd", "apply", "filter", "correct", "outer-join", "places"], keep=is_cached)
def test_a_half_filled_cache_is_completed(sample):
    sample.replay("half")


@cases(ALL, keep=lambda release, name: JOBS[release][name].cached)
def test_a_cache_opens_without_its_source(sample, release, name):
    if release == FIRST and name in ("run", "outer-join"):
        # It stored no block for trains that lack the reduced field. Only the source has the rest.
        with pytest.raises(tm.DataError, match="lacks 2 of 8 trains. Complete it with a pass"):
            tm.chunks(sample.folder / "whole" / "cache")
        return
    cache = tm.chunks(sample.folder / "whole" / "cache")
    sample.check(jobs.collect(tm.trains(cache, mask_bits=0)), "whole")


@pytest.mark.parametrize("release", [LAST])
@pytest.mark.parametrize("name", ["follow-run"])
def test_a_follower_of_wrong_numbers_is_refused(sample, name, quick_followers):
    sample.restore("interrupted", also_holds=["extra_data"])
    with pytest.raises(tm.CheckpointError, match="bad pixels"):
        later_jobs.follow(name, True, checkpoint="job.ckpt")


@pytest.mark.parametrize("release", [LAST])
@pytest.mark.parametrize("name", ["follow-files"])
def test_a_follower_goes_on_with_its_work_kept(sample, name, quick_followers):
    sample.restore("interrupted")
    with pytest.raises(tm.CheckpointError, match="seed changed"):
        later_jobs.follow(name, True, checkpoint="job.ckpt", seed=1)
    for _ in range(2):  # The second time, from a checkpoint in today's format.
        sample.check(later_jobs.follow(name, True, checkpoint="job.ckpt"), "interrupted", False)


@cases(["correct", "users-step", "photons", "roi", "apply"])
def test_a_checkpoint_is_refused_after_a_change_to_a_step(sample, name):
    changed = {
        "correct": lambda: jobs.raw().apply_frames(kernels.Correct(jobs.constants(), stage=0)),
        "users-step": lambda: jobs.labelled().apply_frames(jobs.Subtract(jobs.numbers(4) + 1)),
        "photons": lambda: jobs.stored().apply_frames(kernels.Photons(0.5, mask=1 - np.eye(4))),
        "roi": lambda: jobs.stored().roi(np.s_[0:2]).roi(np.s_[:, [0, 3]]),
        "apply": lambda: jobs.stored().apply(jobs.above(1.6)),
    }
    sample.restore("interrupted")
    with pytest.raises(tm.CheckpointError, match="another job"):
        jobs.collect(changed[name](), checkpoint="job.ckpt")


@cases([*jobs.REDUCERS, *jobs.WRITES, *jobs.KERNELS], [LAST], is_right)
def test_a_fresh_run_agrees_with_the_release(sample):
    sample.check(sample.job.run(), "fresh", exact=False)


@pytest.fixture
def another_release(monkeypatch):
    """Replace the release number in every module that has it, those imported later included."""

    def replace(old, new):
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "trainmap":
                holders = [k for k, v in vars(module).items() if type(v) is str and v == old]
                vars(module).update(dict.fromkeys(holders, new))

    number = tm.__version__
    replace(number, "99.0.0")
    yield "99.0.0"
    replace("99.0.0", number)


@cases(["where", "write-where", "apply", "correct"])
def test_a_checkpoint_resumes_under_another_release_number(sample, another_release):
    for dataset in sample.resume().values():
        assert json.loads(dataset.attrs["versions"])["trainmap"] == another_release


@cases(["agipd", "apply", "correct"], keep=is_cached)
def test_a_cache_replays_under_another_release_number(sample, another_release):
    sample.replay("whole")


@cases([*jobs.REDUCERS, "agipd", "table", "azimuthal", "darks", *ANALYSES])
def test_a_saved_result_loads(sample):
    result = tm.load(sample.folder / "finished" / "result.h5")
    sample.check(result, "finished")
    assert result.report.backend == "serial" and result.report.shares > 1


@cases(["every-reducer"])
def test_a_saved_result_combines_with_a_new_one(sample):
    old, new = tm.load(sample.folder / "finished" / "result.h5"), sample.job.run()
    names = [name for name in old if name not in ("median", "quantile")]
    parts = [tm.Result({name: each[name] for name in names}, each.report) for each in (old, new)]
    total = tm.combine(parts)
    np.testing.assert_allclose(total["sum"]["sum"], old["sum"]["sum"] + new["sum"]["sum"])
    np.testing.assert_allclose(total["mean"]["mean"], total["sum"]["sum"] / total["sum"]["count"])
    np.testing.assert_array_equal(total["min"]["min"], old["min"]["min"])
    assert total["rows"].sizes["trainId"] == 2 * old["rows"].sizes["trainId"]


@cases(ANALYSES, [LAST])
def test_the_saved_result_of_an_analysis_combines(sample):
    old = tm.load(sample.folder / "finished" / "result.h5")
    together = tm.combine([old, old])
    assert together.keys() == old.keys()
    assert together.report.processed == 2 * old.report.processed


@cases(jobs.WRITES)
def test_an_output_opens_as_a_source(sample):
    source = tm.hdf5(sample.folder / "finished" / "out.h5")
    expected = values.load(sample.folder / "finished.npz")
    for field in {"data", "image", "i0", "cellId"} & {n.removeprefix("output: ") for n in expected}:
        rows = tm.reduce({"rows": tm.Collect(field)}, source, backend="serial")["rows"]
        np.testing.assert_array_equal(rows["value"], expected[f"output: {field}"])
        np.testing.assert_array_equal(rows["trainId"], expected["output: trainId"])


@cases(["write-parts"])
def test_the_parts_of_a_replaced_output_stay_for_its_copies(sample):
    sample.restore("finished")
    old_parts = list(Path("out.h5.parts").rglob("*.h5"))
    tm.reduce({"out": tm.Write("out.h5", overwrite=True)}, np.arange(3), backend="serial")
    assert old_parts and all(part.exists() for part in old_parts)


@both
def test_constants_load(samples):
    path = samples / "inputs" / "constants.h5"
    constants = kernels.Constants.load(path)
    with h5py.File(path) as file:
        for name in ("offset", "noise", "gain", "mask", "thresholds"):
            stored = file["constants"][name][:]
            np.testing.assert_array_equal(np.ravel(getattr(constants, name)), stored.ravel())
    assert constants.offset.shape == (3, 4, 2, 4, 4)
    assert (list(constants.cells), list(constants.modules)) == ([0, 1, 2, 3], [0, 1])
    assert constants.layout.gain == "plane" and constants.units == "photons"


@both
def test_chunks_open_and_take_further_records(samples, tmp_path):
    folder = shutil.copytree(samples / "inputs" / "chunks", tmp_path / "chunks")
    with tm.ChunkWriter(folder) as writer:
        writer.append({"image": jobs.numbers(2, 3) + 8, "step": 8, "note": "x" * 8})
    records = [data for _, _, data in tm.chunks(folder)]
    assert sorted(record["step"] for record in records) == list(range(9))
    for record in records:
        np.testing.assert_array_equal(record["image"], jobs.numbers(2, 3) + record["step"])
        assert record["note"] == "x" * record["step"]
