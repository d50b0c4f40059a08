"""New processes that are spared the two seconds in which the large libraries load."""

import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import textwrap


def start():
    """Start multiprocessing's fork server, unless it is running."""
    multiprocessing.forkserver.set_forkserver_preload(["large_libraries"])
    multiprocessing.forkserver.ensure_running()


def run_script(script, folder):
    """Like ``subprocess.run`` of ``python script`` in that folder, with the output as text."""
    start()
    outputs = script.with_suffix(".out"), script.with_suffix(".err")
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_be_the_program, args=(script, folder, outputs))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    texts = [path.read_text() for path in outputs]
    return subprocess.CompletedProcess(script, process.exitcode, *texts)


def output_of(code, folder):
    """What a program prints in that folder. It must succeed, and imports trainmap afresh."""
    script = folder / "program.py"
    script.write_text(textwrap.dedent(code))
    finished = run_script(script, folder)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def _be_the_program(script, folder, outputs):
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        with path.open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(folder)
    os.environ["MPLBACKEND"] = "agg"
    runpy.run_path(str(script), run_name="__main__")
