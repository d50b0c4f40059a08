"""A dataset that the user has open, in a file that may be unfinished or not on disk at all."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.slabs import Box
from .dataset import NamedDataset
from .layout import DatasetLayout
from .library import Reader
from .names import find_dataset

if TYPE_CHECKING:
    import h5py


class LivePart(NamedDataset):
    """It uses the user's handle while that is open, and the file's path afterwards."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        file = dataset.file
        super().__init__(os.path.abspath(file.filename), dataset.name or "an unnamed dataset")
        self.dataset = dataset
        self.on_disk = file.driver in ("sec2", "stdio") and dataset.name is not None
        # Forked workers would move each other's position in a file object.
        shared = file.driver in ("fileobj", "stdio") and "BytesIO" not in file.filename
        self.only_in = os.getpid() if shared else None

    def __getstate__(self) -> dict[str, object]:
        if self.on_disk:
            if self.dataset and self.dataset.file.mode != "r":
                self.dataset.file.flush()
            return super().__getstate__() | {"dataset": None}
        self._check_open()
        return super().__getstate__() | {"dataset": self.dataset[...], "only_in": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        import h5py

        self.__dict__.update(state)
        if not self.on_disk:
            file = h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False)
            self.dataset = file.create_dataset("data", data=self.dataset)

    def _check_open(self) -> None:
        if not self.dataset and not self.on_disk:
            raise DataError(f"The file of {self.name} was closed. Keep it open while it is read.")

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[h5py.File, h5py.Dataset]]:
        self._check_open()
        if self.dataset:
            yield self.dataset.file, self.dataset
        else:
            with super().open() as found:
                yield found

    def _make_reader(self, dataset: h5py.Dataset, layout: DatasetLayout) -> Reader:
        reader = super()._make_reader(dataset, layout)
        reader.live = self.dataset
        return reader

    def _neighbour(self, path: str, name: str) -> NamedDataset:
        if path == self.path and self.dataset and name in self.dataset.file:
            return LivePart(find_dataset(self.dataset.file, name))
        return super()._neighbour(path, name)

    def read(self, rows: Array, box: Box, out: Array, last: int) -> None:
        self._check_open()
        if self.dataset and self.only_in not in (None, os.getpid()):
            raise ValueError(
                f"{self.name} is read through a file object, which processes cannot share. "
                'Open the file by its path, or pass backend="threads".'
            )
        super().read(rows, box, out, last)
