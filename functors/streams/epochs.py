"""One pass over a stream: where it reads from, and what each step does to its items."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.bundle import Bundle, FieldError, cut, train_bytes
from ..columns.column import Gap, Selection, walk
from ..columns.field import Name
from ..columns.objects import Rows, as_array
from ..columns.source import Source
from ..errors import near_matches
from ..runtime.arrays import Array
from ..runtime.buffers import private_copy
from ..runtime.handles import close_files
from ..runtime.scope import Scope, current
from ..steps import order
from ..steps.fields import renamed
from ..steps.stack import merge

Item = tuple[int, Any, Any]
Items = Generator[Item, None, None]

_TRAINS_AT_ONCE = 256


def prepared(bundle: Bundle) -> Bundle:
    """The bundle, once its columns are ready to be read."""
    for column in walk(bundle.used()):
        column.prepare()
    return bundle


def item_bytes(bundle: Bundle) -> Array:
    """For each train, the bytes that are read or the bytes that come out, whichever is more."""
    made = np.zeros(len(bundle.ids), np.int64)
    for column in bundle.used():
        made += column.field.nbytes * (1 if column.counts is None else column.counts)
    return np.maximum(made, train_bytes(bundle.used(), len(made)))


def as_items(bundle: Bundle, index: Array, found: list[Any]) -> Iterator[Item]:
    """``(index, train_id, data)`` for those of a block's trains that have data."""
    items = zip(index.tolist(), bundle.ids[index].tolist(), found, strict=True)
    return (item for item in items if not isinstance(item[2], Gap))


def read_here(source: Source, positions: Array, seed: int) -> Items:
    if not len(positions):
        return
    try:
        bundle, scope = prepared(source._bind()), Scope(seed)
        most = 1 if any(column.traits.opaque for column in bundle.used()) else _TRAINS_AT_ONCE
        for block in cut(item_bytes(bundle)[positions], most=most):
            index = positions[block]
            yield from as_items(bundle, index, bundle.items(Selection(index, scope=scope)))
    finally:
        close_files()


@dataclasses.dataclass(frozen=True)
class Pass:
    """What the consumer tells the steps before it: the seed, and who reads the functors.

    A `trial` pass leaves no trace on the later ones.
    """

    seed: int = 0
    read: Callable[[Source, Array, int], Items] = read_here
    trial: bool = False

    def turn(self, number: int, purpose: object) -> Pass:
        return dataclasses.replace(self, seed=order.reseed(self.seed, number, purpose))


Opener = Callable[[Pass], Items]


def read(source: Source, shuffle: int | None, run: Pass) -> Items:
    positions = np.arange(len(source))
    if shuffle is not None:
        positions = order.shuffled(len(source), shuffle, run.seed)
    return run.read(source, positions, run.seed)


def through(
    parent: Opener, step: Callable[[Iterator[Item], Pass], Iterator[Item]], run: Pass
) -> Items:
    """Run a step on a pass, and stop the pass's workers as soon as the step ends or fails."""
    with contextlib.closing(parent(run)) as items:
        yield from step(items, run)


def with_options(parent: Opener, run: Pass, **options: Any) -> Items:
    return parent(dataclasses.replace(run, **options))


def repeat(parent: Opener, times: int | None, depth: int, run: Pass) -> Items:
    for number in itertools.count() if times is None else range(times):
        with contextlib.closing(parent(run.turn(number, depth))) as items:
            first = next(items, None)
            if first is None and times is None:
                raise ValueError("A source without data cannot be cycled.")
            if first is not None:
                yield first
                yield from items


def head(items: Iterator[Item], run: Pass, size: int) -> Iterator[Item]:
    return itertools.islice(items, size)


class Resumed:
    """Each pass gives the next `size` items of one endless pass."""

    def __init__(self, parent: Opener, size: int) -> None:
        self.parent = parent
        self.size = size
        self.items: Items | None = None

    def __call__(self, run: Pass) -> Items:
        if run.trial:
            yield from through(self.parent, functools.partial(head, size=self.size), run)
            return
        if self.items is None:
            self.items = self.parent(run)
        for _ in range(self.size):
            item = next(self.items, None)
            if item is None:
                raise RuntimeError("An earlier pass failed, so this one cannot go on from it.")
            yield item


def repeat_each(items: Iterator[Item], run: Pass, times: int) -> Items:
    for item in items:
        for _ in range(times - 1):
            yield _copy(item)
        yield item


def _copy(item: Item) -> Item:
    return item[0], item[1], private_copy(item[2])


def shuffle(items: Iterator[Item], run: Pass, seed: int, size: int, reuse: int) -> Items:
    """Hold `size` items, and give one at random until it has come `reuse` times."""
    generator = order.generator("buffer", seed, run.seed)
    held = [(item, reuse) for item in itertools.islice(items, size)]
    while held:
        at = int(generator.integers(len(held)))
        item, left = held[at]
        if left > 1:
            held[at] = item, left - 1
            yield _copy(item)
            continue
        yield item
        following = next(items, None)
        held[at] = held[-1] if following is None else (following, reuse)
        if following is None:
            held.pop()


def batch(
    items: Iterator[Item],
    run: Pass,
    size: int,
    remainder: bool,
    stacked: bool,
    by_shape: bool | Name,
) -> Items:
    def key(data: Any) -> Hashable:
        if isinstance(by_shape, bool):
            return by_shape and _shapes(data)
        return _shapes(_get(data, by_shape))

    keyed = ((key(item[2]), item) for item in items)
    for number, members in enumerate(order.batches(keyed, size, remainder)):
        _, ids, values = zip(*members, strict=True)
        yield number, ids[0], merge(values, ids, stacked)


def _shapes(data: Any) -> Hashable:
    if isinstance(data, Mapping):
        return frozenset((name, _shapes(value)) for name, value in data.items())
    return None if data is None else as_array(data).shape


def call(items: Iterator[Item], run: Pass, kernel: Callable[..., Any], depth: int) -> Items:
    """Replace each item's data by what the kernel returns, or drop the item for None."""
    scope = Scope(run.seed)
    for number, (index, train_id, data) in enumerate(items):
        outer, current.scope = current.scope, scope
        scope.enter(index, ("stream", number, depth))
        try:
            value = kernel(index, train_id, data)
        except Exception as error:
            error.add_note(f"Raised for index {index}, train {train_id}.")
            raise
        finally:
            current.scope = outer
        if value is not None:
            yield index, train_id, value


def applied(kernel: Callable[..., Any], index: int, train_id: Any, data: Any) -> Any:
    value = kernel(index, train_id, private_copy(data))
    if isinstance(value, Mapping):
        return {**as_fields(data), **{name: _kept(each) for name, each in value.items()}}
    return _kept(value)


def _kept(value: Any) -> Any:
    return private_copy(value.array if isinstance(value, Rows) else value)


def field_applied(
    function: Callable[[Any], Any], field: Name | None, index: int, train_id: Any, data: Any
) -> Any:
    old = _get(data, field)
    if old is None:
        return data
    value = _kept(function(old))
    if value is None or not isinstance(data, Mapping):
        return value
    return _put(dict(data), _resolve(data, field), value)


def kept_if(
    predicate: Callable[..., Any], field: Name | None, index: int, train_id: Any, data: Any
) -> Any:
    tested = data if field is None else _get(data, field)
    return data if tested is not None and predicate(index, train_id, private_copy(tested)) else None


def selected(fields: Sequence[Name], index: int, train_id: Any, data: Any) -> Any:
    values = {_resolve(data, field): _get(data, field) for field in fields}
    if not isinstance(data, Mapping):
        return data
    chosen: dict[Any, Any] = {}
    for name, value in values.items():
        _put(chosen, name, value)
    return None if all(value is None for value in values.values()) else chosen


def with_names(names: Mapping[Name, str], index: int, train_id: Any, data: Any) -> Any:
    fields = as_fields(data)
    changes: dict[Name, Name] = {_resolve(data, old): new for old, new in names.items()}
    if not all(old in fields for old in changes):
        raise FieldError("Rename a (source, key) field before the step that makes the stream.")
    if not isinstance(data, Mapping) and changes.get("data", "data") == "data":
        return data
    return dict(zip(renamed(list(fields), changes), fields.values(), strict=True))


def with_id(name: str, index: int, train_id: Any, data: Any) -> Any:
    if name in as_fields(data):
        raise FieldError(f"There is a field {name!r} already. Give with_ids() another name.")
    return {**as_fields(data), name: train_id}


def as_fields(data: Any) -> Mapping[Any, Any]:
    """An item's data as a dict. A bare value is the field ``"data"``."""
    return data if isinstance(data, Mapping) else {"data": data}


def _resolve(data: Any, field: Name | None) -> Name:
    fields = as_fields(data)
    name = "data" if field is None else field
    if name in fields or (isinstance(name, tuple) and name[0] in fields):
        return name
    if name == "data" and len(fields) == 1:
        only: Name = next(iter(fields))
        return only
    raise FieldError(f"There is no field {name!r}. {near_matches(name, fields)}")


def _get(data: Any, field: Name | None) -> Any:
    name, fields = _resolve(data, field), as_fields(data)
    return fields[name] if name in fields else fields[name[0]].get(name[1])


def _put(fields: dict[Any, Any], name: Name, value: Any) -> dict[Any, Any]:
    if isinstance(name, tuple):
        fields[name[0]] = {**fields.get(name[0], {}), name[1]: value}
    else:
        fields[name] = value
    return fields
