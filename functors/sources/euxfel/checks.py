"""Finding the file at fault in a run, where EXtra-data's own errors name none."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...errors import DataError
from ...runtime.fork import forked_map
from .file_index import Wanted, read_index


def damaged_files(paths: Sequence[str], wanted: Wanted) -> dict[str, str]:
    """The reason for each file whose trains, or whose index of these sources, cannot be read."""
    reasons = forked_map(_damage, [(path, wanted) for path in paths])
    return {path: reason for path, reason in zip(paths, reasons, strict=True) if reason}


def _damage(path: str, wanted: Wanted) -> str | None:
    try:
        read_index(path, wanted)
    except DataError as error:
        return str(error)
    return None


@dataclasses.dataclass(frozen=True)
class Repeat:
    """A train ID that a source has twice. `suspect` says whether one of the two is flagged."""

    source: str
    train_id: int
    files: tuple[str, str]
    suspect: bool

    def __str__(self) -> str:
        where = " and ".join(dict.fromkeys(self.files))
        flagged = "One is" if self.suspect else "Neither is"
        return (
            f"{self.source} has train {self.train_id} twice, in {where}. "
            f"{flagged} flagged as suspect."
        )


def repeated_train(paths: Sequence[str]) -> Repeat | None:
    """A repeat among the trusted trains if there is one, and else one of a suspect train."""
    seen: dict[tuple[str, int], tuple[str, bool]] = {}
    repeat = None
    for path in paths:
        index = read_index(path, None)
        # The sources of a file share its trains, so one of them speaks for all.
        source = min(index.sections, default=path)
        for train_id, trusted in zip(index.ids.tolist(), index.trusted.tolist(), strict=True):
            other_path, other_trusted = seen.get((source, train_id), (None, False))
            if other_path is not None:
                repeat = Repeat(
                    source, train_id, (other_path, path), not (trusted and other_trusted)
                )
                if not repeat.suspect:
                    return repeat
            if not other_trusted:
                seen[source, train_id] = path, trusted
    return repeat
