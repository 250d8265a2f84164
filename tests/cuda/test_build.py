"""What setup.py builds for CUDA, and what a build says when it cannot serve a GPU."""

import runpy
import shutil
from pathlib import Path

import pytest
import setuptools
import torch

from vitfast import _C
from vitfast.cli import main
from vitfast.ops import _backends

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture
def plan(monkeypatch):
    """The ninja file that setup.py writes with these environment variables."""
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    for name in ("TORCH_CUDA_ARCH_LIST", "VITFAST_REQUIRE_CUDA", "VITFAST_NO_CUDA", "VITFAST_CHECKED_BUILD"):
        monkeypatch.delenv(name, raising=False)

    def write(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        script = runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))
        return script["ninja_file"](Path("_C.so"), script["chosen_cuda"]())

    return write


@needs_nvcc
@pytest.mark.parametrize(
    ("arch_list", "built"),
    [
        ("", "sm_80 sm_90 compute_90"),
        ("7.5 8.6+ptx", "sm_75 sm_86 compute_86"),
        ("Ampere;8.0, 9.0a", "sm_80 sm_86 compute_86 sm_90"),
        ("5.2;8.9", "sm_89"),  # as NVIDIA's containers set it: with GPUs that are too old for these kernels
    ],
)
def test_architectures(plan, arch_list, built):
    words = plan(TORCH_CUDA_ARCH_LIST=arch_list).split()
    assert {word.partition(",code=")[2] for word in words if "-gencode" in word} == set(built.split())
    assert f'VITFAST_CUDA_ARCHITECTURES="{built}"' in " ".join(words)


@needs_nvcc
@pytest.mark.parametrize(("arch_list", "message"), [("sm_90", "must look like"), ("5.2;9.0", "sm_52")])
def test_architectures_that_cannot_be_built(plan, arch_list, message):
    with pytest.raises(SystemExit, match=message):
        plan(TORCH_CUDA_ARCH_LIST=arch_list, VITFAST_REQUIRE_CUDA="1")


@pytest.mark.parametrize(("nvcc", "reason"), [(None, "nvcc is not in"), (shutil.which("false"), "failed")])
def test_without_a_working_nvcc(plan, monkeypatch, capsys, nvcc, reason):
    monkeypatch.setattr(shutil, "which", lambda _: nvcc)
    assert "cudart" not in plan()
    assert reason in capsys.readouterr().out
    with pytest.raises(SystemExit, match=f"VITFAST_REQUIRE_CUDA is set, but .*{reason}"):
        plan(VITFAST_REQUIRE_CUDA="1")


@pytest.mark.parametrize("variable", ["VITFAST_NO_CUDA", "VITFAST_CHECKED_BUILD"])
def test_cuda_left_out_on_request(plan, variable):
    assert "cudart" not in plan(**{variable: "1"})


@pytest.mark.parametrize(
    ("built", "gpu", "driver_problem", "reason"),
    [
        ("sm_80 sm_90 compute_90", (8, 6), None, None),
        ("sm_80 sm_90 compute_90", (12, 0), None, None),
        ("sm_80 sm_90 compute_90", (7, 5), None, "7.5 in TORCH_CUDA_ARCH_LIST"),
        ("sm_80", (9, 0), None, "9.0 in TORCH_CUDA_ARCH_LIST"),
        ("sm_90", (9, 0), "too old", "(too old)"),
        ("", (9, 0), None, "built without CUDA"),
    ],
)
def test_a_gpu_that_the_build_cannot_serve(monkeypatch, built, gpu, driver_problem, reason):
    monkeypatch.setattr(_C, "cuda_architectures", tuple(built.split()))
    monkeypatch.setattr(_C, "cuda_driver_problem", lambda: driver_problem, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
    monkeypatch.setattr(_backends, "_cuda_problem", _backends._cuda_problem.__wrapped__)
    backend, why = _backends.explain("nms", "cuda")
    assert backend == ("reference" if reason else "native")
    assert (reason or "its kernel") in why


@pytest.mark.parametrize(
    ("built", "line"), [(("sm_80", "compute_90"), "sm_80, compute_90"), ((), "not built")]
)
def test_info_names_the_architectures(monkeypatch, capsys, built, line):
    monkeypatch.setattr(_C, "cuda_architectures", built)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    main(["info"])
    assert line in capsys.readouterr().out.partition("CUDA kernels")[2].splitlines()[0]


def test_a_launch_on_a_missing_device_raises():
    values, stream = torch.zeros(3), _C.Stream(torch.cuda.device_count(), 0, lambda size: 0)
    with pytest.raises(RuntimeError, match="CUDA"):
        _C.merge_by_bools(values, values, values > 0, values, stream)
