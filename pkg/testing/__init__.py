"""Synthetic runs with a known truth, and checks of the laws that reducers and steps must keep."""

from .laws import check_reducer
from .runs import write_run
from .step_laws import check_step
from .truth import Truth

__all__ = ["Truth", "check_reducer", "check_step", "write_run"]
