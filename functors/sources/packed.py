"""Values that are stored packed, as xarray and netCDF write them.

The stored integers stand for ``stored * scale_factor + add_offset``, and one of them for a missing
value.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..columns.stored import Store
from ..runtime.arrays import Array, starts
from ..runtime.lru import by_chunk
from ..runtime.slabs import Box

Packing = dict[str, object]
"""The attributes that say how an array is packed. It is empty if the array is not."""

_NEUTRAL = {"scale_factor": 1, "add_offset": 0}
_MISSING = ("_FillValue", "missing_value")


def packing_of(attributes: Mapping[str, object], dtype: np.dtype[np.generic]) -> Packing:
    """Those of an array's attributes that change what its values mean."""
    packing: Packing = {}
    if dtype.kind not in "iuf":
        return packing
    for name in (*_NEUTRAL, *_MISSING):
        values = np.ravel(np.asarray(attributes.get(name, ())))
        if values.dtype.kind not in "iuf" or np.isnan(values).all():
            continue  # xarray gives all floats the fill value NaN.
        if name in _MISSING or values[0] != _NEUTRAL[name]:
            packing[name] = values[0] if len(values) == 1 else values
    unsigned = attributes.get("_Unsigned")
    if dtype.kind == "i" and isinstance(unsigned, str | bytes) and unsigned in ("true", b"true"):
        packing["_Unsigned"] = "true"
    return packing


def unpacks(packings: Sequence[Packing], unpack: bool | None) -> bool:
    """Whether to unpack these arrays. They are unless the user says no."""
    if unpack not in (None, True, False):
        raise TypeError(f"unpack must be True or False, not {unpack!r}.")
    return any(packings) and bool(unpack is None or unpack)


def _unpacked(stored: Array, packing: Packing) -> Array:
    import xarray

    flat = xarray.Dataset({"values": ("item", stored.reshape(-1), packing)})
    values: Array = xarray.decode_cf(flat)["values"].to_numpy()
    return values.reshape(stored.shape)


class Unpacked(Store):
    """A store of arrays that lie end to end, each with a packing of its own.

    Stored values outside `valid_range` become NaN, like the fill value.
    """

    def __init__(
        self,
        store: Store,
        dtype: np.dtype[np.generic],
        lengths: Array,
        packings: Sequence[Packing],
        valid_range: tuple[float, float] | None = None,
    ) -> None:
        self.store = store
        self.stored_dtype = dtype
        self.first = starts(lengths)
        self.packings = list(packings)
        nothing = np.empty(0, dtype)
        self.dtype = np.result_type(*{_unpacked(nothing, packing).dtype for packing in packings})
        self.valid_range = valid_range
        if valid_range is not None:
            self.dtype = np.result_type(self.dtype, np.float32)

    @property
    def compressed(self) -> bool:  # type: ignore[override]
        return self.store.compressed

    @property
    def multi_row_chunks(self) -> bool:  # type: ignore[override]
        return self.store.multi_row_chunks

    @property
    def chunk_rows(self) -> int:  # type: ignore[override]
        return self.store.chunk_rows

    @property
    def checks_in_prepare(self) -> bool:  # type: ignore[override]
        return self.store.checks_in_prepare

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        return self.store.chunk_shape

    def read(self, rows: Array, box: Box, out: Array) -> None:
        stored = np.empty(out.shape, self.stored_dtype)
        self.store.read(rows, box, stored)
        for number, entries in by_chunk(self.first, rows):
            own, packing = stored[entries], self.packings[number]
            values = _unpacked(own, packing)
            if self.valid_range is not None:
                low, high = self.valid_range
                if "_Unsigned" in packing:
                    own = own.astype(f"u{own.itemsize}")
                values = np.where((own < low) | (own > high), np.nan, values)
            out[entries] = values

    def prepare(self, first: Array, counts: Array) -> None:
        self.store.prepare(first, counts)

    def advise(self, rows: Array, box: Box) -> None:
        self.store.advise(rows, box)

    def files(self) -> tuple[str, ...]:
        return self.store.files()
