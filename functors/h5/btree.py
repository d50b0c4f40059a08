"""Listing chunks from the classic chunk index itself, many times faster than a callback for each.

This is the version 1 B-tree of the HDF5 file format, which the library writes by default. Anything
unexpected is left to the library, and so is a listing that the library's own totals contradict.
"""

from __future__ import annotations

import os
import struct
from typing import TYPE_CHECKING

import numpy as np

from ..runtime.arrays import Array
from .layout import DatasetLayout

if TYPE_CHECKING:
    import h5py

_LAYOUT_MESSAGE, _CONTINUATION_MESSAGE = 0x08, 0x10
_MOST_HEADER_BLOCKS = 64
_MOST_HEADER_BYTES = 1 << 20
_NODE_HEADER = 24
_USUAL_ENTRIES = 64


class _UnexpectedError(Exception):
    pass


def list_btree(
    dataset: h5py.Dataset, layout: DatasetLayout
) -> tuple[Array, Array, Array, Array] | None:
    """Each chunk's corner, filter mask, offset and size, or None if this cannot tell."""
    import h5py

    assert layout.chunks is not None
    file_id = h5py.h5i.get_file_id(dataset.id)
    creation = file_id.get_create_plist()
    if creation.get_userblock() or creation.get_sizes() != (8, 8):
        return None
    file = file_id.get_vfd_handle()
    rank = len(layout.chunks)
    entry = np.dtype(
        [("size", "<u4"), ("mask", "<u4"), ("corner", "<i8", (rank + 1,)), ("child", "<i8")]
    )
    try:
        # Unlike h5o.get_info, this does not walk the index to add up its size.
        header = h5py.h5g.get_objinfo(dataset.id).objno[0]
        message = _layout_message(file, header)
        version, kind, axes, root, *chunk = struct.unpack_from(f"<BBBq{rank}I", message)
        if (version, kind, axes, tuple(chunk)) != (3, 2, rank + 1, layout.chunks):
            return None
        leaves = _leaves(file, root, entry)
    except (_UnexpectedError, struct.error, OSError, OverflowError, AttributeError):
        return None
    corners, sizes = leaves["corner"][:, :rank], leaves["size"].astype(np.int64)
    if (corners < 0).any() or (corners % layout.chunks).any():
        return None
    if sizes.sum() != dataset.id.get_storage_size():
        return None
    return corners, leaves["mask"], leaves["child"], sizes


def _layout_message(file: int, address: int) -> bytes:
    """The layout message of a version 1 object header."""
    version, size = struct.unpack("<B7xI4x", os.pread(file, 16, address))
    if version != 1:
        raise _UnexpectedError
    blocks = [(address + 16, size)]
    for number, (start, size) in enumerate(blocks):
        if number > _MOST_HEADER_BLOCKS or size > _MOST_HEADER_BYTES:
            break
        block, at = os.pread(file, size, start), 0
        while at + 8 <= len(block):
            kind, length = struct.unpack_from("<HH", block, at)
            body, at = block[at + 8 : at + 8 + length], at + 8 + length
            if kind == _LAYOUT_MESSAGE:
                return body
            if kind == _CONTINUATION_MESSAGE:
                blocks.append(struct.unpack_from("<QQ", body))
    raise _UnexpectedError


def _leaves(file: int, root: int, entry: np.dtype[np.void]) -> Array:
    """The entries of the lowest level, read one level at a time."""
    nodes, expected = [root], None
    while len(set(nodes)) == len(nodes) > 0:
        bodies = []
        for address in nodes:
            node = os.pread(file, _NODE_HEADER + _USUAL_ENTRIES * entry.itemsize, address)
            signature, level, used = struct.unpack_from("<5sBH", node)
            end = _NODE_HEADER + used * entry.itemsize
            if end > len(node):
                node = os.pread(file, end, address)
            if signature != b"TREE\x01" or expected not in (None, level) or end > len(node):
                raise _UnexpectedError
            expected = level
            bodies.append(node[_NODE_HEADER:end])
        entries = np.frombuffer(b"".join(bodies), entry)
        if not level:
            return entries
        nodes, expected = entries["child"].tolist(), level - 1
    raise _UnexpectedError
