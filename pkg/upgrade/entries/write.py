"""What earlier releases recorded of the write."""

from __future__ import annotations

from ...write import write
from ..declared import declare

declare(write.Write, "Write", options={"_single_file": False}, derived="needs _storage _overwrite")
