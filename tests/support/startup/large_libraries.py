"""What the fork server loads for all its children. It has nothing of trainmap."""

import contextlib
import gc

import extra_data.components  # noqa: F401
import numba
import xarray

with contextlib.suppress(ImportError):
    import distributed  # noqa: F401

# Both load more on their first use.
numba.njit(lambda: 0)()
xarray.Dataset(coords={"x": [0]})

gc.freeze()
