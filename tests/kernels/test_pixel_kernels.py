"""Kernels on corrected frames, against NumPy twins and planted hits."""

import ast
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import AGIPD1M
from hypothesis import given
from hypothesis import strategies as st

import trainmap as tm
from trainmap import kernels

SHAPE = (12, 50)
PRIVATE_BUT_ALLOWED = (
    # Reading geometries, and writing a file whole or not at all.
    "geometry",
    "functors.files.commit",
    # The outputs that tm.combine makes again from saved sums.
    *(f"results.analyses.{name}" for name in ("hits", "profile", "scan", "scatter", "xpcs")),
    # Decorators and small helpers.
    "functors.columns.recipe",
    "functors.runtime.public",
    "reducers.shaping",
    # Ops of their own, which change only the speed.
    "functors.columns.program",
    "functors.columns.valid",
    "functors.runtime.arrays",
    # The masks, places, modules and pulses of a field.
    "functors.columns.field",
    "functors.columns.masks",
    "functors.pulses.slots",
    "functors.steps.uncorrected",
    "functors.sources.euxfel.models",
    # Steps that pick frames or make lists of events.
    "functors.columns.bundle",
    "functors.sources.euxfel.gain_stages",
    "functors.events.bad_pixels",
    "functors.events.beside",
    "functors.events.call",
    "functors.events.lists",
    "functors.events.sources",
)
PRIVATE_METHODS = {("scan_inputs", "_bound")}


def collect(source, field, **options):
    options = {"backend": "serial"} | options
    return tm.reduce({"x": tm.Collect(field)}, source, **options)["x"]["value"]


def frames_with_masks(seed=0, dtype="f4"):
    """A source with NaN and a stored mask, a fixed mask, and the same frames with NaN for all."""
    rng = np.random.default_rng(seed)
    data = rng.normal(0.3, 2, (9, *SHAPE)).astype(dtype)
    if data.dtype.kind == "f":
        data[rng.random(data.shape) < 0.05] = np.nan
    bits = rng.choice(np.array([0, 0, 0, 0, 1, 1 << 22, 1 << 31], np.uint32), data.shape)
    bits[4] = 1
    fixed = rng.random(SHAPE) < 0.1
    return tm.trains({"data": data, "mask": bits}), data, bits, fixed


@pytest.mark.parametrize("dtype", ["f4", ">f4", "f2", "f8", "i2"])
@pytest.mark.parametrize("mask_bits", [None, 0, ~(1 << 22)])
@pytest.mark.parametrize("use_fixed", [False, True])
def test_lit_pixels_and_mask_honour_each_kind_of_mask(dtype, mask_bits, use_fixed):
    source, data, bits, fixed = frames_with_masks(dtype=dtype)
    bad = (bits & (0xFFFFFFFF if mask_bits is None else mask_bits & 0xFFFFFFFF)) != 0
    clean = np.where(bad | (fixed & use_fixed), np.nan, data.astype(float))
    masks = {"mask_bits": mask_bits, "mask": fixed if use_fixed else None}
    lit = collect(source.apply_frames(kernels.LitPixels(0.75, **masks)), "lit")
    np.testing.assert_array_equal(lit, (clean > 0.75).sum(axis=(1, 2)))
    scaled = collect(source.apply_frames(kernels.LitPixels(0.75, scaled=True, **masks)), "lit")
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(scaled, lit / np.isfinite(clean).mean(axis=(1, 2)))
    np.testing.assert_array_equal(
        collect(source.apply_frames(kernels.Mask(**masks)), "data"), clean
    )


@given(st.floats(-70000, 70000), st.sampled_from(["u2", "i2", "f4"]))
def test_any_threshold_compares_as_in_numpy(threshold, dtype):
    data = np.array([[0, 1, 2, 32767, 40000, 65535, 0.7, threshold % 30000]]).astype("f4")
    data = data.astype(np.int64).astype(dtype) if dtype != "f4" else data
    [(_, _, found)] = tm.trains(data).apply_frames(kernels.LitPixels(threshold))
    assert found["lit"] == (data > threshold).sum()


def test_later_kernels_keep_the_bits_that_mask_chose():
    source, data, bits, _ = frames_with_masks()
    chain = source.apply_frames(kernels.Mask(~kernels.BadPixel.NON_STANDARD_SIZE))
    lit = collect(chain.roi(np.s_[:6]).apply_frames(kernels.LitPixels(0.5)), "lit")
    expected = (data > 0.5) & np.isin(bits, [0, 1 << 22])
    np.testing.assert_array_equal(lit, expected[:, :6].sum(axis=(1, 2)))


def test_mask_bits_0_leaves_the_stored_mask_unread():
    source, data, _, _ = frames_with_masks()

    def read(**masks):
        lit = source.apply_frames(kernels.LitPixels(1, **masks))
        return tm.reduce({"x": tm.Collect("lit")}, lit, backend="serial").report.bytes_read

    assert (read(), read(mask_bits=0)) == (2 * data.nbytes, data.nbytes)


def test_masked_arrays_and_trains_without_their_mask():
    data = np.ma.masked_equal(np.array([[5, 9, 5], [5, 5, 5]], np.int16), 9)
    mask = tm.trains(np.zeros((1, 3), np.uint32), train_ids=[0])
    step = kernels.LitPixels(1)
    assert collect(tm.trains(data).apply_frames(step), "lit").values.tolist() == [2, 3]
    source = tm.trains({"data": data, "mask": mask}, join="left")
    assert collect(source.apply_frames(step), "lit").values.tolist() == [2, 0]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("block", "limit"), [((4, 25), 0.5), ((1, 5), None), ((12, 50), None)])
def test_common_mode(dtype, block, limit):
    source, data, bits, _ = frames_with_masks(dtype=dtype)
    tiles = np.where(bits, np.nan, data).reshape(9, -1, block[0], 50 // block[1], block[1])
    with warnings.catch_warnings(action="ignore"):
        median = np.nanmedian(tiles, axis=(2, 4), keepdims=True)
    used = np.abs(median) <= (limit or np.inf)
    assert used.any() and not used.all()
    found = collect(source.apply_frames(kernels.CommonMode(block, limit)), "data")
    np.testing.assert_array_equal(found, (tiles - np.where(used, median, 0)).reshape(data.shape))


def test_common_mode_of_counts_with_ties():
    data = np.random.default_rng(0).integers(-2, 3, (50, 2, 4)).astype(np.int16)
    found = collect(tm.trains(data).apply_frames(kernels.CommonMode((2, 4), None)), "data")
    np.testing.assert_array_equal(found, data - np.median(data, axis=(1, 2), keepdims=True))


@pytest.mark.parametrize("rounding", [0.5, 0.75])
def test_photons(rounding):
    source, data, bits, _ = frames_with_masks()
    expected = np.floor(np.where(bits, np.nan, data) / 1.5 + (1 - rounding)).clip(min=0)
    found = collect(source.apply_frames(kernels.Photons(1.5, rounding)), "data")
    np.testing.assert_array_equal(found, expected)
    assert found.units == "photons"


def test_roi_sums_of_slices_masks_and_labels():
    source, data, bits, fixed = frames_with_masks()
    clean = np.where(bits, np.nan, data.astype(float))
    regions = {"box": np.s_[2:9, 5:40:2], "all": np.s_[:], "spots": fixed}
    summed = source.apply_frames(kernels.RoiSums(regions))
    for name, region in regions.items():
        own = np.stack([frame[region].ravel() for frame in clean])
        expected = np.where(np.isnan(own).all(1), np.nan, np.nansum(own, 1))
        np.testing.assert_allclose(collect(summed, "roi_sum").sel(roi=name), expected)
        assert (collect(summed, "roi_pixels").sel(roi=name) == np.isfinite(own).sum(1)).all()
    labels = np.random.default_rng(1).choice([0, 3, 7], SHAPE)
    found = collect(source.apply_frames(kernels.RoiSums(labels)), "roi_sum")
    assert found["roi"].values.tolist() == [3, 7]
    np.testing.assert_allclose(
        found.T, [np.ma.masked_invalid(clean[:, labels == n]).sum(1).filled(np.nan) for n in (3, 7)]
    )


def test_centre_of_mass():
    source, data, bits, _ = frames_with_masks()
    weights = np.where((bits == 0) & (data > 1), data, 0).astype(float)
    positions = np.random.default_rng(2).normal(size=(*SHAPE, 3))
    for given_, used in ((None, np.moveaxis(np.indices(SHAPE), 0, -1)), (positions, positions)):
        found = source.apply_frames(kernels.CentreOfMass(1, positions=given_))
        mass = weights.sum(axis=(1, 2))
        with np.errstate(invalid="ignore"):
            expected = np.einsum("fyx,yxk->fk", weights, used) / mass[:, None]
        np.testing.assert_allclose(collect(found, "centre"), expected)
        np.testing.assert_allclose(collect(found, "mass"), mass)


@pytest.mark.parametrize(
    "step",
    [
        kernels.LitPixels(0.5, scaled=True),
        kernels.CommonMode((4, 25)),
        kernels.Photons(),
        kernels.RoiSums([np.s_[:], np.s_[1:3]]),
        kernels.CentreOfMass(),
        kernels.Digitizer([10, 30], baseline=np.s_[:10], interleave=2, threshold=1),
    ],
    ids=repr,
)
def test_bits_do_not_depend_on_blocks_or_pickling(step):
    _, data, bits, _ = frames_with_masks()
    bound = step.bind(tm.Field(SHAPE, data.dtype), lambda key: None)

    def run(step, rows):
        found = step(data[rows], mask=bits[rows])
        return found if isinstance(found, dict) else {"data": found}

    before = data.tobytes()
    whole, copy = run(bound, slice(None)), pickle.loads(pickle.dumps(bound))
    parts = [run(copy, rows) for rows in np.s_[:1, 1:4, 4:]]
    for name, values in whole.items():
        assert values.tobytes() == np.concatenate([part[name] for part in parts]).tobytes()
    assert data.tobytes() == before


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: kernels.LitPixels(np.nan), ValueError, "finite"),
        (lambda: kernels.LitPixels(1, mask=False), TypeError, "mask_bits=0"),
        (lambda: kernels.LitPixels(1, mask_bits=1 << 40), ValueError, "32 bits"),
        (lambda: kernels.LitPixels(1, maks=1), TypeError, "maks"),
        (lambda: kernels.Mask(mask=np.zeros((50, 12))), tm.DataError, r"\(50, 12\).*\(12, 50\)"),
        (lambda: kernels.CommonMode(), tm.DataError, r"\(64, 64\).*\(12, 50\)"),
        (lambda: kernels.Photons(0), ValueError, "positive"),
        (lambda: kernels.RoiSums(np.s_[20:30]), tm.DataError, "no pixel"),
        (lambda: kernels.RoiSums(np.s_[:, :, :]), tm.DataError, "does not fit"),
        (lambda: kernels.RoiSums(np.ones(SHAPE)), ValueError, "integers"),
        (lambda: kernels.CentreOfMass(positions=np.zeros((5, 2))), tm.DataError, r"\(5, 2\)"),
    ],
)
def test_mistakes_show_when_the_step_is_added(make, error, message):
    with pytest.raises(error, match=message):
        frames_with_masks()[0].apply_frames(make())


def test_a_mask_field_of_another_shape_is_refused():
    source = tm.trains({"data": np.ones((2, 4)), "mask": np.zeros((2, 3), int)})
    with pytest.raises(tm.DataError, match="mask_bits=0"):
        source.apply_frames(kernels.LitPixels(0))


@pytest.fixture(scope="module", params=["corrected", "photons"])
def truth(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sizes = {"trains": 16, "frames": 8, "modules": 2, "module_shape": (32, 32)}
    return tm.testing.write_run(
        folder, kind=request.param, rate=0.02, peaks=False, gaps=True, **sizes
    )


def test_the_planted_hits_are_found_and_read_again(truth):
    detector = tm.trains(AGIPD1M(RunDirectory(truth.folder)), modules=[1])
    result = kernels.find_hits(detector, sigmas=5, also={"sum": tm.Sum()}, workers=2)
    hits = result["hits"]
    at = truth.train_ids.searchsorted(hits["trainId"].values), hits["frame"].values
    there = truth.present[at[0], 1]
    np.testing.assert_array_equal(hits["hit"], truth.hits[at] & there)
    assert 0 < float(hits["rate"]) == truth.hits[at][there].mean()
    assert result["sum"]["count"].max() == there.sum()
    again = detector.frames(hits["hit"]).apply_frames(kernels.LitPixels(0.7, scaled=True))
    np.testing.assert_array_equal(collect(again, "lit"), hits["lit"][hits["hit"]])


def test_the_limit_for_hits_follows_a_drift():
    lit = np.linspace(10, 400, 3000).astype(int)
    planted = np.arange(5, 3000, 97)
    lit[planted] += 100
    hits = kernels.find_hits(np.arange(600) < lit[:, None], window=100, backend="serial")["hits"]
    np.testing.assert_array_equal(np.flatnonzero(hits["hit"]), planted)


@pytest.mark.parametrize("truth", ["photons"], indirect=True)
def test_photon_lists_hold_the_planted_photons(truth):
    events = kernels.photon_list(AGIPD1M(RunDirectory(truth.folder)))
    names = ("image", "pixel", "photons", "pulse")
    result = tm.reduce({name: tm.Collect(name) for name in names}, events, workers=2)
    image, pixel, photons, pulse = (result[name]["value"] for name in names)
    np.testing.assert_array_equal(pulse, truth.pulse_ids[image])
    for index, train_id in enumerate(truth.train_ids):
        expected = (truth.photons(train_id) * truth.present[index, :, None, None]).reshape(8, -1)
        own, found = image["trainId"].values == train_id, np.zeros_like(expected)
        found[image.values[own], pixel.values[own]] = photons.values[own]
        np.testing.assert_array_equal(found, expected)


def test_one_module_counts_as_it_does_within_the_detector(truth):
    run = RunDirectory(truth.folder)
    one = tm.trains(run[truth.sources[0]]).apply_frames(kernels.LitPixels(0.7, field=truth.key))
    whole = tm.trains({"det": AGIPD1M(run)}).by_id(truth.train_ids[truth.present[:, 0]])
    first = np.zeros((2, 32, 32), bool)
    first[1] = True
    lit = whole.apply_frames(kernels.LitPixels(0.7, field="det", mask=first))
    np.testing.assert_array_equal(collect(one, "lit"), collect(lit, "lit"))


def test_kernels_use_the_public_api_and_the_listed_modules_alone():
    members = dir(tm.trains([1]))
    for path in Path(kernels.__file__).parent.rglob("*.py"):
        depth = len(path.relative_to(Path(kernels.__file__).parent).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                if node.module == "trainmap":
                    assert {alias.name for alias in node.names} <= set(tm.__all__), path
                elif node.module not in PRIVATE_BUT_ALLOWED:
                    is_outside = node.level > depth or (node.module or "").startswith("trainmap")
                    assert not is_outside, (path, node.module)
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith("trainmap.") for alias in node.names)
            elif isinstance(node, ast.Attribute):
                owner = getattr(node.value, "id", None)
                assert owner != "tm" or node.attr in tm.__all__, (path, node.attr)
                private = node.attr.startswith("_") and not node.attr.startswith("__")
                if private and node.attr in members:
                    assert (path.stem, node.attr) in PRIVATE_METHODS


def test_importing_kernels_loads_no_heavy_library():
    code = (
        "import sys, trainmap.kernels\n"
        "print({'numba', 'xarray', 'pandas', 'h5py', 'pyFAI', 'extra_data'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_single_key_has_its_mask(tmp_path):
    truth = tm.testing.write_run(tmp_path, module_shape=(16, 8))
    key = RunDirectory(tmp_path)[truth.sources[0], truth.key]
    above = key.ndarray() > 0.7
    for bits, lit in ((None, above & (truth.mask[0] == 0)), (0, above)):
        counted = tm.trains(key, mask_bits=bits).apply_frames(kernels.LitPixels(0.7))
        assert (collect(counted, "lit") == lit.sum(axis=(1, 2))).all()
    for step in (kernels.LitPixels(0.7, mask_bits=1), kernels.Mask()):
        with pytest.raises(tm.DataError, match="needs a field 'mask'"):
            tm.trains(key.ndarray()).apply_frames(step)
