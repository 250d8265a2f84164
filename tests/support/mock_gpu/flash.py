"""Values for torch's flash kernel, which has no CPU form. Its CUDA code still checks the arguments."""

from contextlib import contextmanager

import torch

from vitfast.ops._attention import reference
from vitfast.ops._attention.problem import Attention
from vitfast.ops._dropout import draw_seed
from vitfast.ops._library import write_gradients


def _problem(q, k, v, q_offsets, k_offsets, most_queries, most_keys, dropout_p, causal, state, **options):
    window = options.get("window_size_left")
    assert window == options.get("window_size_right")
    if q_offsets is not None:
        assert q_offsets.diff().max() <= most_queries
        assert k_offsets.diff().max() <= most_keys
    is_square = q.shape[1] == k.shape[1] if q_offsets is None else torch.equal(q_offsets, k_offsets)
    assert is_square or (window is None and not causal), "it lines up the last tokens"
    seed = state.view(torch.int64).int() if dropout_p else None
    return Attention(q, k, v, None, q_offsets, k_offsets, seed, dropout_p, causal, options["scale"], window)


def _attention(problem, *qkv):
    if problem.q_offsets is not None:
        return reference.attention(problem.on(*qkv))
    return reference.attention(problem.on(*(x.transpose(1, 2) for x in qkv))).transpose(1, 2)


def _forward(*arguments, **options):
    q, state = arguments[0], draw_seed(1, torch.device("cpu")).long().view(torch.uint64)
    out = _attention(_problem(*arguments[:9], state, **options), *arguments[:3])
    stats = torch.zeros(q.shape[:-1]).mT
    return out, stats, state, state[0], q.new_empty(0)


def _backward(grad, q, k, v, out, stats, *arguments, **options):
    problem, grads = _problem(q, k, v, *arguments[:7], **options), [torch.empty_like(x) for x in (q, k, v)]
    write_gradients(grads, lambda *qkv: _attention(problem, *qkv), (q, k, v), grad)
    return tuple(grads)


@contextmanager
def with_values():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
