"""Writing files in the European XFEL format."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..functors.runtime.arrays import Array, starts

VERSIONS = ("0.5", "1.0", "1.1", "1.2", "1.3")
_EPOCH_NS = 1_700_000_000 * 10**9
_SMALL_CHUNK = 1 << 18


class SequenceFile:
    """One file of a run. Use it in a ``with`` block."""

    def __init__(self, path: Path, ids: Array, version: str, run: int, sequence: int) -> None:
        import h5py

        self.file = h5py.File(path, "w-")
        self.ids = ids
        self.version = version
        self.listed: list[str] = []
        self.file.create_group("RUN")
        self.file["INDEX/trainId"] = ids
        if version == "0.5":
            return
        self.file["INDEX/flag"] = np.full(len(ids), version != "1.1", np.int32)
        self.file["INDEX/timestamp"] = _timestamps(ids)
        if version >= "1.2":
            self.file["INDEX/origin"] = np.full(len(ids), -1, np.int32)
        self.file["METADATA/dataFormatVersion"] = [version.encode()]
        for name, number in [("proposal", 700000), ("run", run), ("sequence", sequence)]:
            self.file[f"METADATA/{name}Number"] = np.array([number], np.uint32)

    def __enter__(self) -> SequenceFile:
        return self

    def __exit__(self, *error: object) -> None:
        with self.file:
            group = "METADATA" if self.version == "0.5" else "METADATA/dataSources"
            parts = [name.encode().partition(b"/") for name in self.listed]
            self.file[f"{group}/dataSourceId"] = [b"".join(part) for part in parts]
            self.file[f"{group}/root"] = [part[0] for part in parts]
            self.file[f"{group}/deviceId"] = [part[2] for part in parts]

    def _index(self, section: str, name: str, counts: Array) -> str:
        self.file[f"INDEX/{name}/first"] = starts(counts).astype(np.uint64)
        self.file[f"INDEX/{name}/count"] = counts.astype(np.uint64)
        self.listed.append(f"{section}/{name}")
        return self.listed[-1]

    def instrument(self, source: str, group: str, counts: Array, column: bool = False) -> str:
        """Begin an index group, and give its path. `column` gives its IDs a second axis."""
        path = self._index("INSTRUMENT", f"{source}/{group}", counts)
        ids = self.ids.repeat(counts)
        self.put(f"{path}/trainId", ids[:, None] if column else ids)
        return path

    def control(self, source: str, key: str, values: Array, units: str | None = None) -> None:
        """Write a property of a control source, with a value for each train."""
        if f"CONTROL/{source}" not in self.listed:
            self._index("CONTROL", source, np.ones(len(values), np.int64))
        for section, rows in [("CONTROL", slice(None)), ("RUN", slice(1))]:
            self.put(f"{section}/{source}/{key}/value", values[rows], units)
            self.put(f"{section}/{source}/{key}/timestamp", _timestamps(self.ids)[rows])

    def put(self, path: str, values: Array, units: str | None = None) -> None:
        """Write a small dataset, with many rows in a chunk."""
        row = values.shape[1:]
        rows = max(1, min(len(values), _SMALL_CHUNK // (values[:1].nbytes or 1)))
        dataset = self.file.create_dataset(
            path, data=values, chunks=(rows, *row), maxshape=(None, *row)
        )
        if units:
            dataset.attrs["unitSymbol"] = units

    def holes(self, path: str, shape: tuple[int, ...], dtype: str) -> None:
        """Give each row its place in the file, and write none. They read as zeros."""
        import h5py

        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self.file.create_dataset(
            path,
            shape,
            dtype,
            chunks=(1, *shape[1:]),
            maxshape=(None, *shape[1:]),
            fill_time="never",
            dcpl=creation,
        )


class ImageDataset:
    """A dataset that is written row by row, with one row in each chunk."""

    def __init__(
        self, file: SequenceFile, path: str, shape: tuple[int, ...], dtype: str, deflate: bool
    ) -> None:
        self.deflate = deflate
        self.shuffle = deflate and np.dtype(dtype).itemsize > 1
        filters = {"compression": "gzip", "compression_opts": 1} if deflate else {}
        self.dataset = file.file.create_dataset(
            path,
            shape,
            dtype,
            chunks=(1, *shape[1:]),
            maxshape=(None, *shape[1:]),
            shuffle=self.shuffle,
            **filters,
        ).id
        self.corner = (0,) * (len(shape) - 1)
        self.rows = 0
        self.last: tuple[Array, bytes] | None = None

    def append(self, row: Array) -> None:
        chunk = self._encode(row) if self.deflate else row.data
        self.dataset.write_direct_chunk((self.rows, *self.corner), chunk)
        self.rows += 1

    def _encode(self, row: Array) -> bytes:
        from zlib_ng import zlib_ng

        if self.last is None or not (row is self.last[0] or np.array_equal(row, self.last[0])):
            planes = row.reshape(-1, 1).view(np.uint8).T
            # zlib-ng's level 2 is the method that zlib, and so the facility, calls level 1.
            self.last = row, zlib_ng.compress(np.ascontiguousarray(planes).data, 2)
        return self.last[1]


def _timestamps(ids: Array) -> Array:
    return np.asarray(_EPOCH_NS + ids % 10**9 * 10**8, np.uint64)
