"""GPU kernels prove themselves at first use. Without a GPU, Triton's interpreter stands for the card."""

import functools
import math
import shutil
import threading
from contextlib import nullcontext

import pytest
import torch

import vitfast
from tests.support.interpreter import interpreting
from tests.support.targets import TRITON_TARGET
from vitfast import ops
from vitfast.ops import _backends, _signatures, _verification
from vitfast.ops._accuracy import check_against_reference
from vitfast.ops._attention import triton as attention_kernels
from vitfast.ops._selftest import _CASES

pytestmark = pytest.mark.parametrize("target", [TRITON_TARGET])


@pytest.fixture(autouse=True)
def card(target, monkeypatch, tmp_path):
    monkeypatch.delenv("VITFAST_VERIFY")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_verification, "_card", functools.cache(_verification.Card))
    if target.interpreted:
        for op in ("attention", "patch_embed", "add_layer_norm"):
            monkeypatch.setitem(_backends.KERNELS[op], "cpu", "triton")
    with interpreting() if target.interpreted else nullcontext():
        yield lambda: _verification.on_card(torch.device(target.device))


def call(name, target):
    half = functools.partial(target.randn, dtype=torch.bfloat16)
    if name == "patch_embed":
        return ops.patch_embed, {"images": half(1, 3, 9, 8), "weight": half(20, 3, 4, 4), "bias": half(20)}
    if name == "add_layer_norm":
        tensors = {"x": half(3, 20), "residual": target.randn(3, 20), "weight": target.randn(20)}
        return ops.add_layer_norm, tensors | {"dropout_p": 0.1, "prenorm": True}
    if name == "packed":
        tensors = {key: half(9, 1, 8) for key in "qkv"} | {"attn_mask": half(1, 1, 6, 6, grad=False)}
        return ops.attention_packed, tensors | {"q_offsets": target.tensor([0, 3, 9]), "is_causal": True}
    mask = target.tensor([True, False, True])
    return ops.attention, {key: target.randn(1, 1, 3, 8) for key in "qkv"} | {
        "attn_mask": mask,
        "dropout_p": 0.1,
    }


def spoil(monkeypatch, name, direction, fault):
    package = "attention" if name == "packed" else name
    module = pytest.importorskip(f"vitfast.ops._{package}.triton")
    real = getattr(module, direction)
    monkeypatch.setattr(module, direction, lambda *args: (real(*args), fault(args)))


def off_by_one(args):
    outputs = args[-1] if isinstance(args[-1], tuple) else args[-3:] if len(args) == 4 else args[-1:]
    outputs = [args[1]] if len(args) == 3 else outputs
    first = next(output for output in outputs if output is not None)
    first[(-1,) * first.dim()] += 100


def no_compiler(args):
    raise RuntimeError("ptxas is missing")


NAMES = ["attention", "packed", "patch_embed", "add_layer_norm"]


@pytest.mark.parametrize("name", NAMES)
def test_a_right_kernel_passes_once_and_leaves_the_random_state(target, card, monkeypatch, name):
    op, arguments = call(name, target)
    check_against_reference(op, **arguments)  # whose dropout masks would differ if the check drew a number
    assert [verdict.fault for verdict in card().verdicts.values()] == ["", ""]

    as_a_new_process()
    monkeypatch.setattr(_verification, "_fault", None)
    check_against_reference(op, **arguments)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_kernel_is_replaced(target, card, monkeypatch, name, direction):
    spoil(monkeypatch, name, direction, off_by_one)
    op, arguments = call(name, target)
    with pytest.warns(vitfast.FallbackWarning) as caught:
        check_against_reference(op, **arguments)
    assert f"_{direction} failed its check on {card()}" in str(caught[0].message)
    assert f"torch {torch.__version__}, Triton" in str(card())
    assert "its answer is wrong" in str(caught[0].message)


def test_a_kernel_that_does_not_compile_is_replaced_in_a_compiled_model_too(target, card, monkeypatch):
    spoil(monkeypatch, "attention", "forward", no_compiler)
    q = target.randn(1, 1, 3, 8)
    with pytest.warns(vitfast.FallbackWarning, match="ptxas is missing|has failed"):
        found = (
            (out := torch.compile(ops.attention, backend="aot_eager")(q, q, q)),
            *torch.autograd.grad(out.sum(), q),
        )
    with vitfast.backend("reference"):
        expected = (out := ops.attention(q, q, q)), *torch.autograd.grad(out.sum(), q)
    torch.testing.assert_close(found, expected)
    assert "replaced by the reference: 2" in card().summary("attention")


@pytest.mark.parametrize("switch", ["environment", "capture"])
def test_no_check_when_turned_off_or_capturing(target, card, monkeypatch, switch):
    monkeypatch.setattr(attention_kernels, "forward", lambda problem, out, stats: out.fill_(math.inf))
    q = target.randn(1, 1, 3, 8, grad=False)
    with monkeypatch.context() as patch:
        if switch == "environment":
            patch.setenv("VITFAST_VERIFY", "0")
        else:
            patch.setattr(_verification, "is_capturing", lambda: True)
        assert ops.attention(q, q, q).isinf().all()
    assert not card().verdicts


def as_a_new_process():
    _signatures.forget()
    _verification._card.cache_clear()


def normalise(target, rows=3):
    return ops.add_layer_norm(target.randn(rows, 20, grad=False), None, None)


def test_a_new_number_of_tokens_needs_no_new_verdict(target, card, monkeypatch):
    normalise(target)
    monkeypatch.setattr(_verification.Card, "fault_of", None)
    normalise(target, rows=11)
    with pytest.raises(TypeError, match="not callable"):
        ops.add_layer_norm(target.randn(3, 24, grad=False), None, None)


def test_a_kernel_that_ends_its_process_is_not_tried_again(target, card, monkeypatch, tmp_path):
    """The verdicts are put back as they were during the first launch."""
    launches, then = [], tmp_path / "then"
    spoil(monkeypatch, "add_layer_norm", "forward", launches.append)
    spoil(
        monkeypatch,
        "add_layer_norm",
        "forward",
        lambda _: launches[1:] or shutil.copytree(card().folder, then),
    )
    normalise(target)
    shutil.copytree(then, card().folder, dirs_exist_ok=True)
    as_a_new_process()
    with pytest.warns(vitfast.FallbackWarning, match=f"ended while trying it; delete {card().folder}"):
        normalise(target)
    assert len(launches) == 2
    assert _verification.failed_ops == {"add_layer_norm"}


def test_a_kernel_that_breaks_the_context_is_not_tried_again(target, card, monkeypatch):
    launches = []

    def wait(device):
        if launches:
            raise RuntimeError("an illegal memory access was encountered")

    spoil(monkeypatch, "add_layer_norm", "forward", launches.append)
    monkeypatch.setattr(_verification, "_wait_for", wait)
    with pytest.raises(RuntimeError, match="Start the program again"):
        normalise(target)
    as_a_new_process()
    with pytest.warns(vitfast.FallbackWarning, match="broke the CUDA context: an illegal memory access"):
        normalise(target)
    assert len(launches) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError, FileNotFoundError])
def test_a_passing_trouble_does_not_condemn_a_kernel(target, card, monkeypatch, error):
    def trouble(args):
        raise error

    outcome = pytest.warns(vitfast.FallbackWarning) if error is FileNotFoundError else pytest.raises(error)
    with monkeypatch.context() as patch:
        spoil(patch, "add_layer_norm", "forward", trouble)
        with outcome:
            normalise(target)
    as_a_new_process()
    normalise(target)
    assert [verdict.fault for verdict in card().verdicts.values()] == [""]


def test_another_rank_waits_for_a_check_that_is_under_way(target):
    device, faults = torch.device(target.device), []
    trial = _verification.Trial("nms", lambda: [], lambda outputs: None)

    def ask(run):
        faults.append(_verification.Card("a card").fault_of("nms", trial, run, (), device))

    other = threading.Thread(target=ask, args=[None])
    ask(lambda: other.start() or other.join(0.2))
    other.join()
    assert faults == ["", ""]


@pytest.mark.gpu
@pytest.mark.parametrize("op", _CASES)
def test_no_false_alarm(target, card, op):
    for _, check in _CASES[op](torch.device("cuda")):
        check()
    assert f"{op}" in {verdict.op for verdict in card().verdicts.values()}
    assert "passed their check" in ops.explain(op, "cuda")[1]
