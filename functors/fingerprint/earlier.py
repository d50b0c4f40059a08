"""The way to `trainmap.upgrade`, which is loaded only when a file of an earlier release is met."""

from __future__ import annotations

import importlib
from typing import Any


def upgrade(module: str) -> Any:
    """A module of that package. It knows all the others, so none of them can import it plainly."""
    return importlib.import_module(f"trainmap.upgrade.{module}")
