"""`forked_map` is in fork.py."""

from .fork import forked_map as forked_map
