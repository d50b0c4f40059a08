"""Runs the code on a page of the manual. As a command, it redraws the tutorial's figures."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1]

# A block with a title, such as ```python title="sketch", is only shown.
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r'^```text title="output"\n(.*?)^```', re.MULTILINE | re.DOTALL)
FIGURE = re.compile(r"\]\(figures/([^)]+)\)")


def script_of(text: str) -> str:
    """The page's code, with each line where it is on the page, so that tracebacks name its line."""
    script = ""
    for block in CODE.finditer(text):
        lines_before = text.count("\n", 0, block.start(1))
        script += "\n" * (lines_before - script.count("\n")) + block[1]
    return script


def run_page(page: Path, scratch: Path) -> subprocess.CompletedProcess[str]:
    """Run a page in a fresh process, in the new and empty folder ``scratch / "work"``."""
    script = scratch / f"page_{page.stem}.py"
    script.write_text(script_of(page.read_text()))
    (scratch / "work").mkdir()
    return subprocess.run(
        [sys.executable, script],
        cwd=scratch / "work",
        env={**os.environ, "MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )


def redraw(page: Path) -> None:
    """Replace the figures that a page shows by those that its code draws."""
    with tempfile.TemporaryDirectory() as scratch:
        finished = run_page(page, Path(scratch))
        print(finished.stdout, finished.stderr, sep="", end="")
        finished.check_returncode()
        for name in FIGURE.findall(page.read_text()):
            shutil.copy(Path(scratch, "work", name), DOCS / "figures" / name)


if __name__ == "__main__":
    redraw(DOCS / "tutorial.md")
