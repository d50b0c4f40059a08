"""Finding the cache that belongs to a source as it is now."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from ..columns.bundle import Bundle, Prober
from ..columns.source import Source
from ..errors import DataError
from ..files.commit import check_writable, commit
from ..fingerprint.entries import FILE, SECOND, digest, fingerprint, first_set
from ..fingerprint.texts import ABSENT
from .blocks import MANIFEST, BlockFolder, Memory, load, save
from .columns import bundle_of
from .filling import Blocks
from .manifest import Manifest, describe

_ADOPTED = "adopted.json"


class Cache:
    """The recipe of a cached functor. It binds its source only if something is left to compute."""

    def __init__(
        self, source: Source, folder: Path | None, version: object, compress: bool
    ) -> None:
        self.source = source
        self.folder = folder
        self.version = version
        self.compress = compress
        self._memory: tuple[Manifest, Memory, Bundle] | None = None
        self._may_warn = version is None

    def __fingerprint__(self) -> dict[str, object]:
        return {"source": self.source, "version": self.version}

    def __call__(self, probe: Prober) -> Bundle:
        warn_for = "cache" if self._may_warn else None
        job = _Job.of(fingerprint(self.__fingerprint__(), warn_for=warn_for))
        self._may_warn = False
        if self.folder is None:
            return self._in_memory(job, probe)
        return self._on_disk(_folder_for(job, self.folder), job, probe)

    def _describe(self, bundle: Bundle, job: _Job) -> Manifest:
        manifest = describe(self.source, bundle, job.key, job.files)
        manifest["second"] = job.second
        return manifest

    def _in_memory(self, job: _Job, probe: Prober) -> Bundle:
        if self._memory is None or not job.suits(self._memory[0]):
            bundle = self.source._bind(probe)
            manifest = self._describe(bundle, job)
            self._memory = manifest, Memory(len(manifest["bounds"]) - 1), bundle
        # The bundle stays, for workers that are not forked and so start with an empty shelf.
        return bundle_of(Blocks(*self._memory))

    def _on_disk(self, folder: Path, job: _Job, probe: Prober) -> Bundle:
        manifest = _manifest(folder) if (folder / MANIFEST).exists() else None
        if manifest is not None and (shelf := BlockFolder(folder, manifest)).complete():
            return bundle_of(Blocks(manifest, shelf, None))
        if manifest is not None and job.lacks_files and folder.name not in job.names:
            return open_cache([folder])[0]  # It says why this cache cannot serve.
        bundle = self.source._bind(probe)
        if manifest is None:
            manifest = self._describe(bundle, job)
            save(folder / MANIFEST, [manifest], "cache")
        else:
            check_writable(folder / MANIFEST)
        return bundle_of(Blocks(manifest, BlockFolder(folder, manifest, self.compress), bundle))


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

    @property
    def names(self) -> tuple[str, str]:
        return self.key, self.first_key

    @property
    def lacks_files(self) -> bool:
        return ABSENT in self.files.values()

    def suits(self, manifest: Manifest) -> bool:
        """Whether a cache was made for this job, as far as its files are still there to tell."""
        if not manifest["key"].startswith(self.recipe):
            return False
        if manifest.get("second", self.second) != self.second:
            return False
        files = self.files if "second" in manifest else first_set(self.files)
        return all(now in (ABSENT, manifest["files"].get(label)) for label, now in files.items())


def _folder_for(job: _Job, root: Path) -> Path:
    """The folder within `root` that holds this job's cache, or that is to hold it."""
    own, released = root / job.key, root / job.first_key
    if (own / MANIFEST).exists():
        return own
    if (released / MANIFEST).exists() and job.suits(manifest := _manifest(released)):
        if "second" not in manifest and not job.lacks_files:
            _adopt(released, job)
        return released
    if job.lacks_files:
        # Files that are gone cannot have changed, so the latest cache that knew them serves.
        others = root.glob(f"{job.recipe}-*/{MANIFEST}")
        for other in sorted(others, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            if job.suits(_manifest(other.parent)):
                return other.parent
    return own


def _adopt(folder: Path, job: _Job) -> None:
    """Note the second set in a cache that was made without, so that later changes are seen."""
    with contextlib.suppress(OSError), commit(folder / _ADOPTED) as file:  # It may be read-only.
        file.write(json.dumps({"files": job.files, "second": job.second}).encode())


def _manifest(folder: Path) -> Manifest:
    manifest: Manifest = load(folder / MANIFEST, 0, "cache")[0]
    if (folder / _ADOPTED).is_file():
        try:
            adopted = json.loads((folder / _ADOPTED).read_bytes())
            manifest["files"], manifest["second"] = dict(adopted["files"]), adopted["second"]
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(f"{folder / _ADOPTED} is damaged ({error!r}). Delete it.") from error
    return manifest


def open_cache(folders: list[Path]) -> tuple[Bundle, Manifest]:
    """The one cache in these folders, which must be complete, and its manifest."""
    if len(folders) > 1:
        listed = "".join(f"\n  {folder}: {_manifest(folder)['label']}" for folder in folders[:20])
        raise DataError(f"There are {len(folders)} caches here. Open one of them:{listed}")
    [folder] = folders
    manifest = _manifest(folder)
    shelf = BlockFolder(folder, manifest)
    if absent := shelf.absent():
        raise DataError(
            f"The cache in {folder} is incomplete: it lacks {absent} of {len(manifest['ids'])} "
            "trains. Complete it with a pass over the cached source, which needs the source files."
        )
    return bundle_of(Blocks(manifest, shelf, None)), manifest
