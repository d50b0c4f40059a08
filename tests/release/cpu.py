"""The release's samples were written on a CPU without AVX-512.

With it, NumPy gives pyFAI's solid angles other last bits, and fingerprints hold those.
"""

import numpy as np
import pytest

WITHOUT_AVX512 = "X86_V4 AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL AVX512_SPR"


def numpy_uses_avx512():
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return bool(set(features) & set(WITHOUT_AVX512.split()))


def skip_with_avx512():
    if numpy_uses_avx512():
        pytest.skip("test_on_the_samples_cpu.py runs this in a process without AVX-512")
