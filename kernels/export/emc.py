"""Photon lists in the sparse format of Dragonfly, the program for single-particle imaging."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

import numpy as np

import trainmap as tm

from ...functors.events.sources import frame_lists, frames_behind
from ...functors.files.commit import PathLike, commit, refuse_existing
from ...functors.runtime.public import suggests_options
from ..pixels import Array

_HEADER_WORDS = 256
_WORD = np.dtype(np.int32)


@suggests_options(tm.ReduceOptions)
def write_emc(
    events: object, path: PathLike, *, overwrite: bool = False, **options: Unpack[tm.ReduceOptions]
) -> tm.Result:
    """Write a photon list as Dragonfly's sparse ``.emc`` file, with its empty frames.

    A pixel's number is its flat index in a frame, so the detector file must list the pixels in
    that order. The workers first write the list to ``<path>.h5.tmp``, which is then removed.

    Parameters
    ----------
    events
        Events with the fields ``pixel`` and ``photons``, as `photon_list` makes them.
    path
        The file to make. It appears only once it is complete.
    overwrite
        Whether to replace an existing file.
    **options
        How to run, such as ``workers``, ``backend``, ``on_error`` and ``checkpoint``.

    Returns
    -------
    Result
        The format has no IDs, so its dataset ``"emc"`` lists the frames in the file's order, as
        `tm.Collect` does. The ``value`` is each one's number of pixels with photons. Under MPI,
        ranks other than 0 get None.

    Examples
    --------
    >>> frames = tm.trains(np.array([[0, 2, 1], [0, 0, 0]]), rows_per_train=2)
    >>> kernels.write_emc(kernels.photon_list(frames), "photons.emc")["emc"]["value"].values
    array([2, 0])
    """
    source, path = tm.trains(events), Path(os.path.expanduser(path)).absolute()
    pixels = frames_behind(source).size
    if pixels >= 2**31:
        raise ValueError(f"An .emc file cannot number the {pixels:,} pixels of these frames.")
    if not overwrite:
        refuse_existing(path)
    listed = path.with_name(f"{path.name}.h5.tmp")
    write = tm.Write(listed, ["pixel", "photons"], overwrite=True)
    result = tm.reduce({"emc": write}, source, **options)
    if result is None:  # On the MPI ranks other than 0.
        return result
    try:
        stored = tm.hdf5(listed)
        _convert(frame_lists(stored), path, pixels, overwrite)
        frames = tm.reduce({"emc": tm.Collect("count")}, stored.per_frame(), backend="serial")
    finally:
        listed.unlink()
    return tm.Result({"emc": frames["emc"]}, result.report)


def _convert(lists: tm.Functor, path: Path, pixels: int, overwrite: bool) -> None:
    """The first pass counts, which tells where each of the three lists begins in the file."""
    counts = [
        (np.count_nonzero(photons == 1), np.count_nonzero(photons > 1))
        for _, photons in _frames(lists, pixels)
    ]
    ones, multi = np.array(counts, np.int64).reshape(-1, 2).T
    header = np.zeros(_HEADER_WORDS, _WORD)
    header[:2] = len(counts), pixels
    with commit(path, overwrite=overwrite) as file:
        file.write(np.concatenate([header, ones, multi]).astype(_WORD).tobytes())
        ends = file.tell() + _WORD.itemsize * np.cumsum([0, ones.sum(), multi.sum()])
        for pixel, photons in _frames(lists, pixels):
            several = photons > 1
            for at, values in enumerate([pixel[photons == 1], pixel[several], photons[several]]):
                file.seek(ends[at])
                ends[at] += file.write(values.astype(_WORD).tobytes())


def _frames(lists: tm.Functor, pixels: int) -> Iterator[tuple[Array, Array]]:
    """The pixels and photons of each frame."""
    for _, train_id, frames in lists:
        for frame in frames if isinstance(frames, np.ndarray) else [frames]:
            pixel, photons = frame.fields
            for values, end in ((pixel, pixels), (photons, 2**31)):
                if not ((values >= 0) & (values < end) & (values == np.floor(values))).all():
                    raise tm.DataError(
                        f"Train {train_id} does not fit an .emc file, which needs whole photons "
                        f"from 0 on, in pixels from 0 to {pixels - 1}."
                    )
            yield pixel, photons
