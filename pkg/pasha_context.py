"""A pasha context that runs on this engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pasha

from .engine.call import Call, warn_of_skips
from .engine.map import run_foreign, run_map
from .functors.columns.bundle import Bundle
from .functors.columns.column import Column, Gap, Selection
from .functors.columns.field import Field
from .functors.functor import Functor
from .functors.runtime.arrays import Array
from .functors.runtime.machine import default_workers
from .functors.runtime.scope import worker_id
from .functors.sources.adapters import trains
from .workers.options import Options, Progress
from .workers.shared import shared_array

_PARTS = 256
_SLICEABLE = (pasha.SequenceFunctor, pasha.NdarrayFunctor, pasha.DataArrayFunctor)


class PashaContext(pasha.ProcessContext):  # type: ignore[misc]
    """Gives an unchanged pasha program this engine's reader, scheduling and fault handling.

    Kernels get just what pasha gives them. See `trainmap.map` for `progress` and `timeout`.

    Examples
    --------
    >>> context = tm.PashaContext(2)  # pasha.set_default_context(context) for pasha.map
    >>> doubled = context.alloc(shape=3)
    >>> def kernel(worker_id, index, value):
    ...     doubled[index] = 2 * value
    >>> context.map(kernel, [1, 2, 3])
    >>> doubled
    array([2., 4., 6.])
    """

    def __init__(
        self,
        num_workers: int | None = None,
        *,
        progress: Progress = None,
        timeout: float | None = None,
    ) -> None:
        workers = default_workers() if num_workers is None else num_workers
        self._options = Options(workers=workers, progress=progress, timeout=timeout)
        pasha.MapContext.__init__(self, workers)  # Without the queue that its pools need.

    def _alloc(self, shape: tuple[int, ...], dtype: Any, order: str, fill: Any) -> Array:
        array = shared_array(
            shape[::-1] if order == "F" else shape, np.dtype(dtype), for_kernels=True
        )
        array = array.T if order == "F" else array
        if fill is not None and (np.ndim(fill) or fill != 0):
            array[...] = fill
        return array

    def map(self, function: Callable[..., object], functor: Any) -> None:
        """Call ``function(worker_id, *entry)`` for each entry of the functor."""

        def kernel(*entry: Any) -> None:
            function(worker_id(), *entry)

        functor = pasha.functor.Functor.try_wrap(functor)
        with Call(dataclasses.replace(self._options, workers=self.num_workers)) as call:
            if type(functor) is pasha.ExtraDataFunctor:
                bundle = trains(functor.obj)._bind()
                column = _AsExtraData(bundle)
                functor = Functor._of(Bundle(bundle.ids, {"data": column}, "bare"), "pasha")
                if bundle.form == "bare":  # A key's train IDs are NumPy's, and a run's are not.
                    kernel = _with_numpy_ids(kernel)
            if isinstance(functor, Functor):
                report = run_map(call, kernel, functor, watch_writes=False)
            else:
                # A custom functor may rely on getting one share for each worker.
                parts = self.num_workers
                if type(functor) in _SLICEABLE:
                    parts = max(min(len(functor.sequence), max(_PARTS, 8 * parts)), 1)
                report = run_foreign(call, kernel, functor, parts, as_given=True)
        warn_of_skips(report)


def _with_numpy_ids(kernel: Callable[..., None]) -> Callable[..., None]:
    return lambda index, train_id, data: kernel(index, np.uint64(train_id), data)


class _AsExtraData(Column):
    """Every train, as EXtra-data's iterators give it: a single entry has no frame axis."""

    def __init__(self, bundle: Bundle) -> None:
        trains = np.ones(len(bundle.ids), np.int64)
        super().__init__(Field((), np.dtype(object)), trains, bundle.used())
        self.bundle = bundle
        self.framed = [name for name in bundle.visible if bundle.columns[name].field.framed]

    def items(self, selection: Selection) -> list[Any]:
        ids = self.bundle.ids[selection.index].tolist()
        return list(map(self._item, self.bundle.items(selection), ids))

    def _item(self, item: Any, train_id: int) -> Any:
        if self.bundle.form == "bare":
            if item is Gap.MISSING:
                return None
            return item[0] if self.framed and len(item) == 1 else item
        if item is Gap.MISSING:
            sources = dict.fromkeys(name[0] for name in self.bundle.visible)
            return {s: {"metadata": {"source": s, "timestamp.tid": train_id}} for s in sources}
        for source, key in self.framed:  # type: ignore[str-unpack]
            if len(item[source].get(key, ())) == 1:
                item[source][key] = item[source][key][0]
        return item
