"""MkDocs hooks: the reference pages, the page of examples, and links that leave the manual."""

import inspect
import re
import shutil
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import trainmap as tm

ROOT = Path(__file__).resolve().parents[2]
LAID_OUT = ROOT / "build" / "docs-source"  # mkdocs.yml points mkdocstrings here.

# A public name in api.md, and what each beginning of one stands for.
NAME = re.compile(r"`((?:tm|kernels|testing)?\.\w+)`")
OWNERS = {
    "tm": ("trainmap", tm),
    "kernels": ("trainmap.kernels", tm.kernels),
    "testing": ("trainmap.testing", tm.testing),
    "": ("trainmap.Functor", tm.Functor),
}
# trainmap builds these itself, so their constructors are private.
NOT_BUILT_BY_HAND = {"About", "Batch", "Functor", "Plan", "Report", "Result", "Stream", "Truth"}
LINK_OUT = re.compile(r"\[([^\]]+)\]\(\.\./([^)]+)\)")


@event_priority(100)  # Before mkdocstrings looks for the source.
def on_config(config: MkDocsConfig) -> None:
    """Lay the three folders out as the installed package: mkdocstrings cannot read package_dir."""
    shutil.rmtree(LAID_OUT, ignore_errors=True)
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "pkg", LAID_OUT / "trainmap", ignore=compiled)
    for folder in ("functors", "kernels"):
        shutil.copytree(ROOT / folder, LAID_OUT / "trainmap" / folder, ignore=compiled)

    pages = [{title: _path_of(title)} for title in _sections()]
    [entry] = [entry for entry in config.nav or [] if "API reference" in entry]
    entry["API reference"] += pages


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each section of api.md, and one with all the example scripts."""
    for title, names in _sections().items():
        text = "\n".join([f"# {title}\n", *(_docstring_of(name) for name in names)])
        files.append(File.generated(config, _path_of(title), content=text))

    examples = ["# Examples\n\nThese are the scripts in `examples/`. Each makes its own data.\n"]
    for script in sorted((ROOT / "examples").glob("*.py")):
        examples.append(f"## {script.name} {{#{script.stem}}}\n")
        examples.append(f"```python\n{script.read_text()}```\n")
    files.append(File.generated(config, "examples.md", content="\n".join(examples)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri == "api.md":
        markdown = NAME.sub(lambda name: f"[{name[0]}][{_full_name(name[1])}]", markdown)
    return LINK_OUT.sub(_link_within_site, markdown)


def _link_within_site(link: re.Match[str]) -> str:
    """The site has the examples, but no other file of the project. Those are only named."""
    text, target = link[1], Path(link[2])
    if target.parts[0] != "examples":
        return f"`{target}`" if text.strip("`") in str(target) else f"{text} (`{target}`)"
    anchor = f"#{target.stem}" if target.suffix else ""
    return f"[{text}](examples.md{anchor})"


def _sections() -> dict[str, list[str]]:
    """The names under each heading of api.md."""
    sections = (ROOT / "docs" / "api.md").read_text().split("\n## ")[1:]
    return {section.partition("\n")[0]: NAME.findall(section) for section in sections}


def _path_of(title: str) -> str:
    return f"api/{title.lower().replace(' ', '-')}.md"


def _full_name(name: str) -> str:
    prefix, _, last = name.partition(".")
    return f"{OWNERS[prefix][0]}.{last}"


def _docstring_of(name: str) -> str:
    """The block that mkdocstrings replaces by a name's signature and docstring."""
    prefix, _, last = name.partition(".")
    public = getattr(OWNERS[prefix][1], last)
    options = [f"heading: {name}", f"toc_label: {name}"]
    if inspect.isclass(public) and not _shows_methods(public):
        options.append("members: false")
    if last in NOT_BUILT_BY_HAND:
        options += ["merge_init_into_class: false", "inherited_members: false"]
    lines = [f"::: {_full_name(name)}", "    options:", *(f"      {each}" for each in options)]
    return "\n".join(lines) + "\n"


def _shows_methods(cls: type) -> bool:
    if cls is tm.Functor:  # Its methods have a page of their own.
        return False
    if cls in (tm.Step, tm.Reducer):  # Users override theirs.
        return True
    engines_own = (tm.Step, tm.Reducer, tm.Bins, tm.Steps, tm.Pattern, tm.kernels.Layout)
    return not issubclass(cls, engines_own)
