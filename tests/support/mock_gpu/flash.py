"""Values for torch's flash kernel, which has no CPU form. Its CUDA code still checks the arguments."""

from contextlib import contextmanager

import torch

from vitfast.ops._attention import reference
from vitfast.ops._attention.problem import Attention
from vitfast.ops._dropout import draw_seed
from vitfast.ops._library import write_gradients


def _problem(q, k, v, q_offsets, k_offsets, most_queries, most_keys, dropout_p, causal, state, **options):
    assert q_offsets.diff().max() <= most_queries
    assert k_offsets.diff().max() <= most_keys
    window = options.get("window_size_left")
    assert window == options.get("window_size_right")
    assert torch.equal(q_offsets, k_offsets) or (window is None and not causal), "it lines up the last tokens"
    seed = state.view(torch.int64).int() if dropout_p else None
    return Attention(q, k, v, None, q_offsets, k_offsets, seed, dropout_p, causal, options["scale"], window)


def _forward(*arguments, **options):
    q, state = arguments[0], draw_seed(1, torch.device("cpu")).long().view(torch.uint64)
    out = reference.attention(_problem(*arguments[:9], state, **options))
    return out, torch.zeros(q.shape[1], q.shape[0]), state, state[0], q.new_empty(0)


def _backward(grad, q, k, v, out, stats, *arguments, **options):
    problem, grads = _problem(q, k, v, *arguments[:7], **options), [torch.empty_like(x) for x in (q, k, v)]
    write_gradients(grads, lambda *qkv: reference.attention(problem.on(*qkv)), (q, k, v), grad)
    return tuple(grads)


@contextmanager
def with_values():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
