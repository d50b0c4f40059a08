"""The commands and their arguments. It imports nothing heavy, so that ``--help`` is quick."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn

from .._version import VERSION
from . import values
from .errors import UsageError

Adder = Callable[..., Any]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        options |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See '{self.prog} --help'.")


def build() -> argparse.ArgumentParser:
    """The parser. Each command sets ``action``, the ``module:function`` that does its work."""
    parser = _Parser(
        prog="trainmap",
        description="Parallel map-reduce over X-ray detector data.",
        epilog=_examples(
            "demo",
            "info r0042",
            "reduce r0042 --mean --by cellId -o mean.h5 --plot",
            "hits r0042 --constants dark.h5 --plot",
            "hits --help",
        ),
    )
    parser.add_argument("--version", action="version", version=f"trainmap {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (action, summary, parts, examples) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            usage=f"trainmap {name}{_OPERANDS.get(name, ' PATH...')} [options]",
            prog=f"trainmap {name}",
            description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}.", 78),
            epilog=_examples(*(f"{name} {example}".strip() for example in examples)),
        )
        command.set_defaults(action=action)
        for part in parts:
            part(command.add_argument_group(_TITLES[part]).add_argument)
    return parser


def _examples(*lines: str) -> str:
    return "examples:\n" + "\n".join(f"  trainmap {line}" for line in lines)


def _option(add: Adder, flag: str, metavar: str, kind: Any, text: str, **more: Any) -> None:
    if "default" in more:
        text += " (default: %(default)s)"
    add(*flag.split(), metavar=metavar, type=kind, help=text, **more)


def _switch(add: Adder, flag: str, text: str) -> None:
    add(*flag.split(), action="store_true", help=text)


def _paths(add: Adder) -> None:
    text = "the folders of runs, HDF5 files or a quoted pattern, a Zarr store, or a chunk store"
    add("paths", metavar="PATH", nargs="+", help=text)
    _option(add, "--dataset", "NAME", str, "the dataset of plain HDF5 files, or a Zarr array")
    _option(add, "--id-dataset", "NAME", str, "the dataset with their train IDs")
    _option(add, "--rows-per-train", "N", values.rows, "their rows in a train, or auto")


def _selection(add: Adder) -> None:
    text = "a run's detector or SOURCE,KEY, or a unique part of it (default: the only detector)"
    _option(add, "--source", "NAME", str, text)
    _option(add, "--modules", "LIST", values.listed, "the detector's modules: 0,3 or 0:4")
    text = "for LPD: a train holds its frames in each of the three gain stages in turn"
    add("--parallel-gain", action="store_true", help=text)
    _option(add, "--trains", "RANGE", values.choice, "trains by position: 0:100, ::10 or 3,5")
    _option(add, "--train-ids", "RANGE", values.choice, "trains by ID")
    _option(add, "--frames", "RANGE", values.choice, "frames by their place in a train")
    _option(add, "--pulses", "RANGE", values.choice, "frames by pulse ID")
    _option(add, "--only-hits", "FILE", str, "the hits in a file from 'trainmap hits'")
    _option(add, "--skip-hits", "FILE", str, "the other frames in such a file")
    _option(add, "--roi", "INDEX", values.index, "part of each module or row: 0:32,10:20")


def _correction(add: Adder) -> None:
    _option(add, "--constants", "FILE", str, "correct raw frames with a file from 'trainmap dark'")
    _option(add, "--gain", "LIST", values.numbers, "ADU for each photon, in each gain stage")
    _option(add, "--stage", "N", int, "the gain stage that the detector was held in")
    _option(add, "--mask", "FILE", str, "a .npy array that is nonzero at bad pixels")
    _option(add, "--mask-bits", "BITS", values.bits, "the bits of the stored mask that count")


def _aux(add: Adder) -> None:
    text = "another run with the slow sources, such as the raw one; repeat it for each run"
    _option(add, "--aux", "RUN", str, text, action="append")


def _joins(add: Adder) -> None:
    text = "add a SOURCE,KEY or a dataset as the field NAME, by train ID; may be repeated"
    _option(add, "--join", "NAME=WHAT", values.named, text, action="append")
    _aux(add)


def _geometry(add: Adder) -> None:
    text = "a pyFAI .poni file, a CrystFEL .geom file, or 'example' for EXtra-geom's ideal layout"
    _option(add, "--geometry", "FILE", str, text)


def _execution(add: Adder) -> None:
    _option(add, "-j --workers", "N", values.count, "how many (default: the cores you may use)")
    backends = ("processes", "threads", "serial", "mpi", "dask")
    _option(add, "--backend", "NAME", str, f"{', '.join(backends)}", choices=backends)
    _option(add, "--scheduler", "WHERE", str, "the Dask scheduler's address or scheduler file")
    _option(add, "--memory", "SIZE", str, "the budget for results and buffers, such as 8GB")
    text = "raise, or skip a train that fails"
    _option(add, "--on-error", "WHAT", str, text, choices=("raise", "skip"), default="raise")
    _option(add, "--timeout", "SECONDS", values.positive, "the most that one train may take")
    _option(add, "--checkpoint", "FILE", str, "keep the work done, and go on from there")
    _option(add, "--checkpoint-every", "SECONDS", values.number, "the time between commits")


def _following(add: Adder) -> None:
    _switch(add, "--follow", "watch the folder, and replace the outputs as files arrive")
    text = "end after this long without news (default: go on until Ctrl-C)"
    _option(add, "--idle", "SECONDS", values.number, text)
    _option(add, "--every", "SECONDS", values.number, "the least time between results (default: 1)")


def _reporting(add: Adder) -> None:
    _switch(add, "--json", "print one JSON document instead of text")
    _option(add, "--log-file", "FILE", str, "append log records, warnings and tracebacks here")
    _switch(add, "-v --verbose", "show log records, and the traceback of an error")


def _outputs(add: Adder, what: str = "the HDF5 file for the result") -> None:
    _option(add, "-o --output", "FILE", str, what)
    text = "draw a .png, .pdf or .svg (default: the output's name with .png)"
    _option(add, "--plot", "FILE", str, text, nargs="?", const="")
    _switch(add, "--force", "replace files that exist")
    _reporting(add)


def _analysis_outputs(add: Adder) -> None:
    _outputs(add, "the HDF5 file for the result (default: COMMAND-RUN.h5)")


def _bench_outputs(add: Adder) -> None:
    _outputs(add, "a file for the JSON document")


def _info(add: Adder) -> None:
    _switch(add, "--all", "list every key of a run, not only the largest of each source")
    _reporting(add)


def _reducers(add: Adder) -> None:
    _switch(add, "--sum", "sum and count")
    _switch(add, "--mean", "mean, standard deviation and count")
    _switch(add, "--median", "the exact median")
    _switch(add, "--min", "the least value")
    _switch(add, "--max", "the greatest value")
    _switch(add, "--count", "the number of values")
    _switch(add, "--collect", "every row, with its train ID")
    _option(add, "--quantile", "LIST", values.numbers, "exact quantiles: 0.05,0.95")
    _option(add, "--histogram", "LOW:HIGH:N", values.bins, "a histogram of all values")
    _switch(add, "--per-pixel", "a histogram for each pixel instead")
    _option(add, "--top", "K", values.count, "the K rows with the greatest --top-key")
    _option(add, "--top-key", "FIELD", str, "what ranks them")
    _option(add, "--ratio", "FIELD", str, "the sum over that of FIELD, with its error")
    _option(add, "--covariance", "FIELD", str, "with FIELD, or with itself", nargs="?", const="")
    _option(add, "--write", "FILE", str, "stream the rows to an HDF5 file")


def _grouping(add: Adder) -> None:
    def group(flag: str, metavar: str, kind: Callable[[str], Any], text: str) -> None:
        _option(add, flag, metavar, lambda x: (flag, kind(x)), text, dest="by", action="append")

    _option(add, "--field", "FIELD", str, "the field to reduce", default="data")
    group("--by", "FIELD", str, "group by a field's value, such as cellId")
    group("--by-steps", "FIELD", str, "group by the steps of a motor")
    group("--by-bins", "FIELD=LOW:HIGH:N", values.binned_field, "group by bins")
    group("--by-pattern", "LABELS", values.pattern, "group frames by repeating labels: on,off")
    text = "the pulse IDs along which that pattern runs, if frames are missing: 0:64:4 or 0,4,8"
    _option(add, "--pulse-ids", "LIST", values.listed, text)
    _option(add, "--where", "FIELD", str, "use only the rows where it is true")
    _option(add, "--weights", "FIELD", str, "weigh the rows")


def _script(add: Adder) -> None:
    text = "a Python file with any of prepare(source), kernel(index, train_id, data), reducers"
    add("script", metavar="SCRIPT", help=f"{text} and plot(result, figure)")


def _dark(add: Adder) -> None:
    _option(add, "--medium", "PATH", str, "the dark in medium gain; PATH is in high", nargs="+")
    _option(add, "--low", "PATH", str, "the dark in low gain", nargs="+")
    _option(add, "--gain", "LIST", values.numbers, "ADU for each photon in each stage, to store")
    _option(
        add,
        "--layout",
        "NAME",
        str,
        "agipd, dssc, jungfrau, jungfrau-packed, lpd or plain (default: the detector's)",
    )
    _option(add, "--sigmas", "N", values.positive, "how far off a bad pixel is", default=5.0)
    _option(add, "--offset-limits", "LOW:HIGH", values.interval, "those of a good pixel, in ADU")
    _option(add, "--noise-limits", "LOW:HIGH", values.interval, "those of a good pixel, in ADU")
    _geometry(add)


def _hits(add: Adder) -> None:
    _option(add, "--threshold", "X", values.number, "above which a pixel is lit", default=0.7)
    _option(add, "--sigmas", "N", values.positive, "how far a hit stands out", default=4.0)
    _option(add, "--window", "N", values.count, "the frames it is compared with", default=200)
    _option(add, "--cxi", "FILE", str, "write the hits' frames to a CXI file")
    _option(add, "--event-list", "FILE", str, "list the frames of that file for CrystFEL")
    _geometry(add)


def _azimuthal(add: Adder) -> None:
    _geometry(add)
    _option(
        add,
        "--distance",
        "METRES",
        values.positive,
        "the whole distance, unless the geometry has it",
    )
    _option(
        add,
        "--wavelength",
        "METRES",
        values.positive,
        "such as 1.3e-10, unless the geometry has it",
    )
    _option(add, "--energy", "KEV", values.positive, "the photon energy, instead")
    _option(add, "--npt", "N", values.count, "the number of bins", default=500)
    _option(add, "--unit", "UNIT", str, "pyFAI's radial unit", default="q_nm^-1")
    _option(add, "--radial-range", "LOW:HIGH", values.interval, "in that unit")
    _option(add, "--polarization", "FACTOR", values.number, "pyFAI's polarisation factor")
    _option(add, "--split", "HOW", str, "pixel splitting: no, bbox or full", default="no")
    _switch(add, "--per-frame", "keep each frame's profile too")


def _scan(add: Adder) -> None:
    _option(add, "--i0", "NAME", str, "a SOURCE,KEY or dataset (default: the only XGM)")
    _option(add, "--motor", "NAME", str, "a SOURCE,KEY or dataset (default: the one that moves)")
    _aux(add)
    text = "on, off, dark or - for each frame in turn, or none if nothing is pumped"
    _option(add, "--pattern", "LABELS", values.pattern, text, default="on,off")
    _option(add, "--slots", "RANGE", values.choice, "the XGM's slot for each frame in turn")
    text = "the detector's pulse ID for each slot, if frames are missing: 0:64:4 or 0,4,8"
    _option(add, "--pulse-ids", "LIST", values.listed, text)
    _switch(add, "--per-pixel", "keep the images, for a curve in each pixel")
    _option(add, "--bins", "LOW:HIGH:N", values.bins, "delay bins, instead of the motor's steps")
    _option(add, "--tolerance", "X", values.positive, "the motor's jitter within a step")
    _switch(add, "--absorption", "take the difference of -log(on) and -log(off)")
    _geometry(add)


def _bench(add: Adder) -> None:
    _option(add, "--script", "FILE", str, "your analysis, as for 'trainmap run' (default: a sum)")
    text = "the counts to try, or the most for 1, 2, 4, ... (default: the cores you may use)"
    _option(add, "-j --workers", "LIST", values.counts, text)
    _option(add, "--seconds", "N", values.positive, "about how long to measure", default=60)
    _option(add, "--memory", "SIZE", str, "the budget for results and buffers, such as 8GB")


def _demo(add: Adder) -> None:
    _option(add, "-o --output", "FOLDER", str, "for the picture", default="trainmap-demo")
    _option(add, "-j --workers", "N", values.count, "how many (default: the cores you may use)")
    _switch(add, "--keep", "leave the synthetic runs in that folder, to try the other commands")
    _switch(add, "--force", "replace what an earlier demo left there")
    _reporting(add)


_TITLES: dict[Callable[[Adder], None], str] = {
    _paths: "input",
    _selection: "what to read",
    _correction: "correction",
    _joins: "further fields",
    _geometry: "plot",
    _execution: "workers",
    _following: "a run that is being written",
    _reducers: "reducers",
    _grouping: "groups and weights",
    **dict.fromkeys([_info, _outputs, _analysis_outputs, _bench_outputs, _demo], "output"),
    **dict.fromkeys([_script, _dark, _hits, _azimuthal, _scan, _bench], "analysis"),
}
_OPERANDS = {"run": " SCRIPT PATH...", "demo": ""}
_ANALYSIS = (_selection, _correction, _following, _execution, _analysis_outputs)
_REDUCTION = (_selection, _joins, _correction, _geometry, _execution, _outputs)
_COMMANDS: dict[str, tuple[str, str, tuple[Callable[[Adder], None], ...], list[str]]] = {
    "info": (
        "info:info",
        "list sources, trains, gaps and storage, and where the fast reader applies",
        (_paths, _info),
        ["r0042", "'scan_*.h5' --dataset entry/data --json"],
    ),
    "reduce": (
        "reduce:reduce",
        "run built-in reducers on a run or on plain HDF5 files, in one pass",
        (_paths, _reducers, _grouping, _following, *_REDUCTION),
        [
            "r0042 --mean --median --by cellId -o cells.h5 --plot",
            "r0042 r0043 --sum --by run -o runs.h5",
            "'scan_*.h5' --dataset entry/data --sum --histogram 0:100:50 -o sums.h5",
            "r0042 --join delay=MOTOR/DELAY --mean --by-steps delay -o steps.h5",
        ],
    ),
    "dark": (
        "analyses:dark",
        "measure offsets, noise and bad pixels from dark runs",
        (_paths, _dark, _selection, _execution, _analysis_outputs),
        ["r0001 -o dark.h5 --plot", "r0001 --medium r0002 --low r0003 --gain 60,2,0.4 -o dark.h5"],
    ),
    "hits": (
        "hits:hits",
        "count lit pixels and find the hits",
        (_paths, _hits, *_ANALYSIS),
        [
            "proc/r0042 --plot",
            "raw/r0042 --constants dark.h5 --threshold 0.7 -o hits.h5",
            "r0042 r0043 --cxi hits.cxi --event-list hits.lst",
        ],
    ),
    "azimuthal": (
        "analyses:azimuthal",
        "integrate frames to I(q)",
        (_paths, _azimuthal, *_ANALYSIS),
        [
            "r0042 --geometry agipd.geom --distance 0.2 --energy 9.3 --plot",
            "master.h5 --geometry eiger.poni --npt 1000 --per-frame -o profiles.h5",
        ],
    ),
    "scan": (
        "analyses:scan",
        "make a pump-probe curve: on minus off against delay, normalised by I0",
        (_paths, _scan, *_ANALYSIS),
        ["proc/r0042 --aux raw/r0042 --plot", "r0042 --motor DELAY --pattern on,off,dark"],
    ),
    "run": (
        "reduce:run",
        "run your own kernel and reducers",
        (_script, _paths, *_REDUCTION),
        ["analysis.py r0042 -o result.h5", "analysis.py r0042 --backend mpi --checkpoint r42.ckpt"],
    ),
    "bench": (
        "bench:bench",
        "measure throughput on your data, and tell what limits it",
        (_paths, _bench, _selection, _joins, _correction, _bench_outputs),
        ["r0042 --plot bench.png", "r0042 --script analysis.py --workers 8,16,32 --json"],
    ),
    "demo": (
        "demo:demo",
        "analyse a synthetic experiment, check it against the truth, and draw it",
        (_demo,),
        ["", "--output demo --keep"],
    ),
}
