"""Finding the cache that belongs to a source as it is now."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base import Source
from ..core.bundle import Bundle, Prober
from ..errors import DataError
from .cached import Blocks
from .commit import check_writable
from .fingerprint import ABSENT, FILE, digest, fingerprint
from .manifest import describe
from .shelves import MANIFEST, Folder, Memory, load, save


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
        entries = fingerprint(self.__fingerprint__())
        files = {label: entries.pop(label) for label in list(entries) if label.startswith(FILE)}
        recipe = digest(entries)
        if self.folder is None:
            return self._in_memory(recipe, files, probe)
        return self._on_disk(self.folder, recipe, files, probe)

    def _describe(self, bundle: Bundle, recipe: str, files: dict[str, str]) -> dict[str, Any]:
        source = self.source
        about = {"label": source._label, "present": source._present, "drops": source._drops}
        return describe(bundle, _key(recipe, files)) | about | {"files": files}

    def _in_memory(self, recipe: str, files: dict[str, str], probe: Prober) -> Bundle:
        if self._memory is None or not _suits(self._memory[0], recipe, files):
            bundle = self.source._bind(probe)
            manifest = self._describe(bundle, recipe, files)
            self._memory = manifest, Memory(len(manifest["bounds"]) - 1), bundle
        # The bundle stays, for workers that are not forked and so start with an empty shelf.
        return Blocks(*self._memory).bundle()

    def _on_disk(self, root: Path, recipe: str, files: dict[str, str], probe: Prober) -> Bundle:
        folder = root / _key(recipe, files)
        if ABSENT in files.values() and not (folder / MANIFEST).exists():
            # Files that are gone cannot have changed, so the latest cache that knew them serves.
            others = sorted(
                root.glob(f"{recipe}-*/{MANIFEST}"), key=lambda p: -p.stat().st_mtime_ns
            )
            for other in others:
                if _suits(_manifest(other.parent), recipe, files):
                    return open_cache([other.parent])[0]
        manifest = _manifest(folder) if (folder / MANIFEST).exists() else None
        if manifest is not None and (shelf := Folder(folder, manifest)).complete():
            return Blocks(manifest, shelf, None).bundle()
        bundle = self.source._bind(probe)
        if manifest is None:
            manifest = self._describe(bundle, recipe, files)
            save(folder / MANIFEST, [manifest], "cache")
        else:
            check_writable(folder / MANIFEST)
        return Blocks(manifest, Folder(folder, manifest, self.compress), bundle).bundle()


def _key(recipe: str, files: Mapping[str, str]) -> str:
    return f"{recipe}-{digest(files)[:16]}"


def _suits(manifest: Mapping[str, Any], recipe: str, files: Mapping[str, str]) -> bool:
    same = (now in (ABSENT, manifest["files"].get(label)) for label, now in files.items())
    return manifest["key"].startswith(recipe) and all(same)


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
