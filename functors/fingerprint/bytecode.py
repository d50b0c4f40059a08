"""`library` is in `reach`. This name stays until shipping imports it from there."""

from .reach import library

__all__ = ["library"]
