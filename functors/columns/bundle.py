"""A bundle: the train IDs and named columns of a source, once all its fields are known."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from ..runtime.arrays import Array, occurrences
from ..runtime.buffers import private_copy, scratch
from .column import Column, Gap, Selection, Values
from .field import Name
from .identity import Identity
from .names import FieldError, Names
from .program import Program, blocks_of
from .reindex import Take, flags
from .stored import array_column

T = TypeVar("T")

# What is read at once: enough to hide Python's overhead, and little enough to stay in the cache.
BLOCK_BYTES = 4 << 20
BLOCK_ROWS = 1 << 16


class Prober(Protocol):
    def __call__(
        self, trial: Callable[[Selection], T | None], bundle: Bundle, positions: Array
    ) -> T | None:
        """Run `trial` on one train after another, and give its first answer that is not None."""


def probe_here(
    trial: Callable[[Selection], T | None], bundle: Bundle, positions: Array
) -> T | None:
    """The prober that runs in the calling process."""
    for at in range(len(positions)):
        answer = trial(Selection(positions[at : at + 1]))
        if answer is not None:
            return answer
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Bundle:
    """Named columns over the same trains.

    Attributes
    ----------
    form
        How a kernel gets a train: the lone field ``"bare"``, a ``"dict"`` with None for absent
        fields, a ``"sparse"`` dict that leaves them out, or ``"nested"`` as EXtra-data does.
    hidden
        Fields that steps and reducers can name, but that kernels do not get.
    aliases
        Further names for fields.
    dropped
        A computed flag for each train that a step has dropped.
    lost
        For each source of a join, how many trains it had no data for.
    fields_unknown
        Whether a step never gave a value, so that its fields are unknown and any name is empty.
    identities
        The places and pulse IDs of fields that cannot tell them; see `columns.frames`.
    unpaired
        For each source of a join by pulse, how many of its frames had no partner.
    """

    ids: Array
    columns: Mapping[Name, Column]
    form: Literal["bare", "dict", "sparse", "nested"] = "dict"
    hidden: frozenset[Name] = frozenset()
    aliases: Mapping[Name, Name] = dataclasses.field(default_factory=dict)
    dropped: Column | None = None
    lost: Mapping[str, int] = dataclasses.field(default_factory=dict)
    fields_unknown: bool = False
    identities: Mapping[Name, Identity] = dataclasses.field(default_factory=dict)
    unpaired: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def visible(self) -> list[Name]:
        return [name for name in self.columns if name not in self.hidden]

    @functools.cached_property
    def again(self) -> Array:
        """For each train, how often its ID has come before."""
        if (self.ids[1:] > self.ids[:-1]).all():
            return np.zeros(len(self.ids), np.int64)
        return occurrences(self.ids)

    @functools.cached_property
    def names(self) -> Names:
        return Names(self.columns, self.hidden, self.aliases)

    def find(self, name: Name) -> Name | None:
        """The field that a name or alias stands for, if any."""
        return self.names.find(name)

    def resolve(self, name: Name | None) -> Name:
        """The field that a user means. None and ``"data"`` also stand for the only field."""
        try:
            return self.names.resolve(name)
        except FieldError:
            if self.fields_unknown:
                return name or "data"
            raise

    def column(self, name: Name | None) -> Column:
        found = self.columns.get(self.resolve(name))
        return found or array_column(np.empty(0), np.zeros(len(self.ids), np.int64))

    def sibling(self, name: Name, key: str) -> Name | None:
        """The field called `key` that came from the same source as `name`, or else any `key`."""
        return self.names.sibling(name, key)

    def present(self) -> Array:
        """For each train, whether it may have data."""
        result = np.zeros(len(self.ids), bool)
        for name in self.visible:
            counts = self.columns[name].counts
            result |= True if counts is None else counts > 0
        return result

    def uneven(self) -> bool:
        """Whether some train has some of the fields, but not all."""
        present = self.present()
        counts = (self.columns[name].counts for name in self.visible)
        return any(own is not None and ((own > 0) != present).any() for own in counts)

    def used(self) -> list[Column]:
        """The columns that `items` reads."""
        columns = [self.columns[name] for name in self.visible]
        return columns if self.dropped is None else [*columns, self.dropped]

    def take(self, positions: Array, ids: Array | None = None) -> Bundle:
        """The bundle of these trains. Position -1 is a train without data, and needs `ids`."""
        change = Take(positions)
        return dataclasses.replace(
            self,
            ids=self.ids[positions] if ids is None else ids,
            columns={name: change.apply(column) for name, column in self.columns.items()},
            dropped=self.dropped and change.apply(self.dropped),
            identities={name: each.changed(change.apply) for name, each in self.identities.items()},
        )

    def items(self, selection: Selection) -> list[Any]:
        """What a kernel gets for each selected train, or the `Gap` that says why it gets none."""
        return self._items(selection, writable=True)

    def items_to_copy(self, selection: Selection) -> list[Any]:
        """`items` for a reader that copies them itself. Broadcast masks are left read-only."""
        return self._items(selection, writable=False)

    def _items(self, selection: Selection, writable: bool) -> list[Any]:
        columns = [self.columns[name] for name in self.visible]
        computed = compute_in_blocks(columns, selection)
        lists = [
            Column.items(column, selection) if column in computed else column.items(selection)
            for column in columns
        ]
        for at, field in enumerate(column.field for column in columns):
            may_be_mask = field.dtype.kind in "bu" and (field.framed or field.shape)
            if writable and may_be_mask:
                lists[at] = [_writable(item) for item in lists[at]]
        if not lists:
            items: list[Any] = [Gap.MISSING] * len(selection)
        elif self.form == "bare":
            items = list(lists[0])
        elif self.form == "nested":
            items = self._nest(lists, self.ids[selection.index].tolist())
        else:
            items = [self._gather(values) for values in zip(*lists, strict=True)]
        if self.dropped is not None:
            for entry in flags(self.dropped, selection).nonzero()[0]:
                items[entry] = Gap.DROPPED
        return items

    def _gather(self, values: Sequence[Any]) -> dict[Name, Any] | Gap:
        missing = Gap.MISSING
        pairs = zip(self.visible, values, strict=True)
        found = {name: value for name, value in pairs if value is not missing}
        if not found:
            return missing
        if self.form == "sparse" or len(found) == len(values):
            return found
        return {name: found.get(name) for name in self.visible}

    def _nest(self, lists: list[list[Any]], ids: list[Any]) -> list[Any]:
        missing = Gap.MISSING
        items: list[Any] = [{} for _ in ids]
        found = [False] * len(ids)
        sources: dict[str, list[Any]] = {}
        for name, values in zip(self.visible, lists, strict=True):
            targets, key = items, name
            if not isinstance(name, str):
                source, key = name
                if source not in sources:
                    sources[source] = [
                        {"metadata": {"source": source, "timestamp.tid": train_id}}
                        for train_id in ids
                    ]
                    for item, nested in zip(items, sources[source], strict=True):
                        item[source] = nested
                targets = sources[source]
            for entry, value in enumerate(values):
                if value is not missing:
                    targets[entry][key] = value
                    found[entry] = True
        return [item if there else missing for item, there in zip(items, found, strict=True)]


def _writable(item: object) -> object:
    if isinstance(item, np.ndarray) and not item.flags.writeable:
        return private_copy(item)
    return item


def compute_in_blocks(columns: Sequence[Column], trains: Selection) -> list[Column]:
    """Run the steps behind these columns as one program, so that `trains` has their values.

    A train may be gigabytes. This way it passes through the steps a few frames at a time, and only
    the outputs are ever held whole.

    Returns
    -------
    list
        The columns that were worked out. Others are small, or tell their rows only when read.
    """
    large = [each for each in columns if _can_go_in_blocks(each) and not trains.has(each)]
    lead = next((each for each in large if each.traits.computes), None)
    if lead is None or lead.counts is None or trains.row is not None:
        return []
    counts, rows = lead.counts[trains.index], trains.single_rows(lead.counts)
    # Each module costs a few calls for each block, which a lone frame would not outweigh.
    block_rows = max(BLOCK_BYTES // (2 * lead.traits.largest_row), 4)
    if len(rows) <= block_rows:
        return []

    program, gathered = Program(), {}
    for column in large:
        if column.counts is not None and np.array_equal(column.counts[trains.index], counts):
            whole = scratch((len(rows), *column.field.shape), column.field.dtype)
            gathered[column] = program.gather(column.buffer_in(program, rows), whole)
    for block in blocks_of(len(rows), block_rows):
        program.run(block)
    for column, values in gathered.items():
        trains.put(column, Values(values.array, counts))
    return list(gathered)


def _can_go_in_blocks(column: Column) -> bool:
    is_read = column.counts is not None and not column.traits.slight and bool(column.reads())
    return is_read and not column.zero_part and column.field.dtype.kind in "biufc"


def train_bytes(columns: Sequence[Column], trains: int) -> Array:
    """The uncompressed bytes that each train costs when these columns are read together."""
    reads = {key: cost for column in columns for key, cost in column.reads().items()}
    return sum(reads.values(), np.zeros(trains, np.int64))


def cut(costs: Array, most_bytes: int = BLOCK_BYTES, most: int = BLOCK_ROWS) -> list[slice]:
    """Runs of entries that each stay within both limits, or hold a single entry."""
    total = costs.cumsum()
    blocks, start = [], 0
    while start < len(costs):
        limit = total[start] - costs[start] + most_bytes
        stop = min(max(int(total.searchsorted(limit, "right")), start + 1), start + most)
        blocks.append(slice(start, stop))
        start = stop
    return blocks
