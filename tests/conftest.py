import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import mock_gpu
from tests.support.fences import Fences
from tests.support.targets import ENCODER_TARGETS, EXACT_TARGETS, MAIN_TARGETS, NATIVE_TARGETS
from vitfast.ops import _backends, _library, _signatures, _verification

pytest_plugins = ["tests.support.mock_gpu.plugin"] if mock_gpu.IS_ACTIVE else []

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.backends.cudnn.allow_tf32 = False  # on by default, which would make eager a loose oracle on a GPU


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("mock_gpu") and not mock_gpu.IS_ACTIVE:
        pytest.skip("tests/cuda/test_on_mock.py runs it")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(_backends, "_announced", set())
    monkeypatch.setattr(_backends, "_given_up", set())
    monkeypatch.setattr(_verification, "failed_ops", set())
    monkeypatch.setenv("VITFAST_VERIFY", "0")  # or waits and launches would depend on what is known on disk
    _signatures.forget()


@pytest.fixture
def default_precision():
    """For a test that changes torch's TF32 setting."""
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.fixture
def fences(monkeypatch):
    """Every buffer that a kernel writes starts poisoned, between canaries that are checked at the end."""
    fences = Fences()
    monkeypatch.setattr(_library, "empty", fences.empty)
    yield fences
    fences.check()


@pytest.fixture(params=ENCODER_TARGETS)
def target(request, fences):
    """Each back end, instruction set and device in turn, forced."""
    with request.param.active():
        yield request.param


@pytest.fixture(params=MAIN_TARGETS)
def main_target(request):
    """As `target`, with the widest instruction set only and no fences, so that code can be traced."""
    with request.param.active():
        yield request.param


@pytest.fixture(params=NATIVE_TARGETS)
def native_target(request, fences):
    """As `target`, for the merge and NMS."""
    with request.param.active():
        yield request.param


@pytest.fixture(params=EXACT_TARGETS)
def exact_target(request, fences):
    """As `native_target`, and the reference too, which must give the very same answer."""
    with request.param.active():
        yield request.param
