"""The whole analyses give the same bits with every option of the engine."""

import numpy as np
import pytest
import xarray

import trainmap as tm
from trainmap import kernels


def analyses(**options):
    rng = np.random.default_rng(0)
    raw = rng.integers(100, 200, (3, 48, 2, 4, 4), np.uint16)
    raw[:, :, 1] += np.array([0, 1000, 2000], np.uint16)[:, None, None, None]
    cells = tm.trains(np.arange(48) % 4, rows_per_train=4)
    runs = [tm.trains({"data": tm.trains(x, rows_per_train=4), "cellId": cells}) for x in raw]
    frames = tm.trains(rng.uniform(0, 2, (48, 4, 4)), rows_per_train=4)
    i0, delay = rng.uniform(2, 3, (12, 4)), np.arange(12) // 4

    def own(name):
        return {k: f"{v}-{name}" if k == "checkpoint" else v for k, v in options.items()}

    constants = kernels.darks(runs, **own("darks"))
    return {
        "constants": constants and constants.to_result(),
        "hits": kernels.find_hits(frames, **own("hits")),
        "scan": kernels.scan(frames, i0, delay, **own("scan")),
        "xpcs": kernels.xpcs(frames, np.ones((4, 4), int), **own("xpcs")),
    }


@pytest.fixture(scope="module")
def expected():
    return analyses(backend="serial")


def test_checkpoints_and_saved_results(expected, tmp_path):
    for again in range(2):
        for name, result in analyses(workers=3, checkpoint=tmp_path / "job").items():
            result.save(tmp_path / f"{name}{again}.h5")
            xarray.testing.assert_equal(
                tm.load(tmp_path / f"{name}{again}.h5")[name], expected[name][name]
            )


def test_a_checkpoint_notices_other_constants(tmp_path):
    def run(offset):
        step = kernels.Correct(kernels.Constants(np.full((1, 1, 4), offset), gain=2))
        source = tm.trains(np.ones((9, 4))).apply_frames(step)
        return kernels.find_hits(source, checkpoint=tmp_path / "job", backend="serial")

    run(0)
    with pytest.raises(tm.CheckpointError):
        run(1)


def test_mpi_ranks_other_than_0_get_none(expected, tmp_path, monkeypatch):
    import clusters

    monkeypatch.setattr(clusters, "RANKS", __file__)
    monkeypatch.chdir(tmp_path)
    assert clusters.mpiexec(2) == (0, "")
    for name, result in expected.items():
        xarray.testing.assert_equal(tm.load(tmp_path / f"{name}.h5")[name], result[name])


if __name__ == "__main__":
    from mpi4py import MPI

    for name, result in analyses(backend="mpi").items():
        assert (result is None) == (MPI.COMM_WORLD.rank > 0)
        if result is not None:
            result.save(f"{name}.h5")
