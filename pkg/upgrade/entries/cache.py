"""What earlier releases recorded of the cache."""

from __future__ import annotations

from ...functors.cache import cache, columns
from ...functors.runtime.declared import declare

declare(cache.Cache, "Cache", derived="folder compress _may_warn _memory")
declare(columns.Cached, "Cached", derived="part ids _most _numbers")
declare(columns._Objects, "Objects")
