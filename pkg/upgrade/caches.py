"""Caches of version 1.

Their folder is named by a digest of the first set of entries and one of the files. Those that
5be12cd wrote lack the second set. It is noted beside them when they are first used.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..functors.cache.blocks import MANIFEST, load
from ..functors.cache.cache import CachedJob
from ..functors.columns.field import NO_MASK
from ..functors.columns.source import Source
from ..functors.errors import DataError
from ..functors.files.commit import commit
from ..functors.fingerprint.entries import FILE, digest
from ..functors.fingerprint.texts import ABSENT
from .bad_pixels import reached_cache
from .entries.pulses import pulses_were_wrong
from .fingerprints import SECOND, first_set, new_arguments, old_fingerprint

_ADOPTED = "adopted.json"


def todays_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """A manifest of version 1, with the keys that it may lack."""
    for about in manifest["columns"]:
        about.setdefault("most", about["counts"])
        field = about["field"]
        if "cleaned" in field:  # A detector step had turned the bad pixels into NaN.
            stored = field.pop("cleaned")
            field |= {**NO_MASK, "has_gaps": True}
            field |= {"stored_dtype": field["dtype"] if stored is None else stored}
    return {"identities": {}, "unpaired": {}} | manifest


def matching(job: CachedJob, folders: Sequence[Path]) -> Iterator[Path]:
    """Those of these folders that hold this job's cache."""
    if job.seed or new_arguments(job.findings):  # Version 1 always drew with the seed 0.
        return
    entries = old_fingerprint(job.parts)
    files = {k: text for k, text in entries.items() if k.startswith((FILE, SECOND + FILE))}
    others = {label: text for label, text in entries.items() if label not in files}
    recipe = digest(first_set(others))
    second = digest({label: text for label, text in others.items() if label.startswith(SECOND)})
    for folder in folders:
        if not folder.name.startswith(recipe):
            continue
        noted = _noted(folder)
        asked = files if "second" in noted else first_set(files)
        if noted.get("second", second) != second:
            continue
        if any(now not in (ABSENT, noted["files"].get(label)) for label, now in asked.items()):
            continue
        if ABSENT not in files.values() and _had_wrong_numbers(job):
            return
        if "second" not in noted and ABSENT not in files.values():
            # The folder may be read-only.
            with contextlib.suppress(OSError), commit(folder / _ADOPTED, overwrite=True) as file:
                file.write(json.dumps({"files": files, "second": second}).encode())
        yield folder


def _had_wrong_numbers(job: CachedJob) -> bool:
    """Only the bound source can tell. Binding may run users' steps, so other jobs are spared it."""
    source, calls = job.parts["source"], job.findings.calls
    assert isinstance(source, Source)
    joins_pulses = any(
        call == "per_pulse" or (call == "trains" and "on" in names) for call, names in calls
    )
    if joins_pulses and pulses_were_wrong(source._bound().columns.values()):
        return True
    return reached_cache(source)


def _noted(folder: Path) -> dict[str, Any]:
    """The ``files`` that a cache was made from, and its ``second`` digest if it has one."""
    if not (folder / _ADOPTED).is_file():
        return dict(load(folder / MANIFEST, 0, "cache")[0])
    try:
        adopted = json.loads((folder / _ADOPTED).read_bytes())
        return {"files": dict(adopted["files"]), "second": adopted["second"]}
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(f"{folder / _ADOPTED} is damaged ({error!r}). Delete it.") from error
