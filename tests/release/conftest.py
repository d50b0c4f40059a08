import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """The unpacked samples. Their files have the times that the release saw."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name("samples.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def facts(samples):
    return json.loads((samples / "facts.json").read_text())
