"""The same job, put in other ways. Each time is given over that of the plain way."""

import statistics

import trainmap as tm

from .data import WORKERS
from .jobs.whole_detector import Chain
from .measure import medians
from .race import Runner

FIRST_CALLS = 3


def checks():
    job = Chain()
    job.setup()

    def put(change):
        return lambda: job.trainmap(change)

    def halves(raw):
        return tm.concat([raw[: len(raw) // 2], raw[len(raw) // 2 :]])

    ways = {
        "behind a `.filter()` that keeps every train": (lambda raw: raw.filter(keep), 1.8),
        "over `tm.concat` of the run's two halves": (halves, 1.2),
        f"on one train of the {job.trains}": (lambda raw: raw[:1], 0.2),
    }
    plain, *others = medians([job.trainmap, *(put(change) for change, _ in ways.values())])
    for (title, (_, most)), seconds in zip(ways.items(), others, strict=True):
        yield f"the first job {title}", f"{seconds / plain:.2f}", f"at most {most}"

    first = statistics.median(first_call() for _ in range(FIRST_CALLS))
    title = f"the first job as the first call of a new process with {WORKERS} workers"
    yield title, f"{first / plain:.2f}", "at most 2.5"


def keep(index, train_id, data):
    return True


def first_call():
    runner = Runner("chain", "trainmap")
    try:
        return runner()[0]
    finally:
        runner.close()
