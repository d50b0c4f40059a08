"""One back end serves all the updates of a follower."""

import dataclasses

from arriving import QUICK, Arriving, assert_same
from clusters import dask_client, mpiexec
from extra_data.components import AGIPD1M

import trainmap as tm

REDUCERS = {"noise": tm.MeanStd(by="cellId")}
IN_THREE_UPDATES = dataclasses.replace(QUICK, most_trains=6)

RANKS = """
import sys, trainmap as tm
from extra_data.components import AGIPD1M
from trainmap.following.folder import Pace
options = dict(source=AGIPD1M, idle=0, every=0, backend="mpi", _pace=Pace(most_trains=6))
for result in tm.follow({"noise": tm.MeanStd(by="cellId")}, sys.argv[1], **options):
    result.save(sys.argv[2], overwrite=True)
"""


def test_on_dask(tmp_path):
    run = Arriving(tmp_path)
    run.bring("")
    with dask_client(1) as client:
        *_, last = run.follow(REDUCERS, source=AGIPD1M, backend=client, _pace=IN_THREE_UPDATES)
    assert_same(last, run.reduce(REDUCERS, AGIPD1M))
    assert last.report.backend == "dask"


def test_under_mpi(tmp_path, monkeypatch):
    run = Arriving(tmp_path)
    run.bring("")
    monkeypatch.setattr("clusters.RANKS", "-c")  # The helper runs another program by default.
    code, printed = mpiexec(2, RANKS, run.folder, tmp_path / "result.h5")
    assert code == 0, printed
    last = tm.load(tmp_path / "result.h5")
    assert_same(last, run.reduce(REDUCERS, AGIPD1M))
    assert last.report.backend == "mpi"
