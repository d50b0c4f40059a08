"""The examples in docstrings, the README and the manual run as they are written."""

import doctest
import importlib
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import fork_server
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
TOOLS = SimpleNamespace(**runpy.run_path(ROOT / "docs" / "tools" / "pages.py"))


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


def run_page(page, scratch):
    """The pages that users try first load all for themselves. The others load only trainmap."""
    if page.name in ("README.md", "tutorial.md"):
        return TOOLS.run_page(page, scratch)
    script = scratch / f"page_{page.stem}.py"
    script.write_text(TOOLS.script_of(page.read_text()))
    (scratch / "work").mkdir()
    return fork_server.run_script(script, scratch / "work")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if TOOLS.CODE.search(page.read_text())], ids=lambda p: p.name
)
def test_manual_examples(page, tmp_path):
    finished = run_page(page, tmp_path)
    absent = re.search(r"^ModuleNotFoundError: No module named '(\w+)", finished.stderr, re.M)
    if finished.returncode and absent and absent[1] in EXTRAS:
        pytest.skip(f"the rest of the page needs {absent[1]}")
    assert finished.returncode == 0, finished.stderr

    text = page.read_text()
    for shown in TOOLS.OUTPUT.findall(text):
        pattern = ".*".join(re.escape(part) for part in shown.split("..."))
        assert re.search(f"^{pattern}", finished.stdout, re.M), (shown, finished.stdout)
    for figure in TOOLS.FIGURE.findall(text):
        assert (tmp_path / "work" / figure).exists()


@pytest.mark.parametrize("name", ["tutorial.md", "other.md"])
def test_a_page_inherits_nothing_and_fails_at_its_own_line(tmp_path, name):
    page = tmp_path / name
    page.write_text(
        "Text.\n\n```python\nimport os, sys\n```\n\nMore text.\n\n"
        "```python\nprint(os.listdir(), 'trainmap' in sys.modules)\n1 / 0\n```\n"
    )
    finished = run_page(page, tmp_path)
    assert finished.stdout == "[] False\n"
    assert finished.returncode == 1 and "line 11" in finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", TOOLS.CODE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_first_page_leads_to_every_other():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs" / "index.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")} - {"index.md"}


def test_the_reference_lists_exactly_the_public_names():
    """The site's reference pages are made from these names."""
    text = (ROOT / "docs" / "api.md").read_text()
    listed = re.findall(r"`((?:tm|kernels|testing)?\.\w+)`", text)
    public = {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in (("tm", tm), ("kernels", tm.kernels), ("testing", tm.testing))
        for name in module.__all__
    }
    for name, method in inspect.getmembers(tm.Functor, inspect.isfunction):
        # pasha's own methods, which every functor has so that pasha can run it.
        if not name.startswith("_") and name not in ("split", "iterate"):
            public[f".{name}"] = method
    assert set(listed) == set(public)
    assert [name for name, value in public.items() if not value.__doc__] == []
