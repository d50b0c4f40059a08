"""Functors as datasets for PyTorch's ``DataLoader``."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle
from ..columns.column import Gap, Selection
from ..columns.field import Name
from ..columns.source import Source, prepared
from ..errors import DataError
from ..runtime.arrays import concatenate, is_masked
from ..runtime.public import suggests_options
from ..runtime.workspace import Scope, Workspace
from ..steps import order
from ..steps.arguments import count
from ..steps.stack import stack
from .items import as_fields


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError(
            "This needs PyTorch: pip install 'trainmap[torch]'.", name="torch"
        ) from error
    return torch


class _Fields(dict[Any, Any]):
    """A train's fields, which tell `collate` the train's ID and those that have rows."""

    train_id: Any = None
    framed: frozenset[Name] = frozenset()


class Dataset:
    """The trains of a functor that have data, by position. Make one with `Functor.torch`."""

    def __init__(self, source: Source, seed: int) -> None:
        source._refuse_damaged()
        self._source = source
        self._seed = seed
        self._positions = source._with_data().nonzero()[0]
        # In shared memory, so that it reaches persistent workers too.
        self._epoch = _torch().zeros((), dtype=_torch().int64).share_memory_()
        self._open: tuple[int, Workspace, Bundle] | None = None

    @property
    def train_ids(self) -> Any:
        """The ID of each item."""
        return self._source.train_ids[self._positions]

    def set_epoch(self, epoch: int) -> None:
        """Draw other clips and random numbers. Call it before each loop over the loader."""
        self._epoch.fill_(count(epoch, "epoch", 0))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A batch's items in one read. ``DataLoader`` looks for this method."""
        workspace, bundle = self._opened()
        positions = self._positions[[int(index) for index in indices]]
        worker = _torch().utils.data.get_worker_info()
        scope = Scope(order.reseed(self._seed, int(self._epoch)), worker.id if worker else 0)
        framed = frozenset(name for name in bundle.visible if bundle.columns[name].field.framed)
        with workspace.active():
            found = bundle.items(Selection(positions, scope=scope))
        items = []
        for train_id, data in zip(bundle.ids[positions].tolist(), found, strict=True):
            if isinstance(data, Gap):
                raise DataError(
                    f"A step leaves train {train_id} without data, but a dataset needs an item at "
                    "every position. Choose the trains first, with where() or a mask, or loop "
                    "over source.batch(size).prefetch() instead of a DataLoader."
                )
            item = _plain(data, "data", train_id)
            if isinstance(item, _Fields):
                item.train_id, item.framed = train_id, framed
            items.append(item)
        return items

    def _opened(self) -> tuple[Workspace, Bundle]:
        """Each epoch is one loop: it keeps its files open, and reads one version of each."""
        epoch = int(self._epoch)
        if self._open is None or self._open[0] != epoch:
            if self._open is not None:
                self._open[1].close()
            workspace = Workspace()
            weakref.finalize(workspace, workspace.files.close_all)  # No loop tells of its end.
            with workspace.active():
                self._open = epoch, workspace, prepared(self._source._bind())
        return self._open[1:]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}


def _plain(value: Any, name: object, train_id: object) -> Any:
    """A value in a form that PyTorch takes: no mask, labels, negative strides or swapped bytes."""
    if isinstance(value, Mapping):
        return _Fields({key: _plain(part, key, train_id) for key, part in value.items()})
    if is_masked(value) and np.ma.is_masked(value):
        raise DataError(
            f"Field {name!r} of train {train_id} has absent values, and a tensor has no mask. "
            "Pass fill= to the step that pads it, or fill them in apply()."
        )
    if not isinstance(value, np.ndarray) and not hasattr(value, "coords"):
        return value
    array = np.asarray(value)
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


@suggests_options()
def collate(items: Sequence[Any], *, rows: Collection[Name] | None = None) -> dict[Any, Any]:
    """Join items with different numbers of windows into one batch, as a loader's ``collate_fn``.

    The windows lie end to end, and each item's other fields, such as its labels, are repeated for
    each of its windows. ``"counts"`` holds the number of windows of each item, so
    ``output.split(batch["counts"].tolist())`` regroups a model's output. Items without a field of
    rows, such as clips, are stacked and count as one window each.

    Parameters
    ----------
    items
        Items of `Functor.torch`, or dicts of arrays. A bare array is the rows of ``"data"``.
    rows
        The fields whose first axis runs over windows. Items of `Functor.torch` know them.

    Returns
    -------
    dict
        A tensor for each field, or a list where it holds text.

    Examples
    --------
    >>> items = [{"x": np.zeros((2, 5)), "label": 7}, {"x": np.zeros((1, 5)), "label": 9}]
    >>> batch = tm.collate(items, rows=["x"])
    >>> batch["x"].shape, batch["label"], batch["counts"]
    (torch.Size([3, 5]), tensor([7, 7, 9]), tensor([2, 1]))
    """
    torch = _torch()
    if rows is None:
        if any(isinstance(item, Mapping) and not isinstance(item, _Fields) for item in items):
            raise TypeError(
                "Say which fields hold windows: functools.partial(collate, rows=[...])."
            )
        rows = {name for item in items for name in getattr(item, "framed", ["data"])}
    ids = [getattr(item, "train_id", f"at place {place}") for place, item in enumerate(items)]
    fields = [as_fields(item) for item in items]
    names = dict.fromkeys([name for own in fields for name in own] + list(rows))
    if "counts" in names:
        raise ValueError("collate() adds the field 'counts'. Rename the one that is there.")
    counts = np.array(
        [_windows(own, rows, train_id) for own, train_id in zip(fields, ids, strict=True)], np.int64
    )
    batch = {}
    for name in names:
        values: list[Any] = [own.get(name) for own in fields]
        for place, value in enumerate(values):
            if value is None and counts[place]:
                raise DataError(f"Train {ids[place]} has no {name!r}. Use an inner join.")
        kept = counts.nonzero()[0].tolist()
        if not kept:
            array = np.empty(0)
        elif name in rows:
            stack([values[at][0] for at in kept], [ids[at] for at in kept], name)  # Checks shapes.
            array = concatenate([np.asanyarray(values[at]) for at in kept])
        else:
            array = stack([values[at] for at in kept], [ids[at] for at in kept], name)
            array = array.repeat(counts[kept], axis=0)
        array = _plain(array, name, ids)
        batch[name] = torch.from_numpy(array) if array.dtype.kind in "biufc" else array.tolist()
    return {**batch, "counts": torch.from_numpy(counts)}


def _windows(fields: Mapping[Name, Any], rows: Collection[Name], train_id: object) -> int:
    numbers = {name: 0 if fields.get(name) is None else len(fields[name]) for name in rows}
    if len(set(numbers.values())) > 1:
        raise DataError(
            f"The fields of train {train_id} have different numbers of windows: {numbers}. "
            "Cut them so that they agree."
        )
    return next(iter(numbers.values()), 1)
