"""Parallel map-reduce over X-ray detector data.

The public names are those in ``__all__`` here, in `trainmap.kernels` and in `trainmap.testing`.
They are imported on first use, which keeps ``import trainmap`` quick.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from ._version import VERSION

__version__ = VERSION

_HOMES = {
    "functors.errors": "DataError",
    "functors.compiled": "jit",
    "functors.core.buffers": "scratch",
    "functors.core.field": "Field",
    "functors.core.loose": "Rows",
    "functors.core.scope": "rng worker_id",
    "functors.functor": "Functor",
    "functors.wrap": "trains",
    "functors.steps.apply_frames": "Step",
    "functors.sources.hdf5": "hdf5",
    "functors.sources.zarr_store": "zarr",
    "functors.sources.tables": "table",
    "functors.flow.stream": "Stream",
    "functors.flow.combine": "concat zip choose mix",
    "functors.flow.pytorch": "collate",
    "functors.store.chunk": "Chunk",
    "functors.store.writer": "ChunkWriter",
    "functors.store.source": "chunks",
    "engine.api": "map reduce plan watch",
    "engine.errors": "KernelError WorkerDied",
    "engine.machine": "default_workers",
    "engine.pasha_context": "PashaContext",
    "engine.plan": "Plan",
    "engine.shared": "alloc",
    "reducers.base": "About Batch Reducer Slot",
    "reducers.groups": "Bins Pattern Steps",
    "reducers.sums": "Count Sum",
    "reducers.moments": "MeanStd",
    "reducers.collect": "Collect",
    "reducers.extremes": "Max Min TopK",
    "reducers.quantiles": "Median Quantile",
    "reducers.histogram": "Histogram",
    "reducers.pairs": "Covariance Ratio",
    "results.report": "Report",
    "results.result": "Result",
    "results.files": "load",
    "results.combine": "combine",
    "storage.write": "Write",
    "storage.checkpoint": "CheckpointError",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = sorted(_HOME_OF)

if TYPE_CHECKING:
    from .engine.api import map as map
    from .engine.api import plan as plan
    from .engine.api import reduce as reduce
    from .engine.api import watch as watch
    from .engine.errors import KernelError as KernelError
    from .engine.errors import WorkerDied as WorkerDied
    from .engine.machine import default_workers as default_workers
    from .engine.pasha_context import PashaContext as PashaContext
    from .engine.plan import Plan as Plan
    from .engine.shared import alloc as alloc
    from .functors.compiled import jit as jit
    from .functors.core.buffers import scratch as scratch
    from .functors.core.field import Field as Field
    from .functors.core.loose import Rows as Rows
    from .functors.core.scope import rng as rng
    from .functors.core.scope import worker_id as worker_id
    from .functors.errors import DataError as DataError
    from .functors.flow.combine import choose as choose
    from .functors.flow.combine import concat as concat
    from .functors.flow.combine import mix as mix
    from .functors.flow.combine import zip as zip
    from .functors.flow.pytorch import collate as collate
    from .functors.flow.stream import Stream as Stream
    from .functors.functor import Functor as Functor
    from .functors.sources.hdf5 import hdf5 as hdf5
    from .functors.sources.tables import table as table
    from .functors.sources.zarr_store import zarr as zarr
    from .functors.steps.apply_frames import Step as Step
    from .functors.store.chunk import Chunk as Chunk
    from .functors.store.source import chunks as chunks
    from .functors.store.writer import ChunkWriter as ChunkWriter
    from .functors.wrap import trains as trains
    from .reducers.base import About as About
    from .reducers.base import Batch as Batch
    from .reducers.base import Reducer as Reducer
    from .reducers.base import Slot as Slot
    from .reducers.collect import Collect as Collect
    from .reducers.extremes import Max as Max
    from .reducers.extremes import Min as Min
    from .reducers.extremes import TopK as TopK
    from .reducers.groups import Bins as Bins
    from .reducers.groups import Pattern as Pattern
    from .reducers.groups import Steps as Steps
    from .reducers.histogram import Histogram as Histogram
    from .reducers.moments import MeanStd as MeanStd
    from .reducers.pairs import Covariance as Covariance
    from .reducers.pairs import Ratio as Ratio
    from .reducers.quantiles import Median as Median
    from .reducers.quantiles import Quantile as Quantile
    from .reducers.sums import Count as Count
    from .reducers.sums import Sum as Sum
    from .results.combine import combine as combine
    from .results.files import load as load
    from .results.report import Report as Report
    from .results.result import Result as Result
    from .storage.checkpoint import CheckpointError as CheckpointError
    from .storage.write import Write as Write
else:

    def __getattr__(name: str) -> Any:
        if name in ("kernels", "testing", "functors"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return [*__all__, "kernels", "testing"]


# Under MPI, a rank that raised before its first call would leave the others waiting for ever.
if "PMI_RANK" in os.environ or "PMIX_RANK" in os.environ:
    from .backends.abort import abort_on_error as _abort_on_error

    _abort_on_error()
