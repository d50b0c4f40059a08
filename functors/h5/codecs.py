"""The C functions of zlib-ng and LZ4, for compiled loops to call.

They lie inside the libraries of the packages zlib-ng and hdf5plugin, which do not promise to lend
them. Without them, deflate goes through zlib-ng's Python interface and bitshuffle through h5py.
"""

from __future__ import annotations

import ctypes
import functools
import sys

_SUITABLE = sys.byteorder == "little" and ctypes.sizeof(ctypes.c_void_p) == 8


def _addresses(library: str, *names: str) -> tuple[int, ...]:
    loaded = ctypes.CDLL(library)
    return tuple(ctypes.cast(getattr(loaded, name), ctypes.c_void_p).value or 0 for name in names)


@functools.cache
def lz4_address() -> int | None:
    """Where ``LZ4_decompress_safe`` is."""
    import hdf5plugin

    try:
        library = hdf5plugin.get_config().registered_filters["bshuf"]
        return _addresses(library, "LZ4_decompress_safe")[0] if _SUITABLE else None
    except (AttributeError, KeyError, OSError):
        return None


@functools.cache
def inflate_addresses() -> tuple[int, ...] | None:
    """Where zlib-ng's functions are that begin, reset, run and end an inflation."""
    from zlib_ng import zlib_ng

    names = ("zng_inflateInit", "zng_inflateReset", "zng_inflate", "zng_inflateEnd")
    try:
        # The loop knows the layout of a stream in version 2.
        known = _SUITABLE and str(vars(zlib_ng)["ZLIBNG_RUNTIME_VERSION"]).startswith("2.")
        return _addresses(zlib_ng.__file__, *names) if known else None
    except (AttributeError, KeyError, OSError):
        return None
