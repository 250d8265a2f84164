"""A tiny frozen model in each precision, on every instruction set. `make test-arm` runs this under qemu."""

from unittest import mock

import pytest
import torch

import vitfast
from tests.support import amx
from tests.support.families import build, inputs_for
from tests.support.targets import CPU_TARGETS
from vitfast import ops


@pytest.mark.parametrize("target", [*CPU_TARGETS, *amx.TARGETS])
@pytest.mark.parametrize(("precision", "error"), [(None, 1e-5), ("bfloat16", 0.01), ("int8", 0.02)])
@pytest.mark.parametrize("family", ["bert", "vit"])
@torch.no_grad()
def test_a_frozen_model_gives_the_originals_answer(family, precision, error, target):
    model, inputs = build(family), inputs_for(family)
    expected = model(**inputs).last_hidden_state
    with target.active():
        found = vitfast.freeze(model, precision=precision)(**inputs).last_hidden_state
        assert "one native call" in vitfast.explain(model)
    assert (found - expected).norm() < error * expected.norm()


@pytest.mark.parametrize(("family", "in_bf16"), [("bert", 0), ("modernbert", 3)])
@torch.no_grad()
def test_int8_leaves_only_a_gated_mlp_in_bf16(family, in_bf16):
    model, inputs = build(family), inputs_for(family)
    expected = model(**inputs).last_hidden_state
    with mock.patch.object(ops, "PackedWeight", wraps=ops.PackedWeight) as pack:
        found = vitfast.freeze(model, precision="int8")(**inputs).last_hidden_state
    layer = ["int8"] * (4 if in_bf16 else 6) + ["bfloat16"] * in_bf16
    assert [call.args[1] for call in pack.call_args_list] == 3 * layer
    assert (found - expected).norm() < 0.02 * expected.norm()
