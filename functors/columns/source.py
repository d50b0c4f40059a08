"""Train IDs with a recipe for their columns, and the one loop over trains."""

from __future__ import annotations

import functools
import html
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

import numpy as np
import pasha.functor

from ..errors import DataError
from ..runtime.arrays import Array
from ..runtime.public import suggests_options
from ..runtime.versions import Learnt
from ..runtime.workspace import Scope, Workspace, own_loop, workspace
from .bundle import Bundle, Prober, cut, probe_here, train_bytes
from .column import Column, Gap, Selection, walk
from .events import is_about_frames
from .field import Field, Name

MOST_STEPS = 64
TRAINS_AT_ONCE = 256
_FIELDS_SHOWN = 20
# For those who take a source for an array.
_INSTEAD = {
    **dict.fromkeys(["shape", "dtype"], "See its .fields and its len()."),
    **dict.fromkeys(
        ["sum", "mean", "std", "min", "max"],
        "Use a reducer, as in tm.reduce({'image': tm.MeanStd()}, source).",
    ),
    "map": "Use source.apply(kernel), or tm.map(kernel, source).",
}

T = TypeVar("T")
S = TypeVar("S", bound="Source")
P = ParamSpec("P")
TrainId = int | str
# A train as users get it: (index, train_id, data). What the last two are is the source's matter.
Item = tuple[int, Any, Any]
Items = Generator[Item, None, None]
Kernel = Callable[[int, Any, Any], Any]


class Source(pasha.functor.Functor):  # type: ignore[misc]
    """Train IDs, and a recipe for the bundle of columns behind them.

    The recipe is ``build(*bundles of the parents)``. It is followed at once, so that mistakes
    show where they are made, unless it or a parent's `probes`: runs a user's function to learn
    its fields, for which it also gets ``probe=``.

    Parameters
    ----------
    present
        The trains that may have data.
    drops
        Whether a user's function may drop trains when they are read.
    empties
        Whether following the recipe may show that some of the `present` trains have no data.
    """

    def __init__(
        self,
        ids: Array,
        build: Callable[..., Bundle],
        label: str,
        parents: Sequence[Source] = (),
        *,
        present: Array | None = None,
        probes: bool = False,
        drops: bool = False,
        empties: bool = False,
    ) -> None:
        self._depth: int = max((parent._depth + 1 for parent in parents), default=0)
        if self._depth > MOST_STEPS:
            raise ValueError(
                f"A source can be at most {MOST_STEPS} steps deep. Combine steps, or join or "
                "concatenate many sources in one call."
            )
        self._ids = ids.view()
        self._ids.flags.writeable = False
        self._build = build
        self._label = label
        self._parents = tuple(parents)
        self._probes = probes
        self._drops: bool = drops or any(parent._drops for parent in parents)
        # The files whose values have shaped this source, as when they choose its trains.
        self._learnt: dict[str, Learnt] = {}
        # The reason for each damaged file whose trains are lost.
        self._damaged: dict[str, str] = {}
        for parent in parents:
            self._learnt = parent._learnt | self._learnt
            self._damaged = self._damaged | parent._damaged
        self._fixed: Bundle | None = None
        if not probes and all(parent._fixed is not None for parent in parents):
            with Workspace() as look:  # A step may read labels.
                self._fixed = self._bind()
            self._learn_from(look)
            present = self._fixed.present() & (True if present is None else present)
        self._present: Array = np.ones(len(ids), bool) if present is None else present
        # Whether a join gives each train this source's latest value. Later steps inherit it.
        self._held: bool = bool(parents) and all(parent._held for parent in parents)
        self._empties: bool = False
        self._uneven: bool = False
        if self._fixed is None:
            self._empties = empties or any(parent._empties for parent in parents)
            self._uneven = (
                empties
                or any(parent._has_uneven_fields() for parent in parents)
                or len(parents) > 1
            )

    @classmethod
    def _of(cls, bundle: Bundle, label: str) -> Self:
        """The functor of a bundle that is ready."""
        return cls(bundle.ids, functools.partial(_same, bundle), label)

    def _bind(self, probe: Prober = probe_here, done: dict[int, Bundle] | None = None) -> Bundle:
        """The bundle. It is made anew for each call, as a user's function may have changed."""
        if done is None:
            for path, learnt in self._learnt.items():
                learnt.check()
                workspace().versions.see(path, learnt.stamp)
        if self._fixed is not None:
            return self._fixed
        if done is None:
            done, probe = {}, functools.partial(_own_trains_first, probe, self._ids)
        if id(self) not in done:
            bundles = [parent._bind(probe, done) for parent in self._parents]
            options = {"probe": probe} if self._probes else {}
            done[id(self)] = self._build(*bundles, **options)
        return done[id(self)]

    def _learn_from(self, look: Workspace) -> None:
        """Note that this source holds only while the files that were read in `look` do."""
        for path, stamp in look.versions.read.items():
            what = "values by which trains or frames were chosen or checked"
            self._learnt.setdefault(path, Learnt(what, path, stamp))

    def _refuse_damaged(self) -> None:
        for reason in self._damaged.values():
            raise DataError(
                f"{reason} EXtra-data has passed over this file, so its trains would be left out. "
                'With on_error="skip", map and reduce go on without it, and list it.'
            )

    def _bound(self) -> Bundle:
        """The bundle, for a look from the calling process, which must leave no file open."""
        with Workspace():
            return self._bind()

    def _has_uneven_fields(self) -> bool:
        """Whether a train may have some fields but not all, so that leaving some out empties it."""
        return self._uneven if self._fixed is None else self._fixed.uneven()

    def _with_data(self) -> Array:
        """`_present` for steps that lay out trains by it. It follows the recipe if it must."""
        if self._empties and not self._drops:
            exact: Array = self._present & self._bound().present()
            return exact
        return self._present

    def _derive(
        self,
        build: Callable[..., Bundle],
        label: str,
        *,
        probes: bool = False,
        drops: bool = False,
        empties: bool = False,
    ) -> Self:
        """A step that keeps the trains and changes the fields."""
        return type(self)(
            self._ids,
            build,
            self._label + label,
            [self],
            present=self._present,
            probes=probes,
            drops=drops,
            empties=empties,
        )

    def _take(self, positions: Array, label: str) -> Self:
        """A step that keeps the fields and chooses trains."""
        build = functools.partial(Bundle.take, positions=positions)
        ids, present = self._ids[positions], self._present[positions]
        return type(self)(ids, build, self._label + label, [self], present=present)

    @property
    def train_ids(self) -> Array:
        """The ID of each train. A kernel's ``index`` is a position in this array."""
        return self._ids

    @property
    def fields(self) -> dict[Name, Field]:
        """The description of each field. Your own steps run on one train, here, to find it."""
        columns = self._bound().columns
        return {name: each.field for name, each in columns.items() if not is_about_frames(name)}

    @suggests_options()
    def resolve(self, field: Name | None = None) -> Name:
        """The name in `fields` that a field's name or alias stands for.

        None and ``"data"`` also stand for the only field. An unknown name is a ``KeyError``.

        Parameters
        ----------
        field
            A field's name or alias. By default it is ``"data"``, or the only field.

        Examples
        --------
        >>> tm.trains({"det": {"data": [1], "mask": [0]}, "delay": [5]}).resolve("det")
        'det.data'
        """
        return self._bound().resolve(field)

    def sibling(self, field: Name | None, key: str) -> Name | None:
        """The field called `key` that a `Step` on `field` would be given, or None.

        Examples
        --------
        >>> tm.trains({"det": {"data": [1], "mask": [0]}, "delay": [5]}).sibling("det", "mask")
        'det.mask'
        """
        bundle = self._bound()
        return bundle.sibling(bundle.resolve(field), key)

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name):
            if name in _INSTEAD:
                raise AttributeError(f"A source has no {name}. {_INSTEAD[name]}")
            return object.__getattribute__(self, name)

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[Item]:
        return self.iterate(slice(None))

    def split(self, num_workers: int) -> list[slice]:
        """Exactly `num_workers` shares for `iterate`, as pasha's contexts ask."""
        bounds = [part * len(self) // num_workers for part in range(num_workers + 1)]
        return [slice(bounds[part], bounds[part + 1]) for part in range(num_workers)]

    def iterate(self, share: slice) -> Iterator[Item]:
        """``(index, train_id, data)`` for the trains of a share that have data."""
        return read_trains(self, np.arange(len(self))[share])

    def __repr__(self) -> str:
        span = f", IDs {self._ids[0]} to {self._ids[-1]}" if len(self) else ""
        lines = [f"<{self._label}: {len(self)} trains{span}>"]
        if self._fixed is None:
            return f"{lines[0]}\n  fields are learnt from the first train"
        shown = [pair for pair in self._fixed.columns.items() if not is_about_frames(pair[0])]
        for name, column in shown[:_FIELDS_SHOWN]:
            field = column.field
            axes = ("frame", *field.shape) if field.framed else field.shape
            shape = ", ".join(map(str, axes))
            lines.append(f"  {name}: ({shape}) {field.dtype} {field.units or ''}".rstrip())
        if len(shown) > _FIELDS_SHOWN:
            lines.append(f"  and {len(shown) - _FIELDS_SHOWN} more fields")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def reads_ahead(step: Callable[P, S]) -> Callable[P, S]:
    """Decorate a function that reads values to make a source, which then holds while they do."""

    @functools.wraps(step)
    def make(*arguments: P.args, **options: P.kwargs) -> S:
        with Workspace() as look:
            source = step(*arguments, **options)
        source._learn_from(look)
        return source

    return make


def in_blocks(
    positions: Array, costs: Array, most: int, read: Callable[[Array], Iterable[T]]
) -> Iterator[T]:
    """All that `read` gives for these trains, which it gets a few MB and `most` trains at a time.

    Every loop over trains goes through here: iterating, streams and `map`. One block is let go
    before the next is read, so that its buffer can be used again.
    """
    blocks = (positions[block] for block in cut(costs[positions], most=most))
    return itertools.chain.from_iterable(map(read, blocks))


@own_loop
def read_trains(source: Source, positions: Array, seed: int = 0) -> Items:
    """Read trains in this process. Those without data are passed over."""
    if not len(positions):
        return
    source._refuse_damaged()
    scope = Scope(seed)
    with Workspace(scope):
        bundle = prepared(source._bind())
        # A user's function may be slow or may fail, so it never runs ahead of the loop.
        runs_function = any(column.traits.opaque for column in bundle.used())
        most = 1 if runs_function else TRAINS_AT_ONCE

        def read(index: Array) -> Iterator[Item]:
            return as_items(bundle, index, bundle.items(Selection(index, scope=scope)))

        yield from in_blocks(positions, item_bytes(bundle), most, read)


def prepare(columns: Iterable[Column]) -> None:
    """Let the columns do what every worker would otherwise do again."""
    for column in walk(columns):
        column.prepare()
    workspace().release()  # The files were opened to be inspected, and most are read directly.


def prepared(bundle: Bundle) -> Bundle:
    """The bundle, once its columns are ready to be read."""
    prepare(bundle.used())
    return bundle


def item_bytes(bundle: Bundle) -> Array:
    """For each train, the bytes that are read or the bytes that come out, whichever is more."""
    made = np.zeros(len(bundle.ids), np.int64)
    for column in bundle.used():
        made += column.row_memory * (1 if column.counts is None else column.counts)
    return np.maximum(made, train_bytes(bundle.used(), len(made)))


def as_items(bundle: Bundle, index: Array, found: Sequence[object]) -> Iterator[Item]:
    """``(index, train_id, data)`` for those of a block's trains that have data."""
    items = zip(index.tolist(), bundle.ids[index].tolist(), found, strict=True)
    return (item for item in items if not isinstance(item[2], Gap))


def _own_trains_first(
    probe: Prober,
    ids: Array,
    trial: Callable[[Selection], T | None],
    bundle: Bundle,
    positions: Array,
) -> T | None:
    """Spare a step the trains that a later selection leaves out, where that can be told."""
    if ids.dtype == bundle.ids.dtype:
        positions = positions[np.argsort(~np.isin(bundle.ids[positions], ids), kind="stable")]
    return probe(trial, bundle, positions)


def _same(bundle: Bundle) -> Bundle:
    return bundle
