"""Synthetic runs with a known truth."""

from .runs import write_run
from .truth import Truth

__all__ = ["Truth", "write_run"]
