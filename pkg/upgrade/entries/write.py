"""What earlier releases recorded of the write."""

from __future__ import annotations

from ...functors.runtime.declared import declare
from ...write import write

declare(write.Write, "Write", options={"_single_file": False}, derived="needs _storage _overwrite")
