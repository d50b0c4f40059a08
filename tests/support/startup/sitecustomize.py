"""Runs first in each Python that a test starts, since conftest.py puts this folder on its path.

With numba and xarray loaded, a short program spends a quarter of its time in searching their
objects for garbage, most of it as it ends.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000)

for name in os.getenv("ABSENT_LIBRARIES", "").split():
    sys.modules[name] = None


@atexit.register
def skip_the_last_search():
    # A program with an unfinished loop or an open file must end just as it would for a user.
    variables = vars(sys.modules["__main__"]).values()
    if not any(hasattr(type(value), "__next__") for value in variables):
        gc.freeze()
