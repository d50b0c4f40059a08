"""pandas, xarray and EXtra's objects as sources, against the planted truth of a synthetic run."""

import subprocess
import sys

import extra_data
import numpy as np
import pandas as pd
import pytest
from extra.components import XGM, PumpProbePulses, Scan, XrayPulses
from extra_data.components import AGIPD1M, JUNGFRAU
from extra_data.tests import make_examples

import trainmap as tm

SMALL = {"kind": "photons", "modules": 2, "module_shape": (8, 4), "rate": 3, "peaks": False}


def written(folder, *arguments, **options):
    truth = tm.testing.write_run(folder, *arguments, **(SMALL | options))
    return truth, extra_data.RunDirectory(str(folder), parallelize=False)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    options = {"trains": 40, "frames": 4, "pumped": 0.5, "first_pulse": 601, "shared_tunnel": True}
    return written(tmp_path_factory.mktemp("scan"), **options)


@pytest.fixture(scope="module")
def vetoed(tmp_path_factory):
    return written(tmp_path_factory.mktemp("vetoed"), trains=6, frames=5, vetoes=0.3)


def reduce(reducer, source):
    return tm.reduce({"r": reducer}, source, backend="serial")["r"]


def test_the_xgm_of_the_own_beamline_joins_the_detector_and_a_scan_groups_it(scan):
    truth, run = scan
    frames = tm.trains(AGIPD1M(run)).frames([1, 2])
    trains = tm.trains({"det": frames, "i0": XGM(run)}, on="pulseIndex")
    steps = Scan(run[truth.motor[0]])
    found = reduce(tm.Ratio("det", "i0", by=steps), trains)
    assert found["position"].values.tolist() == sorted(steps.positions)
    for position, ids in steps.steps:
        i0 = truth.i0[np.isin(truth.train_ids, ids), 1:3].sum(dtype=float)
        photons = sum(truth.photons(train_id)[1:3].sum(axis=0) for train_id in ids)
        good = truth.mask == 0
        ratio = found["ratio"].sel(position=position).values
        np.testing.assert_allclose(ratio[good], photons[good] / i0)
    assert trains.fields["i0"].units == XGM(run).pulse_energy().attrs["units"]


@pytest.mark.filterwarnings("error")
def test_a_job_with_components_is_recognised_again_saved_and_combined(scan, tmp_path):
    truth, run = scan

    def job(slots, part=np.s_[::2], **options):
        trains = tm.trains({"det": AGIPD1M(run), "i0": XGM(run)}, on="pulseIndex", slots=slots)
        reducers = {"r": tm.Ratio("det", "i0", by=Scan(run[truth.motor[0]]))}
        return tm.reduce(reducers, trains[part], backend="serial", **options)

    first, again = (job([1, 0, -1, 2], checkpoint=tmp_path / "job") for _ in range(2))
    assert again["r"].equals(first["r"])
    with pytest.raises(tm.CheckpointError):
        job([0, 1, -1, 2], checkpoint=tmp_path / "job")
    first.save(tmp_path / "result.h5")
    both = tm.combine([tm.load(tmp_path / "result.h5"), job([1, 0, -1, 2], np.s_[1::2])])
    assert both["r"]["count"].equals(job([1, 0, -1, 2], np.s_[:])["r"]["count"])


def test_a_scan_keeps_its_own_name_and_must_be_of_these_trains(scan):
    truth, run = scan
    steps = Scan(run[truth.motor[0]], name="delay")
    assert reduce(tm.Sum(by=steps), XGM(run))["sum"].dims == ("delay",)
    with pytest.raises(tm.DataError, match="the source has none of them"):
        reduce(tm.Sum(by=steps), np.ones(3))
    with pytest.raises(TypeError, match="by=scan"):
        tm.trains(steps)


def test_pump_probe_flags_label_the_frames(scan):
    truth, run = scan
    pulses = PumpProbePulses(run, pulse_offset=0)
    trains = tm.trains({"det": AGIPD1M(run), "pp": pulses}, on="pulseIndex")
    found = reduce(tm.Collect("det.cellId", by="pp.ppl", where="pp.fel"), trains)
    np.testing.assert_equal(found["pp.ppl"].values, truth.pumped.ravel())
    np.testing.assert_equal(found["pulseId"].values, np.tile(truth.pulse_ids, 40))
    machine = reduce(tm.Collect("pp.pulseId"), trains)["value"].values
    np.testing.assert_equal(machine, np.tile(truth.machine_pulse_ids, 40))
    with pytest.raises(tm.DataError, match="has 0, 4, 8, 12 and 'pp' has 601, 605, 609, 613"):
        tm.trains({"det": AGIPD1M(run), "pp": pulses}, on="pulseId")


def test_vetoed_frames_find_their_pulses_by_id(vetoed):
    truth, run = vetoed
    pulses = tm.trains({"i0": XGM(run), "pulses": XrayPulses(run)}, on="pulseIndex")
    with_ids = tm.trains({"pulses": XrayPulses(run), "i0": XGM(run)}).select("i0")
    for i0 in (pulses.select("i0"), with_ids):
        trains = tm.trains({"det": AGIPD1M(run), "i0": i0}, on="pulseId")
        result = tm.reduce({"i0": tm.Collect("i0")}, trains, backend="serial")
        np.testing.assert_equal(result["i0"]["value"].values, truth.i0[truth.kept])
        assert result.report.unpaired["i0"] == (~truth.kept).sum() > 0
    by_place = tm.trains({"det": AGIPD1M(run), "i0": XGM(run)}, on="pulseIndex")
    assert (reduce(tm.Collect("i0"), by_place)["value"].values == truth.i0[truth.kept]).all()


def test_components_of_extra_data_s_mock_run_are_sources(tmp_path):
    make_examples.make_fxe_da_file(str(tmp_path / "RAW-R0450-DA01-S00001.h5"))
    run = extra_data.RunDirectory(str(tmp_path), parallelize=False)
    xgm = XGM(run, "SA1_XTD2_XGM/DOOCS/MAIN", default_sase=0)
    found = tm.reduce({"x": tm.Collect()}, xgm, backend="serial").series("x")
    assert found.to_dict() == xgm.pulse_energy(series=True).to_dict()


@pytest.mark.parametrize("as_table", [False, True])
def test_pandas_values_by_train_keep_their_units(as_table):
    energy = pd.Series([4.0, 2.0], pd.Index([11, 13], name="trainId"), name="data")
    given = energy.to_frame() if as_table else energy.copy()
    given.attrs["units"] = "uJ"
    result = tm.reduce({"data": tm.Collect(), "mean": tm.MeanStd()}, given, backend="serial")
    assert result.series("data").equals(energy)
    assert result.series("data").attrs["units"] == result["mean"]["std"].attrs["units"] == "uJ"


@pytest.mark.parametrize("unstacked", [False, True])
def test_a_detector_s_xarray_gives_its_frames(vetoed, unstacked):
    detector = AGIPD1M(vetoed[1])
    array = detector["image.data"].xarray(unstack_pulses=unstacked, decompress_threads=1)
    stored = tm.trains(detector, mask_bits=0)  # The array comes without the mask.
    found, expected = (reduce(tm.Collect(), source) for source in (array, stored))
    for name in ("value", "trainId", "pulseId", "module"):
        np.testing.assert_equal(found[name].values, expected[name].values)


def test_jungfrau_s_array_gives_its_frames(tmp_path):
    truth, run = written(tmp_path, "jungfrau", trains=3, frames=2, compress=False)
    array = JUNGFRAU(run, raw=True).get_array(truth.key)
    stored = tm.trains(JUNGFRAU(run, raw=True), mask_bits=0)
    found, expected = (reduce(tm.Collect(), source) for source in (array, stored))
    for name in ("value", "trainId", "frame"):
        np.testing.assert_equal(found[name].values, expected[name].values)


def test_a_data_frame_has_a_field_for_each_column_in_any_row_order():
    levels = {"pulseId": [8, 0, 4, 0], "trainId": [11, 11, 10, 10], "ppl": [True, False] * 2}
    table = pd.DataFrame({**levels, "x": [4.0, 3, 2, 1], "n": pd.array([None, 7, 6, 5], "Int64")})
    source = tm.trains(table.set_index(list(levels)))
    found = [(i, data["x"].tolist(), data["n"].tolist()) for _, i, data in source]
    assert found == [(10, [1, 2], [5, 6]), (11, [3, 4], [7, None])]
    assert reduce(tm.Sum("x", by="ppl"), source)["sum"].values.tolist() == [4, 6]
    assert reduce(tm.Sum("x"), source.pulses([8]))["sum"] == 4
    assert tm.trains(table[1:3].set_index("trainId")).train_ids.tolist() == [11, 10]
    with pytest.raises(TypeError, match="It needs trainId, and pulseId or pulseIndex"):
        tm.trains(table.set_index(["trainId", "ppl"]))


def test_extra_is_never_imported():
    code = (
        "import sys, trainmap as tm; tm.trains({'a': [1], 'b': tm.hold([2])}, on='pulseIndex');"
        "assert not {'extra', 'pandas', 'xarray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("first", "dtype"), [(2**60 + 1, "Int64"), (True, "boolean")])
def test_a_series_with_gaps_keeps_its_values_exact(first, dtype):
    values = [data for _, _, data in tm.trains(pd.Series([first, None], dtype=dtype))]
    assert values[0].item() == first and values[1] is np.ma.masked
