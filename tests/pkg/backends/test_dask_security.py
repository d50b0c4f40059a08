"""A scheduler with throwaway credentials lets in those who have them, and no one else."""

import json
import os
import stat
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
from leaks import wait_until

import trainmap as tm
from trainmap.backends.dask.security import make_credentials

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
strangers = pytest.importorskip("dask_strangers")


@pytest.fixture
def start():
    started = []

    def start(role, folder, *options):
        command = [
            sys.executable,
            "-m",
            "dask",
            role,
            "--scheduler-file",
            folder / "scheduler.json",
        ]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        environment = os.environ | {"DASK_CONFIG": str(folder)}
        started.append(subprocess.Popen([*command, *options], env=environment))

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_only_those_with_the_credentials_get_in(tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    folder = make_credentials()
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    start("scheduler", folder, "--protocol", "tls", "--port", "0")
    start("worker", folder, "--nthreads", "1", "--no-nanny")
    file = folder / "scheduler.json"
    wait_until(lambda: file.exists() and file.stat().st_size, 120)

    settings = dask.config.collect([str(folder)], env={})
    with dask.config.set(dask.config.merge(dask.config.config, settings)):
        security = distributed.Security()
    address = json.loads(file.read_text())["address"]
    with distributed.Client(address, security=security, set_as_default=False) as client:
        result = tm.reduce({"sum": tm.Sum()}, np.arange(5), backend=client)
        info = client.scheduler_info()
    assert result["sum"]["sum"] == 10
    assert strangers.admitted(file) == []

    [(worker_address, worker)] = info["workers"].items()
    assert worker_address.startswith("tls://")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for server in (info, worker):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            direct.open(f"http://127.0.0.1:{server['services']['dashboard']}/health")


def test_the_strangers_do_get_into_an_open_scheduler(tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=0, processes=False, **local) as cluster:
        (tmp_path / "scheduler").write_text(json.dumps({"address": cluster.scheduler_address}))
        assert strangers.admitted(tmp_path / "scheduler") == ["tcp"]
