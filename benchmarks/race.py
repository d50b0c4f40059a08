"""Running a job's contenders in turn, each in a process of its own."""

import contextlib
import gc
import importlib.util
import logging
import multiprocessing
import statistics
import sys
import warnings

from . import data
from .data import WORKERS
from .jobs import JOBS
from .jobs.base import CONTENDERS
from .measure import peak_memory, timed

SLOW_ROUND = 15  # Seconds, beyond which a job gets fewer rounds.


def local_cluster():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    cluster = LocalCluster(n_workers=WORKERS, threads_per_worker=1, **options)
    stack = contextlib.ExitStack()
    stack.enter_context(cluster)
    return stack, stack.enter_context(Client(cluster))


def serve(name, contender, pipe):
    warnings.simplefilter("ignore")
    job = JOBS[name]()
    job.setup()
    stack = contextlib.ExitStack()
    if contender == "dask":
        stack, _ = local_cluster()
    elif contender == "libertem":
        from libertem.api import Context

        job.context = stack.enter_context(Context.make_with("pipelined", cpus=WORKERS, gpus=0))
    with stack:
        pipe.send(None)
        while (wants_answer := pipe.recv()) is not None:
            seconds, answer = timed(getattr(job, contender))
            answer = answer if wants_answer else None
            gc.collect()
            pipe.send((seconds, answer))
            del answer


class Runner:
    def __init__(self, name, contender, python=None):
        spawn = multiprocessing.get_context("spawn")
        spawn.set_executable(python or sys.executable)
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=serve, args=(name, contender, theirs))
        self.process.start()
        theirs.close()
        self.pipe.recv()

    def __call__(self, wants_answer=False):
        self.pipe.send(wants_answer)
        return self.pipe.recv()

    def close(self):
        with contextlib.suppress(OSError):
            self.pipe.send(None)
        self.process.join()


def race(name, wanted, repeats, cold_repeats, baseline=None):
    """The figures of each contender, once all have given the same answer.

    `baseline` is the Python of another version of trainmap, which then takes part.
    """
    job = JOBS[name]()
    job.setup()
    names = [each for each in CONTENDERS if each in wanted and getattr(job, each, None)]
    if importlib.util.find_spec("libertem") is None and "libertem" in names:
        print("LiberTEM is not installed, and is left out.")
        names.remove("libertem")
    with contextlib.ExitStack() as stack:
        runners = {
            each: stack.enter_context(contextlib.closing(Runner(name, each))) for each in names
        }
        if baseline is not None:
            other = Runner(name, "trainmap", baseline)
            runners["baseline"] = stack.enter_context(contextlib.closing(other))
        if job.bare_read:
            job.bare_read()
        figures, ours = {}, None
        for each, runner in list(runners.items()):
            first, answer = runner(wants_answer=True)
            figures[each] = {"first": first, "warm": [], "cold": []}
            ours = answer if ours is None else ours
            try:
                if answer is not None:
                    job.agree(ours, answer)
            except AssertionError:
                if each != "baseline":
                    raise
                print(f"{name}: the other version gives another answer, and is left out.")
                del runners[each], figures[each]
        if sum(each["first"] for each in figures.values()) > SLOW_ROUND:
            repeats, cold_repeats = min(repeats, 3), min(cold_repeats, 1)
        for cache, count in (("warm", repeats), ("cold", cold_repeats if job.paths else 0)):
            for _ in range(count):
                for each, runner in runners.items():
                    if cache == "cold":
                        data.evict(job.paths)
                    figures[each][cache].append(runner()[0])
            if cache == "warm":
                for each, runner in runners.items():
                    figures[each]["memory"] = peak_memory(runner, runner.process.pid)
    facts = {key: getattr(job, key) for key in ("title", "floor", "goal", "nbytes")}
    return {**facts, "contenders": figures}


def median(result, contender, cache="warm"):
    times = result["contenders"].get(contender, {}).get(cache)
    return statistics.median(times) if times else None
