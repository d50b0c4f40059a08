"""What all commands promise: safe outputs, one-line errors, whole logs, and clusters."""

import json
import logging
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import clusters
import h5py
import numpy as np
import pytest
from command_line import PROGRAM, cli, corrected  # noqa: F401

import trainmap as tm
from trainmap.cli import parser

# ruff: noqa: F811


@pytest.fixture
def data(cli):
    with h5py.File("a.h5", "w") as file:
        file["frames"] = np.arange(12).reshape(6, 2)
    return "a.h5"


def script(code):
    Path("a.py").write_text(textwrap.dedent(code).lstrip())
    return "a.py"


def test_help_imports_nothing_heavy():
    code = "import sys; from trainmap.cli.main import main; main(['hits', '--help']); "
    code += "assert not {'numpy', 'h5py', 'matplotlib', 'numba'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "examples:\n  trainmap hits" in done.stdout


def test_the_examples_in_the_help_and_the_manual_parse(cli):
    texts = [cli(name, "--help").out for name in parser.COMMANDS]
    assert all("examples:" in text for text in texts)
    manual = (Path(__file__).parents[3] / "docs" / "command-line.md").read_text()
    for block in [*(text.partition("examples:")[2] for text in texts), manual]:
        for line in re.findall(r"^ *(?:srun )?trainmap (.+)$", block, re.M):
            assert parser.parse(shlex.split(line, comments=True)).name
    flags = set(
        re.findall(r"--[a-z0-9-]+[a-z0-9]", " ".join(t.partition("\n\n")[2] for t in texts))
    )
    assert {flag for flag in flags - {"--help"} if flag not in manual} == set()


@pytest.mark.parametrize(
    ("words", "code", "part"),
    [
        ("reduce a.h5", 2, "Choose a reducer"),
        ("reduce a.h5 --maen", 2, "no option --maen. Did you mean --mean"),
        ("reduec a.h5", 2, "no command 'reduec'. Did you mean 'reduce'"),
        ("reduce a.h5 --hist=0:1:2", 2, "Did you mean --histogram?"),
        ("hits a.h5 -plot", 2, "Did you mean --plot?"),
        ("hits a.h5 --xyz", 2, "--xyz. See 'trainmap hits --help'"),
        ("reduce a.h5 --sum -j 0", 2, "whole number"),
        ("reduce a.h5 --sum --trains 1:2:0", 2, "not a range"),
        ("reduce a.h5 --sum --trains 10000:10010", 2, "--train-ids"),
        ("reduce a.h5 --sum --trains 7", 2, "positions"),
        ("reduce a.h5 --sum --memory lots", 2, "such as 8GB"),
        ("reduce a.h5 --sum --memory 10", 1, "memory"),
        ("reduce a.h5 --sum --backend dask", 2, "--scheduler"),
        ("reduce a.h5 --sum --plot a.txt", 2, ".png"),
        ("reduce a.h5 --sum -o a.xlsx", 2, ".csv"),
        ("dark a.h5 -o a.csv", 2, "no table"),
        ("reduce a.h5 --sum --source x", 2, "--source"),
        ("reduce a.h5 --sum --gain 3", 2, "--constants"),
        ("reduce a.h5 --max --weights data", 2, "--max"),
        ("reduce a.h5 --histogram 0:1:99999999999", 2, "LOW:HIGH:N"),
        ("reduce a.h5 --sum --dataset frame", 1, "'/frames'"),
        ("reduce a.h5 --sum --by cell", 1, "no field 'cell'"),
        ("reduce a.h5 --sum --mask a.h5::/mask", 1, "no dataset /mask"),
        ("reduce b.h5 --sum", 1, "b.h5 does not exist"),
        ("reduce . --sum", 2, "pattern"),
        ("reduce a.h5 --sum --scheduler a.h5", 1, "Dask|scheduler file"),
        ("hits a.h5 --constants b.h5", 1, "b.h5"),
        ("scan a.h5", 2, "--i0"),
        ("run a.h5 a.h5", 1, "no Python file"),
    ],
)
def test_mistakes_get_one_line(cli, data, words, code, part):
    ended = cli(*words.split(), "--json", ok=False)
    ended.refused(code)
    assert any(each in ended.err for each in part.split("|")), ended.err
    assert ended.json["exit_code"] == code and ended.json["error"] in ended.err
    assert os.listdir() == ["a.h5"]


def test_outputs_are_checked_before_any_work(cli, data, corrected):
    words = ["run", script("open('ran', 'w').close()\nkernel = lambda *train: 1"), data]
    Path("old.h5").write_text("old")
    Path("old.png").write_text("old")
    os.symlink(data, "link.h5")
    before = Path(data).read_bytes()
    for more, code, part in [
        ("-o old.h5", 1, "--force"),
        ("--plot old.png", 1, "--force"),
        ("-o link.h5 --force", 1, "is an input"),
        ("-o a.py --force", 1, "is an input"),
        ("--log-file a.h5", 1, "is an input"),
        ("--checkpoint a.h5", 1, "is an input"),
        ("-o new.h5 --checkpoint ./new.h5", 2, "both"),
        ("-o old.h5/new.h5", 1, "Cannot write"),
        ("-o .", 1, "a folder"),
    ]:
        cli(*words, *more.split(), ok=False).refused(code, part)
    inside = corrected.folder / "sum.h5"
    cli("reduce", corrected.folder, "--sum", "-o", inside, ok=False).refused(1, "part of")
    cli("reduce", "a*.h5", "--sum", "-o", "a2.h5", ok=False).refused(1, "part of")
    assert not os.path.exists("ran") and Path("old.h5").read_text() == "old"
    assert Path(data).read_bytes() == before
    cli(*words, "-o", "old.h5", "--force")
    assert tm.load("old.h5")["data"]["value"].size == 6
    cli(*words, "--log-file", "old.h5", ok=False).refused(1, "not a log")


@pytest.mark.parametrize(("flag", "name"), [("-o", "r.h5"), ("--plot", "r.png")])
def test_a_file_that_appears_during_the_work_stays(cli, data, flag, name):
    script(f"kernel = lambda *train: open({name!r}, 'w').write('mine')")
    cli("run", "a.py", data, flag, name, "--backend", "serial", ok=False).refused(1, "--force")
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize("words", ["reduce --write", "hits --cxi"])
def test_a_checkpoint_is_no_licence_to_replace_a_file(cli, words):
    with h5py.File("a.h5", "w") as file:
        file["frames"] = np.ones((6, 2, 2))
    Path("mine.h5").write_text("mine")
    command, flag = words.split()
    job = [command, "a.h5", "--checkpoint", "job", "--backend", "serial", flag]
    cli(*job, "mine.h5", ok=False).refused(1, "mine.h5")
    assert Path("mine.h5").read_text() == "mine"


def test_a_linked_file_is_an_input_too(cli, data):
    with h5py.File("master.h5", "w") as file:
        file["frames"] = h5py.ExternalLink(data, "frames")
    cli("reduce", "master.h5", "--sum", "-o", data, "--force", ok=False).refused(1, "is an input")


def test_a_damaged_file_of_a_run_is_not_passed_over(cli, corrected):
    shutil.copytree(corrected.folder, "run")
    damaged = next(Path("run").glob("*AGIPD00-S00001.h5"))
    os.truncate(damaged, 2000)
    cli("reduce", "run", "--count", ok=False).refused(1, damaged.name, "--on-error skip")
    assert damaged.name in cli("reduce", "run", "--count", "--on-error", "skip").err
    assert list(cli("info", "run", "--json").json["damaged"]) == [str(damaged.absolute())]


def test_a_kernel_that_fails_or_hangs(cli, data):
    words = ["run", script("def kernel(index, train_id, data):\n  return 1 / (index - 4)"), data]
    ended = cli(*words, "--log-file", "log", ok=False)
    ended.refused(1, "a.py, line 2: ZeroDivisionError", "train 4")
    assert "Traceback" in Path("log").read_text()
    ended = cli(*words, "--on-error", "skip", "--json")
    assert list(ended.json["report"]["skipped"]) == ["4"] and "1 train was skipped" in ended.err
    script("import time\ndef kernel(index, train_id, data):\n  return time.sleep(index * 99) or 1")
    cli(*words, "--timeout", 0.3, "--trains", ":2", ok=False).refused(1, "train 1")
    script("def kernel(index, train_id, data):\n  pass")
    cli(*words, ok=False).refused(1, "computes nothing")
    script("def kernel(:")
    cli(*words, ok=False).refused(1, "a.py", "line 1", "SyntaxError")


def test_a_failed_plot_keeps_the_result(cli, data):
    script("kernel = lambda *train: 1\nplot = lambda result, figure: 1 / 0")
    cli("run", "a.py", data, "-o", "r.h5", "--plot", ok=False).refused(1, "r.h5 is saved")
    assert tm.load("r.h5").report.processed == 6 and not os.path.exists("r.png")


def test_a_checkpoint_resumes(cli, data):
    words = ["reduce", data, "--sum", "--checkpoint", "c", "--checkpoint-every", 0, "--json"]
    first, second = cli(*words).json, cli(*words).json
    assert (first["report"]["resumed"], second["report"]["resumed"]) == (0, 1)
    assert second["result"]["sum"]["sum"]["values"] == [30, 36]
    cli(*words, "--trains", "1:", ok=False).refused(1, "another job")


@pytest.mark.parametrize("more", [[], ["--follow", "--idle", "0"]])
def test_a_checkpoint_knows_the_version_of_its_job(cli, data, more, quick_followers):
    words = ["reduce", "a*.h5", "--sum", "--checkpoint", "c", "--backend", "serial", *more]
    cli(*words, "--job-version", "1")
    assert cli(*words, "--job-version", "1", "--json").json["report"]["resumed"] == 1
    cli(*words, "--job-version", "2", ok=False).refused(1, "another job")


@pytest.mark.parametrize("method", [None, "forkserver"])
def test_no_record_is_lost(cli, data, method):
    script("""
        import logging, os, signal
        import trainmap as tm

        reducers = {"total": tm.Sum()}

        def kernel(index, train_id, data):
            logging.info("own %d", index)
            if not (child := os.fork()):
                for number in range(300):
                    logging.info("forked %d %d", index, number)
                logging.info("%s", "€" * 100_000)
                os.kill(os.getpid(), signal.SIGKILL)
            os.waitpid(child, 0)
            return 1
    """)
    earlier = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    before = threading.active_count(), list(logging.root.handlers), logging.root.level
    try:
        assert cli("run", "a.py", data, "--log-file", "log", "-j", 2).err == ""
        assert multiprocessing.get_start_method(allow_none=True) == method
    finally:
        multiprocessing.set_start_method(earlier, force=True)
    assert (threading.active_count(), logging.root.handlers, logging.root.level) == before
    text = Path("log").read_text(encoding="utf-8")
    assert sorted(re.findall(r"train (\d)\): own \1", text)) == list("012345")
    assert len(set(re.findall(r"forked \d \d+", text))) == 6 * 300
    assert text.count("€") >= 6 * 100_000


def test_ctrl_c(data):
    script("""
        import time

        def kernel(index, train_id, data):
            print("started", flush=True)
            time.sleep(100)
    """)
    command = [*PROGRAM, "run", "a.py", data, "-o", "r.h5"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, start_new_session=True, **pipes, **restore) as process:
        assert process.stdout.readline() == "started\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[1] == "trainmap: interrupted\n"
    assert process.returncode == 130 and not os.path.exists("r.h5")


def test_a_closed_pipe(data):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*PROGRAM, "info", data], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_dask_by_address_and_by_file(cli, data):
    script("""
        import trainmap as tm

        @tm.jit
        def double(values):
            return 2 * values

        def kernel(index, train_id, data):
            return double(data)
    """)
    with clusters.dask_client(1) as client:
        Path("s.json").write_text(json.dumps({"address": client.scheduler.address}))
        for where in (client.scheduler.address, "s.json"):
            found = cli(
                "run", "a.py", data, "--backend", "dask", "--scheduler", where, "--json"
            ).json
            assert found["report"]["backend"] == "dask"
            assert found["result"]["data"]["value"]["values"][-1] == [20, 22]


def test_mpi_rank_0_alone_prints_and_writes(data, monkeypatch):
    monkeypatch.setattr(clusters, "RANKS", "-mtrainmap")
    words = ["run", script("kernel = lambda index, train_id, data: data.sum()"), data]
    words += ["--backend", "mpi"]
    code, output = clusters.mpiexec(2, *words, "-o", "r.h5", "--json")
    assert code == 0 and json.loads(output)["report"]["backend"] == "mpi"
    assert tm.load("r.h5")["data"]["value"].values.tolist() == [1, 5, 9, 13, 17, 21]
    code, output = clusters.mpiexec(2, *words, "-o", "r.h5")
    assert code == 1 and output.count("trainmap:") == 1 and "r.h5 exists" in output
    script("from mpi4py import MPI\n1 / (MPI.COMM_WORLD.rank - 1)\nkernel = lambda *train: 1")
    code, output = clusters.mpiexec(2, *words)
    assert code == 1 and "on rank 1: a.py, line 2: ZeroDivisionError" in output
