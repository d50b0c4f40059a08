"""Telling whether a job is the one that a checkpoint or cache was made for, and what changed.

A fingerprint is a dict from readable labels to short texts or digests. Whatever a job can reach
is in it, or is named in a warning. It is made of these parts:

    walk.py        goes through all that the job holds, and labels it
    objects.py     what counts of an object: what its class declares, or else its state
    libraries.py   the objects of h5py, Zarr, pandas, xarray, pyFAI, torch and numba
    functions.py   what counts of a function or a class
    modules.py     the modules that a function imports, and installed packages
    outside.py     the environment and the files that code reads by itself

`runtime/declared.py` explains the two sets of entries.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from ..runtime.public import users_stacklevel
from .texts import DIGEST, stamp
from .walk import Walk, digest

__all__ = ["FILE", "RELEASE", "SECOND", "differences", "digest", "fingerprint", "first_set"]

FILE = "file "  # The label of a file begins with it.
SECOND = "+"  # The labels of the second set begin with it.
RELEASE = "trainmap"  # The label of the release number, which is recorded but not compared.
_HAS_SECOND = {SECOND: "checked"}  # It tells an empty second set from a file that has none.
_MOST_UNSEEN_NAMED = 5


def fingerprint(value: object, *, warn_for: str | None = None) -> dict[str, str]:
    """Readable labels, and a digest or short text for each. Equal jobs give equal dicts.

    No step is run, and input files count by path, size and modification time.

    Parameters
    ----------
    value
        Pass a dict to name the parts: ``{"source": source, "reducers": ..., "seed": 0}``.
    warn_for
        What relies on the fingerprint, such as ``"cache"``. With it, there is one warning if the
        job reaches anything whose changes cannot be seen.
    """
    if type(value) is dict and all(isinstance(key, str) for key in value):
        parts = {key: value[key] for key in sorted(value)}
    else:
        parts = {"value": value}
    walk = Walk()
    first = walk.first_set(parts)
    first_files = set(walk.files)
    first |= {FILE + path: stamp(path) for path in sorted(first_files)}
    second = walk.second_set()
    second |= {FILE + path: stamp(path) for path in sorted(walk.files - first_files)}
    if warn_for is not None and walk.unseen:
        _warn(warn_for, list(walk.unseen))
    return first | _HAS_SECOND | {SECOND + label: text for label, text in second.items()}


def first_set(entries: Mapping[str, str]) -> dict[str, str]:
    """The entries that release 5be12cd gives for the same value."""
    return {label: text for label, text in entries.items() if not label.startswith(SECOND)}


def differences(old: Mapping[str, str], new: Mapping[str, str], most: int = 8) -> list[str]:
    """What changed between two fingerprints, in at most `most` phrases and a count of the rest."""
    if SECOND not in old:
        new = first_set(new)
    changed, others = [], []
    for label in {**old, **new}:
        before, after = old.get(label), new.get(label)
        if before == after or label == RELEASE:
            continue
        name = label.removeprefix(SECOND)
        if before is None:
            others.append(f"{name} is new")
        elif after is None:
            others.append(f"{name} is no longer used")
        elif before.startswith(DIGEST) or after.startswith(DIGEST):
            changed.append(f"{name} changed")
        else:
            changed.append(f"{name} changed from {before} to {after}")
    # Among many labels that came or went, those of files say the most.
    found = changed + sorted(others, key=lambda text: not text.startswith(FILE))
    if len(found) > most:
        return [*found[:most], f"and {len(found) - most} more"]
    return found


def _warn(what: str, unseen: list[str]) -> None:
    named = "; ".join(unseen[:_MOST_UNSEEN_NAMED])
    if len(unseen) > _MOST_UNSEEN_NAMED:
        named += f"; and {len(unseen) - _MOST_UNSEEN_NAMED} more"
    warnings.warn(
        f"This {what} cannot tell when some of its inputs change, and would then give old "
        f"results: {named}. Pass version= to end this warning, and a new value after each change.",
        RuntimeWarning,
        stacklevel=users_stacklevel(),
    )
