import functools
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """Gives the folder of a release's samples. Their files have the times that it saw."""

    @functools.cache
    def unpack(release):
        folder = tmp_path_factory.mktemp(release)
        with tarfile.open(Path(__file__).with_name(f"samples-{release}.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
        return folder

    return unpack


@pytest.fixture
def samples(unpacked, release):
    return unpacked(release)
