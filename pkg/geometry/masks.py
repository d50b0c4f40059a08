"""Reading masks from files."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np

from ..functors.errors import DataError
from ..functors.runtime.arrays import Array
from .files import MOST_PIXELS, file_and_location, is_hdf5, library, open_hdf5

if TYPE_CHECKING:
    import h5py


def read_mask(name: str | os.PathLike[str]) -> Array:
    """For each pixel, whether a mask file calls it bad, which is where it is not 0.

    The file is one of NumPy, an image that fabio reads, or HDF5. ``"file.h5::/a/b"`` names a
    dataset. Without that name it is the file's only image, or else its only one called a mask.
    """
    values, location = read_array(*file_and_location(os.fspath(name), "mask"))
    if location.endswith("/pixel_mask") and values.dtype.kind in "biu":
        return defects(values)
    return np.asarray(values != 0)


def defects(pixel_mask: Array) -> Array:
    """The bad pixels of a NeXus ``pixel_mask``, whose upper 16 bits only tag a pixel."""
    return np.asarray(pixel_mask.astype(np.uint16) != 0)


def read_array(path: str, location: str) -> tuple[Array, str]:
    """The numbers in a mask file, and where they lie if it is HDF5."""
    if not is_hdf5(path):
        values, location = _image(path), ""
    else:
        with open_hdf5(path) as file:
            dataset = _dataset(file, location, path)
            if dataset.size > MOST_PIXELS:
                raise DataError(
                    f"The mask {dataset.name} in {path} has the shape {dataset.shape}, which is "
                    f"over the limit of {MOST_PIXELS} pixels."
                )
            values, location = np.asarray(dataset[()]), dataset.name
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise DataError(f"The mask {path} holds no array of numbers.")
    return values, location


def _image(path: str) -> Array:
    is_numpy = path.lower().endswith(".npy")
    fabio = None if is_numpy else library("fabio")
    try:
        if fabio is None:  # Mapping refuses a header that claims more than the file holds.
            return np.array(np.lib.format.open_memmap(path, "r"))
        with fabio.open(path) as image:
            return np.asarray(image.data)
    except Exception as error:  # The readers raise whatever they run into.
        raise DataError(
            f"The mask {path} is no array of numbers from numpy.save, no HDF5 file and no image "
            f"that fabio reads ({str(error)[:200]})."
        ) from error


def _dataset(file: h5py.File, location: str, path: str) -> h5py.Dataset:
    import h5py

    place = file.get(location or "/")
    if isinstance(place, h5py.Dataset) and place.shape is not None:
        return place
    if not isinstance(place, h5py.Group):
        raise DataError(f"The mask file {path} has no dataset {location}.")
    images: list[h5py.Dataset] = []

    def note(_: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and len(item.shape or ()) >= 2:
            images.append(item)

    place.visititems(note)
    masks = [image for image in images if "mask" in image.name.rpartition("/")[2].lower()]
    candidates = masks or images
    if len(candidates) != 1:
        names = [image.name for image in candidates[:10]]
        raise DataError(f"{path} has the images {names}. Name the mask, as {path}::/its/name.")
    return candidates[0]
