"""The dataflow steps of a functor."""

from __future__ import annotations

from ..base import Source


class FlowSteps(Source):
    pass
