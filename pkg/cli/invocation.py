"""What a command gets when it runs."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from .outputs import OutputFiles


@dataclasses.dataclass(frozen=True)
class Invocation:
    """One run of a command.

    Attributes
    ----------
    line
        The command as a shell would take it.
    leads
        False on the MPI ranks that neither print nor write.
    options
        Those for `tm.reduce`.
    cleanup
        What is closed when the command ends.
    """

    line: str
    leads: bool
    outputs: OutputFiles
    options: dict[str, Any]
    cleanup: contextlib.ExitStack
