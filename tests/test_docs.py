"""The examples in docstrings, the README and the manual run as they are written."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import trainmap as tm

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {"pkg": "trainmap", "functors": "trainmap.functors", "kernels": "trainmap.kernels"}
EXTRAS = {"torch", "zarr", "pyFAI", "extra_geom", "distributed", "dask", "mpi4py"}
MODULES = [
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
    for folder, package in PACKAGES.items()
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in path.read_text()
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


def absent_extra(error):
    while error is not None:
        if isinstance(error, ImportError) and (error.name or "").split(".")[0] in EXTRAS:
            return True
        error = error.__cause__ or error.__context__
    return False


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    module = importlib.import_module(name.removesuffix(".__init__"))
    names = {"np": np, "tm": tm, "kernels": tm.kernels}
    tests = [test for test in doctest.DocTestFinder().find(module, globs=names) if test.examples]
    assert tests
    for test in tests:
        (tmp_path / test.name).mkdir()
        monkeypatch.chdir(tmp_path / test.name)
        try:
            doctest.DebugRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(
                test
            )
        except doctest.DocTestFailure as failure:
            pytest.fail(f"{test.name}: {failure.example.source} gave {failure.got}")
        except doctest.UnexpectedException as failure:
            if not absent_extra(failure.exc_info[1]):
                raise failure.exc_info[1] from None


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_manual_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text()):
        try:
            exec(compile(block, str(page), "exec"), namespace)
        except ImportError as error:
            if not absent_extra(error):
                raise
            pytest.skip(f"the rest of the page needs an extra: {error}")


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
