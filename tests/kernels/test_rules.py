"""The results of the whole analyses combine to what one pass over all the runs gives."""

import fork_server
import numpy as np
import pytest
import xarray

import trainmap as tm
from trainmap import kernels

SERIAL = {"backend": "serial"}


def make_run(seed, delays, frames=6):
    rng = np.random.default_rng(seed)
    trains = 6 * len(delays)
    images = rng.uniform(0, 1, (trains * frames, 4, 4)) + (
        rng.random((trains * frames, 1, 1)) < 0.1
    )
    images[rng.random(images.shape) < 0.05] = np.nan
    fields = {
        "data": tm.trains(images, rows_per_train=frames),
        "i0": rng.uniform(2, 3, (trains, 6)),
        "delay": np.repeat(delays, 6) + rng.normal(0, 1e-4, trains),
    }
    return tm.trains(fields)


RUNS = [make_run(0, [0, 1, 2]), make_run(1, [1, 2, 3], frames=3), make_run(2, [3, 0])]


def integrate(source, **options):
    pyfai = pytest.importorskip("pyFAI.integrator.azimuthal")
    integrator = pyfai.AzimuthalIntegrator(dist=1, pixel1=1e-4, pixel2=1e-4, wavelength=1e-10)
    return kernels.integrate(source, kernels.Azimuthal(integrator, 3), **options)


def scan(source, **options):
    return kernels.scan(source, "i0", "delay", **options)


def xpcs(source, **options):
    return kernels.xpcs(source, np.arange(16).reshape(4, 4) % 2 + 1, **options)


BINS = tm.Bins("delay", np.arange(5) - 0.5)
ANALYSES = {
    "hits": (kernels.find_hits, {"window": 40, "sigmas": 1.5, "also": {"image": tm.Sum()}}),
    "profile": (integrate, {"by": BINS, "per_frame": True}),
    "scan by steps": (scan, {}),
    "scan with darks": (scan, {"bins": BINS.edges, "pattern": ["on", "off", "dark"]}),
    "absorption": (scan, {"absorption": True, "tolerance": 0.01}),
    "scan of pixels": (scan, {"pattern": None, "per_pixel": True}),
    "xpcs": (xpcs, {"by": BINS}),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_saved_runs_combine_to_one_pass(name, tmp_path):
    analysis, options = ANALYSES[name]
    for number, run in enumerate(RUNS):
        analysis(run, **options, **SERIAL).save(tmp_path / f"{number}.h5")
    combined = tm.combine(tm.load(tmp_path / f"{number}.h5") for number in range(3))
    whole = analysis(tm.concat(RUNS), **options, **SERIAL)
    assert list(combined) == list(whole)
    for key, expected in whole.items():
        found = combined[key]
        if key == "scan":  # A step keeps the label that it has in the first run.
            np.testing.assert_allclose(found["delay"], [0, 1, 2, 3], atol=1e-3)
            found = found.assign_coords(delay=expected["delay"])
        xarray.testing.assert_allclose(found, expected, rtol=1e-9)
    assert name != "hits" or 0 < whole["hits"]["rate"] < 0.3


def test_steps_that_are_further_apart_than_the_tolerance_stay_apart():
    runs = [make_run(0, [0, 1]), make_run(1, [0.02, 1.005])]
    both = tm.combine(scan(run, tolerance=0.01, **SERIAL) for run in runs)["scan"]
    np.testing.assert_allclose(both["delay"], [0, 0.02, 1], atol=1e-3)
    assert both["on_count"].values.tolist() == [18, 18, 36]


@pytest.mark.parametrize(
    ("analysis", "change"),
    [
        (scan, {"absorption": True}),
        (scan, {"bins": [0, 1]}),
        (scan, {"pattern": None}),
        (kernels.find_hits, {"threshold": 0.5}),
        (xpcs, {"background": False}),
    ],
)
def test_other_settings_are_refused(analysis, change):
    with pytest.raises(ValueError, match="cannot be combined"):
        tm.combine(analysis(RUNS[0], **each, **SERIAL) for each in ({}, change))


def test_a_program_that_only_loads_finds_the_rule(tmp_path):
    scan(RUNS[0], **SERIAL).save(tmp_path / "a.h5")
    code = """
import sys, trainmap as tm
print(tm.combine([tm.load('a.h5')] * 2)['scan'].on_count.data, 'trainmap.kernels' in sys.modules)
"""
    assert fork_server.output_of(code, tmp_path) == "[36 36 36] False\n"
