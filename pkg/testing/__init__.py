"""Synthetic runs with a known truth, and a check of the laws that reducers must keep."""

from .laws import check_reducer
from .runs import write_run
from .truth import Truth

__all__ = ["Truth", "check_reducer", "write_run"]
