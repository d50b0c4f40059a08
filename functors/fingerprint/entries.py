"""Telling whether a job is the one that a checkpoint or cache was made for, and what changed.

A fingerprint is a dict from readable labels to short texts or digests. Whatever a job can reach
is in it, or else the job is refused until it has a ``version=``. It is made of these parts:

    walk.py        goes through all that the job holds, and labels it
    recipes.py     what counts of sources, steps and reducers: the public calls that made them
    objects.py     what counts of other objects: their state
    libraries.py   the objects of h5py, Zarr, pandas, xarray, pyFAI, torch and numba
    functions.py   what counts of a function or a class
    modules.py     the modules that a function imports, and installed packages
    outside.py     the environment, and the ways of reading that cannot be seen
    opened.py      the files that steps open, which show only as they run
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .opened import READERS_OF_SOURCES, Opened, noting_opens
from .reach import library
from .texts import DIGEST, stamp
from .walk import Walk, digest

__all__ = ["FILE", "Findings", "differences", "digest", "examine", "fingerprint", "named_parts"]

FILE = "file "  # The label of a file begins with it.
_PACKAGE = "the code of package "
_MOST_UNSEEN_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Findings:
    """A job's fingerprint as `entries`, and what else `Walk` has found.

    `opened` are the files that the job's cached properties read.
    """

    entries: dict[str, str]
    unseen: list[str]
    calls: list[tuple[str, list[str]]]
    draws: bool
    memoised: list[Any]
    opened: Opened

    def refusal(self, what: str) -> str | None:
        """Why a cache or a checkpoint, which is `what`, cannot keep this job without a version."""
        if not self.unseen:
            return None
        named = "; ".join(self.unseen[:_MOST_UNSEEN_NAMED])
        if len(self.unseen) > _MOST_UNSEEN_NAMED:
            named += f"; and {len(self.unseen) - _MOST_UNSEEN_NAMED} more"
        return (
            f"This {what} cannot tell when some of its inputs change, and would then give old "
            f"results: {named}. Pass version=, and a new value after each such change."
        )

    def forget_memos(self) -> None:
        """Before work is done: what a function remembers may come from a file, which must show."""
        for function in self.memoised:
            if library(getattr(function.__wrapped__, "__module__", None)) is None:
                function.cache_clear()


def examine(value: object) -> Findings:
    """Walk a job. No step is run, and input files count by path, size and modification time.

    Pass a dict to name the parts: ``{"source": source, "reducers": ..., "seed": 0}``.
    """
    walk = Walk()
    with noting_opens() as opened:
        entries = walk.own_parts(named_parts(value))
        surroundings = walk.surroundings()
    for label, text in surroundings.items():
        while label in entries:
            label += "'"
        entries[label] = text
    entries |= {FILE + path: stamp(path) for path in sorted(walk.files)}
    # A small installed package is not looked into, so it may call ``tm.rng``.
    packages = {label.split()[4].rstrip("'") for label in entries if label.startswith(_PACKAGE)}
    draws = walk.draws or bool(packages - READERS_OF_SOURCES)
    return Findings(entries, list(walk.unseen), walk.calls, draws, walk.memoised, opened)


def fingerprint(value: object) -> dict[str, str]:
    """Readable labels, and a digest or short text for each. Equal jobs give equal dicts."""
    return examine(value).entries


def named_parts(value: object) -> dict[str, object]:
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: value[key] for key in sorted(value)}
    return {"value": value}


def differences(old: Mapping[str, str], new: Mapping[str, str], most: int = 8) -> list[str]:
    """What changed between two fingerprints, in at most `most` phrases and a count of the rest."""
    changed, others = [], []
    for label in {**old, **new}:
        before, after = old.get(label), new.get(label)
        if before == after:
            continue
        if before is None:
            others.append(f"{label} is new")
        elif after is None:
            others.append(f"{label} is no longer used")
        elif before.startswith(DIGEST) or after.startswith(DIGEST):
            changed.append(f"{label} changed")
        else:
            changed.append(f"{label} changed from {before} to {after}")
    # Among many labels that came or went, those of files say the most.
    found = changed + sorted(others, key=lambda text: not text.startswith(FILE))
    if len(found) > most:
        return [*found[:most], f"and {len(found) - most} more"]
    return found
