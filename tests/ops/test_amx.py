"""AMX under its emulator: who uses it, what that costs in loads, and when it is turned down.

tests/ops/test_linear.py runs on it too.
"""

import importlib

import pytest
import torch

import vitfast
from tests.support import amx
from vitfast import _C, ops
from vitfast.cli import main
from vitfast.ops._accuracy import check_against_reference

pytestmark = pytest.mark.skipif(not amx.IS_NEEDED, reason="the emulator needs AVX2, and no AMX of its own")


@pytest.fixture(params=["native-amx-emulated"])
def counts(fences, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with amx.emulated() as counts, vitfast.backend("native"):
        yield counts


def bf16(*shape, grad=True):
    return torch.randn(shape).bfloat16().requires_grad_(grad)


@pytest.mark.parametrize(("precision", "turn"), [("bfloat16", 32), ("int8", 64)])
@pytest.mark.parametrize(
    ("rows", "depth", "features", "loads"),
    [(16, 384, 384, 1.5), (128, 384, 384, 1), (128, 1536, 96, 1.07), (197, 768, 64, 1.05)],
)
def test_the_budget_of_loads_for_each_product(counts, precision, turn, rows, depth, features, loads):
    ops.linear(torch.randn(rows, depth), ops.PackedWeight(torch.randn(features, depth), precision))
    tall = 1 if rows <= 16 else 2 * -(-rows // 32)
    assert counts.products == tall * (features // 16) * (depth // turn)
    assert counts.loads <= loads * counts.products
    assert counts.stores <= counts.products / 6
    assert counts.releases == 1
    assert counts.configurations == 1 or rows % 16


def test_both_gradients_run_on_tiles_within_the_budget(counts):
    x, weight = bf16(128, 384), bf16(384, 384)
    ops.linear(x, weight).backward(bf16(128, 384, grad=False))
    assert counts.products == counts.loads == 3 * 128 * 384 * 384 // (16 * 16 * 32)


@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 1, 8), (21, 45, 24), (70, 200, 64)])
def test_attention_and_its_gradients(counts, queries, keys, width):
    q, k, v = bf16(1, 2, queries, width), bf16(1, 2, keys, width), bf16(1, 2, keys, width)
    check_against_reference(ops.attention, q=q, k=k, v=v)
    assert counts.products


def test_patch_embedding_and_its_gradients(counts):
    check_against_reference(
        ops.patch_embed, images=bf16(2, 3, 35, 30), weight=bf16(40, 3, 7, 5), bias=bf16(40)
    )
    assert counts.products


@pytest.mark.parametrize("op", ["linear", "patch_embed"])
def test_the_cases_of_selftest(counts, op):
    for _, check in importlib.import_module(f"vitfast.ops._{op}.selftest").cases(torch.device("cpu")):
        check()
    assert counts.products


def test_a_layers_backward_pass_runs_on_tiles_within_the_budget(counts):
    x, weights = torch.randn(128, 384), [torch.randn(96, 384, requires_grad=True) for _ in range(3)]
    outs, saved = ops.linear_forward(x, weights, [None] * 3, None, None, torch.bfloat16, True)
    ops.linear_backward(
        outs, saved, weights, None, torch.bfloat16, x.dtype, None, True, [True] * 3, [False] * 3
    )
    assert counts.products == counts.loads == 3 * 128 * 384 * 3 * 96 // (16 * 16 * 32)


@pytest.mark.parametrize(
    ("is_broken", "reason"), [(False, "refused permission"), (True, "differ from the vector kernel's")]
)
def test_vectors_serve_where_amx_cannot_and_info_says_why(counts, capsys, is_broken, reason):
    counts.is_broken = is_broken
    _C.examine_processor(has_amx=True, is_permitted=is_broken)  # this system has no tiles to grant
    counts.clear()
    x, weight = bf16(20, 64, grad=False), torch.randn(32, 64)
    check_against_reference(ops.linear, x=x.float(), weight=ops.PackedWeight(weight, "bfloat16"))
    assert not counts.products
    main(["info"])
    assert reason in capsys.readouterr().out
    _C.examine_processor(has_amx=True, is_permitted=True)
