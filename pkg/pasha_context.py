"""A pasha context that runs on this engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import cast

import numpy as np
import pasha
from numpy.typing import ArrayLike, DTypeLike

from .engine.call import Call, warn_of_skips
from .engine.map import run_foreign, run_map
from .functors.columns.bundle import Bundle
from .functors.columns.column import Column, Gap, Selection
from .functors.columns.field import Field
from .functors.functor import Functor
from .functors.runtime.arrays import Array
from .functors.runtime.machine import default_workers
from .functors.runtime.public import suggests_options
from .functors.runtime.scope import worker_id
from .functors.sources.adapters import trains
from .results.report import Report
from .workers.options import Options, Progress
from .workers.shared import shared_array

# pasha's own functors can be cut anywhere, so a free worker can take over the rest of the work.
_LEAST_SHARES = 256
_SHARES_PER_WORKER = 8
_SLICEABLE = (pasha.SequenceFunctor, pasha.NdarrayFunctor, pasha.DataArrayFunctor)


@suggests_options()
class PashaContext(pasha.ProcessContext):  # type: ignore[misc]
    """Gives an unchanged pasha program this engine's reader, scheduling and fault handling.

    Kernels get just what pasha gives them.

    Parameters
    ----------
    num_workers
        The number of worker processes. The default is `default_workers`.
    progress
        Whether to show a bar, or a function to call as ``progress(done, total)``.
    timeout
        The seconds that one train may take before its worker is ended.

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

    def _alloc(
        self, shape: tuple[int, ...], dtype: DTypeLike, order: str, fill: ArrayLike | None
    ) -> Array:
        """What pasha's `alloc` calls."""
        if order == "F":
            array = shared_array(shape[::-1], np.dtype(dtype), for_kernels=True).T
        else:
            array = shared_array(shape, np.dtype(dtype), for_kernels=True)
        if fill is not None and (np.ndim(fill) or fill != 0):  # It holds zeros already.
            array[...] = fill
        return array

    def map(self, function: Callable[..., object], functor: object) -> None:
        """Call ``function(worker_id, *entry)`` for each entry of the functor."""

        def kernel(*entry: object) -> None:
            function(worker_id(), *entry)

        wrapped = pasha.functor.Functor.try_wrap(functor)
        with Call(dataclasses.replace(self._options, workers=self.num_workers)) as call:
            if type(wrapped) is pasha.ExtraDataFunctor:
                report = _map_extra_data(call, kernel, wrapped.obj)
            elif isinstance(wrapped, Functor):
                # Under pasha, an ordinary array is a worker's scratch space.
                report = run_map(call, kernel, wrapped, watch_writes=False)
            else:
                report = run_foreign(call, kernel, wrapped, self._shares(wrapped), as_given=True)
        warn_of_skips(report)

    def _shares(self, functor: pasha.functor.Functor) -> int:
        workers: int = self.num_workers
        if type(functor) not in _SLICEABLE:
            return workers  # A custom functor may rely on getting one share for each worker.
        wanted = max(_LEAST_SHARES, _SHARES_PER_WORKER * workers)
        return max(min(wanted, len(functor.sequence)), 1)


def _map_extra_data(call: Call, kernel: Callable[..., None], data: object) -> Report:
    """Map over a run or a key with trainmap's reader, but with the items that pasha gives."""

    def with_numpy_id(index: int, train_id: int, item: object) -> None:
        kernel(index, np.uint64(train_id), item)

    bundle = trains(data)._bind()
    source = Functor._of(Bundle(bundle.ids, {"data": _AsExtraData(bundle)}, "bare"), "pasha")
    is_key = bundle.form == "bare"  # A key's train IDs are NumPy's, and a run's are not.
    return run_map(call, with_numpy_id if is_key else kernel, source, watch_writes=False)


class _AsExtraData(Column):
    """Every train, as EXtra-data's iterators give it: a single entry has no frame axis."""

    def __init__(self, bundle: Bundle) -> None:
        one_row_each = np.ones(len(bundle.ids), np.int64)
        super().__init__(Field((), np.dtype(object)), one_row_each, bundle.used())
        self.bundle = bundle
        self.framed = [name for name in bundle.visible if bundle.columns[name].field.framed]

    def items(self, selection: Selection) -> list[object]:
        items = self.bundle.items(selection)
        if self.bundle.form == "bare":
            return [self._of_key(item) for item in items]
        ids = self.bundle.ids[selection.index].tolist()
        return [self._of_run(item, train_id) for item, train_id in zip(items, ids, strict=True)]

    def _of_key(self, item: Array | Gap) -> object:
        if isinstance(item, Gap):
            return None
        if self.framed and len(item) == 1:
            return item[0]
        return item

    def _of_run(self, item: dict[str, dict[str, Array]] | Gap, train_id: int) -> object:
        if isinstance(item, Gap):
            sources = dict.fromkeys(name[0] for name in self.bundle.visible)
            return {
                source: {"metadata": {"source": source, "timestamp.tid": train_id}}
                for source in sources
            }
        for source, key in cast(list[tuple[str, str]], self.framed):
            if len(item[source].get(key, ())) == 1:
                item[source][key] = item[source][key][0]
        return item
