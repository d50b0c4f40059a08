"""Have a release write samples-COMMIT.tar.xz and surface-COMMIT.json.

Run it from the folder `tests`, with the Python of an environment that has that commit installed:

    /path/to/release/.venv/bin/python -m release.write_samples

The archive holds `inputs`, `facts.json`, and for each job:

    NAME/interrupted    a checkpoint of about half the work, with the parts of its output
    NAME/finished       its finished checkpoint, its output, and its saved result
    NAME/whole, half    a complete cache of its source, and one of the first half
    NAME/*.npz          what the release itself made of each, and of a fresh run

A command has only the finished checkpoint and its result, and a follower the interrupted one.
"""

import contextlib
import importlib.metadata
import json
import multiprocessing
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
from release import commands, inputs, jobs, later_jobs, surface, values

import trainmap as tm

RELEASES = ("5be12cd", "452db06")
DESCRIBE = ["git", "-C", Path(tm.__file__).parent, "describe", "--always", "--dirty", "--abbrev=7"]
COMMIT = subprocess.run(DESCRIBE, capture_output=True, text=True).stdout.strip()
JOBS = jobs.JOBS if COMMIT == "5be12cd" else jobs.JOBS | later_jobs.JOBS
FOLLOWERS = {} if COMMIT == "5be12cd" else later_jobs.FOLLOWERS
FOLDER = Path(__file__).resolve().parent
LIBRARIES = ("numpy", "pandas", "xarray", "h5py", "zarr", "pyFAI", "numba", "extra_data")


class Interrupted(Exception):
    pass


def stop_halfway(done, total):
    if done >= 0.4 * total and any(Path().glob("job.ckpt*")):
        raise Interrupted


@contextlib.contextmanager
def within(root, folder):
    """Work in a folder that has the inputs for a while."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "inputs").symlink_to(root / "inputs")
    jobs.NOTED.clear()
    with contextlib.chdir(folder):
        yield
    (folder / "inputs").unlink()


def write_inputs(root):
    (root / "inputs").mkdir()
    with contextlib.chdir(root):
        inputs.write(root / "inputs")


def store_work(root):
    for name, job in JOBS.items():
        print("storing", name, flush=True)
        with within(root, root / name / "interrupted"), contextlib.suppress(Interrupted):
            if job.planned and COMMIT == "5be12cd":
                plan = repr(tm.plan(job.reducers(), job.source()))
                assert job.planned in plan, plan
            job.run(checkpoint="job.ckpt", checkpoint_every=0, progress=stop_halfway)
        with within(root, root / name / "finished"):
            result = job.run(checkpoint="job.ckpt", checkpoint_every=0)
            result.save("result.h5")
            np.savez(root / name / "finished.npz", **outcome(result))
        if job.cached:
            with within(root, root / name / "whole"):
                jobs.collect(job.source().cache("cache"))
            with within(root, root / name / "half"):
                cached = job.source().cache("cache")
                jobs.collect(cached[: len(cached) // 2])


def store_commands(root):
    for name in commands.COMMANDS:
        with within(root, root / name / "finished"):
            np.savez(root / name / "finished.npz", **values.of_result(commands.run(name)))


def store_followers(root):
    for name in FOLLOWERS:
        with within(root, root / name / "interrupted"):
            later_jobs.follow(name, False, checkpoint="job.ckpt", checkpoint_every=0)
            shutil.rmtree("growing")


def alter_inputs(root):
    inputs.alter(root / "inputs")


def outcome(result):
    written = values.of_output("out.h5") if Path("out.h5").exists() else {}
    return values.of_result(result) | written


def record_outcomes(root):
    facts = {name: record(root, name, job) for name, job in JOBS.items()}
    for name in commands.COMMANDS:
        with tempfile.TemporaryDirectory() as folder, within(root, Path(folder)):
            fresh = values.of_result(commands.run(name))
        assert values.differing(fresh, values.load(root / name / "finished.npz")), name
        facts[name] = ties(root / name / "finished")
    for name in FOLLOWERS:
        facts[name] = record_follower(root, name)
    versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
    about = {"python": list(sys.version_info[:2]), "libraries": versions, "jobs": facts}
    (root / "facts.json").write_text(json.dumps(about, indent=1))


def record_follower(root, name):
    with tempfile.TemporaryDirectory() as copy, within(root, Path(copy)):
        fresh = values.of_result(later_jobs.follow(name, True))
        shutil.copy(root / name / "interrupted" / "job.ckpt", copy)
        resumed = values.of_result(later_jobs.follow(name, True, checkpoint="job.ckpt"))
    assert values.differing(resumed, fresh, exact=False), name
    np.savez(root / name / "interrupted.npz", **resumed)
    return ties(root / name / "interrupted")


def record(root, name, job):
    """Go on from copies of the stored work, and note what comes of it."""
    print("recording", name, flush=True)
    actions = {"fresh": job.run, "interrupted": lambda: job.run(checkpoint="job.ckpt")}
    if job.cached:
        actions["whole"] = actions["half"] = lambda: jobs.collect(job.source().cache("cache"))
    facts, found = {"noted": {}}, {}
    for kind, action in actions.items():
        with tempfile.TemporaryDirectory() as copy:
            if kind != "fresh":
                shutil.copytree(root / name / kind, copy, dirs_exist_ok=True)
            with within(root, Path(copy)):
                result = action()
                found[kind] = outcome(result)
        np.savez(root / name / f"{kind}.npz", **found[kind])
        facts["noted"][kind] = sorted(set(jobs.NOTED))
        if kind == "interrupted":
            facts["resumed"] = result.report.resumed
    found["finished"] = values.load(root / name / "finished.npz")
    check_that_kept_work_shows(name, found, facts["noted"])
    return facts | ties(root / name / "finished")


def check_that_kept_work_shows(name, found, noted):
    """A sample proves nothing if doing all its work again would look the same."""
    for kind in found.keys() - {"fresh", "finished"}:
        if noted["fresh"]:
            assert set(noted[kind]) < set(noted["fresh"]), (name, kind)
        else:
            assert values.differing(found[kind], found["fresh"], exact=False), (name, kind)
    if not noted["fresh"]:  # Nor if no work is left to do.
        assert values.differing(found["interrupted"], found["finished"], exact=False), name


def ties(folder):
    """What the job's fingerprint holds of its surroundings: bytecode, and libraries' versions."""
    entries = {}
    for path in filter(Path.is_file, folder.glob("job.ckpt*")):
        with np.load(path) as file:
            meta = json.loads(file["meta.json"])
            entries |= meta.get("header", meta)["identity"]
    text = " ".join(entries.values())
    return {
        "bytecode": any(label.lstrip("+").startswith("the code of") for label in entries),
        "libraries": [n for n in LIBRARIES if f"{n} {importlib.metadata.version(n)}" in text],
    }


def pack(root):
    def anonymous(member):
        owner = {"uid": 0, "gid": 0, "uname": "", "gname": ""}
        return member.replace(**owner, mtime=int(member.mtime), deep=False)

    with tarfile.open(FOLDER / f"samples-{COMMIT}.tar.xz", "w:xz", preset=7) as archive:
        for path in sorted(root.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def main():
    if COMMIT not in RELEASES:
        sys.exit(f"Only {RELEASES} may write samples, and this is {COMMIT or 'no commit'}.")
    surface.write(FOLDER / f"surface-{COMMIT}.json")
    warnings.filterwarnings("ignore", "1 train was skipped")
    with tempfile.TemporaryDirectory() as root:
        # A process for each stage, so that none remembers the files as they were before.
        for stage in (
            write_inputs,
            store_work,
            store_commands,
            store_followers,
            alter_inputs,
            record_outcomes,
            pack,
        ):
            process = multiprocessing.get_context("fork").Process(target=stage, args=[Path(root)])
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"{stage.__name__} failed.")


if __name__ == "__main__":
    main()
