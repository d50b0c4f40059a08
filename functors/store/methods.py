"""The steps of a functor that sample and cache it."""

from __future__ import annotations

from ..base import Source


class StoreSteps(Source):
    pass
