"""Constants from xarrays, and from the facility's files through EXtra's own classes."""

import itertools

import h5py
import numpy as np
import pytest
import xarray as xr

import trainmap as tm
from trainmap.kernels import Constants, Correct
from trainmap.kernels.constants import calibration as facility

DIMS = ("gain", "cell", "module", "slow_scan", "fast_scan")
LABELS = {"cell": [4, 1], "module": [7, 3]}


def labelled(seed=0):
    values = np.random.default_rng(seed).uniform(1, 9, (3, 2, 2, 2, 2)).astype("f4")
    return xr.DataArray(values, dims=DIMS, coords=LABELS)


def test_dimensions_go_by_their_names_in_any_order():
    offset = labelled()
    for order in list(itertools.permutations(DIMS))[::7]:
        found = Constants(offset.transpose(*order).copy())
        np.testing.assert_array_equal(found.offset, offset)
        assert (found.cells.tolist(), found.modules) == ([4, 1], (7, 3))


def test_other_arrays_are_matched_to_the_offset_by_their_labels():
    offset, gain, limits = labelled(), labelled(1), labelled(2)[:2]
    more_modules = xr.concat([gain, gain.assign_coords(module=[0, 1])], "module").sortby("module")
    mask = (labelled(3).isel(gain=0, cell=0, drop=True) > 5).astype(int)
    found = Constants(
        offset,
        gain=more_modules.sortby("cell").T,
        mask=mask.sortby("module").T,
        thresholds=limits.rename(gain="boundary").T,
    )
    np.testing.assert_array_equal(found.gain, gain)
    np.testing.assert_array_equal(found.mask, mask.values[None, None])
    np.testing.assert_array_equal(found.thresholds, limits)
    replaced = Constants(offset.values, cells=[4, 1], modules=[7, 3]).replace(gain=more_modules.T)
    np.testing.assert_array_equal(replaced.gain, gain)


def test_stages_go_by_their_labels():
    offset = labelled().assign_coords(gain=[0, 1, 2])
    np.testing.assert_array_equal(Constants(offset.sel(gain=[2, 0, 1])).offset, offset)


def test_a_result_of_one_stage_and_a_single_module_are_constants():
    frames = tm.trains({"data": np.arange(24.0).reshape(4, 2, 3), "cellId": [5, 2, 5, 2]})
    median = tm.reduce({"m": tm.Median(by="cellId")}, frames, backend="serial")["m"]["median"]
    found = Constants(median)
    assert (found.offset.shape, found.cells.tolist()) == ((1, 2, 2, 3), [2, 5])
    assert Constants(labelled().sel(module=3)).modules == (3,)


def test_unknown_names_go_by_their_order():
    values = labelled().values
    for dims in (None, ("g", "c", "module", "y", "x")):
        np.testing.assert_array_equal(Constants(xr.DataArray(values, dims=dims)).offset, values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: Constants(x, modules=[3, 7]), r"\[7, 3\], but modules= is \[3, 7\]"),
        (lambda x: Constants(x, gain=x.sel(module=[7])), r"gain lacks the modules \[3\]"),
        (lambda x: Constants(x.values, gain=x.drop_vars("cell")), "with modules="),
        (lambda x: Constants(x.assign_coords(module=["Q1M1", "Q1M2"])), "by number"),
        (lambda x: Constants(x[:2].assign_coords(gain=[0, 2])), "without a gap"),
        (lambda x: Constants(xr.DataArray(x.values, dims=["module", *"abcd"])), "Rename"),
        (lambda x: Constants(np.broadcast_to(0.0, (1, 10**12, 1))), "65536 cells"),
    ],
)
def test_labels_that_do_not_fit_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(labelled())


FACILITY_ORDER = ("fast_scan", "slow_scan", "cell", "gain")


def caldata(folder, kind, constants, *, order=FACILITY_ORDER, labels=True):
    """`constants` has, by name and module, arrays of (gain, cell, slow scan, fast scan)."""
    calibration = pytest.importorskip("extra.calibration")
    groups = {}
    for name, modules in constants.items():
        groups[name] = {}
        for number, values in modules.items():
            array = xr.DataArray(values, dims=[dim for dim in DIMS if dim != "module"])
            array = array.squeeze([dim for dim in array.dims if dim not in order])
            with h5py.File(folder / f"{name}{number}.h5", "w") as file:
                file["pdu/constant/0/data"] = array.transpose(*order).values
                if labels:
                    file["pdu/constant/0/data"].attrs["dims"] = order
            groups[name][f"DET{number:02}"] = calibration.SingleConstant(
                f"{name}{number}.h5", "pdu/constant/0", None, f"pdu{number}"
            )
    row = {"id": 1, "identifier": "SPB_DET", "karabo_id_control": None, "number_of_modules": 16}
    row |= {"source_name_pattern": None, "first_module_index": 0}
    modules = [
        calibration.DetectorModule(
            n, f"pdu{n}", f"DET{n:02}", "SPB_DET", None, n, n, f"{kind}-Type", None, None
        )
        for n in range(16)
    ]
    return calibration.CalibrationData(groups, calibration.DetectorData(row, modules))


def random(seed, shape, modules=(3, 12)):
    rng = np.random.default_rng(seed)
    return {number: rng.integers(1, 99, shape).astype("f4") for number in modules}


def stacked(modules):
    return np.stack(list(modules.values()), axis=2)


def levels(shape, order):
    """AGIPD's thresholds and mean levels, which rise in this order."""
    return {n: 1000.0 * np.reshape(order, (-1, 1, 1, 1)) + x for n, x in random(5, shape).items()}


@pytest.mark.parametrize(("image", "labels"), [((6, 4), True), ((512, 128), False)])
def test_agipd_constants_of_the_facility(tmp_path, image, labels):
    shape = (3, 2, *image)
    given = {name: random(n, shape) for n, name in enumerate(["Offset", "Noise", "BadPixelsDark"])}
    given["ThresholdsDark"] = levels((5, *shape[1:]), [2, 4, 1, 3, 5])
    given["SlopesPC"] = random(4, (11, 1, 2, 2))
    given["BadPixelsFF"] = random(5, (1, *shape[1:]))
    found = Constants.from_calibration(
        caldata(tmp_path, "AGIPD", given, labels=labels), caldb_root=tmp_path
    )
    with pytest.raises(ValueError, match="replace.gain="):
        Correct(found)
    assert (found.modules, found.unused, found.gain) == ((3, 12), ("SlopesPC",), None)
    np.testing.assert_array_equal(found.offset, stacked(given["Offset"]))
    np.testing.assert_array_equal(found.noise, stacked(given["Noise"]))
    dark, flat = (stacked(given[name]).astype(int) for name in ("BadPixelsDark", "BadPixelsFF"))
    np.testing.assert_array_equal(found.mask, dark | flat)
    np.testing.assert_array_equal(found.thresholds, stacked(given["ThresholdsDark"])[:2])
    assert found.replace(gain=[60, 2, 0.4]).layout.gain == "plane"


def test_thresholds_in_an_unknown_order_are_left_unused(tmp_path):
    given = {"Offset": random(0, (3, 2, 6, 4))}
    given["ThresholdsDark"] = levels((5, 2, 6, 4), [1, 3, 5, 2, 4])
    found = Constants.from_calibration(caldata(tmp_path, "AGIPD", given), caldb_root=tmp_path)
    assert (found.thresholds, found.unused) == (None, ("ThresholdsDark",))
    with pytest.raises(ValueError, match="Without thresholds"):
        Correct(found.replace(gain=[60, 2, 0.4]))


def test_jungfrau_constants_with_a_module_that_lacks_its_gain(tmp_path):
    shape = (3, 1, 6, 4)
    names = ["Offset10Hz", "BadPixelsDark10Hz", "BadPixelsFF10Hz"]
    given = {name: random(n, shape) for n, name in enumerate(names)}
    given["RelativeGain10Hz"] = random(3, shape, modules=[12])
    order = ("slow_scan", "fast_scan", "cell", "gain")
    with pytest.warns(UserWarning, match=r"RelativeGain10Hz lacks the modules \[3\]"):
        found = Constants.from_calibration(
            caldata(tmp_path, "JUNGFRAU", given, order=order), caldb_root=tmp_path
        )
    assert (found.layout.codes, found.units, found.cells) == ((0, 1, 3), "keV", None)
    assert np.isnan(found.gain[:, :, 0]).all()
    np.testing.assert_array_equal(found.gain[:, :, 1], given["RelativeGain10Hz"][12])
    dark, flat = (stacked(given[name]).astype(int) for name in names[1:])
    np.testing.assert_array_equal(found.mask, dark | flat)


def test_a_module_without_its_bad_pixel_map_is_all_bad(tmp_path):
    shape = (3, 1, 6, 4)
    given = {"Offset10Hz": random(0, shape), "BadPixelsDark10Hz": random(1, shape, modules=[12])}
    with pytest.warns(UserWarning, match=r"BadPixelsDark10Hz lacks the modules \[3\]"):
        found = Constants.from_calibration(
            caldata(tmp_path, "JUNGFRAU", given), caldb_root=tmp_path
        )
    assert (found.mask[:, :, 0] == 0xFFFFFFFF).all()
    np.testing.assert_array_equal(found.mask[:, :, 1], given["BadPixelsDark10Hz"][12])


def test_128_unlabelled_cells_are_told_from_agipds_128_columns(tmp_path):
    with h5py.File(tmp_path / "offset.h5", "w") as file:
        offset = file.create_dataset("offset", (128, 512, 128, 3), "f4", chunks=True)
        axes = facility._axes(offset, [(3,), None, (512,), (128,)])
    assert axes == ("fast_scan", "slow_scan", "cell", "gain")


def test_dssc_constants_have_no_gain_axis(tmp_path):
    given = {"Offset": random(0, (1, 2, 128, 512))}
    data = caldata(tmp_path, "DSSC", given, order=FACILITY_ORDER[:3], labels=False)
    found = Constants.from_calibration(data, caldb_root=tmp_path)
    np.testing.assert_array_equal(found.offset, stacked(given["Offset"]))
    assert found.layout.zero == 256


@pytest.mark.parametrize(
    ("kind", "shape", "message"),
    [
        ("LPD", (3, 1, 256, 256), "could be"),
        ("AGIPD", (3, 3, 512, 128), "could be"),
        ("AGIPD", (3, 2, 6, 4), "fits no module"),
        ("pnCCD", (1, 1, 6, 4), "is no AGIPD"),
    ],
)
def test_axes_that_cannot_be_told_are_refused(tmp_path, kind, shape, message):
    data = caldata(tmp_path, kind, {"Offset": random(0, shape, [0])}, labels=False)
    with pytest.raises(tm.DataError, match=message):
        Constants.from_calibration(data, caldb_root=tmp_path)


def test_files_that_are_absent_differ_or_claim_too_much(tmp_path):
    given = {"Offset": random(0, (3, 2, 6, 4)), "Noise": random(0, (3, 2, 4, 6))}
    data = caldata(tmp_path, "LPD", given)
    with pytest.raises(tm.DataError, match="caldb_root="):
        Constants.from_calibration(data, caldb_root=tmp_path / "elsewhere")
    with pytest.raises(tm.DataError, match=r"Noise3.h5, has \(3, 2, 4, 6\)"):
        Constants.from_calibration(data, caldb_root=tmp_path)
    with h5py.File(tmp_path / "Offset3.h5", "w") as file:
        file.create_dataset("pdu/constant/0/data", (256, 256, 10**9, 3), "f4", chunks=(1, 1, 1, 1))
    with pytest.raises(tm.DataError, match="Offset3.h5 has float32 of shape"):
        Constants.from_calibration(data, caldb_root=tmp_path)
