"""Workers with their own memory cannot compare versions, so the caller does."""

import numpy as np
import pytest
from clusters import dask_client

import trainmap as tm

zarr = pytest.importorskip("zarr")


def test_a_zarr_store_that_changes_is_an_error_on_a_cluster(tmp_path):
    path = str(tmp_path / "a.zarr")
    group = zarr.open_group(path, mode="w")
    group.create_array("x", shape=4, dtype=float, chunks=(1,))[:] = 1
    group["ids"] = np.arange(4)
    source = tm.zarr(path, "x", train_ids="ids")

    def rewrite(index, train_id, data):
        if index == 3:  # The chunk has been read, so no worker sees the change.
            zarr.open_array(path, path="x", mode="r+")[3] = 2

    with dask_client(1, processes=False, protocol="tcp") as client:
        assert tm.reduce({"s": tm.Sum()}, source, backend=client)["s"]["sum"] == 4
        with pytest.raises(tm.DataError, match="x/c/3 was (replaced|written to)"):
            tm.map(rewrite, source, backend=client)
        group["ids"][0] = 9
        with pytest.raises(tm.DataError, match="train IDs in .*ids have changed"):
            tm.reduce({"s": tm.Sum()}, source, backend=client)
