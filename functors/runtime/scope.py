"""What a user's function can ask of its scope: its train's random numbers, and its worker."""

from __future__ import annotations

import numpy as np

from .workspace import current


def rng() -> np.random.Generator:
    """The random generator of the train that is being processed.

    It is fixed by the call's ``seed=`` and the train ID, whatever the number of workers. A train
    that comes again draws afresh, and each `apply` step has a stream of its own.

    Examples
    --------
    >>> noise = tm.trains(range(3)).apply(lambda index, train_id, data: tm.rng().random())
    >>> one, two = (tm.reduce({"x": tm.Sum()}, noise, workers=n, seed=7) for n in (1, 2))
    >>> bool(one["x"]["sum"] == two["x"]["sum"])
    True
    """
    scope = current.scope
    if scope is None or scope.key is None:
        raise RuntimeError(
            "tm.rng() belongs to one train, so it works only inside a kernel or an apply() step. "
            "apply_frames() sees blocks that mix trains; use apply() there."
        )
    return scope.generator()


def worker_id() -> int:
    """The number of the worker that runs this kernel, in ``range(workers)``; 0 outside one.

    Examples
    --------
    >>> totals = tm.alloc((), per_worker=2)
    >>> def kernel(index, train_id, data):
    ...     totals[tm.worker_id()] += data
    >>> report = tm.map(kernel, np.arange(5), workers=2)
    >>> float(totals.sum())
    10.0
    """
    scope = current.scope
    return 0 if scope is None else scope.worker
