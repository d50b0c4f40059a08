"""Run the benchmarks, print their tables, and keep the raw figures as JSON."""

import argparse
import json
import os
import traceback

# One thread each, for every contender. It also keeps pasha from hanging after pyFAI has run.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def main():
    from . import data, tables
    from .checks import CHECKS
    from .jobs import JOBS
    from .jobs.base import CONTENDERS
    from .race import median, race

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join([*JOBS, *CHECKS])}")
    parser.add_argument("--peers", nargs="*", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cold-repeats", type=int, default=3)
    parser.add_argument("--baseline", help="the Python of another version of trainmap, to race it")
    arguments = parser.parse_args()
    names = arguments.names or [*JOBS, *CHECKS]
    if unknown := set(names) - {*JOBS, *CHECKS}:
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")

    races, checks, failed = {}, [], []

    def measure(name):
        if name in JOBS:
            wanted = {"trainmap", *arguments.peers}
            repeats = arguments.repeats, arguments.cold_repeats
            races[name] = result = race(name, wanted, *repeats, arguments.baseline)
            times = (f"{each} {median(result, each):.3f}" for each in result["contenders"])
            print(f"{name}: {', '.join(times)}", flush=True)
        else:
            for row in CHECKS[name]():
                checks.append(row)
                print(f"{name}: {': '.join(row)}", flush=True)

    for name in names:
        try:
            measure(name)
        except Exception:  # The others are still worth their time.
            traceback.print_exc()
            failed.append(name)
        output = data.FOLDER.parent / "figures.json"
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps({"races": races, "checks": checks}, indent=1))
    if races:
        print("\n" + tables.render(races))
    if checks:
        print("\n" + tables.table(["check", "measured", "target"], checks))
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
