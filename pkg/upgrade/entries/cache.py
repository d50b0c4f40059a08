"""What earlier releases recorded of the cache."""

from __future__ import annotations

from ...functors.cache import cache, columns
from ..declared import declare

declare(cache.Cache, "Cache")
declare(columns.Cached, "Cached")
declare(columns._Objects, "Objects")
