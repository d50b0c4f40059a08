"""Each example runs, and finds what it planted."""

import runpy
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert capsys.readouterr().out and not list(tmp_path.iterdir())
        return names

    return run


def photons_of(truth):
    return np.concatenate([truth.photons(train) for train in truth.train_ids])


def test_darks(run):
    names = run("darks")
    truth = names["truth"]
    expected = np.where(truth.mask, np.nan, photons_of(truth).mean(axis=0))
    np.testing.assert_allclose(names["mean"], expected, atol=0.8)


def test_hits(run):
    names = run("hits")
    planted = names["truth"].hits
    np.testing.assert_array_equal(names["hits"]["hit"], planted.ravel())
    assert names["second"]["image"]["count"].max() == planted.sum()


def test_azimuthal(run):
    pytest.importorskip("pyFAI")
    pytest.importorskip("extra_geom")
    names = run("azimuthal")
    angle = np.arctan(names["truth"].ring_spacing / names["distance"])
    q = 4 * np.pi * np.sin(angle / 2) / (names["wavelength"] * 1e9)
    assert names["first_ring"] == pytest.approx(q, rel=0.02)


def test_scan(run):
    names = run("scan")
    np.testing.assert_allclose(names["curve"]["ratio"], names["truth"].curve, atol=0.02)


def test_a_scan_over_three_raw_runs(run):
    names = run("pump_probe_runs")
    curve = names["curve"]
    assert (abs(curve["ratio"] - names["truth"].curve) < 4 * curve["ratio_error"]).all()
    assert (curve["ratio_error"] < 0.01).all() and (curve["on_count"] == 3 * 4 * 2).all()


def test_sfx_from_raw_frames_to_cxi(run):
    pytest.importorskip("extra.calibration")
    names = run("sfx")
    truth, frames = names["truth"], names["frames"].reshape(-1, 16, 64, 32)
    trains, places = truth.hits.nonzero()
    planted = zip(truth.train_ids[trains], truth.pulse_ids[places], strict=True)
    assert names["names"] == [f"{train}:{pulse}" for train, pulse in planted]
    expected = np.where(truth.mask, np.nan, photons_of(truth)[truth.hits.ravel()])
    np.testing.assert_allclose(frames[:, 3:5], expected, atol=1, rtol=0.05)
    assert np.isnan(np.delete(frames, [3, 4], axis=1)).all()
    lists = names["lists"]
    listed = np.arange(2048) < lists["nPeaks"][:, None]
    y, x = (lists[name][listed].astype(int) for name in ("peakYPosRaw", "peakXPosRaw"))
    bright = names["frames"][listed.nonzero()[0], y, x]
    assert len(bright) > 0.7 * 4 * len(frames) and (bright > 150).all()


def test_photons(run):
    names = run("photons")
    assert int(names["photons"].sum()) == pytest.approx(photons_of(names["truth"]).sum(), abs=5)


def test_regions(run):
    names = run("regions")
    assert names["crossing"] == 50
    np.testing.assert_allclose(names["centre"][:, 1], names["drift"], atol=0.15)


def test_digitizer(run):
    names = run("digitizer")
    expected = names["heights"] * names["pulse"].sum()
    np.testing.assert_allclose(names["result"]["area"]["value"], expected, atol=80)


def test_xpcs(run):
    names = run("xpcs")
    np.testing.assert_allclose(names["decay"], names["planted"][1:], rtol=0.1)


def test_tomography(run, shared_data):
    names = run("tomography", shared_data / "tooth.h5")
    with h5py.File(shared_data / "tooth.h5") as file:
        data, dark, white = (file[f"exchange/data{end}"][()] for end in ("", "_dark", "_white"))
    dark = np.median(dark, axis=0)
    absorbed = -np.log((data - dark) / (white.mean(axis=0) - dark)).sum(axis=1)
    np.testing.assert_allclose(
        names["column"], absorbed @ np.arange(640) / absorbed.sum(1), atol=0.01
    )
    # The first projection and the last, mirrored about the axis, are nearly the same view.
    overlap = np.convolve(absorbed[0], absorbed[-1])
    assert names["axis"] == pytest.approx(overlap.argmax() / 2, abs=2)
