"""Each command gives the right numbers."""

import csv
import shutil
import textwrap
from pathlib import Path

import h5py
import numpy as np
import pytest
from command_line import SMALL, cli, corrected  # noqa: F401

import trainmap as tm
from trainmap import kernels

# ruff: noqa: F811


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    for stage in range(3):
        tm.testing.write_run(folder / f"d{stage}", kind="dark", gain_stage=stage, **SMALL)
    return tm.testing.write_run(folder / "r5", kind="raw", rate=0.15, peaks=False, run=5, **SMALL)


def frames_of(truth, module=0):
    """A module's frames and cell IDs, by plain h5py."""
    found = []
    for path in sorted(truth.folder.glob(f"*AGIPD{module:02}*")):
        with h5py.File(path) as file:
            image = file[f"INSTRUMENT/{truth.sources[module]}/image"]
            found.append((image["data"][:], image["cellId"][:]))
    return [np.concatenate(each) for each in zip(*found, strict=True)]


def is_picture(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


def stack(path, frames, **more):
    with h5py.File(path, "w") as file:
        file.update({"frames": frames, **more})


def test_info_on_a_run_with_gaps(cli, corrected):
    facts = cli("info", corrected.folder, "--json").json
    assert (facts["trains"], facts["first_train"], facts["gaps"]) == (40, 10000, [])
    assert facts["detectors"] == ["SPB_DET_AGIPD1M-1"] and facts["motors"] == [corrected.motor[0]]
    fields = {field["name"]: field for field in facts["fields"]}
    for place, source in enumerate(corrected.sources):
        field = fields[f"{source},image.data"]
        absent = [train for low, high in field["gaps"] for train in range(low, high + 1)]
        assert absent == corrected.train_ids[~corrected.present[:, place]].tolist()
        assert field["fast"] and field["rows"] == 4 * corrected.present[:, place].sum()
    assert "shuffle + deflate" in cli("info", corrected.folder, "--all").out


def test_info_on_plain_files(cli):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("fast", data=np.ones((4, 3)), compression="gzip")
        file.create_dataset("slow", data=np.ones((5, 3)), compression="lzf")
        file["title\x1b[2J"] = "text"
        file["lost"] = h5py.ExternalLink("absent.h5", "x")
    fields = {field["name"]: field for field in cli("info", "a.h5", "--json").json["fields"]}
    assert [fields[name]["fast"] for name in ("/fast", "/slow", "/lost")] == [True, False, False]
    assert "lzf" in fields["/slow"]["reason"] and fields["/slow"]["rows"] == 5
    assert "\x1b" not in cli("info", "a.h5").out
    assert cli("info", "a.h5", "a.h5", "--dataset", "fast", "--json").json["trains"] == 8


def test_reducers_on_a_run(cli, corrected):
    words = "--sum --mean --median --min --max --count --quantile 0.25 --histogram=-1:9:5"
    words += " --mask-bits 0"
    cli("reduce", corrected.folder, *words.split(), "--modules", 1, "--by", "cellId", "-o", "r.h5")
    result, (frames, cells) = tm.load("r.h5"), frames_of(corrected, 1)
    own = frames[cells == 2].astype(float)
    expected = {"sum": np.sum, "mean": np.mean, "median": np.median, "min": np.min, "max": np.max}
    expected["quantile"] = lambda values, axis: np.quantile(values, 0.25, axis)
    for name, function in expected.items():
        found = result[name][name].sel(cellId=2).squeeze()
        np.testing.assert_allclose(found, function(own, axis=0), rtol=1e-5, atol=1e-5)
    counts = result["histogram"]["count"].sel(cellId=2).values
    assert counts.tolist() == np.histogram(own, 5, (-1, 9))[0].tolist()
    assert result["sum"].attrs["command"].startswith("trainmap reduce ")


def test_choices_of_what_is_read(cli, corrected):
    words = ["--source", "0ch0", "--train-ids", "10002:10008", "--trains", "::2", "--frames", "1,3"]
    found = cli("reduce", corrected.folder, *words, "--roi", "3,0:2", "--collect", "--json").json
    expected = frames_of(corrected)[0].reshape(-1, 4, 32, 16)[1:7:2, [1, 3], 3, :2]
    assert found["result"]["collect"]["value"]["values"] == expected.reshape(6, 2).tolist()


def test_joined_fields_group_and_keep_the_detectors_own(cli, corrected):
    words = ["--join", "delay=DELAY", "--by-steps", "delay", "--by", "cellId", "--modules", 0]
    cli("reduce", corrected.folder, *words, "--count", "--mask-bits", 1, "-o", "r.h5", "--plot")
    count = tm.load("r.h5")["count"]["count"]
    used = corrected.present[:, 0] & corrected.motor_present
    assert count.max(count.dims[1:]).values.tolist() == np.bincount(corrected.step[used]).tolist()
    assert not count.values[..., 0, :, :][..., corrected.hot[0]].any() and is_picture("r.png")


def test_reducers_on_plain_files(cli):
    frames = np.arange(24.0).reshape(12, 2)
    for number, part in ((9, frames[:6]), (10, frames[6:])):
        stack(f"s$_{number}$^.h5", part, train=number * 10 + np.arange(6) // 2, i0=[1.0, 2, 3])
    words = ["s*.h5", "--dataset", "frames", "--id-dataset", "train", "--join", r"$\i0$=i0"]
    words += ["--ratio", r"$\i0$", "--covariance", "--top", 1, "--top-key", r"$\i0$", "--collect"]
    found = cli("reduce", *words, "--write", "w.h5", "--plot", "p.svg", "--json").json["result"]
    assert found["ratio"]["ratio"]["values"] == (frames.sum(axis=0) / 24).tolist()
    assert found["collect"]["trainId"]["values"][5:7] == [92, 100]
    with h5py.File("w.h5") as file:
        assert (file["data"][:] == frames).all()
    words = ["s$_9$^.h5", *words[1:7], "--by-bins", r"$\i0$=0:4:2", "--by-pattern", "$a^,$b$"]
    found = cli("reduce", *words, "--sum", "--roi", 0, "--plot", "q.png", "--json").json["result"]
    assert found["sum"]["sum"]["values"] == [[0, 2], [12, 16]] and is_picture("q.png")


def test_a_real_file(cli, shared_data):
    path = shared_data / "tooth.h5"
    cli("reduce", path, "--dataset", "exchange/data", "--sum", "-o", "sum.h5", "--plot")
    assert float(tm.load("sum.h5")["sum"]["sum"].sum()) == pytest.approx(4749233396.5)


def test_from_darks_to_a_delay_curve(cli, raw):
    high, medium, low = (raw.folder.parent / f"d{stage}" for stage in range(3))
    stages = ["--medium", medium, "--low", low, "--gain", "60,2,0.4"]
    found = cli("dark", high, *stages, "-o", "dark.h5", "--plot", "--json").json
    constants = kernels.Constants.load("dark.h5")
    assert found["bad_pixels"] == (raw.mask != 0).sum()
    assert np.abs(constants.offset - raw.offset).mean() < 1

    cli("hits", raw.folder, ok=False).refused(2, "is raw", "--constants")
    cli("hits", raw.folder, "--roi", "0:32", ok=False).refused(2, "is raw")
    found = cli("hits", raw.folder, "--constants", "dark.h5", "--plot", "--json").json
    result = tm.load("hits-r5.h5")
    assert result["hits"]["hit"].values.tolist() == raw.hits.ravel().tolist()
    assert found["hits"] == raw.hits.sum()
    photons = np.mean([raw.photons(train) for train in raw.train_ids], axis=(0, 1))
    assert np.nanmean(np.abs(result["image"]["mean"].values - photons)) < 0.05

    words = ["--constants", "dark.h5", "--skip-hits", "hits-r5.h5", "--roi", "2:,:", "--plot"]
    cli("scan", raw.folder, *words)
    curve = tm.load("scan-r5.h5")["scan"]
    assert (np.abs(curve["ratio"] - raw.curve) < 4 * curve["ratio_error"]).all()
    assert (curve["on_count"] + curve["off_count"]).sum() == (~raw.hits).sum()
    assert all(map(is_picture, ["dark.png", "hits-r5.png", "scan-r5.png"]))


def test_scan_finds_its_sources_or_lists_them(cli, corrected, tmp_path):
    shutil.copytree(corrected.folder, "proc", ignore=shutil.ignore_patterns("*DA01*"))
    cli("scan", "proc", ok=False).refused(1, "no XGM", "--aux")

    def add_motor(old, new, name, values):
        shutil.copytree(old, new)
        for path in Path(new).glob("*DA01*"):
            with h5py.File(path, "a") as file:
                for section in ("CONTROL", "INDEX"):
                    file.copy(f"{section}/{corrected.motor[0]}", f"{section}/{name}")
                positions = file[f"CONTROL/{name}/actualPosition/value"]
                positions[:] = values(positions[:])
                group = file["METADATA/dataSources"]
                listed = [entry for entry in group["dataSourceId"][:] if entry]
                del group["dataSourceId"]
                group["dataSourceId"] = [*listed, f"CONTROL/{name}".encode()]

    add_motor(
        corrected.folder, "raw", "SPB/MOTOR/X", lambda values: values - np.rint(2 * values) / 2
    )
    found = cli("scan", "proc", "--aux", "raw", "--json").json["result"]["scan"]
    assert found["delay"]["values"] == pytest.approx(corrected.delays, abs=0.01)
    add_motor("raw", "two", "SPB/MOTOR/Y", lambda values: 10 * values)
    words = ["scan", "proc", "--aux", "two", "--force"]
    cli(*words, ok=False).refused(2, "--motor", "SPB/MOTOR/Y", corrected.motor[0])
    found = cli(*words, "--motor", "motor/y", "--json").json["result"]["scan"]
    assert found["delay"]["values"] == pytest.approx(10 * corrected.delays, abs=0.1)


def test_two_detectors_are_listed(cli, corrected):
    shutil.copytree(corrected.folder, "both")
    other = tm.testing.write_run("jf", "jungfrau", module_shape=(4, 4), run=5)
    for path in other.folder.glob("*JNGFR*"):
        shutil.copy(path, "both")
    cli("reduce", "both", "--sum", ok=False).refused(2, "SPB_DET_AGIPD1M-1", "SPB_IRDA_JF4M")
    found = cli("reduce", "both", "--count", "--source", "jf4m", "--json").json
    assert found["result"]["count"]["count"]["max"] == other.frames.sum()


def test_azimuthal_with_a_poni_file(cli):
    module = pytest.importorskip("pyFAI.integrator.azimuthal")
    place = {"dist": 0.1, "poni1": 1e-3, "poni2": 2e-3, "pixel1": 1e-4, "pixel2": 1e-4}
    integrator = module.AzimuthalIntegrator(wavelength=1e-10, **place)
    integrator.save("a.poni")
    frames = np.random.default_rng(0).random((5, 32, 40))
    stack("a.h5", frames)
    cli("azimuthal", "a.h5", "--geometry", "a.poni", "--npt", 12, "--per-frame", "--plot")
    expected = integrator.integrate1d(frames.mean(axis=0), 12, method=("no", "csr", "cython"))
    result = tm.load("azimuthal-a.h5")
    np.testing.assert_allclose(result["profile"]["intensity"], expected.intensity, rtol=1e-4)
    assert result["frames"]["intensity"].shape == (5, 12) and is_picture("azimuthal-a.png")


def test_sectors_make_a_cake_and_a_wrong_energy_is_refused(cli):
    module = pytest.importorskip("pyFAI.integrator.azimuthal")
    place = {"dist": 0.1, "poni1": 1.03e-3, "poni2": 2.02e-3, "pixel1": 1e-4, "pixel2": 1e-4}
    integrator = module.AzimuthalIntegrator(wavelength=1e-10, **place)
    integrator.save("a.poni")
    frames = np.random.default_rng(0).random((2, 32, 40))
    stack("a.h5", frames)
    words = ["azimuthal", "a.h5", "--geometry", "a.poni", "--npt", 6, "--backend", "serial"]
    cli(*words, "--energy", 9300, ok=False).refused(1, "--energy 9300 keV")
    cli(*words, "--sectors", 4, "--plot")
    expected = integrator.integrate2d(frames.mean(axis=0), 6, 4, method=("no", "csr", "cython"))
    cake = tm.load("azimuthal-a.h5")["profile"]["intensity"]
    np.testing.assert_allclose(cake.fillna(0).transpose("chi", "q"), expected.intensity, rtol=1e-4)


@pytest.mark.parametrize("name", ["m.npy", "m.edf", "m.tif", "m.h5", "m.h5::/a/b"])
def test_a_mask_in_any_format(cli, name):
    mask = np.array([[0, 1, 0], [0, 0, 4]], np.uint8)
    if name.endswith(".npy"):
        np.save(name, mask)
    elif ".h5" in name:
        with h5py.File("m.h5", "w") as file:
            file["a/b"] = mask
    else:
        pytest.importorskip("fabio.edfimage").EdfImage(mask).convert(name[2:]).write(name)
    stack("a.h5", np.ones((5, 2, 3)))
    words = ["reduce", "a.h5", "--count", "--mask", name, "--backend", "serial"]
    found = cli(*words, "--json").json["result"]["count"]["count"]["values"]
    assert found == [[5, 0, 5], [5, 5, 0]]
    refusal = (2, "cannot be saved as .npy") if name == "m.npy" else (1, "is an input")
    cli(*words, "-o", name.partition(":")[0], "--force", ok=False).refused(*refusal)


def test_the_mean_frame_leaves_out_what_the_file_calls_bad(cli):
    with h5py.File("a.h5", "w") as file:
        file["entry/data/data"] = np.ones((8, 1, 2), "u4")
        file["entry/instrument/detector/pixel_mask"] = np.array([[0, 8]], "u4")
    found = cli("hits", "a.h5", "--dataset", "entry/data/data", "--backend", "serial", "--json")
    assert found.json["result"]["image"]["mean"]["values"] == [[1, None]]


def test_azimuthal_with_a_crystfel_file(cli):
    pytest.importorskip("pyFAI")
    geometry = pytest.importorskip("extra_geom").AGIPD_1MGeometry.example()
    geometry.write_crystfel_geom("a.geom", clen=0.2, adu_per_ev=1, photon_energy=9300)
    truth = tm.testing.write_run("r", modules=[3], trains=2, frames=1, rate=1, hit_rate=0)
    words = ["--geometry", "a.geom", "--distance", 0.2, "--energy", 9.3, "--radial-range", "4:10"]
    cli("azimuthal", "r", *words, "--npt", 60, "--plot")
    peak = float(tm.load("azimuthal-r.h5")["profile"]["intensity"].idxmax())
    planted = 4 * np.pi / (1.23984 / 9.3) * np.sin(np.arctan(truth.ring_spacing / 0.2) / 2)
    assert peak == pytest.approx(planted, abs=0.25) and is_picture("azimuthal-r.png")


def test_a_scan_of_profiles_is_normalised_and_leaves_out_ice(cli):
    module = pytest.importorskip("pyFAI.integrator.azimuthal")
    place = {"dist": 0.1, "poni1": 0, "poni2": 0, "pixel1": 1e-3, "pixel2": 1e-3}
    module.AzimuthalIntegrator(wavelength=1e-10, **place).save("a.poni")
    random, delay = np.random.default_rng(0), np.arange(60.0) // 20
    frames = random.normal(1, 1e-3, (60, 2, 16, 16))
    frames[:, 0, :4, :4] *= 1 + 0.1 * delay[:, None, None]  # The pump changes the lowest q.
    frames *= random.uniform(1, 3, (60, 2, 1, 1))
    frames[7, 1, :4, :4] *= 50
    stack("a.h5", frames.reshape(120, 16, 16), delay=delay)
    words = ["scan", "a.h5", "--dataset", "frames", "--rows-per-train", 2, "--motor", "delay"]
    words += ["--geometry", "a.poni", "--npt", 6, "--backend", "serial"]
    cli(*words, ok=False).refused(2, "--npt goes with --profiles")
    cli(*words, "--normalise", "6:12", "--outliers", 8, "--plot")
    curve = tm.load("scan-a.h5")["scan"]
    np.testing.assert_allclose(curve["ratio"].isel(q=0), [1, 1.1, 1.2], atol=3e-3)
    np.testing.assert_allclose(curve["difference"].isel(q=4), 0, atol=3e-3)
    assert curve["off_count"].isel(q=0).values.tolist() == [19, 20, 20]
    assert curve["q"].units == "nm^-1"


def test_a_curve_goes_into_a_table_and_an_image_is_not_lost(cli, corrected):
    cli("scan", corrected.folder, "-o", "curve.csv", "--backend", "serial")
    with open("curve.csv", encoding="utf-8-sig") as file:
        delays = [float(row["delay"]) for row in csv.DictReader(file)]
    assert delays == pytest.approx(corrected.delays, abs=0.01)
    stack("a.h5", np.ones((5, 2, 3)))
    words = ["a.h5", "--backend", "serial"]
    cli("hits", *words, "-o", "hits.csv")
    assert len(Path("hits.csv").read_bytes().splitlines()) == 6
    cli("reduce", *words, "--sum", "-o", "sum.csv", ok=False).refused(1, "no table", "as sum.h5")
    assert not Path("sum.csv").exists() and tm.load("sum.h5")["sum"]["sum"].max() == 5
    cli("reduce", *words, "--sum", "-o", "a.csv", "--force", ok=False).refused(1, "no table")
    assert h5py.File("a.h5")["frames"].shape == (5, 2, 3)


def test_a_kernel_alone_is_collected(cli):
    stack("a.h5", np.arange(8).reshape(4, 2))
    code = """
        def kernel(index, train_id, data):
            print("noise")
            return None if index == 1 else {"total": data.sum(), "gap": float("nan")}

        if __name__ == "__main__":
            raise SystemExit("not for the command line")
    """
    Path("a.py").write_bytes(textwrap.dedent(code).replace("\n", "\r\n").encode("utf-8-sig"))
    found = cli("run", "a.py", "a.h5", "--json", "--plot", "a.png").json
    assert list(found["result"]) == ["total", "gap"] and found["report"]["dropped"] == [1]
    assert found["result"]["total"]["value"]["values"] == [1, 9, 13]
    assert found["result"]["gap"]["value"]["values"] == [None] * 3


def test_a_script_with_steps_reducers_and_a_plot(cli):
    stack("a.h5", np.arange(8).reshape(4, 2))
    Path("cli_settings.py").write_text("FACTOR = 3")
    code = """
        import trainmap as tm
        from cli_settings import FACTOR

        reducers = {"total": tm.Sum()}

        def prepare(source):
            return source.apply_frames(lambda rows: FACTOR * rows)

        def plot(result, figure):
            figure.subplots().plot(result["total"]["sum"], gid="mine")
    """
    Path("a.py").write_text(textwrap.dedent(code))
    cli("run", "a.py", "a.h5", "-o", "r.h5", "--plot", "r.svg")
    assert tm.load("r.h5")["total"]["sum"].values.tolist() == [36, 48]
    assert 'id="mine"' in Path("r.svg").read_text()
