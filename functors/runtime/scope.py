"""Which train a user's function is working on, for messages and random numbers."""

from __future__ import annotations

import collections
import hashlib

import numpy as np

from .workspace import current


class Scope:
    """The surroundings of the kernels and steps in one worker.

    `key` identifies the train and the function that are running, and is None between trains.
    `tallies` holds what steps have counted for the report.
    """

    def __init__(self, seed: int = 0, worker: int = 0) -> None:
        self.seed = seed
        self.worker = worker
        self.key: tuple[object, ...] | None = None
        self.tallies: collections.Counter[str] = collections.Counter()
        self._drawn: tuple[object, np.random.Generator] | None = None

    def enter(self, index: int, key: tuple[object, ...] | None) -> None:
        """Note that work begins on the train at `index` of the outermost source."""
        self.key = key

    def leave(self) -> None:
        """Note that a step is done with its trains."""
        self.key = None

    def generator(self) -> np.random.Generator:
        if self._drawn is None or self._drawn[0] is not self.key:
            digest = hashlib.blake2b(repr((self.seed, self.key)).encode(), digest_size=16)
            self._drawn = self.key, np.random.default_rng(int.from_bytes(digest.digest()))
        return self._drawn[1]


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
