import subprocess
import sys
import warnings

import pytest
import torch

import vitfast
from vitfast import ops
from vitfast.ops import _backends
from vitfast.ops._attention import native


@pytest.fixture
def launches(monkeypatch):
    calls, forward = [], native.forward
    monkeypatch.setattr(native, "forward", lambda *args: calls.append(forward(*args)))
    return calls


def attend(dtype=torch.float32):
    return ops.attention(*torch.randn(3, 1, 2, 5, 8, dtype=dtype))


def test_the_kernel_runs_unless_the_reference_is_forced(launches, monkeypatch):
    with vitfast.backend("reference"):
        attend()
    assert not launches
    attend()
    monkeypatch.setenv("VITFAST_BACKEND", "reference")
    attend()
    assert len(launches) == 1
    with vitfast.backend("native"):
        attend()
    assert len(launches) == 2


def test_a_fallback_warns_once_and_says_why():
    with warnings.catch_warnings(record=True, action="always") as caught:
        attend(torch.float64), attend(torch.float64)
    assert [warning.category for warning in caught] == [vitfast.FallbackWarning]
    assert "float64" in str(caught[0].message)


def test_a_missing_extension_is_announced(monkeypatch):
    monkeypatch.setattr(_backends, "_native_problem", lambda: "the extension is not built")
    with pytest.warns(vitfast.FallbackWarning, match="not built"):
        assert attend().shape == (1, 2, 5, 8)


@pytest.mark.parametrize(("name", "dtype"), [("native", torch.float64), ("triton", torch.float32)])
def test_a_forced_back_end_that_cannot_run_raises(name, dtype, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with vitfast.backend(name), pytest.raises(RuntimeError, match=f"forced {name}"):
        attend(dtype)


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="name must be one of"), vitfast.backend("fast"):
        pass
    monkeypatch.setenv("VITFAST_BACKEND", "fast")
    with pytest.raises(ValueError, match="VITFAST_BACKEND"):
        attend()


def test_ops_import_neither_transformers_nor_triton():
    heavy = {"transformers", "vitfast.ops._triton.device"}
    code = f"import sys, vitfast.ops; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
