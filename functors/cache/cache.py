"""Finding the cache that belongs to a source as it is now."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..columns.bundle import Bundle, Prober
from ..columns.recipe import record
from ..columns.source import S, Source
from ..errors import DataError
from ..files.commit import check_writable
from ..fingerprint.entries import FILE, Findings, digest, examine
from ..fingerprint.opened import call_seed, changed_files, noting_opens, pass_on
from ..fingerprint.texts import ABSENT
from ..runtime.public import upgrade
from .blocks import MANIFEST, BlockFolder, Memory, Shelf, load_manifest, opened_for, save_manifest
from .columns import bundle_of
from .filling import Blocks
from .manifest import Manifest, describe

_PREFIX = "job-"  # The name of a cache's folder begins with it.


def cached(source: S, folder: Path | None, version: object, compress: bool) -> S:
    """The functor of ``source.cache(...)``."""
    # The source is no parent, since binding it would run its steps to learn their fields.
    made = type(source)(
        source._ids,
        Cache(source, folder, version, compress),
        f"{source._label}.cache()",
        present=source._present,
        probes=True,
        drops=source._drops,
    )
    made._depth = source._depth  # Later steps draw the random numbers that they would without.
    made._empties, made._uneven = source._empties, source._has_uneven_fields()
    made._held, made._damaged = source._held, source._damaged
    record(made, "cache", [source], **({} if version is None else {"version": version}))
    return made


class Cache:
    """What builds a cached functor. It binds its source only if something is left to compute."""

    def __init__(
        self, source: Source, folder: Path | None, version: object, compress: bool
    ) -> None:
        self.source = source
        self.folder = folder
        self.version = version
        self.compress = compress
        self._memory: tuple[Manifest, Memory, Bundle] | None = None

    @property
    def made_from(self) -> tuple[Source, ...]:
        return (self.source,)

    def __call__(self, probe: Prober) -> Bundle:
        job = CachedJob.of({"source": self.source, "version": self.version})
        if self.folder is None:
            blocks = self._in_memory(job, probe)
        else:
            blocks = self._on_disk(self.folder, job, probe)
        pass_on(blocks.shelf.opened())  # A replay opens none of them, yet depends on them.
        return bundle_of(blocks)

    def _in_memory(self, job: CachedJob, probe: Prober) -> Blocks:
        kept = self._memory
        if kept is None or not job.suits(kept[0]) or changed_files(kept[1].opened()):
            self._refuse_the_unseen(job)
            bundle = self._bind(job, probe)
            manifest = describe(self.source, bundle, job.key, job.files)
            kept = self._memory = manifest, Memory(len(manifest["bounds"]) - 1), bundle
            kept[1].note(job.findings.opened)
        # The bundle stays, for workers that are not forked and so start with an empty shelf.
        return Blocks(*kept, job.seed)

    def _on_disk(self, root: Path, job: CachedJob, probe: Prober) -> Blocks:
        folder = next(
            each for each in _candidates(job, root) if not changed_files(opened_for(each))
        )
        if (folder / MANIFEST).exists():
            manifest = load_manifest(folder)
            shelf: Shelf = BlockFolder(folder, manifest, self.compress)
            if shelf.complete():
                return Blocks(manifest, shelf, None, job.seed)
            if job.lacks_files and not folder.name.startswith(job.key):
                open_cache([folder])  # It says why this cache cannot serve.
            check_writable(folder / MANIFEST)
            bundle = self._bind(job, probe)
        else:
            self._refuse_the_unseen(job)
            bundle = self._bind(job, probe)
            manifest = describe(self.source, bundle, folder.name, job.files)
            save_manifest(folder, manifest)
            shelf = BlockFolder(folder, manifest, self.compress)
        shelf.note(job.findings.opened)
        return Blocks(manifest, shelf, bundle, job.seed)

    def _refuse_the_unseen(self, job: CachedJob) -> None:
        if self.version is None and (refusal := job.findings.refusal("cache")):
            raise ValueError(refusal)

    def _bind(self, job: CachedJob, probe: Prober) -> Bundle:
        job.findings.forget_memos()
        with noting_opens(job.findings.opened):
            return self.source._bind(probe)


@dataclasses.dataclass(frozen=True)
class CachedJob:
    """A fingerprint as a cache uses it: the files, and a digest of all else as `recipe`.

    `seed` is that of the call, or 0 if no step can draw from it.
    """

    parts: Mapping[str, object]
    findings: Findings
    seed: int
    recipe: str
    files: dict[str, str]

    @classmethod
    def of(cls, parts: dict[str, object]) -> CachedJob:
        findings = examine(parts)
        seed = call_seed.get() if findings.draws else 0
        files = {label: text for label, text in findings.entries.items() if label.startswith(FILE)}
        others = {label: text for label, text in findings.entries.items() if label not in files}
        return cls(parts, findings, seed, _PREFIX + digest(others | {"seed": str(seed)}), files)

    @property
    def key(self) -> str:
        """The name of the cache's folder."""
        return f"{self.recipe}-{digest(self.files)[:16]}"

    @property
    def lacks_files(self) -> bool:
        return ABSENT in self.files.values()

    def suits(self, manifest: Manifest) -> bool:
        """Whether a cache was made for this job, as far as its files are still there to tell."""
        if not manifest["key"].startswith(self.recipe):
            return False
        return all(now in (ABSENT, manifest["files"].get(file)) for file, now in self.files.items())


def _candidates(job: CachedJob, root: Path) -> Iterator[Path]:
    """The folders within `root` that may hold this job's cache, and then names for a new one."""
    manifests = sorted(root.glob(f"*/{MANIFEST}"), key=lambda path: -path.stat().st_mtime_ns)
    folders = [path.parent for path in manifests]
    yield from (each for each in folders if each.name.startswith(job.key))
    if job.lacks_files:  # Files that are gone cannot have changed, so the latest cache serves.
        alike = (each for each in folders if each.name.startswith(job.recipe))
        yield from (each for each in alike if job.suits(load_manifest(each)))
    if earlier := [each for each in folders if not each.name.startswith(_PREFIX)]:
        yield from upgrade("caches").matching(job, earlier)
    # The files that steps open are no part of the name, so one job may have several caches.
    yield root / job.key
    yield from (root / f"{job.key}-{number}" for number in itertools.count(2))


def open_cache(folders: list[Path]) -> tuple[Bundle, Manifest]:
    """The one cache in these folders, which must be complete, and its manifest."""
    if len(folders) > 1:
        listed = "".join(f"\n  {each}: {load_manifest(each)['label']}" for each in folders[:20])
        raise DataError(f"There are {len(folders)} caches here. Open one of them:{listed}")
    [folder] = folders
    manifest = load_manifest(folder)
    shelf = BlockFolder(folder, manifest)
    if absent := shelf.absent():
        raise DataError(
            f"The cache in {folder} is incomplete: it lacks {absent} of {len(manifest['ids'])} "
            "trains. Complete it with a pass over the cached source, which needs the source files."
        )
    return bundle_of(Blocks(manifest, shelf, None)), manifest
