"""Several sources as one: in turn, side by side, held, or at random."""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .columns.bundle import Bundle
from .columns.ids import comparable
from .columns.recipe import record
from .columns.source import Item, Items
from .errors import DataError
from .functor import Functor
from .runtime.arrays import Array, starts
from .runtime.public import suggests_options
from .sources.adapters import trains
from .sources.join import side_by_side
from .steps import hold as holding
from .steps import order
from .steps.arguments import count, summary
from .steps.concat import chained, with_source_labels
from .streams import items as item_steps
from .streams.epochs import Epoch, Opener
from .streams.stream import Stream

_DRAWS = 1024


@suggests_options()
def concat(sources: Iterable[Any] | Mapping[Any, Any], *, label: str | None = None) -> Any:
    """The trains of several sources, such as runs, one source after another.

    The sources need the same fields, with rows of the same shape. Trains keep their IDs, even
    where these recur. The result is a `Functor`, or a `Stream` if any source is one.

    Parameters
    ----------
    sources
        A list of sources. With `label`, it may be a dict from numbers or strings to sources.
    label
        The name of a further field, which tells each train's source: its key in the dict, or its
        position in the list. Kernels get it too, so a bare field becomes ``"data"`` in a dict.

    Examples
    --------
    >>> a, b = tm.trains([1, 2], train_ids=[10, 11]), tm.trains([4], train_ids=[50])
    >>> list(tm.concat([a, b]))
    [(0, 10, 1), (1, 11, 2), (2, 50, 4)]
    >>> runs = tm.concat({42: a, 43: b}, label="run")
    >>> total = tm.reduce({"s": tm.Sum(by="run")}, runs)["s"]["sum"]
    >>> total["run"].values, total.values
    (array([42, 43]), array([3, 4]))
    """
    if label is not None and not isinstance(label, str):
        raise TypeError(f"label= is the name of a field, such as 'run', not {label!r}.")
    keys = None
    if isinstance(sources, Mapping):
        if label is None:
            raise TypeError(
                "Expected a list of sources, not a single dict. To keep its keys as a field, "
                "pass label='run'."
            )
        keys, sources = list(sources), list(sources.values())
    parts, functors = _wrapped(sources)
    labels = _source_labels(keys or range(len(parts)))
    if functors:
        try:
            joined = _concat(functors, "concat")
        except DataError as error:
            for number, key in enumerate(keys or ()):
                if re.search(rf"ource {number}\b", str(error)):
                    error.add_note(f"Source {number} is {label} {key}.")
            raise
        if label is None:
            return joined
        sizes = np.array([len(part) for part in functors])
        build = functools.partial(with_source_labels, name=label, labels=labels, sizes=sizes)
        labelled = joined._derive(build, "")
        labelled._depth = joined._depth  # The label changes no random number of a later step.
        record(labelled, "concat", [joined], label=label, keys=labels, sizes=sizes)
        return labelled
    for part in parts[:-1]:
        _stream(part)._must_end("followed by another source")
    if label is not None:
        why = next(part._why for part in parts if isinstance(part, Stream))
        streams = [Stream._of(part, why) if isinstance(part, Functor) else part for part in parts]
        pairs = builtins.zip(streams, labels, strict=True)
        parts = [stream._call("", item_steps.with_label, label, key) for stream, key in pairs]
    return _combined(_in_turn, parts, "concat", _stream(parts[-1])._endless)


def _source_labels(keys: Sequence[object]) -> Array:
    """The keys of `concat` as an array. NumPy would turn a mixture into text."""
    if all(isinstance(key, str) for key in keys):
        return np.array(keys, object)
    if all(isinstance(key, numbers.Real | np.bool_) and key == key for key in keys):
        return np.array(keys)
    raise TypeError(f"The keys must be all numbers or all strings, not {summary(list(keys))}.")


@suggests_options()
def zip(sources: Mapping[str, Any], *, strict: bool = True) -> Any:
    """Pair the trains of several sources by position, whatever their IDs.

    Fields are named as in a join, and trains get the first source's IDs. A train that one source
    drops is dropped from all, and one that lacks data there has None. The result is a `Functor`,
    or a `Stream` if any source is one; items are then paired as they come.

    Parameters
    ----------
    sources
        A dict from names to sources.
    strict
        Refuse sources of unequal lengths, apart from endless ones. Otherwise the shortest decides.

    Examples
    --------
    >>> list(tm.zip({"x": tm.trains([1, 2], train_ids=[10, 11]), "label": ["a", "b"]}))
    [(0, 10, {'x': 1, 'label': 'a'}), (1, 11, {'x': 2, 'label': 'b'})]
    """
    if not isinstance(sources, Mapping) or not all(isinstance(key, str) for key in sources):
        raise TypeError("zip needs a dict from names, as strings, to sources.")
    keys = list(sources)
    parts, functors = _wrapped(list(sources.values()))
    if not functors:
        ends = [not _stream(part)._endless for part in parts]
        run = functools.partial(_side_by_side, keys=keys, must_end=ends if strict else None)
        return _combined(run, parts, "zip", not any(ends))
    lengths = {key: len(part) for key, part in builtins.zip(keys, functors, strict=True)}
    size = min(lengths.values())
    if strict and size != max(lengths.values()):
        raise ValueError(
            f"The sources differ in length: {lengths}. Pass strict=False to stop at the shortest, "
            "or join them by ID with tm.trains({...})."
        )
    functors = [part if len(part) == size else part[:size] for part in functors]
    zipped = Functor(
        functors[0].train_ids,
        functools.partial(_zipped, keys=keys),
        f"zip of {', '.join(keys)}",
        functors,
        present=np.logical_or.reduce([part._present for part in functors]),
    )
    record(zipped, "zip", functors, names=keys)
    return zipped


def hold(source: Any) -> Functor:
    """Mark a source, so that a join gives each train its latest value at or before that train.

    This suits slow channels and logbooks. Each field holds its own last value, and passes over
    NaN and empty cells. Trains before the first value have none, and follow ``join=``. A held
    source adds no trains to the join.

    Examples
    --------
    >>> sample = tm.trains(["water", "lysozyme"], train_ids=[11, 13])
    >>> signal = tm.trains([1, 2, 3, 4, 5], train_ids=[10, 11, 12, 13, 14])
    >>> joined = tm.trains({"signal": signal, "sample": tm.hold(sample)})
    >>> [(train_id, data["sample"]) for index, train_id, data in joined]
    [(11, 'water'), (12, 'water'), (13, 'lysozyme'), (14, 'lysozyme')]
    """
    functor = trains(source)
    held = functor._derive(functools.partial(holding.hold), ".hold()")
    record(held, "hold", [functor])
    held._held = True
    return held


@suggests_options()
def choose(
    sources: Iterable[Any], weights: Any = None, *, size: int | None = None, seed: int = 0
) -> Any:
    """Take each train from a source that is drawn at random. A source that runs out starts again.

    Parameters
    ----------
    sources
        A list of sources with the same fields.
    weights
        How often each is drawn, in any scale. They are equal by default.
    size
        The number of trains. With it the result is a `Functor`, unless a source is a stream or
        may drop trains. Without it the result is an endless `Stream`.
    seed
        Fixes the draws.

    Examples
    --------
    >>> balanced = tm.choose([["hit"] * 10, ["blank"] * 990], size=1000, seed=1)
    >>> 450 < sum(data == "hit" for index, train_id, data in balanced) < 550
    True
    """
    parts, functors = _wrapped(sources)
    seed = count(seed, "seed", 0)
    odds = np.ones(len(parts)) if weights is None else np.array(weights, float)
    if odds.shape != (len(parts),) or not ((odds >= 0).all() and 0 < odds.sum() < np.inf):
        raise ValueError(
            f"weights must be {len(parts)} finite numbers, none negative and not all 0: {weights}"
        )
    odds /= odds.sum()
    for number, part in enumerate(parts):
        if odds[number] and isinstance(part, Functor) and not part._with_data().any():
            raise ValueError(f"Source {number} has no data to choose. Give it the weight 0.")
    if size is None or not functors or any(part._drops for part in functors):
        run = functools.partial(_drawn_from, name="choose", seed=seed, odds=odds)
        stream = _combined(run, [_stream(part).repeat() for part in parts], "choose", True)
        stream._why = "tm.choose() gives a functor only with size=, from sources that drop nothing."
        return stream if size is None else stream.cycle(size)
    size = order.entries(count(size, "size", 0))
    drawn = order.generator("choose", seed, 0).choice(len(parts), size, p=odds)
    lists = [
        order.cycled(part._with_data().nonzero()[0], int(number))
        for part, number in builtins.zip(
            functors, np.bincount(drawn, None, len(parts)), strict=True
        )
    ]
    return _interleaved(functors, lists, drawn, "choose")


@suggests_options()
def mix(sources: Iterable[Any], *, seed: int = 0) -> Any:
    """Interleave sources at random, so that each train comes once and each source keeps its order.

    The result is a `Functor`, in which each source is spread evenly. If any source is a stream,
    so is the result, and each item is drawn with equal odds from the sources that have some left.

    Parameters
    ----------
    sources
        A list of sources with the same fields.
    seed
        Fixes the order.

    Examples
    --------
    >>> mixed = [data for index, train_id, data in tm.mix([[1, 2, 3], [10, 20]], seed=1)]
    >>> [x for x in mixed if x < 10], len(mixed)
    ([1, 2, 3], 5)
    """
    parts, functors = _wrapped(sources)
    seed = count(seed, "seed", 0)
    if not functors:
        for part in parts:
            _stream(part)._must_end("mixed so that each item comes once")
        run = functools.partial(_drawn_from, name="mix", seed=seed, odds=None)
        return _combined(run, parts, "mix", False)
    lists = [np.arange(len(part)) for part in functors]
    drawn = np.arange(len(lists)).repeat([len(own) for own in lists])
    return _interleaved(functors, lists, order.generator("mix", seed).permutation(drawn), "mix")


def _wrapped(sources: Iterable[Any]) -> tuple[list[Functor | Stream], list[Functor]]:
    """The sources, and the same again if they are all functors."""
    if isinstance(sources, Functor | Stream | Mapping | str) or hasattr(sources, "train_ids"):
        raise TypeError(f"Expected a list of sources, not a single {type(sources).__name__}.")
    parts = [source if isinstance(source, Stream) else trains(source) for source in sources]
    if not parts:
        raise ValueError("There must be at least one source.")
    functors = [part for part in parts if isinstance(part, Functor)]
    return parts, functors if len(functors) == len(parts) else []


def _concat(parts: Sequence[Functor], name: str) -> Functor:
    order.entries(sum(map(len, parts)))
    ids = np.concatenate(comparable([part.train_ids for part in parts]))
    present = np.concatenate([part._present for part in parts])
    label = f"{name} of {len(parts)} sources"
    joined = Functor(ids, functools.partial(chained, ids=ids), label, parts, present=present)
    record(joined, "concat", parts)
    return joined


def _interleaved(parts: Sequence[Functor], lists: list[Array], drawn: Array, name: str) -> Functor:
    """Train ``i`` is the next in the list of source ``drawn[i]``."""
    first = starts(np.array([len(part) for part in parts]))
    positions = np.empty(len(drawn), np.int64)
    positions[np.argsort(drawn, kind="stable")] = np.concatenate(
        [own + start for own, start in builtins.zip(lists, first, strict=True)]
    )
    return _concat(parts, name)._take(positions, "")


def _zipped(*bundles: Bundle, keys: list[str]) -> Bundle:
    return side_by_side(dict(builtins.zip(keys, bundles, strict=True)), len(keys), {}, {})


def _stream(part: Functor | Stream) -> Stream:
    return part if isinstance(part, Stream) else part.stream()


def _combined(run: Any, parts: Sequence[Functor | Stream], name: str, endless: bool) -> Stream:
    streams = [_stream(part) for part in parts]
    opener = functools.partial(_opened, run, [stream._open for stream in streams])
    why = next(part._why for part in parts if isinstance(part, Stream))
    return Stream(opener, f"{name} of {len(parts)} sources", why, streams, endless)


def _opened(combine: Any, openers: Sequence[Opener], run: Epoch) -> Items:
    with contextlib.ExitStack() as stack:
        opened = [opener(run.turn(number, "source")) for number, opener in enumerate(openers)]
        for items in opened:
            stack.callback(items.close)
        yield from combine(opened, run)


def _in_turn(opened: list[Items], run: Epoch) -> Iterable[Item]:
    return itertools.chain(*opened)


def _side_by_side(
    opened: list[Items], run: Epoch, keys: list[str], must_end: list[bool] | None
) -> Items:
    for number in itertools.count():
        items = [next(own, None) for own in opened]
        found = [item for item in items if item is not None]
        if len(found) < len(items):
            for at, item in enumerate(items):
                if must_end and must_end[at] and item is not None:
                    raise ValueError(
                        f"Source {keys[items.index(None)]!r} ends after {number} items, but "
                        f"{keys[at]!r} goes on. Pass strict=False to stop at the shortest."
                    )
            return
        data = item_steps.side_by_side(
            {key: item[2] for key, item in builtins.zip(keys, found, strict=True)}
        )
        yield number, found[0][1], data


def _drawn_from(opened: list[Items], run: Epoch, name: str, seed: int, odds: Array | None) -> Items:
    """Items of streams that are drawn at random. Only endless ones can have `odds`."""
    generator, left = order.generator(name, seed, run.seed), list(opened)
    while left:
        if odds is None:
            draws = [int(generator.integers(len(left)))]
        else:
            draws = generator.choice(len(left), _DRAWS, p=odds).tolist()
        for number in draws:
            item = next(left[number], None)
            if item is None:
                del left[number]
            else:
                yield item
