"""`Result.plot` shows the result's numbers in the right places, and users' text as text."""

import os
import subprocess
import sys

import numpy as np
import pytest
import xarray

import trainmap as tm
from trainmap import kernels


def reduced(reducers, source):
    return tm.reduce(reducers, source, backend="serial")


def result_of(dataset):
    return tm.Result({"x": dataset}, tm.Report(trains=0, processed=0))


def test_modules_are_assembled_where_extra_geom_puts_them():
    geometry = pytest.importorskip("extra_geom").AGIPD_1MGeometry.example()
    frame = np.zeros((2, 512, 128), "f4")
    frame[1, 400:408, 20:28] = 1
    image = xarray.DataArray(frame, {"module": [3, 9]}, ["module", "slow_scan", "fast_scan"])
    small = xarray.DataArray(np.ones((3, 4)))
    datasets = {"image": image.to_dataset(name="sum"), "corner": small.to_dataset(name="sum")}
    figure = tm.Result(datasets, tm.Report(trains=0, processed=0)).plot(geometry=geometry)
    (drawn,) = figure.axes[0].images
    values, (left, right, bottom, top) = drawn.get_array().filled(0), drawn.get_extent()
    row, column = np.average(np.indices(values.shape).reshape(2, -1), 1, values.ravel()) + 0.5
    x, y = (
        left + column / values.shape[1] * (right - left),
        bottom + row / len(values) * (top - bottom),
    )
    expected = geometry.get_pixel_positions()[9, 400:408, 20:28, :2].mean(axis=(0, 1)) * 1e3
    assert (x, y) == pytest.approx(expected, abs=0.2) and figure.axes[0].xaxis_inverted()
    assert figure.axes[1].images[0].get_array().shape == (3, 4)


def test_a_scan_has_its_error_bars():
    signal = tm.trains(np.random.default_rng(0).random(48) + 1, rows_per_train=2)
    result = kernels.scan(signal, np.full((24, 2), 2.0), np.arange(24.0) // 8, backend="serial")
    curve, (bars,) = result["scan"], result.plot().axes[0].containers
    np.testing.assert_allclose(bars.lines[0].get_xydata().T, [curve.delay, curve.difference])
    lengths = [high - low for (_, low), (_, high) in bars.lines[2][0].get_segments()]
    np.testing.assert_allclose(lengths, 2 * curve["difference_error"])


def test_scans_side_by_side_give_a_curve_for_each_run():
    scans = {}
    for run in (41, 42, 43):
        signal = tm.trains(np.random.default_rng(run).random(16) + 1, rows_per_train=2)
        scans[run] = kernels.scan(signal, None, np.arange(8.0) // 4, backend="serial")
    (axes,) = tm.combine(scans, label="run").plot().axes
    for bars, scan in zip(axes.containers, scans.values(), strict=True):
        np.testing.assert_allclose(bars.lines[0].get_ydata().astype(float), scan["scan"].difference)


def test_a_long_profile_has_a_band_and_a_cake_is_a_map():
    attrs, q = {"combines_as": "kernels.integrate"}, np.linspace(1, 2, 100)
    profile = xarray.Dataset({"intensity": ("q", q), "error": ("q", 0 * q + 0.5)}, {"q": q}, attrs)
    (band,) = result_of(profile).plot().axes[0].collections
    assert np.ptp(band.get_paths()[0].vertices[:, 1]) == pytest.approx(2)
    cake = profile.expand_dims(chi=[-90.0, 90.0])
    (axes,) = result_of(cake).plot().axes
    np.testing.assert_allclose(axes.collections[0].get_array(), cake["intensity"], rtol=1e-6)
    assert axes.get_ylim() == (-180, 180) and (axes.get_ylabel(), axes.get_xlabel()) == ("chi", "q")


def test_a_histogram_has_its_counts_and_edges():
    result = reduced({"h": tm.Histogram(bins=2, range=(0, 4))}, np.array([0.0, 1, 1, 3]))
    counts, edges, _ = result.plot().axes[0].patches[0].get_data()
    assert (counts.tolist(), edges.tolist()) == ([3, 1], [0, 2, 4])


@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (2, 3, 4), (2, 2, 3, 4)])
def test_rows_of_any_shape_and_groups_get_a_panel(shape):
    rows = np.random.default_rng(0).random((12, *shape))
    source = tm.trains({"data": rows, "a": np.arange(12) % 2, "b": np.array([*"xyz"] * 4)})
    reducers = {"one": tm.Max(), "two": tm.Max(by=["a", "b"]), "rows": tm.Collect()}
    for axes in reduced(reducers, source).plot().axes:
        assert axes.has_data() or axes.texts


def test_users_text_stays_text(tmp_path):
    name = r"<b>$\oops{$&"
    source = tm.trains({"data": np.ones((4, 20)), name: np.array([name, "_b"] * 2)})
    result = reduced({name: tm.Max(by=name)}, source)
    figure = result.plot(tmp_path / "a.png")  # As a formula, it would not parse.
    assert len(figure.axes[0].get_legend().texts) == 2
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()


def test_no_picture_is_replaced_unasked(tmp_path):
    result, path = result_of(xarray.Dataset({"sum": 1})), tmp_path / "a.svg"
    path.write_text("mine")
    with pytest.raises(FileExistsError):
        result.plot(path)
    assert path.read_text() == "mine"
    result.plot(path, overwrite=True)
    assert "<svg" in path.read_text()


def test_a_notebook_shows_the_figure_without_pyplot_or_a_display():
    pytest.importorskip("IPython")
    code = """if True:
        import sys, xarray, trainmap as tm
        from IPython.core.formatters import DisplayFormatter
        result = tm.Result({"x": xarray.Dataset({"sum": 1})}, tm.Report(trains=0, processed=0))
        shown, _ = DisplayFormatter().format(result.plot())
        assert "image/png" in shown and "matplotlib.pyplot" not in sys.modules
    """
    environment = os.environ | {"MPLBACKEND": "tkagg", "DISPLAY": ""}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
