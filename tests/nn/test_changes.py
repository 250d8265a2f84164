"""Whatever a user does to a model, before or after its first call, a fused twin still computes the same."""

import contextlib
import copy
import random
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import vitfast
from tests.support.families import build, inputs_for
from tests.support.twins import assert_close


class Mixing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x + x.roll(1, dims=1) / 4)


def scaled(output):
    if isinstance(output, torch.Tensor):
        return output * 0.75
    return (scaled(output[0]), *output[1:]) if type(output) is tuple else output


def pick(model, chance, kind=nn.Module):
    """A module that the model calls, with its parent and its name there."""
    places = [
        (parent, name, module)
        for parent in model.base_model.modules()
        for name, module in parent.named_children()
        if isinstance(module, kind) and not isinstance(module, nn.ModuleList)
    ]
    return chance.choice(places)


def forward_hook(model, chance, _):
    pick(model, chance)[2].register_forward_hook(lambda module, args, output: scaled(output))


def hook_that_mixes_tokens(model, chance, _):
    pick(model, chance, nn.LayerNorm)[2].register_forward_pre_hook(
        lambda _, args: args[0] + args[0].roll(1, 1)
    )


def backward_hook(model, chance, _):
    pick(model, chance, nn.Linear)[2].register_full_backward_hook(lambda _, grads, __: scaled(grads))


def forward_on_the_instance(model, chance, _):
    module = pick(model, chance)[2]
    forward = module.forward
    module.forward = lambda *args, **kwargs: scaled(forward(*args, **kwargs))


def forward_on_the_class(model, chance, patches):
    kind = type(pick(model, chance)[2])
    kind = getattr(kind, "_original", kind)
    forward = kind.forward
    if patches is not None:
        patches.enter_context(mock.patch.object(kind, "forward", lambda *a, **k: scaled(forward(*a, **k))))


def attention_function(model, chance, patches):
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    if patches is not None:
        patched = {"sdpa": lambda *args, **kwargs: scaled(sdpa(*args, **kwargs))}
        patches.enter_context(mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, patched))


def global_hook(model, chance, patches):
    def hook(module, args, output):
        return scaled(output) if type(module) is nn.LayerNorm else None

    if patches is not None:
        patches.enter_context(nn.modules.module.register_module_forward_hook(hook))


def wrapped_leaf(model, chance, _):
    parent, name, module = pick(model, chance, nn.LayerNorm)
    setattr(parent, name, Mixing(module))


def removed_norm(model, chance, _):
    parent, name, _ = pick(model, chance, nn.LayerNorm)
    setattr(parent, name, nn.Identity())


def removed_layer(model, chance, _):
    stack = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    if len(stack) > 1:
        del stack[chance.randrange(len(stack))]


def other_epsilon(model, chance, _):
    pick(model, chance, nn.LayerNorm)[2].eps = 0.3


def new_parameter(model, chance, _):
    module = pick(model, chance, nn.Linear)[2]
    module.weight = nn.Parameter(module.weight.detach().flip(0), module.weight.requires_grad)


def written_weight(model, chance, _):
    pick(model, chance, nn.Linear)[2].weight.data.mul_(1.5)


CHANGES = [
    *(forward_hook, hook_that_mixes_tokens, backward_hook, forward_on_the_instance, forward_on_the_class),
    *(attention_function, global_hook, wrapped_leaf, removed_norm, removed_layer),
    *(other_epsilon, new_parameter, written_weight),
]
MODELS = [
    *(
        (family, "ForSequenceClassification")
        for family in ("bert", "roberta", "distilbert", "mpnet", "modernbert")
    ),
    *((family, "ForImageClassification") for family in ("vit", "dinov2")),
]


def answers(model, inputs, with_gradients):
    logits = model(**inputs).logits
    if not with_gradients:
        return [logits]
    return [
        logits,
        *torch.autograd.grad(logits.square().sum(), list(model.parameters()), materialize_grads=True),
    ]


@pytest.mark.parametrize("seed", range(4 * len(CHANGES)))
def test_random_changes(seed):
    chance = random.Random(seed)
    (family, head), frozen = chance.choice(MODELS), chance.random() < 0.4
    original, inputs = build(family, head), inputs_for(family)
    ours = (vitfast.freeze if frozen else vitfast.fuse)(copy.deepcopy(original))
    with contextlib.ExitStack() as patches, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if chance.random() < 0.7:
            ours(**inputs)
        for change in (CHANGES[seed % len(CHANGES)], *chance.sample(CHANGES, 2)):
            choices = chance.randrange(sys.maxsize)
            change(ours, random.Random(choices), patches)
            change(original, random.Random(choices), None)  # what is global is changed once
            results = (answers(model, inputs, not frozen) for model in (ours, original))
            for found, expected in zip(*results, strict=True):
                assert_close(found, expected, 1e-4)
