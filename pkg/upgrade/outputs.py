"""The rows that `Write` had put out when 5be12cd or 452db06 was interrupted."""

from __future__ import annotations

from collections.abc import Sequence

from ..reducers.base import Arrays


def labels_of_all(labels: Sequence[str], receipts: Sequence[Arrays]) -> list[str]:
    """Those releases wrote fewer labels. The finished file has those that all its rows have."""
    return [name for name in labels if all(name in each["datasets"] for each in receipts)]
