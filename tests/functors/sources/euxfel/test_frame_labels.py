import extra_data
import h5py
import numpy as np
import pytest
from extra_data.components import AGIPD1M, JUNGFRAU

import trainmap as tm


def planted(folder, model, key, module, rows, value):
    """Three modules, 4 trains of 3 frames, and a value written over some IDs of one module."""
    options = {"trains": 4, "frames": 3, "modules": [1, 2, 5], "module_shape": (2, 2)}
    truth = tm.testing.write_run(folder, model, "dark", **options)
    (path,) = folder.glob(f"*{module:02}-S*.h5")
    with h5py.File(path, "r+") as file:
        file[f"INSTRUMENT/{truth.sources[truth.modules.index(module)]}/{key}"][rows] = value
    run = extra_data.RunDirectory(folder, parallelize=False)
    return (AGIPD1M if model == "agipd" else JUNGFRAU)(run, raw=True)


def frames_by(label, source, **options):
    result = tm.reduce({"s": tm.Sum(by=label)}, source, backend="serial", **options)
    counts = result["s"]["count"]
    return counts.values.reshape(len(counts), -1)[:, 0].tolist(), list(result.report.skipped)


@pytest.mark.filterwarnings("ignore:1 train was skipped")
@pytest.mark.parametrize(
    ("model", "key", "rows", "label"),
    [
        ("agipd", "image/cellId", 7, "cellId"),
        ("agipd", "image/pulseId", 7, "pulseId"),
        ("jungfrau", "data/memoryCell", (2, 1), "cellId"),
    ],
)
def test_modules_that_disagree_on_an_id(tmp_path, model, key, rows, label):
    detector = planted(tmp_path, model, key, 5, rows, 9)
    message = "in train 10002: frame 1 has . in module 1 and 9 in module 5"
    with pytest.raises(tm.DataError, match=message):
        frames_by(label, tm.trains(detector)[::-1])
    with pytest.raises(tm.DataError, match=message):
        list(tm.trains(detector))
    assert frames_by(label, detector, on_error="skip") == ([3, 3, 3], [10002])
    assert frames_by(label, tm.trains(detector, modules=[1, 2])) == ([4, 4, 4], [])
    assert frames_by(label, tm.trains(detector)[:2]) == ([2, 2, 2], [])


@pytest.mark.filterwarnings("ignore:1 train was skipped")
def test_a_missing_cell_id_follows_on_error(tmp_path):
    marker = 65535
    source = tm.trains(planted(tmp_path, "agipd", "image/cellId", 2, 4, marker), modules=[2])
    with pytest.raises(tm.DataError, match=f"train 10001 .* has no cell ID: .* is {marker}"):
        frames_by("cellId", source)
    assert frames_by("cellId", source, on_error="skip") == ([3, 3, 3], [10001])
    # A job that asks for no cell IDs is not held up, and a kernel gets what is stored.
    assert np.all(tm.reduce({"s": tm.Sum()}, source, backend="serial")["s"]["count"] == 12)
    assert marker in list(source)[1][2]["cellId"]


def test_a_jungfrau_train_of_empty_slots_is_left_out_of_sums(tmp_path):
    source = tm.trains(planted(tmp_path, "jungfrau", "data/memoryCell", 2, 1, 255), modules=[2])
    assert frames_by("cellId", source) == ([3, 3, 3], [])
    assert np.all(tm.reduce({"s": tm.Sum()}, source, backend="serial")["s"]["count"] == 9)
    assert 255 in list(source)[1][2]["cellId"]
