"""The steps of a functor that sample and cache it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Self

from ..base import Source
from .sample import sample


class StoreSteps(Source):
    def sample(self, rate: float, seed: int = 0) -> Self:
        """Keep each train with the chance `rate`, in order, and read no others.

        The choice depends on the seed and the train's ID alone, so sources agree on it, and a
        sample holds every smaller one. If no train with data is chosen, one is added.

        Examples
        --------
        >>> tm.trains(np.arange(40)).sample(0.1, seed=1).train_ids
        array([10, 12, 23, 28, 34, 35])
        """
        positions = sample(self._ids, self._present, rate, seed)
        return self._take(positions, f".sample({rate}, seed={seed})")

    def cache(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        version: Any = None,
        compress: bool = True,
    ) -> Self:
        """Keep the trains as they are first read, and replay them without the files or the steps.

        A changed file, selection, step or captured value starts a new cache beside the old one.

        Parameters
        ----------
        path
            A folder, which several caches and processes may share. Without it the cache is in
            memory, and lasts as long as the functor that is returned.
        version
            Any value. Change it when something changes that cannot be seen from here, such as a
            file that a step opens itself.
        compress
            False makes larger files that are quicker to write and read.

        Examples
        --------
        >>> squares = tm.trains(range(4)).apply(lambda index, train_id, x: x * x).cache("kept")
        >>> [data for index, train_id, data in squares]
        [0, 1, 4, 9]
        >>> [data for index, train_id, data in tm.chunks("kept")]
        [0, 1, 4, 9]
        """
        from .cache import Cache

        build = Cache(self, None if path is None else Path(path).absolute(), version, compress)
        # The source is no parent, since binding it would run its steps to learn their fields.
        cached = type(self)(
            self._ids,
            build,
            f"{self._label}.cache()",
            present=self._present,
            probes=True,
            drops=self._drops,
        )
        cached._depth = self._depth  # Later steps draw the random numbers that they would without.
        return cached
