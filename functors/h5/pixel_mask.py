"""All the places where an HDF5 file says that some values of its frames are invalid."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..columns.field import ALL_BITS
from ..columns.valid import as_words
from ..errors import DataError
from ..runtime.arrays import Array
from .library import load_filters
from .names import LIBRARY_ERRORS, find, text

if TYPE_CHECKING:
    import h5py

NEXUS_DEFECTS = 0xFFFF  # In NeXus, the higher bits only tag a pixel.
_MOST_PIXELS = 1 << 28
_HIGHEST = ("saturation_value", "countrate_correction_count_cutoff")
_LOWEST = ("underload_value",)
_REMEDY = "For the values as they are stored, pass mask_bits=0."


@dataclasses.dataclass(frozen=True)
class StoredMasks:
    """What one file says of its frames. The first three attributes are those of a `Field`.

    Attributes
    ----------
    by_frame
        The names of the datasets with a mask for each frame.
    good_frames
        The name of the dataset that is nonzero for each valid frame.
    linked_files
        The other files in which `bad_pixels` lie, behind links.
    """

    bad_pixels: Array | None = None
    valid_range: tuple[float, float] | None = None
    mask_bits: int | None = None
    by_frame: tuple[str, ...] = ()
    good_frames: str | None = None
    linked_files: tuple[str, ...] = ()

    @property
    def datasets(self) -> tuple[str, ...]:
        """The names of all the datasets that have a row for each frame."""
        return self.by_frame if self.good_frames is None else (*self.by_frame, self.good_frames)


def common_masks(by_path: Mapping[str, StoredMasks]) -> StoredMasks:
    """The masks of files that lie end to end. What is bad in one of them is bad in all."""
    (first_path, first), *_ = by_path.items()
    for path, masks in by_path.items():
        if masks.datasets != first.datasets:
            raise DataError(
                f"{first_path} has the masks {list(first.datasets)} for each frame, but {path} has "
                f"{list(masks.datasets)}. Open each on its own, and use tm.concat."
            )
    fixed = [each.bad_pixels for each in by_path.values() if each.bad_pixels is not None]
    ranges = [each.valid_range for each in by_path.values() if each.valid_range is not None]
    valid_range = None
    if ranges:
        valid_range = max(low for low, _ in ranges), min(high for _, high in ranges)
    bad_pixels = functools.reduce(np.logical_or, fixed) if fixed else None
    return dataclasses.replace(first, bad_pixels=bad_pixels, valid_range=valid_range)


def stored_masks(file: h5py.File, names: Sequence[str], mask_bits: int | None) -> StoredMasks:
    """The masks of the frames in these datasets, which lie end to end."""
    datasets = [find(file, name) for name in names]
    frames, name = datasets[0], names[0].strip("/")
    if mask_bits == 0 or frames.ndim < 2 or frames.dtype.kind not in "biuf":
        return StoredMasks()
    rows = sum(len(each) for each in datasets)
    flags = posixpath.join(posixpath.dirname(name), "is_good_frame")
    good_frames = flags if posixpath.basename(name) == "data" and flags in file else None

    places, default_bits, is_signal = _masks_beside(file, name), ALL_BITS, True
    groups: list[str] = []
    if not places and frames.ndim >= 3:
        groups, is_signal = _detector_groups(file, name)
        places = [f"{group}/{key}" for group in groups for key in _pixel_masks_in(file[group])]
        default_bits = NEXUS_DEFECTS
    bits = mask_bits or default_bits

    bad_pixels, by_frame, linked = None, [], []
    for place in places:
        mask = _opened(file, place)
        shape = getattr(mask, "shape", None) or ()
        holds_numbers = bool(shape) and mask.dtype.kind in "biuf"
        if holds_numbers and shape == (rows, *frames.shape[1:]):
            by_frame.append(place.strip("/"))
        elif holds_numbers and _serves_every_frame(shape, frames.shape[1:]):
            own = np.broadcast_to(_read_flags(mask, bits), (1, *frames.shape[1:]))[0]
            bad_pixels = own.copy() if bad_pixels is None else bad_pixels | own
            if mask.file != file:
                linked.append(os.path.abspath(mask.file.filename))
        elif is_signal and math.prod(shape) > 1:  # A single value only holds the place.
            raise DataError(
                f"{place} in {file.filename} has shape {shape} and type {mask.dtype}, so it is no "
                f"mask for {rows} frames of shape {frames.shape[1:]}. {_REMEDY}"
            )
    valid_range = _valid_range(file, groups) if is_signal else None
    chosen = bits if by_frame and bits != ALL_BITS else None
    return StoredMasks(bad_pixels, valid_range, chosen, tuple(by_frame), good_frames, tuple(linked))


def _masks_beside(file: h5py.File, name: str) -> list[str]:
    """The dataset ``mask`` in the frames' group, in a file of CXI or of the European XFEL."""
    import h5py

    is_cxi = "cxi_version" in file or re.match(r"entry_\d+/", name) or file.filename[-4:] == ".cxi"
    if name.startswith("INSTRUMENT/") and posixpath.basename(name) in ("data", "adc", "pixels"):
        group = posixpath.dirname(name)
        groups = [group, posixpath.dirname(group)]
    elif is_cxi and posixpath.basename(name) == "data":
        group = posixpath.dirname(name)
        groups = [group]
        if isinstance(link := file.get(name, getlink=True), h5py.SoftLink):
            groups.append(posixpath.dirname(posixpath.join(group, link.path)))
    else:
        return []
    places = (posixpath.join(group, "mask") for group in groups)
    return [place for place in places if file.get(place, getlink=True) is not None][:1]


def _detector_groups(file: h5py.File, name: str) -> tuple[list[str], bool]:
    """The NeXus groups that describe the frames' detector, and whether these are its own frames."""
    entry = name.partition("/")[0]
    instrument = file.get(f"{entry}/instrument", file.get("entry/instrument"))
    if not hasattr(instrument, "keys"):
        return [], False
    detectors = {}
    for key in instrument:
        group = instrument.get(key)
        if hasattr(group, "keys") and (key == "detector" or _class_of(group) == "NXdetector"):
            detectors[f"{instrument.name}/{key}"] = group
    holders = [place for place, group in detectors.items() if group.get("data") == file[name]]
    parent = file[posixpath.dirname(name) or "/"]
    is_in_data = posixpath.dirname(name) == f"{entry}/data"
    is_signal = bool(holders) or (is_in_data and _is_signal_of(parent, posixpath.basename(name)))
    if not holders and len(detectors) > 1:
        holders, is_signal = [place for place in detectors if place.endswith("/detector")], False
    places = [
        each
        for detector in holders or list(detectors)[: len(detectors) == 1]
        for each in (detector, f"{detector}/detectorSpecific")
    ]
    return [place for place in places if hasattr(file.get(place), "keys")], is_signal


def _class_of(group: h5py.Group) -> str | None:
    return text(group.attrs.get("NX_class"))


def _is_signal_of(group: h5py.Group, key: str) -> bool:
    return key == text(group.attrs.get("signal")) or bool(re.fullmatch(r"data(_\d+)?", key))


def _pixel_masks_in(group: h5py.Group) -> list[str]:
    return [key for key in group if re.fullmatch(r"pixel_mask(_\d+)?", str(key))]


def _opened(file: h5py.File, place: str) -> h5py.Dataset:
    try:
        return find(file, place)
    except DataError as error:
        raise DataError(f"{error} It tells which values are valid. {_REMEDY}") from None


def _serves_every_frame(shape: tuple[int, ...], frame: tuple[int, ...]) -> bool:
    """A mask may have an axis of length 1 in front, or lack the frame's first axes."""
    if len(shape) > len(frame) and shape[0] == 1:
        shape = shape[1:]
    return len(shape) >= min(len(frame), 2) and frame[-len(shape) :] == shape


def _read_flags(mask: h5py.Dataset, bits: int) -> Array:
    what = f"{mask.name} in {mask.file.filename}"
    if mask.size > _MOST_PIXELS:
        raise DataError(
            f"{what} claims {mask.size:,} pixels, and the limit is {_MOST_PIXELS:,}. {_REMEDY}"
        )
    load_filters()
    try:
        stored = mask[...]
    except LIBRARY_ERRORS as error:
        raise DataError(f"{what} cannot be read: {error}. {_REMEDY}") from error
    flags: Array = as_words(stored) & np.uint32(bits) != 0
    return flags


def _valid_range(file: h5py.File, groups: Sequence[str]) -> tuple[float, float] | None:
    def limits(keys: Sequence[str]) -> list[float]:
        places = [f"{group}/{key}" for group in groups for key in keys if key in list(file[group])]
        datasets = [_opened(file, place) for place in places]
        numbers = [each for each in datasets if each.size == 1 and each.dtype.kind in "iuf"]
        return [value for each in numbers if math.isfinite(value := np.ravel(each[()])[0].item())]

    low = max(limits(_LOWEST), default=-math.inf)
    # Some programs write 0 or -1 for a saturation that they do not know.
    high = min((value for value in limits(_HIGHEST) if value > 0), default=math.inf)
    return None if (low, high) == (-math.inf, math.inf) else (low, high)
