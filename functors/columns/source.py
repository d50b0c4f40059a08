"""What every functor can do: tell what it holds, iterate, and be the source of a step."""

from __future__ import annotations

import functools
import html
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pasha.functor

from ..runtime.arrays import Array
from ..runtime.declared import fingerprinted
from ..runtime.handles import close_files
from .bundle import Bundle, Prober, cut, probe_here, train_bytes
from .column import Gap, Selection, walk
from .field import Field, Name

MOST_STEPS = 64
_TRAINS_AT_ONCE = 256


@fingerprinted("Source", derived="_label _present _probes _drops _depth")
class Source(pasha.functor.Functor):  # type: ignore[misc]
    """Train IDs, and a recipe for the bundle of columns behind them.

    The recipe is ``build(*bundles of the parents)``. It is followed at once, so that mistakes
    show where they are made, unless it or a parent's `probes`: runs a user's function to learn
    its fields, for which it also gets ``probe=``. `present` marks the trains that may have data,
    and `drops` says whether a step may yet drop some.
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
        self._fixed: Bundle | None = None
        if not probes and all(parent._fixed is not None for parent in parents):
            try:
                self._fixed = self._bind()
            finally:
                close_files()  # A step may have read labels.
            present = self._fixed.present() & (True if present is None else present)
        self._present: Array = np.ones(len(ids), bool) if present is None else present

    def __fingerprint__(self) -> dict[str, object]:
        if self._fixed is not None:
            return {"contents": self._fixed}
        return {"train_ids": self._ids, "step": self._build, "sources": self._parents}

    @classmethod
    def _of(cls, bundle: Bundle, label: str) -> Self:
        """The functor of a bundle that is ready."""
        return cls(bundle.ids, functools.partial(_same, bundle), label)

    def _bind(self, probe: Prober = probe_here, done: dict[int, Bundle] | None = None) -> Bundle:
        """The bundle. It is made anew for each call, as a user's function may have changed."""
        if self._fixed is not None:
            return self._fixed
        if done is None:
            done, probe = {}, functools.partial(_own_trains_first, probe, self._ids)
        if id(self) not in done:
            bundles = [parent._bind(probe, done) for parent in self._parents]
            options = {"probe": probe} if self._probes else {}
            done[id(self)] = self._build(*bundles, **options)
        return done[id(self)]

    def _derive(
        self, build: Callable[..., Bundle], label: str, *, probes: bool = False, drops: bool = False
    ) -> Self:
        """A step that keeps the trains and changes the fields."""
        label = self._label + label
        return type(self)(
            self._ids, build, label, [self], present=self._present, probes=probes, drops=drops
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
        try:
            return {name: column.field for name, column in self._bind().columns.items()}
        finally:
            close_files()

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[tuple[int, Any, Any]]:
        return self.iterate(slice(None))

    def split(self, num_workers: int) -> list[slice]:
        """Exactly `num_workers` shares for `iterate`, as pasha's contexts ask."""
        bounds = [part * len(self) // num_workers for part in range(num_workers + 1)]
        return [slice(bounds[part], bounds[part + 1]) for part in range(num_workers)]

    def iterate(self, share: slice) -> Iterator[tuple[int, Any, Any]]:
        """``(index, train_id, data)`` for the trains of a share that have data."""
        positions = np.arange(len(self))[share]
        if not len(positions):
            return
        bundle = self._bind()
        used = bundle.used()
        for column in walk(used):
            column.prepare()
        most = 1 if any(column.traits.opaque for column in used) else _TRAINS_AT_ONCE
        try:
            for block in cut(train_bytes(used, len(self))[positions], most=most):
                index = positions[block]
                items = bundle.items(Selection(index))
                for entry in zip(index.tolist(), self._ids[index].tolist(), items, strict=True):
                    if not isinstance(entry[2], Gap):
                        yield entry
                del items, entry  # So that the buffer can be used again.
        finally:
            close_files()

    def __repr__(self) -> str:
        span = f", IDs {self._ids[0]} to {self._ids[-1]}" if len(self) else ""
        lines = [f"<{self._label}: {len(self)} trains{span}>"]
        if self._fixed is None:
            return f"{lines[0]}\n  fields are learnt from the first train"
        for name, column in list(self._fixed.columns.items())[:20]:
            field = column.field
            shape = ", ".join(map(str, ("frame",) * field.framed + field.shape))
            lines.append(f"  {name}: ({shape}) {field.dtype} {field.units or ''}".rstrip())
        if len(self._fixed.columns) > 20:
            lines.append(f"  and {len(self._fixed.columns) - 20} more fields")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _own_trains_first(
    probe: Prober, ids: Array, trial: Callable[[Selection], Any], bundle: Bundle, positions: Array
) -> Any:
    """Spare a step the trains that a later selection leaves out, where that can be told."""
    if ids.dtype == bundle.ids.dtype:
        positions = positions[np.argsort(~np.isin(bundle.ids[positions], ids), kind="stable")]
    return probe(trial, bundle, positions)


@fingerprinted("_same")
def _same(bundle: Bundle) -> Bundle:
    return bundle
