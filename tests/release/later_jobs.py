"""The jobs that only 452db06 could run, and its followers. As in jobs.py, never change one."""

import dataclasses
from pathlib import Path

import numpy as np
from release import jobs
from release.jobs import HERE, Job, analysis, detector, labelled, reduction, stored

import trainmap as tm
from trainmap import kernels


def paired(**options):
    sources = {"det": jobs.agipd()["image.data"], "i0": jobs.run("corrected")[jobs.XGM]}
    return tm.trains(sources, on="pulseIndex", **options)


def cxi(source, **options):
    return kernels.write_cxi(source, f"{HERE}/out.cxi", **options)


JOBS = {
    "join-by-pulse": Job(lambda: paired(slots=np.s_[::2])),
    "held": Job(lambda: tm.trains({"data": stored(), "x": tm.hold(stored("delay", None)[::3])})),
    "places": Job(lambda: labelled().frames([0, 2]).with_places()),
    "labelled-concat": Job(lambda: tm.concat({"a": stored()[4:], "b": stored()[:4]}, label="run")),
    "chosen-modules": Job(lambda: tm.trains(detector(), modules=[1])),
    "filter-ahead": reduction(
        lambda: labelled().filter(jobs.all_but_one, field="energy"),
        lambda: {"mean": tm.MeanStd(by="cellId"), "rows": tm.Collect()},
    ),
    "pattern-by-pulse": reduction(
        detector, lambda: {"sum": tm.Sum(by=tm.Pattern(["on", "off"], pulse_ids=[0, 4, 8, 12]))}
    ),
    "write-single-file": reduction(lambda: jobs.large()[:8], jobs.write(single_file=True)),
    "cxi": analysis(detector, cxi),
}
# That release could not cache what these steps give.
_UNCACHED = "correct correct-one-stage correct-jungfrau correct-bits mask common-mode photons"
JOBS |= {name: dataclasses.replace(jobs.JOBS[name], cached=False) for name in _UNCACHED.split()}


def frames_of(files):
    return tm.hdf5(files, "frames", train_ids="trainId")


def detector_of(run):
    from extra_data.components import AGIPD1M

    return AGIPD1M(run)


# For each follower: its input files, those of them that come late, what it follows, its source.
FOLLOWERS = {
    "follow-files": ("part*.h5", "part1", f"{HERE}/growing/part*.h5", frames_of),
    "follow-run": ("corrected/*.h5", "S00001", f"{HERE}/growing", detector_of),
}


def follow(name, whole, **options):
    """The last result of a follower in the current folder, of the early files or of all."""
    pattern, late, followed, source = FOLLOWERS[name]
    Path("growing").mkdir(exist_ok=True)
    for path in Path("inputs").glob(pattern):
        link = Path("growing", path.name)
        if (whole or late not in path.name) and not link.is_symlink():
            link.symlink_to(Path("..", path))
    reducers = {"mean": tm.MeanStd(), "rows": tm.Collect()}
    *_, last = tm.follow(reducers, followed, source=source, idle=0, backend="serial", **options)
    return last
