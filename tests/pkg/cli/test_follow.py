"""Each command with --follow ends with what it gives on the finished run."""

import signal
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from arriving import Arriving
from command_line import PROGRAM, cli  # noqa: F401
from leaks import plain_install

import trainmap as tm

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("quick_followers")

COMMANDS = {
    "reduce": ["--sum", "--by", "cellId"],
    "hits": ["--window", "8"],
    "azimuthal": ["--geometry", "flat.poni", "--npt", "3", "--modules", "0"],
    "scan": [],
}
PONI = """poni_version: 2
Detector: Detector
Detector_config: {"pixel1": 1e-4, "pixel2": 1e-4, "max_shape": [4, 2]}
Distance: 0.1
Poni1: 0
Poni2: 0
Wavelength: 1e-10
"""


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_goes_on_from_its_checkpoint_to_the_whole_result(cli, tmp_path, command):
    if command == "azimuthal":
        pytest.importorskip("pyFAI")
        Path("flat.poni").write_text(PONI)
    run = Arriving(tmp_path, trains=32, trains_per_file=8, moving=True)
    words = [command, "live", *COMMANDS[command], "--backend", "serial"]
    following = [*words, "--follow", "--idle", "0", "--checkpoint", "job", "-o", "live.h5"]
    run.bring("S00000", "AGIPD00-S00001", "AGIPD01-S00001")
    assert "16 trains done" in cli(*following).err
    run.bring("")
    cli(*following)
    cli(*words, "-o", "whole.h5")
    followed, whole = tm.load("live.h5"), tm.load("whole.h5")
    assert (list(followed), followed.report.resumed) == (list(whole), 0.5)
    for name in whole:
        xarray.testing.assert_allclose(followed[name], whole[name])


def test_outputs_are_replaced_as_data_arrives_and_stay_after_an_interrupt(tmp_path):
    run = Arriving(tmp_path)
    words = ["hits", "live", "--follow", "--plot", "--window", "8", "--backend", "serial"]
    output, plot = tmp_path / "hits-live.h5", tmp_path / "hits-live.png"
    with subprocess.Popen(
        [*PROGRAM, *words],
        cwd=tmp_path,
        env=plain_install(),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # It may be ignored here.
    ) as process:
        try:
            versions = []
            for parts, trains in [("S00000", 4), ("", 16)]:
                run.bring(parts)
                assert any(line.startswith(f"{trains} trains done") for line in process.stderr)
                assert tm.load(output)["hits"].sizes["trainId"] == 2 * trains
                versions.append(plot.read_bytes())
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        finally:
            process.kill()
    assert versions[0] != versions[1] == plot.read_bytes()


@pytest.mark.parametrize("picture", ["sum.png", "sum.pdf", "sum.svg"])
def test_a_follower_that_resumes_replaces_its_own_files_and_no_others(cli, picture):
    with h5py.File("data (0).h5", "w") as file:
        file["x"] = np.ones((4, 3))
    job = ["reduce", "data*.h5", "--dataset", "x", "--backend", "serial"]
    follow = ["--follow", "--idle", "0", "--checkpoint", "job"]
    others = ["other.h5", f"other{Path(picture).suffix}"]
    cli(*job, "--max", *follow, "-o", others[0], "--plot", others[1])
    Path("job").unlink()
    before = [Path(name).read_bytes() for name in others]
    cli(*job, "--sum", *follow, "-o", "sum.h5", "--plot", picture)
    cli(*job, "--sum", *follow, "-o", "sum.h5", "--plot", picture, "--every", 0)
    for flag, name in zip(("-o", "--plot"), others, strict=True):
        cli(*job, "--sum", *follow, flag, name, ok=False).refused(1, name, "--force")
    assert [Path(name).read_bytes() for name in others] == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["r", "--median", "--follow"], "Use --mean or --histogram"),
        (["r", "--write", "w.h5", "--follow"], "--write does not go with --follow"),
        (["r", "q", "--sum", "--follow"], "one folder"),
        (["r", "--sum", "--idle", "5"], "--idle goes with --follow"),
    ],
)
def test_what_cannot_follow_is_refused_at_once(cli, words, message):
    cli("reduce", *words, ok=False).refused(2, message)
