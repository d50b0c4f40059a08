import extra_data
import numpy as np
import pytest
from extra_data.components import AGIPD1M, DSSC1M, JUNGFRAU, LPD1M

import trainmap as tm

SMALL = {"module_shape": (4, 4), "trains": 2}


@pytest.mark.parametrize(
    ("model", "component"),
    [("agipd", AGIPD1M), ("dssc", DSSC1M), ("jungfrau", JUNGFRAU), ("lpd", LPD1M)],
)
def test_frames_know_their_detector_however_it_is_handed_in(tmp_path, model, component):
    truth = tm.testing.write_run(tmp_path, model, "raw", **SMALL)
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    source, key = truth.sources[0], truth.key
    detector = component(run, raw=True)
    for handed_in, name in [
        (detector, "data"),
        (detector[key], "data"),
        (tm.trains(detector).roi(np.s_[..., :2]).frames([1]).cache(), "data"),
        (run[source, key], "data"),
        (run[source], key),
        (run, (source, key)),
        (tmp_path, (source, key)),
    ]:
        fields = tm.trains(handed_in).fields
        assert {n: f.detector for n, f in fields.items() if f.detector} == {name: model}


def test_a_frame_keeps_its_stage_of_parallel_gain_through_a_selection(tmp_path):
    tm.testing.write_run(tmp_path, "lpd", "dark", frames=[2, 3], parallel_gain=True, **SMALL)
    run = extra_data.RunDirectory(tmp_path, parallelize=False)
    source = tm.trains(LPD1M(run, raw=True, parallel_gain=True))[::-1].frames(np.s_[1:])
    assert source.fields["data"].detector == "lpd-parallel"
    reducers = {name: tm.Collect(name) for name in ("gainStage", "cellId")}
    result = tm.reduce(reducers, source, backend="serial")
    assert result["gainStage"]["value"].values.tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 0, 1, 1, 2, 2]
    assert result["cellId"]["value"].values.tolist() == [1, 2, 0, 1, 2, 0, 1, 2, 1, 0, 1, 0, 1]
