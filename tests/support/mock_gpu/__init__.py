"""A mock of two H100s, on which torch's CUDA code and Triton's compiler and launcher run with no GPU.

No kernel runs, so it proves no kernel right and gives no GPU time. It shows tensors on the wrong device,
waits, launch counts, launch arguments and the host's time.

    python -m tests.support.mock_gpu -m pytest -m gpu tests/ops

This module starts a process on the mock, and the others are for use inside one. There `plugin` lets tests
assert answers, which come from CPU kernels.
"""

import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("cuda.c")
ROOT = Path(__file__).parents[3]
IS_ACTIVE = "VITFAST_MOCK_GPU" in os.environ
MOST_MEMORY_KB = 7_000_000  # a size that no kernel wrote can ask for any amount


if IS_ACTIVE:
    torch.cuda._device_count_nvml = lambda: -1  # so that torch asks the runtime


def obstacle():
    """Why the mock cannot run here, if it cannot."""
    if not (torch.version.cuda or "").startswith("13."):
        return "the mock GPU needs a CUDA 13 build of torch"
    return "a GPU is here already" if torch.cuda.is_available() else None


def run(*arguments, **options):
    """`subprocess.run` of Python with these arguments, on the mock."""
    library = _build()
    environment = os.environ | {
        "VITFAST_MOCK_GPU": "1",
        "VITFAST_VERIFY": "0",  # every kernel would fail
        "HF_HUB_OFFLINE": "1",  # nothing may need the network because it is on a GPU
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    }
    capped = "sh", "-c", f'ulimit -d {MOST_MEMORY_KB} && exec "$@"', "sh"
    return subprocess.run([*capped, sys.executable, *map(str, arguments)], env=environment, **options)


@functools.cache
def _build():
    cuda, triton = _folder_of("nvidia") / "cu13", _folder_of("triton") / "backends/nvidia"
    version = hashlib.sha256(SOURCE.read_bytes() + f"{cuda}{torch.__version__}".encode()).hexdigest()[:12]
    library = ROOT / "build/mock-gpu" / version / "libcuda.so.1"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        rest, built = Path(scratch, "rest.c"), Path(scratch, library.name)
        aliases = (f'int {name}() __attribute__((weak, alias("succeed")));' for name in _names(cuda, triton))
        rest.write_text("\n".join(["static int succeed() { return 0; }", *aliases]))
        flags = "-O1", "-std=gnu11", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
        includes = f"-I{cuda}/include", f"-I{triton}/include"
        subprocess.run(["gcc", *flags, *includes, SOURCE, rest, "-ldl", "-o", built], check=True)
        built.replace(library)
    return library


def _names(cuda, triton):
    """Every function of the runtime and of cuBLAS, and those of the driver that Triton calls."""
    libraries = [cuda / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    driver = "".join((triton / name).read_text() for name in ("driver.c", "driver.py"))
    called = re.findall(r"\bcu[A-Z]\w+", driver)
    versioned = [f"{name}_v2" for name in called if name not in SOURCE.read_text()]
    return {*re.findall(r" T (cuda\w+|cublas\w+|__cudaGetKernel)", symbols), *called, *versioned}


def _folder_of(package):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0])
