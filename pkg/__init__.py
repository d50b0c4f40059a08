"""Parallel map-reduce over X-ray detector data.

The public names are those in ``__init__.pyi``, in `trainmap.kernels` and in `trainmap.testing`.
They are imported on first use, which keeps ``import trainmap`` quick.
"""

import os
from typing import Any

import lazy_loader

from ._version import VERSION
from .functors.errors import near_matches as _near_matches
from .functors.streams import prefetching as _prefetching

__version__ = VERSION

_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# A star import gives the functions and classes, and leaves the subpackages unloaded.
__all__ = [name for name in _names if name not in ("functors", "kernels", "testing")]


def __getattr__(name: str) -> object:
    """Each name is looked up once, since steps call such functions as `scratch` for every block."""
    if name not in _names:
        raise AttributeError(f"trainmap has no {name!r}. {_near_matches(name, __all__)}")
    globals()[name] = value = _load(name)
    return value


def _prefetch(*arguments: Any, **options: Any) -> Any:
    """The engine reads ahead for streams. Like all else, it is imported on first use."""
    from .engine.prefetch import prefetch

    return prefetch(*arguments, **options)


_prefetching.prefetch = _prefetch

# Under MPI, a rank that raised before its first call would leave the others waiting for ever.
if "PMI_RANK" in os.environ or "PMIX_RANK" in os.environ:
    from .backends.mpi.abort import abort_on_error as _abort_on_error

    _abort_on_error()
