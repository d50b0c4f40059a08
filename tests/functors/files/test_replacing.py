"""No file is replaced unasked, and one that is replaced keeps its permissions."""

import errno
import os
import stat

import numpy as np
import pytest
from disk_faults import NOBODY, in_child, public_folder

import trainmap as tm
from trainmap.functors.files.commit import commit

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can choose any group")


def save(path, **options):
    tm.reduce({"sum": tm.Sum()}, np.ones((3, 2)), backend="serial").save(path, **options)


def write(path, **options):
    tm.reduce({"out": tm.Write(path, **options)}, np.ones((3, 2)), backend="serial")


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("make", [save, write])
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_a_replaced_file_keeps_its_mode_and_group(tmp_path, make, mode):
    path = tmp_path / "out.h5"
    path.write_text("mine")
    path.chmod(mode)
    group = 4321 if os.geteuid() == 0 else [os.getegid(), *os.getgroups()][-1]
    os.chown(path, -1, group)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        make(path)
    assert path.read_text() == "mine"
    make(path, overwrite=True)
    assert path.read_bytes().startswith(b"\x89HDF")
    assert (mode_of(path), path.stat().st_gid) == (mode, group)


def test_what_replaces_a_private_file_is_never_readable(tmp_path):
    (tmp_path / "out").touch(0o600)
    with commit(tmp_path / "out", overwrite=True) as file:
        assert mode_of(file.fileno()) == 0o600


@as_root
def test_another_group_does_not_inherit_the_rights_of_the_old_one():
    with public_folder() as folder:
        folder.chmod(0o777)
        path = folder / "out"
        path.touch(0o640)
        os.chown(path, -1, 4321)

        def replace():
            os.seteuid(NOBODY)
            with commit(path, overwrite=True):
                pass

        assert in_child(replace) == (0, None)
        assert path.stat().st_gid != 4321 and mode_of(path) == 0o600


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path, monkeypatch, has_links):
    def no_link(*paths):
        raise OSError(errno.EPERM, "no hard links here")

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    with (
        pytest.raises(FileExistsError, match="out exists"),
        commit(tmp_path / "out", overwrite=False),
    ):
        (tmp_path / "out").write_text("a colleague's")
    with commit(tmp_path / "free", overwrite=False) as file:
        file.write(b"ours")
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"out": "a colleague's", "free": "ours"}


def test_two_copies_of_a_chunk_do_not_replace_each_other(tmp_path):
    chunk = tm.Chunk()
    chunk.append({"step": 0})
    path = chunk.save(tmp_path)
    first, second = (tm.Chunk.load(path, capacity=2) for _ in range(2))
    first.append({"step": 1})
    second.append({"step": 2})
    assert first.save(tmp_path) == first.save(tmp_path)
    with pytest.raises(FileExistsError):
        second.save(tmp_path)
    assert tm.Chunk.load(tmp_path / first.filename)[1]["step"] == 1
    assert tm.Chunk.load(second.save(tmp_path, overwrite=True))[1]["step"] == 2
