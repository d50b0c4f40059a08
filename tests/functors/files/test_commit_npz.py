import errno
import io
import os
import struct
import zipfile

import numpy as np
import pytest
from disk_faults import full_disk, in_child, killed_at_each_step, public_folder, read_only

import trainmap as tm
from trainmap.functors.files.commit import check_writable, commit, sweep
from trainmap.functors.files.npz import Npz, write_npz

ARRAYS = {
    "frames": np.arange(600_000, dtype=">i4").reshape(3, -1).T,
    "a/b.c": np.array(2.5),
    "text": np.array(["ü", "bc"]),
    "none": np.empty((0, 3)),
    "when": np.array(["2024-01-02"], "M8[s]"),
}


def read_npz(path, **options):
    with Npz(path, **options) as file:
        return {name: file.read(name) for name in file.headers}, file.meta


def put(path, content):
    with commit(path, overwrite=True) as file:
        file.write(content)


def test_a_kill_leaves_the_old_file_or_the_new(tmp_path):
    path = tmp_path / "state"
    put(path, b"old")
    seen, litter = [], 0
    for _ in killed_at_each_step(lambda: put(path, b"new" * 10_000)):
        seen.append(path.read_bytes())
        litter += len(os.listdir(tmp_path)) - 1
        sweep(tmp_path)
        assert os.listdir(tmp_path) == ["state"]
    assert set(seen) == {b"old", b"new" * 10_000} and litter


def test_a_living_writer_keeps_its_temporary(tmp_path):
    with commit(tmp_path / "a") as file:
        in_child(lambda: sweep(tmp_path))
        file.write(b"x")
    assert (tmp_path / "a").read_bytes() == b"x"


def test_full_disk(tmp_path):
    path = tmp_path / "a.npz"
    write_npz(path, {"x": np.arange(3)}, kind="test")

    def overflow():
        with full_disk(1000):
            write_npz(path, ARRAYS, kind="test")

    error = in_child(overflow)[1]
    assert error.errno == errno.EFBIG and f"Cannot write {path}: the disk" in str(error)
    assert read_npz(path, kind="test")[0]["x"].tolist() == [0, 1, 2]
    assert os.listdir(tmp_path) == ["a.npz"]


@pytest.mark.parametrize("write", [check_writable, lambda path: put(path, b"new")])
def test_read_only_folder(write):
    with public_folder() as folder:
        put(folder / "a", b"old")

        def attempt():
            with read_only(folder):
                write(folder / "a")

        error = in_child(attempt)[1]
        assert isinstance(error, PermissionError) and "read-only" in str(error)
        assert (folder / "a").read_bytes() == b"old"


@pytest.mark.parametrize("compress", [True, False])
def test_round_trip_and_numpy_agree(tmp_path, compress):
    path = tmp_path / "a.npz"
    write_npz(path, ARRAYS, {"n": [1, None]}, kind="test", compress=compress)
    arrays, meta = read_npz(path, kind="test", version=2)
    assert meta == {"n": [1, None]}
    with np.load(path) as plain, Npz(path, kind="test") as file:
        for name, array in ARRAYS.items():
            for found in (arrays[name], plain[name], file.read(name, np.empty_like(array))):
                np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize("compress", [True, False])
def test_no_cut_or_changed_byte_gives_other_values(tmp_path, compress):
    path = tmp_path / "a.npz"
    write_npz(path, {"x": np.arange(9), "y": np.ones(2)}, {"k": 1}, kind="test", compress=compress)
    good, expected = path.read_bytes(), read_npz(path, kind="test")
    for at in range(len(good)):
        with path.open("r+b") as file:
            file.write(good[:at] + bytes([good[at] ^ 0x41]) + good[at + 1 :])
        try:
            found = read_npz(path, kind="test")
        except tm.DataError:
            continue
        np.testing.assert_equal(found, expected, f"byte {at}")
    write_npz(path, *expected, kind="test", compress=compress)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(tm.DataError, match="a.npz"):
            read_npz(path, kind="test")


def test_absurd_sizes(tmp_path):
    path = tmp_path / "a.npz"
    header = io.BytesIO()
    described = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**6)}
    np.lib.format.write_array_header_1_0(header, described)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(tm.DataError, match="declares shape"):
        Npz(path, kind="test", foreign=True)
    raw = bytearray(path.read_bytes())
    struct.pack_into("<I", raw, raw.index(b"PK\x01\x02") + 24, 4_000_000_000)
    path.write_bytes(raw)
    with pytest.raises(tm.DataError, match="cannot hold the 4000000000 bytes"):
        Npz(path, kind="test", foreign=True)
    write_npz(path, {"x": np.zeros(10**6)}, kind="test")
    with pytest.raises(tm.DataError, match="over the limit of 1000"):
        Npz(path, kind="test", limit=1000)


def test_pickles_other_kinds_and_later_versions_are_refused(tmp_path):
    path = tmp_path / "a.npz"
    with pytest.raises(TypeError, match="pickle"):
        write_npz(path, {"x": np.array([{}])}, kind="test")
    np.savez(path, x=np.array([{}]))
    with pytest.raises(tm.DataError, match="pickled"):
        Npz(path, kind="test", foreign=True)
    write_npz(path, {}, kind="test", version=2)
    with pytest.raises(tm.DataError, match="version 2.*Upgrade"):
        Npz(path, kind="test")
    with pytest.raises(tm.DataError, match="not a trainmap chunk"):
        Npz(path, kind="chunk")
