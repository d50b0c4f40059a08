"""Recognising the objects of optional libraries, without importing them."""

from __future__ import annotations

import sys


def is_instance(value: object, module: str, *classes: str) -> bool:
    """``isinstance`` without an import: no value has a type from a module that is not loaded."""
    loaded = sys.modules.get(module)
    if loaded is None:
        return False
    return isinstance(value, tuple(getattr(loaded, name) for name in classes))


def comes_from(value: object, package: str, name: str | None = None) -> bool:
    """Whether a value's class, or a base of it, belongs to a package and has this name."""
    return any(
        base.__module__.partition(".")[0] == package and name in (None, base.__name__)
        for base in type(value).__mro__
    )
