"""Finding the cache that belongs to a source as it is now."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..columns.bundle import Bundle, Prober
from ..columns.source import Source
from ..errors import DataError
from ..files.commit import check_writable
from ..fingerprint.entries import ABSENT, FILE, SECOND, digest, fingerprint, first_set
from ..runtime.declared import fingerprinted
from .blocks import MANIFEST, Folder, Memory, load, save
from .columns import Blocks
from .manifest import describe


@fingerprinted("Cache", derived="folder compress _memory")
class Cache:
    """The recipe of a cached functor. It binds its source only if something is left to compute."""

    def __init__(self, source: Source, folder: Path | None, version: Any, compress: bool) -> None:
        self.source = source
        self.folder = folder
        self.version = version
        self.compress = compress
        self._memory: tuple[dict[str, Any], Memory, Bundle] | None = None

    def __fingerprint__(self) -> dict[str, Any]:
        return {"source": self.source, "version": self.version}

    def __call__(self, probe: Prober) -> Bundle:
        job = _Job.of(fingerprint(self.__fingerprint__()))
        if self.folder is None:
            return self._in_memory(job, probe)
        return self._on_disk(self.folder, job, probe)

    def _describe(self, bundle: Bundle, job: _Job) -> dict[str, Any]:
        source = self.source
        about = {"label": source._label, "present": source._present, "drops": source._drops}
        return describe(bundle, job.key) | about | {"files": job.files, "second": job.second}

    def _in_memory(self, job: _Job, probe: Prober) -> Bundle:
        if self._memory is None or not job.suits(self._memory[0]):
            bundle = self.source._bind(probe)
            manifest = self._describe(bundle, job)
            self._memory = manifest, Memory(len(manifest["bounds"]) - 1), bundle
        # The bundle stays, for workers that are not forked and so start with an empty shelf.
        return Blocks(*self._memory).bundle()

    def _on_disk(self, root: Path, job: _Job, probe: Prober) -> Bundle:
        folder = root / job.key
        if not (folder / MANIFEST).exists() and (root / job.first_key / MANIFEST).exists():
            folder = root / job.first_key
        if ABSENT in job.files.values() and not (folder / MANIFEST).exists():
            # Files that are gone cannot have changed, so the latest cache that knew them serves.
            others = sorted(
                root.glob(f"{job.recipe}-*/{MANIFEST}"), key=lambda p: -p.stat().st_mtime_ns
            )
            for other in others:
                if job.suits(_manifest(other.parent)):
                    return open_cache([other.parent])[0]
        manifest = _manifest(folder) if (folder / MANIFEST).exists() else None
        if manifest is not None and (shelf := Folder(folder, manifest)).complete():
            return Blocks(manifest, shelf, None).bundle()
        bundle = self.source._bind(probe)
        if manifest is None:
            manifest = self._describe(bundle, job)
            save(folder / MANIFEST, [manifest], "cache")
        else:
            check_writable(folder / MANIFEST)
        return Blocks(manifest, Folder(folder, manifest, self.compress), bundle).bundle()


@dataclasses.dataclass(frozen=True)
class _Job:
    """A fingerprint as a cache uses it: a digest of each set, and the files apart."""

    recipe: str
    second: str
    files: dict[str, str]

    @classmethod
    def of(cls, entries: Mapping[str, str]) -> _Job:
        files, first, second = {}, {}, {}
        for label, text in entries.items():
            if label.startswith((FILE, SECOND + FILE)):
                files[label] = text
            elif label.startswith(SECOND):
                second[label] = text
            else:
                first[label] = text
        return cls(digest(first), digest(second), files)

    @property
    def key(self) -> str:
        """The name of the cache's folder."""
        return f"{self.recipe}-{digest(self.files | {SECOND: self.second})[:16]}"

    @property
    def first_key(self) -> str:
        """The name that release 5be12cd gave the folder, from the first set alone."""
        return f"{self.recipe}-{digest(first_set(self.files))[:16]}"

    def suits(self, manifest: Mapping[str, Any]) -> bool:
        """Whether a cache was made for this job, as far as its files are still there to tell."""
        if not manifest["key"].startswith(self.recipe):
            return False
        if manifest.get("second", self.second) != self.second:
            return False
        files = self.files if "second" in manifest else first_set(self.files)
        return all(now in (ABSENT, manifest["files"].get(label)) for label, now in files.items())


def _manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = load(folder / MANIFEST, 0, "cache")[0]
    return manifest


def open_cache(folders: list[Path]) -> tuple[Bundle, dict[str, Any]]:
    """The one cache in these folders, which must be complete, and its manifest."""
    if len(folders) > 1:
        listed = "".join(f"\n  {folder}: {_manifest(folder)['label']}" for folder in folders[:20])
        raise DataError(f"There are {len(folders)} caches here. Open one of them:{listed}")
    [folder] = folders
    manifest = _manifest(folder)
    shelf = Folder(folder, manifest)
    if absent := shelf.absent():
        raise DataError(
            f"The cache in {folder} is incomplete: it lacks {absent} of {len(manifest['ids'])} "
            "trains. Complete it with a pass over the cached source, which needs the source files."
        )
    return Blocks(manifest, shelf, None).bundle(), manifest
