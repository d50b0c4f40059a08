"""One pass over a stream: where it reads from, and its repeats, shuffles and batches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np

from ..columns.field import Name
from ..columns.objects import as_array
from ..columns.source import Item, Items, Kernel, Source, read_trains
from ..runtime.arrays import Array
from ..runtime.buffers import private_copy
from ..runtime.workspace import Scope, current
from ..steps import order
from ..steps.stack import merge
from .items import Aliases, resolve, value_of

Reader = Callable[[Source, Array, int], Items]


@dataclasses.dataclass(frozen=True)
class Epoch:
    """What the consumer tells the steps before it: the seed, and who reads the functors.

    A `trial` pass leaves no trace on the later ones.
    """

    seed: int = 0
    read: Reader = read_trains
    trial: bool = False

    def turn(self, number: int, purpose: object) -> Epoch:
        return dataclasses.replace(self, seed=order.reseed(self.seed, number, purpose))


Opener = Callable[[Epoch], Items]


def read(source: Source, shuffle: int | None, run: Epoch) -> Items:
    positions = np.arange(len(source))
    if shuffle is not None:
        positions = order.shuffled(len(source), shuffle, run.seed)
    return run.read(source, positions, run.seed)


def through(
    parent: Opener, step: Callable[[Iterator[Item], Epoch], Iterator[Item]], run: Epoch
) -> Items:
    """Run a step on a pass, and stop the pass's workers as soon as the step ends or fails."""
    with contextlib.closing(parent(run)) as items:
        yield from step(items, run)


def with_reader(parent: Opener, reader: Reader, run: Epoch) -> Items:
    return parent(dataclasses.replace(run, read=reader))


def repeat(parent: Opener, times: int | None, depth: int, run: Epoch) -> Items:
    for number in itertools.count() if times is None else range(times):
        with contextlib.closing(parent(run.turn(number, depth))) as items:
            first = next(items, None)
            if first is None and times is None:
                raise ValueError("A source without data cannot be cycled.")
            if first is not None:
                yield first
                yield from items


def head(items: Iterator[Item], run: Epoch, size: int) -> Iterator[Item]:
    return itertools.islice(items, size)


class Resumed:
    """Each pass gives the next `size` items of one endless pass."""

    def __init__(self, parent: Opener, size: int) -> None:
        self.parent = parent
        self.size = size
        self.items: Items | None = None

    def __call__(self, run: Epoch) -> Items:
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


def repeat_each(items: Iterator[Item], run: Epoch, times: int) -> Items:
    for item in items:
        for _ in range(times - 1):
            yield _copy(item)
        yield item


def _copy(item: Item) -> Item:
    return item[0], item[1], private_copy(item[2])


def shuffle(items: Iterator[Item], run: Epoch, seed: int, size: int, reuse: int) -> Items:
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
    run: Epoch,
    size: int,
    remainder: bool,
    stacked: bool,
    by_shape: bool | Name,
    aliases: Aliases,
) -> Items:
    def key(data: object) -> Hashable:
        if isinstance(by_shape, bool):
            return by_shape and _shapes(data)
        return _shapes(value_of(data, resolve(data, by_shape, aliases)))

    keyed = ((key(item[2]), item) for item in items)
    for number, members in enumerate(order.batches(keyed, size, remainder)):
        _, ids, values = zip(*members, strict=True)
        yield number, ids[0], merge(values, ids, stacked)


def _shapes(data: object) -> Hashable:
    if isinstance(data, Mapping):
        return frozenset((name, _shapes(value)) for name, value in data.items())
    return None if data is None else as_array(data).shape


def call(items: Iterator[Item], run: Epoch, kernel: Kernel, depth: int) -> Items:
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
