import os
import subprocess
import sys
from pathlib import Path

import pytest
from release import cpu


@pytest.mark.skipif(not cpu.numpy_uses_avx512(), reason="those tests run in this process")
def test_work_with_solid_angles_opens_without_avx512(tmp_path):
    files = ["tests/release/test_stored_work.py", "tests/functors/fingerprint/test_declared.py"]
    options = ["-q", "-rs", f"--basetemp={tmp_path}", "-k", "azimuthal or integrate"]
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "NPY_DISABLE_CPU_FEATURES": cpu.WITHOUT_AVX512},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout
    assert "AVX-512" not in finished.stdout
