"""Running the command line in this process or as a program, and the runs that its tests share."""

import json
import sys
from typing import NamedTuple

import pytest

import trainmap as tm
from trainmap.cli.main import main

PROGRAM = [sys.executable, "-m", "trainmap"]
SMALL = {"modules": 2, "module_shape": (32, 16), "trains": 40, "frames": 4}


class Ended(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def refused(self, code, *parts):
        """The command failed with one line that has all these parts."""
        assert (self.code, self.err.count("\n")) == (code, 1), self.err
        assert self.err.startswith("trainmap: error: ")
        assert [part for part in parts if str(part) not in self.err] == [], self.err


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Calls ``trainmap WORDS...`` in an empty folder. With `ok`, it must succeed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*words, ok=True):
        capfd.readouterr()
        ended = Ended(main([str(word) for word in words]), *capfd.readouterr())
        assert (ended.code == 0) == ok, ended.err
        return ended

    return call


@pytest.fixture(scope="session")
def corrected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "r0005"
    return tm.testing.write_run(folder, rate=0.5, gaps=True, run=5, **SMALL)
