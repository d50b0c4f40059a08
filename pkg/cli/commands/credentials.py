"""``trainmap credentials``."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from ..display import Answer
from ..errors import Failure
from ..flags import Command

if TYPE_CHECKING:
    from ..invocation import Invocation


@dataclasses.dataclass(frozen=True)
class Credentials(Command):
    """Put throwaway TLS keys for Dask in a new private folder, and print its path."""

    examples = ("  # for export DASK_CONFIG=$(trainmap credentials)",)

    def run(self, call: Invocation) -> Answer:
        try:
            from ...backends.dask.security import make_credentials

            folder = str(make_credentials())
        except ImportError:
            raise Failure("This needs Dask and TLS: pip install 'trainmap[dask]'.") from None
        return Answer({"command": self.name, "folder": folder}, folder)
