"""Telling whether more data has changed what a source gives for the trains that are done.

A train's ID does not tell: a short batch keeps its ID when it fills up, and a step may be given a
threshold that ``source`` has computed from the run so far. So two more things are compared:

- each train's *lineage*, a number that stands for the recorded trains that it is made of;
- the *arguments* of the steps.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from ..functors.columns.ancestry import ancestry, made_from, roots
from ..functors.columns.column import Selection, walk
from ..functors.columns.ids import are_positions
from ..functors.columns.source import Source
from ..functors.fingerprint.entries import digest, fingerprint
from ..functors.runtime.arrays import Array, expand
from ..functors.steps.batches import Groups
from ..functors.steps.concat import chained
from ..functors.steps.step import Step
from .locality import stored_of

# The arguments that lay out trains. They grow with the run, and the lineage stands for them.
_LAYOUT = frozenset({"groups", "ids", "lost", "positions", "sizes"})
_PLAIN = (bool, int, float, complex, str, bytes, slice, range)


class Lineage(NamedTuple):
    """A number for each train, and whether later trains are yet to complete it."""

    numbers: Array
    incomplete: Array

    def at(self, positions: Array) -> Lineage:
        """The lineage of some trains. The position -1 stands for none."""
        numbers = np.append(self.numbers, np.uint64(0))[positions]
        return Lineage(numbers, np.append(self.incomplete, False)[positions])

    def digest(self, positions: Array) -> str:
        return _text_of(self.numbers[positions])


def lineage_of(source: Source, known: dict[int, Lineage] | None = None) -> Lineage:
    """Follow a source's trains back through its steps. `known` has the steps that are done."""
    known = {} if known is None else known
    if id(source) not in known:
        parents = [lineage_of(parent, known) for parent in made_from(source)]
        known[id(source)] = _of_step(source, parents)
    return known[id(source)]


def _of_step(step: Source, parents: list[Lineage]) -> Lineage:
    ids, keywords = step.train_ids, keywords_of(step)
    complete = np.zeros(len(step), bool)
    if not parents:
        return Lineage(_of_leaf(step), complete)
    if "groups" in keywords:
        return _of_groups(keywords["groups"], parents[0], step._parents[0]._present)
    if getattr(step._build, "func", None) is chained:
        numbers = np.concatenate([_mixed(each.numbers, at) for at, each in enumerate(parents)])
        return Lineage(numbers, np.concatenate([each.incomplete for each in parents]))

    if "positions" in keywords:  # A choice of trains, or a join, which has a list for each source.
        positions = keywords["positions"]
        lists = positions if isinstance(positions, list) else [positions]
        parents = [parent.at(own) for parent, own in zip(parents, lists, strict=True)]
    elif not np.array_equal(ids, made_from(step)[0].train_ids):
        # Nothing is known of this step, so each train may draw on any other.
        everything = _number_of(np.concatenate([parent.numbers for parent in parents]))
        return Lineage(np.full(len(step), everything, np.uint64), complete)
    parts = [parent.numbers for parent in parents]
    if "stream" in keywords:  # A user's kernel, which is told the train's position.
        parts.append(np.arange(len(step)))
    incomplete = np.logical_or.reduce([parent.incomplete for parent in parents])
    return Lineage(_mixed(*parts), incomplete)


def _of_leaf(leaf: Source) -> Array:
    """From the IDs, and from text in memory, such as a logbook's. Numbers have their imprints."""
    ids = leaf.train_ids
    parts = [_of_texts(ids.tolist()) if ids.dtype.kind == "U" else ids, leaf._present]
    for column in stored_of(leaf):
        if column.field.dtype.hasobject and not column.files():
            parts.append(_of_texts(column.items(Selection(np.arange(len(leaf))))))
    return _mixed(*parts)


def _of_texts(values: list[object]) -> Array:
    return np.array([_number_of(np.array(repr(value))) for value in values], np.uint64)


def _of_groups(groups: Groups, parent: Lineage, has_data: Array) -> Lineage:
    if not len(groups.sizes):
        return Lineage(np.empty(0, np.uint64), np.empty(0, bool))
    members = parent.at(groups.members)
    slots = expand(groups.sizes)[1]
    numbers = np.add.reduceat(_mixed(members.numbers, slots), groups.first)
    if groups.length is None:
        has_room = groups.sizes < groups.sizes.max()
    else:  # Padding after the newest train, where the next ones may come to stand.
        is_newest = groups.members == has_data.nonzero()[0][-1]
        has_room = np.logical_or.reduceat(is_newest & (slots < groups.length - 1), groups.first)
    incomplete = has_room | np.logical_or.reduceat(members.incomplete, groups.first)
    return Lineage(numbers, incomplete)


def _mixed(*parts: Array | int) -> Array:
    """A hash of each train's numbers. Checkpoints hold it, so it must stay as it is."""
    state = np.zeros(np.shape(parts[0]), np.uint64)
    for part in parts:
        state = (state + np.asarray(part).astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(29)
    return state


def _text_of(array: Array) -> str:
    return hashlib.blake2b(array.tobytes(), digest_size=8).hexdigest()


def _number_of(array: Array) -> int:
    return int(_text_of(array), 16)


def keywords_of(step: Source) -> Mapping[str, Any]:
    """The arguments with which a step makes its columns."""
    return getattr(step._build, "keywords", {})


def counted_files(source: Source) -> list[list[str]]:
    """The files of each column whose IDs only count its trains, and mean nothing without them."""
    found = []
    for leaf in roots(source):
        if leaf._fixed is not None and are_positions(leaf.train_ids):
            columns = walk(leaf._fixed.columns.values())
            found += [list(column.files()) for column in columns if column.files()]
    return found


class Arguments:
    """Gives a digest of the arguments of a source's steps, for one source after another.

    Arguments that are the very objects of the last source are not looked into. That spares hashing
    large constants, and overlooks what a step has since noted in a list of its own.
    """

    def __init__(self) -> None:
        self._last: list[dict[str, Any]] | None = None
        self._digest = ""

    def digest_of(self, source: Source) -> str:
        arguments = [
            {name: value for name, value in keywords_of(step).items() if name not in _LAYOUT}
            for step in ancestry(source)
        ]
        if not _surely_equal(arguments, self._last):
            self._digest = digest(fingerprint(arguments))
        self._last = arguments
        return self._digest


def _surely_equal(one: Any, other: Any, depth: int = 8) -> bool:
    """A quick comparison, which says no where it cannot tell."""
    if one is other:
        return True
    if type(one) is not type(other) or not depth:
        return False
    if isinstance(one, _PLAIN):
        return bool(one == other)
    if type(one) is np.ndarray and not one.dtype.hasobject:
        return one.dtype == other.dtype and np.array_equal(one, other)
    mine, theirs = _members(one), _members(other)
    if mine is None or theirs is None or len(mine) != len(theirs):
        return False
    return all(_surely_equal(*pair, depth - 1) for pair in zip(mine, theirs, strict=True))


def _members(value: object) -> list[Any] | None:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, Step):
        return [vars(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, FunctionType):
        captured = inspect.getclosurevars(value).nonlocals
        return [value.__code__, value.__defaults__, value.__kwdefaults__, captured]
    return None
