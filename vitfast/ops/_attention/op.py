"""Attention's kernels as torch ops. Forward saves two statistics a row; backward recomputes the rest."""

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._attention import reference
from vitfast.ops._attention.problem import UNIT, Attention, sizes_of
from vitfast.ops._library import Argument, Context
from vitfast.ops._verification import Sample, Trial, like

_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? q_offsets, Tensor? k_offsets, Tensor? seed, "
    "float dropout_p, bool causal, float scale, int? window=None, Tensor? bias=None"
)


def _empty_like(tensor: Tensor) -> Tensor:
    """Heads that were split from a projection stay interleaved, so that merging them again is a view."""
    strides = tensor.stride()
    interleaved = len(strides) == 4 and strides[1] < strides[2]
    return _library.empty(tensor.shape, tensor, order=(0, 2, 1, 3) if interleaved else None)


def _empty_stats(q: Tensor) -> Tensor:
    batch, heads, queries, _ = sizes_of(q)
    return _library.empty((batch, heads, queries, 2), q, torch.float32)


def _allocate_forward(backend: str, q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _empty_like(q), _empty_stats(q)


def _allocate_result(backend: str, q: Tensor, *_: object) -> tuple[Tensor, Tensor | None]:
    return _empty_like(q), _empty_stats(q) if backend == "triton" else None


def _launch_forward(outputs: tuple[Tensor, Tensor | None], backend: str, *fields: Argument) -> None:
    _library.kernels(__package__, backend).forward(Attention(*fields), *outputs)


def _allocate_backward(
    backend: str, out: Tensor, stats: Tensor, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    if k.shape[1] == q.shape[1]:
        return _empty_like(q), _empty_like(k), _empty_like(v)
    shape = k.shape[0], q.shape[1], *k.shape[2:]  # for `_sum_groups`
    return _empty_like(q), _library.empty(shape, k, torch.float32), _library.empty(shape, v, torch.float32)


def _sum_groups(grads: tuple[Tensor, ...], k: Tensor) -> tuple[Tensor, ...]:
    """The kernels give k and v a gradient for each head of q."""
    if grads[1].shape[1] == k.shape[1]:
        return grads
    heads = k.shape[1], grads[1].shape[1] // k.shape[1]  # batched gradients have `view`, but no `unflatten`
    return grads[0], *(x.view(x.shape[0], *heads, *x.shape[2:]).sum(2).to(k.dtype) for x in grads[1:])


def _launch_backward(
    grads: tuple[Tensor, ...], backend: str, out: Tensor, stats: Tensor, grad_out: Tensor, *fields: Argument
) -> None:
    _library.kernels(__package__, backend).backward(Attention(*fields), out, stats, grad_out, grads)


def _allocate_bias_backward(
    backend: str, out: Tensor, stats: Tensor, grad_out: Tensor, *fields: Argument
) -> Tensor:
    bias = Attention(*fields).bias
    assert bias is not None
    *outer, columns = bias.shape
    return _library.empty((*outer, (columns + UNIT - 1) // UNIT * UNIT), bias, torch.float32)


def _launch_bias_backward(
    grad_bias: Tensor, backend: str, out: Tensor, stats: Tensor, grad_out: Tensor, *fields: Argument
) -> None:
    _library.kernels(__package__, backend).bias_backward(Attention(*fields), out, stats, grad_out, grad_bias)


_QUERIES, _KEYS = 77, 75  # a whole tile, and a ragged one


def _shrunk(tensor: Tensor, tokens: int, heads: int = 2) -> Sample | None:
    return like(tensor, *((tokens, heads) if tensor.dim() == 3 else (2, heads, tokens)), tensor.shape[-1])


def _miniature(backend: str, *fields: Argument) -> list[Argument]:
    q, k, v, mask, q_offsets, _, seed, dropout_p, causal, scale, window, bias = Attention(*fields)
    queries = 1 if q.dim() == 4 and q.shape[2] == 1 else _QUERIES
    key_heads = 2 if k.shape[1] == q.shape[1] else 1
    tensors = [_shrunk(q, queries), _shrunk(k, _KEYS, key_heads), _shrunk(v, _KEYS, key_heads), None]
    if mask is not None:
        sizes = zip(mask.shape, (2, 2, queries, _KEYS), strict=True)
        tensors[3] = like(mask, *(1 if size == 1 else small for size, small in sizes))
    offsets, scale = like(q_offsets, 3), q.shape[-1] ** -0.5 * (1 if scale >= 1e-30 else -1)
    settings = 0.25 * (dropout_p > 0), causal, scale, None if window is None else 40
    return [backend, *tensors, offsets, offsets, like(seed), *settings, like(bias, 1, 2, queries, _KEYS)]


def _with_offsets(backend: str, *fields: Argument) -> list[Argument]:
    problem = Attention(*fields)
    for offsets, tokens in ((problem.q_offsets, _QUERIES), (problem.k_offsets, _KEYS)):
        if offsets is not None:
            offsets.copy_(offsets.new_tensor([0, 5, tokens]))
    return [backend, *problem]


def _miniature_backward(
    backend: str, out: Tensor, stats: Tensor, grad_out: Tensor, *fields: Argument
) -> list[Argument]:
    _, *problem = _miniature(backend, *fields)
    return [backend, _shrunk(grad_out, problem[0].shape[0 if out.dim() == 3 else 2]), *problem]


def _fixed_sizes(backend: str, q: Tensor, k: Tensor, *_: object) -> tuple[int, bool]:
    return q.shape[-1], q.shape[1] == k.shape[1]


def _fixed_sizes_backward(
    backend: str, out: Tensor, stats: Tensor, grad_out: Tensor, q: Tensor, k: Tensor, *_: object
) -> tuple[int, bool]:
    return _fixed_sizes(backend, q, k)


def _after_forward(backend: str, grad_out: Tensor, *fields: Argument) -> list[Argument]:
    if not forward.is_trusted(*(args := _with_offsets(backend, *fields))):
        raise RuntimeError("it needs the statistics of a forward kernel that has failed")
    _launch_forward(outputs := _allocate_forward(*args), *args)
    return [backend, *outputs, grad_out, *fields]


forward = _library.Op(
    f"_attention_forward(str backend, {_PROBLEM}) -> (Tensor, Tensor)",
    _allocate_forward,
    _launch_forward,
    _allocate_result,
    trial=Trial(
        "attention", _miniature, _library.on_backend(_launch_forward, "stand_in"), _with_offsets, _fixed_sizes
    ),
)
backward = _library.Op(
    f"_attention_backward(str backend, Tensor out, Tensor stats, Tensor grad_out, {_PROBLEM})"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_backward,
    _launch_backward,
    trial=Trial(
        "attention",
        _miniature_backward,
        _library.on_backend(_launch_backward, "stand_in"),
        _after_forward,
        _fixed_sizes_backward,
    ),
)
bias_backward = _library.Op(
    f"_attention_bias_backward(str backend, Tensor out, Tensor stats, Tensor grad_out, {_PROBLEM}) -> Tensor",
    _allocate_bias_backward,
    _launch_bias_backward,
    trial=Trial(
        "attention",
        _miniature_backward,
        _library.on_backend(_launch_bias_backward, "stand_in"),
        _after_forward,
        _fixed_sizes_backward,
    ),
)


def run_forward(backend: str, problem: Attention, saves: bool) -> tuple[Tensor, Tensor | None]:
    """In plain eager execution, with no autograd. The statistics may be None unless it `saves`."""
    return forward.run(backend, *problem, saves=saves)


def run_backward(
    backend: str, problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor
) -> tuple[Tensor, ...]:
    return _sum_groups(backward.run(backend, out, stats, grad_out, *problem), problem.k)


def _save(ctx: Context, inputs: tuple[Argument, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, problem = inputs[0], Attention(*inputs[1:])
    ctx.settings = problem[7:11]
    ctx.save_for_backward(*output, *problem[:7], problem.bias)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or each backward pass would fill a gradient for the statistics


def _restore(ctx: Context, grad_out: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Attention]:
    out, stats, *tensors, bias = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    return out, stats, grad_out, Attention._make((*tensors, *ctx.settings, bias))


def _gradients(ctx: Context, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    *results, problem = _restore(ctx, grad_out)
    arguments = ctx.backend, *results, *problem
    grad_bias = None
    if problem.bias is not None and ctx.needs_input_grad[len(problem)]:
        grad_bias = bias_backward(*arguments)[..., : problem.bias.shape[3]]
    return None, *_sum_groups(backward(*arguments), problem.k), *[None] * 8, grad_bias


def _gradients_by_reference(ctx: Context, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    *_results, grad_out, problem = _restore(ctx, grad_out)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        return reference.attention(problem.on(q, k, v)._replace(bias=bias))

    *grads, grad_bias = _library.pull_back(attend, (*problem[:3], problem.bias), grad_out)
    return None, *grads, *[None] * 8, grad_bias


_library.differentiate(forward, "attention", _save, _gradients, _gradients_by_reference)
