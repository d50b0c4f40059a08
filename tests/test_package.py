import collections
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from leaks import run

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {"pkg": "trainmap", "functors": "trainmap/functors", "kernels": "trainmap/kernels"}


def test_the_wheel_holds_every_module(tmp_path):
    for name in (*FOLDERS, "setup.cfg", "pyproject.toml", "README.md"):
        (shutil.copytree if name in FOLDERS else shutil.copy)(ROOT / name, tmp_path / name)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    [wheel] = (tmp_path / "dist").iterdir()
    expected = {
        f"{package}/{path.relative_to(ROOT / folder)}"
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert expected | {"trainmap/py.typed", "trainmap/__init__.pyi"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )


def test_heavy_libraries_are_imported_on_first_use():
    out, _ = run("""
        import sys, trainmap as tm
        from trainmap import kernels
        tm.map(lambda *train: None, [1])
        print(*{"h5py", "numba", "xarray", "pandas", "extra_data", "tqdm"} & set(sys.modules))
    """)
    assert out == "\n"


def test_no_two_classes_share_a_public_name():
    texts = [path.read_text() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    names = collections.Counter(re.findall(r"^class ([A-Z]\w*)", "\n".join(texts), re.MULTILINE))
    assert names["Functor"] == 1
    assert [name for name, times in names.items() if times > 1] == []
