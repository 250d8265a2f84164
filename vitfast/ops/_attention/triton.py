"""Attention on the GPU: launches the kernels of triton_forward.py, triton_backward.py and triton_keys.py."""

from typing import Any

import torch
from torch import Tensor

from vitfast.ops import _library
from vitfast.ops._attention.problem import Attention
from vitfast.ops._attention.triton_backward import attention_grad_kv, attention_grad_q
from vitfast.ops._attention.triton_forward import attention_forward
from vitfast.ops._attention.triton_keys import CHUNK, attention_hash_keys, attention_list_keys
from vitfast.ops._attention.triton_tiles import PLANES, Kind
from vitfast.ops._dropout import keep_scale, threshold
from vitfast.ops._triton import device
from vitfast.ops._triton.sizes import ceil_div, next_power_of_2, strided
from vitfast.ops._triton.table import operands_of, tiles_for

_NO_MASK_LAYOUT: tuple[int, ...] = (0,) * 5


def forward(problem: Attention, out: Tensor, stats: Tensor) -> None:
    q, k, v = problem[:3]
    _Launcher(problem).launch(attention_forward, q, strided(q), strided(k), strided(v), strided(out), stats)


def backward(
    problem: Attention, out: Tensor, stats: Tensor, grad_out: Tensor, grads: tuple[Tensor, Tensor, Tensor]
) -> None:
    launcher, terms = _Launcher(problem), _library.empty(stats.shape, stats)
    inputs, upstream = [strided(tensor) for tensor in problem[:3]], strided(grad_out)
    grad_q, grad_k, grad_v = map(strided, grads)
    launcher.launch(attention_grad_q, problem.q, *inputs, strided(out), upstream, grad_q, stats, terms)
    launcher.launch(attention_grad_kv, problem.k, *inputs, upstream, grad_k, grad_v, stats, terms)


class _Launcher:
    """Prepares a problem's keys, and holds the arguments with which each of the three kernels ends."""

    def __init__(self, problem: Attention) -> None:
        q, k, _, _, q_offsets, k_offsets, seed, dropout_p, causal, scale = problem
        _, self.heads, queries, width = q.shape
        self.gpu = device.gpu_of(q.device)
        self.sequences, self.packed = problem.sequences, q_offsets is not None
        self.operands = operands_of(q.dtype)
        if self.operands == "half" and width > 64:
            self.operands = "wide"

        mask, keys = problem.broadcast_mask(), k.shape[2]
        listed = additive = False
        mask_argument, mask_layout, hashes = None, _NO_MASK_LAYOUT, None
        if mask is not None:
            additive = mask.dtype != torch.bool
            # Lists are as long as the mask's rows, so one that broadcasts over packed keys would be huge.
            listed = (mask.stride(2) == 0 or queries == 1) and not (self.packed and mask.stride(3) == 0)
            if listed:
                mask_argument = self._list_keys(problem, mask, additive)
            else:
                mask_argument, mask_layout = (mask, mask.stride(3)), (*mask.stride()[:3], *mask.shape[2:])
        if seed is not None and not listed:
            hashes = _library.empty((keys,), seed)
            self.gpu.launch(attention_hash_keys, ceil_div(keys, CHUNK), hashes, seed, keys)

        kind = Kind(
            width=width,
            channels=max(16, next_power_of_2(width)),
            packed=self.packed,
            causal=causal,
            dropout=seed is not None,
            listed=listed,
            masked=mask is not None and not listed,
            additive=additive,
            natural=additive or scale < 1e-30,
            precision="tf32" if self.operands == "tf32" else "ieee",
        )
        self.arguments = (
            *(q_offsets, k_offsets, mask_argument, hashes, seed),
            *(self.sequences, self.heads, queries, keys, *mask_layout),
            *(threshold(dropout_p), keep_scale(dropout_p), scale, kind),
        )

    def _list_keys(self, problem: Attention, mask: Tensor, additive: bool) -> tuple[Any, ...]:
        heads, columns = self.heads if mask.stride(1) else 1, mask.shape[3]
        slots = 16 * (columns // 16 + 1)
        lists = _library.empty((self.sequences, heads, PLANES.value, slots), mask, torch.int32)
        self.gpu.launch(
            attention_list_keys,
            self.sequences * heads,
            *(lists, mask, problem.k_offsets, problem.seed, slots, heads, problem.k.shape[2]),
            *(mask.stride(0), mask.stride(1), mask.stride(3), columns, additive),
        )
        return lists, lists.stride(0), lists.stride(1) if heads > 1 else 0, slots

    def launch(self, kernel: Any, owned: Tensor, *tensors: Any) -> None:
        """A program for each head and tile of the tokens of `owned`."""
        tiles, tokens = tiles_for(kernel.__name__, self.operands, self.gpu.architecture), owned.shape[2]
        if self.packed and self.sequences:
            count = tokens // tiles.owned + self.sequences  # enough however the tokens are divided
        else:
            count = ceil_div(tokens, tiles.owned) * self.sequences
        self.gpu.launch(
            kernel,
            count * self.heads,
            *tensors,
            *self.arguments,
            tiles,
            warps=tiles.warps,
            stages=tiles.stages,
        )
