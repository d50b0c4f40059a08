"""Letting a forked worker use OpenMP although the caller has.

GNU's OpenMP library keeps, for each thread, a record of the helper threads that it has started.
A child inherits the record but not the helpers, and waits for them for ever. A limit of one thread
does not prevent that, since code such as pyFAI's names its own number of threads.

So the child clears that library's thread-local storage, which then is as in a thread that has
never used OpenMP. Forking from a new thread would do the same, but workers would lose the caller's
other thread-local settings, such as ``torch.no_grad()``. And ``omp_pause_resource`` itself hangs
in a caller that somebody else has forked.

This needs nothing of the library's layout, only the ELF format and glibc's ``dlinfo``. Where those
are not as expected, nothing is cleared. LLVM's and Intel's libraries see to forks themselves.
"""

from __future__ import annotations

import ctypes
import struct
from typing import NamedTuple

from ...workers.blas import threaded_libraries

# Requests to dlinfo, from <dlfcn.h>.
_LINK_MAP = 2
_TLS_MODULE = 9
_TLS_DATA = 10

_ELF_64 = b"\x7fELF\x02"
_ELF_HEADER = struct.Struct("=32xQ14xHH")  # The offset, size and number of the segments' headers.
_SEGMENT = struct.Struct("=I28xQQ")  # Its type, its bytes in the file, and its bytes in memory.
_TLS_SEGMENT = 7

_libc = ctypes.CDLL(None)


class ThreadState(NamedTuple):
    """Where one copy of the library keeps its state for one thread. Wheels bring their own."""

    library: ctypes.CDLL
    address: int
    size: int

    def reset(self) -> None:
        """Forget the helper threads, and use one thread by default. Only for a forked child."""
        ctypes.memset(self.address, 0, self.size)
        self.library.omp_set_num_threads(1)


def thread_states() -> list[ThreadState]:
    """The calling thread's states. A child that it forks has them at the same addresses."""
    if not hasattr(_libc, "dlinfo") or not hasattr(_libc, "__tls_get_addr"):
        return []
    states = []
    for controller in threaded_libraries().select(prefix="libgomp").lib_controllers:
        library = controller.dynlib
        size = _storage_size(library)
        if size and (address := _storage_address(library)):
            states.append(ThreadState(library, address, size))
    return states


def _storage_size(library: ctypes.CDLL) -> int:
    """The bytes of a library's thread-local storage, or 0 unless a new thread has zeros there."""
    link_map = _ask(library, _LINK_MAP)
    start = ctypes.c_size_t.from_address(link_map).value if link_map else 0  # Its first member.
    if not start or ctypes.string_at(start, len(_ELF_64)) != _ELF_64:
        return 0
    offset, stride, count = _ELF_HEADER.unpack(ctypes.string_at(start, _ELF_HEADER.size))
    for number in range(count):
        header = ctypes.string_at(start + offset + number * stride, _SEGMENT.size)
        kind, initialised, size = _SEGMENT.unpack(header)
        if kind == _TLS_SEGMENT and not initialised:
            return int(size)
    return 0


def _storage_address(library: ctypes.CDLL) -> int:
    """Where this thread has the library's storage, or 0."""
    module = _ask(library, _TLS_MODULE)
    if not module:
        return 0
    # dlinfo knows the address only after it has been looked up in this way once.
    _libc["__tls_get_addr"]((ctypes.c_size_t * 2)(module, 0))
    return _ask(library, _TLS_DATA)


def _ask(library: ctypes.CDLL, request: int) -> int:
    """The number or address that dlinfo gives, or 0."""
    answer = ctypes.c_size_t()
    failed = _libc.dlinfo(ctypes.c_void_p(library._handle), request, ctypes.byref(answer))
    return 0 if failed else answer.value
