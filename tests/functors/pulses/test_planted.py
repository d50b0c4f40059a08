"""Frames get their own pulses, in runs with padding, vetoes, laser-only and foreign pulses."""

import extra_data
import h5py
import numpy as np
import pytest
from command_line import cli  # noqa: F401
from extra_data.components import AGIPD1M, JUNGFRAU

import trainmap as tm

components = pytest.importorskip("extra.components")
TRAINS, FRAMES, DARK = 10, 6, 2
TRAPS = {"vetoes": 0.3, "dark_frames": DARK, "laser_only": True, "shared_tunnel": True}


class Planted:
    def __init__(self, folder, **traps):
        small = {"kind": "photons", "module_shape": (2, 2), "trains": TRAINS, "frames": FRAMES}
        self.truth = tm.testing.write_run(folder, lit_frames=True, **small, **traps)
        self.run = extra_data.RunDirectory(str(folder), parallelize=False)
        self.det = tm.trains(AGIPD1M(self.run))
        self.own_key = tm.trains(self.run[self.truth.xgm])
        self.all_pulses = tm.trains(self.run[self.truth.xgm[0], "data.intensityTD"])
        self.lit = tm.trains(self.run[self.truth.lit_frames])
        self.xgm = tm.trains(components.XGM(self.run))
        self.pumps = tm.trains(components.PumpProbePulses(self.run, pulse_offset=0))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return Planted(tmp_path_factory.mktemp("run"), **TRAPS)


@pytest.fixture(scope="module")
def offset(tmp_path_factory):
    return Planted(tmp_path_factory.mktemp("run"), first_pulse=4, vetoes=0.3, pulse_patterns=True)


def collect(source, field, **options):
    return tm.reduce({"c": tm.Collect(field, **options)}, source, backend="serial")["c"]


def choose(rng, source, kept, field):
    """A random step that keeps some frames, and those of the (train, pulse) flags that it keeps."""
    position = kept.cumsum(axis=1) - 1
    ids = rng.choice(FRAMES, 4, replace=False)
    trains = 10000 + np.arange(TRAINS)[:, None]
    steps = [
        lambda: (source.frames(np.s_[1:], field=field), position >= 1),
        lambda: (source.frames([True, False], field=field), position % 2 == 0),
        lambda: (source.pulses(ids * 4, field=field), np.isin(np.arange(FRAMES), ids)),
        lambda: (source.filter(lambda index, train_id, data: train_id % 3), trains % 3 > 0),
        lambda: (source.apply_field(tm.Rows, field=field), True),
        lambda: (source.roi(np.s_[:1], field=field), True),
    ]
    result, flags = steps[rng.integers(len(steps))]()
    return result, kept & flags


@pytest.mark.parametrize("seed", range(42))
def test_any_composition_gives_each_frame_its_own_pulse(planted, seed):
    rng, truth = np.random.default_rng(seed), planted.truth
    det, kept = planted.det.select("data"), truth.kept
    for _ in range(rng.integers(3)):
        det, kept = choose(rng, det, kept, "data")
    how, i0 = ["inner", "left"][seed % 2], "i0"
    way = ["per_pulse", "ids", "key", "xgm", "machine", "lit", "lit and xgm"][seed // 2 % 7]
    if way in ("per_pulse", "ids"):
        how, listed = "left", truth.pulse_ids if way == "ids" else None
        source = tm.trains({"det": det, "i0": planted.own_key})
        source = source.per_pulse("i0", like="det", pulse_ids=listed)
    elif way == "lit":
        how, i0 = "left", "lit.data.energyPerFrame"
        source = tm.trains({"det": det, "lit": planted.lit}, on="pulseId")
    else:
        others = {
            "key": {"i0": planted.own_key},
            "xgm": {"i0": planted.xgm},
            "machine": {"i0": tm.trains({"i0": planted.xgm, "pp": planted.pumps}).select("i0")},
            "lit and xgm": {"i0": planted.all_pulses, "lit": planted.lit},
        }[way]
        on = "pulseId" if way == "machine" else "pulseIndex"
        source = tm.trains({"det": det, **others}, on=on, join=how)
    if how == "inner":
        kept = kept & (truth.i0 > 0)
    source = source.select("det.data", i0)
    for _ in range(rng.integers(2)):
        source, kept = choose(rng, source, kept, "det.data")

    found = collect(source, i0, by=tm.Pattern([0, 1, 2]))
    train, pulse = kept.nonzero()
    np.testing.assert_equal(found["trainId"].values, truth.train_ids[train], way)
    np.testing.assert_equal(found["value"].values, np.where(truth.i0, truth.i0, np.nan)[kept], way)
    np.testing.assert_equal(found["pattern"].values, pulse % 3, way)


def test_the_pulses_of_two_beamlines_need_slots(planted):
    sources = {"det": planted.det, "i0": planted.all_pulses.roi(np.s_[:50])}
    with pytest.raises(tm.DataError, match="SASE1 and SASE3.*intensitySa1TD"):
        tm.trains(sources).per_pulse("i0", like="det")
    with pytest.raises(tm.DataError, match="SASE1 and SASE3.*intensitySa1TD"):
        tm.trains(sources, on="pulseIndex")
    truth = planted.truth
    found = collect(tm.trains(sources, on="pulseIndex", slots=np.s_[2:]), "i0")["value"]
    np.testing.assert_equal(found.values, truth.i0[truth.kept & (truth.i0 > 0)])


def test_all_pulses_are_ours_while_the_other_beamline_has_none(tmp_path):
    truth = tm.testing.write_run(tmp_path, module_shape=(2, 2), trains=2, shared_tunnel=True)
    with h5py.File(next(tmp_path.glob("*DA01*")), "r+") as file:
        keys = file[f"INSTRUMENT/{truth.xgm[0]}/data"]
        keys["intensitySa3TD"][...], keys["intensityTD"][...] = 1, keys["intensitySa1TD"][...]
    run = extra_data.RunDirectory(str(tmp_path), parallelize=False)
    source = tm.trains({"det": AGIPD1M(run), "i0": run[truth.xgm[0], "data.intensityTD"]})
    found = collect(source.per_pulse("i0", like="det"), "i0")["value"]
    np.testing.assert_equal(found.values, truth.i0.ravel())


def test_padding_is_no_pulse_in_an_outer_join_or_a_copy(planted):
    truth = planted.truth
    copy = tm.trains(planted.run[truth.xgm].ndarray(), train_ids=truth.train_ids)
    joined = tm.trains({"det": planted.det, "i0": copy}, on="pulseIndex", join="outer")
    result = tm.reduce({"c": tm.Collect("i0")}, joined, backend="serial")
    lit = truth.i0 > 0
    assert len(result["c"]["value"]) == (lit | truth.kept).sum()
    unpaired = {"det": (truth.kept & ~lit).sum(), "i0": (lit & ~truth.kept).sum()}
    assert result.report.unpaired == unpaired


def test_a_frame_that_sees_the_whole_train_does_not_get_its_first_pulse(planted, tmp_path):
    tm.testing.write_run(tmp_path, "jungfrau", module_shape=(2, 2), trains=2, frames=1)
    det = tm.trains(JUNGFRAU(extra_data.RunDirectory(str(tmp_path), parallelize=False)))
    for i0 in (planted.own_key, planted.xgm):
        with pytest.raises(tm.DataError, match="one frame a train, which sees all"):
            tm.trains({"det": det, "i0": i0}, on="pulseIndex")
    source = tm.trains({"det": det, "i0": planted.own_key})
    with pytest.raises(tm.DataError, match="one frame a train, which sees all"):
        source.per_pulse("i0", like="det")
    found = collect(source.per_pulse("i0", like="det", slots=[0]), "i0")["value"]
    np.testing.assert_equal(found.values, planted.truth.i0[:2, 0])


def test_a_laser_only_pulse_shifts_no_other(planted):
    truth = planted.truth
    pumped = collect(tm.trains({"i0": planted.xgm, "pp": planted.pumps}), "pp.ppl")["value"]
    np.testing.assert_equal(pumped.values, truth.pumped[truth.i0 > 0])
    sources = {"det": planted.det, "i0": planted.xgm, "pp": planted.pumps}
    with pytest.raises(tm.DataError, match="4 X-ray pulses with laser-only.*has 5 frames"):
        tm.trains(sources, on="pulseIndex")
    with pytest.raises(tm.DataError, match="4 X-ray pulses with laser-only"):
        tm.trains({"det": planted.det[:1], "pp": planted.pumps}, on="pulseIndex")
    for more, slots in (({}, [0, 1, 2, 3, -1, -1]), ({"lit": planted.lit}, None)):
        others = {"det": planted.det, "pp": planted.pumps, **more}
        found = collect(tm.trains(others, on="pulseIndex", slots=slots), "pp.ppl")["value"]
        np.testing.assert_equal(found.values, truth.pumped[truth.kept & (truth.i0 > 0)])


def test_a_detector_may_have_a_frame_for_the_laser_only_pulse(planted):
    det = tm.trains(np.zeros(TRAINS * 5), train_ids=planted.truth.train_ids, rows_per_train=5)
    sources = {"det": det, "i0": planted.xgm, "pp": planted.pumps}
    joined = tm.trains(sources, on="pulseIndex", slots={"i0": [0, -1, 1, 2, 3]}, join="left")
    assert collect(joined, "pp.pulseId")["value"].values.tolist() == [0, 2, 4, 8, 12] * TRAINS


def test_ids_with_an_offset_are_refused_unless_litfrm_matches_them(offset):
    truth = offset.truth
    machine = tm.trains({"i0": offset.xgm, "x": components.XrayPulses(offset.run)}).select("i0")
    with pytest.raises(tm.DataError, match="from 0 to 20, and those of 'i0' from 4 to 24"):
        tm.trains({"det": offset.det, "i0": machine}, on="pulseId")
    for i0 in (machine, offset.xgm, offset.own_key):
        joined = tm.trains({"det": offset.det, "i0": i0, "lit": offset.lit}, on="pulseId")
        np.testing.assert_equal(collect(joined, "i0")["value"].values, truth.i0[truth.kept])


def test_the_command_scan_takes_i0_from_litfrm(planted, cli):  # noqa: F811
    truth = planted.truth
    flags = "--i0 LITFRM --pattern none --bins=-1000:1000:1 --mask-bits 0 --backend serial"
    cli("scan", truth.folder, *flags.split(), "-o", "a.h5")
    means = (
        collect(tm.trains(planted.det, mask_bits=0), "data")["value"]
        .mean(["module", "slow_scan", "fast_scan"])
        .values
    )
    i0 = truth.i0[truth.kept]
    found = tm.load("a.h5")["scan"]
    assert found["signal_count"].item() == (i0 > 0).sum()
    np.testing.assert_allclose(found["signal"], means[i0 > 0].sum() / i0[i0 > 0].sum(), rtol=1e-6)


def test_litfrm_does_not_take_our_places_for_the_slots_of_both_beamlines(planted):
    with pytest.raises(tm.DataError, match="passes over some of the XGM's slots"):
        tm.trains({"det": planted.det, "i0": planted.xgm, "lit": planted.lit}, on="pulseIndex")


def test_litfrm_has_no_energy_where_the_xgm_missed_a_train(tmp_path):
    options = {"module_shape": (2, 2), "trains": 8, "gaps": True, "lit_frames": True}
    truth = tm.testing.write_run(tmp_path, **options)
    run = extra_data.RunDirectory(str(tmp_path), parallelize=False)
    joined = tm.trains({"det": AGIPD1M(run), "lit": run[truth.lit_frames]}, on="pulseId")
    found = collect(joined, "lit.data.energyPerFrame")
    expected = np.where(truth.xgm_present[:, None], truth.i0, np.nan)
    there = truth.present[:, 0] & truth.motor_present
    np.testing.assert_equal(found["value"].values, expected[there].ravel())
    assert np.isnan(found["value"]).any()
