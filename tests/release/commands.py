"""Command lines whose finished checkpoints are in the samples. As in jobs.py, never change one."""

import importlib.metadata

import trainmap as tm

SCRIPT = """\
import trainmap as tm


def kernel(index, train_id, data):
    return tm.Rows(data * 2)


reducers = {"sum": tm.Sum()}
"""

PONI = """\
poni_version: 2
Detector: Detector
Detector_config: {"pixel1": 0.001, "pixel2": 0.001, "max_shape": [4, 4]}
Distance: 1
Poni1: 0
Poni2: 0
Rot1: 0
Rot2: 0
Rot3: 0
Wavelength: 1e-10
"""

_INPUTS = "/proc/self/cwd/inputs"
_PLAIN = f"{_INPUTS}/plain.h5 --dataset frames --rows-per-train 4"

COMMANDS = {
    "command-reduce": f"reduce {_INPUTS}/corrected --mean --median --by cellId --roi 0:2",
    "command-reduce-join": f"reduce {_INPUTS}/corrected --join delay=MOTOR/DELAY --sum "
    "--by-steps delay --pulses 0:9 --trains 1:",
    "command-dark": f"dark {_INPUTS}/dark0 --medium {_INPUTS}/dark1 --low {_INPUTS}/dark2",
    "command-hits": f"hits {_INPUTS}/raw --constants {_INPUTS}/constants.h5 --window 8",
    "command-azimuthal": f"azimuthal {_PLAIN} --geometry {_INPUTS}/detector.poni --npt 3",
    "command-scan": f"scan {_INPUTS}/corrected",
    "command-run": f"run {_INPUTS}/script.py {_PLAIN}",
}
_OPTIONS = "--backend serial --checkpoint job.ckpt --checkpoint-every 0 -o result.h5 --force"


def run(name):
    """Run a command in the current folder, and give the result that it saved."""
    [program] = importlib.metadata.entry_points(group="console_scripts", name="trainmap")
    assert program.load()(f"{COMMANDS[name]} {_OPTIONS}".split()) == 0
    return tm.load("result.h5")
