"""The CPU kernels under AddressSanitizer and UBSan.

This build also lowers the 16-lane kernels and the bf16 dot product to AVX2, so that their logic runs here.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.toolchain
def test_native_kernels_under_sanitizers(tmp_path):
    for folder in ("vitfast", "tests"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    build = [
        sys.executable,
        "setup.py",
        "build_ext",
        "--build-lib",
        tmp_path,
        "--build-temp",
        tmp_path / "build",
    ]
    subprocess.run(build, cwd=ROOT, env=os.environ | {"VITFAST_CHECKED_BUILD": "1"}, check=True)

    # The sanitizer must be loaded first, and the C++ runtime with it, or no exception can be thrown.
    libraries = [
        subprocess.check_output([os.environ.get("CXX", "c++"), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    sanitized = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(tmp_path),
    }
    # avx512_bf16 runs avx512's own code, for float32 and float16.
    names = "native- and not compiled and not 32_bits and (avx512_bf16 or not avx512)"
    selection = ["-k", names, "-m", "not toolchain and not gpu"]
    tests = [sys.executable, "-m", "pytest", "tests/ops", "-x", "-v", "--capture=sys", *selection]
    run = subprocess.run(tests, cwd=tmp_path, env=os.environ | sanitized, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-8000:]
    assert "native-avx512_bf16" in run.stdout or "native-avx2" not in run.stdout
