"""One attention call, as every back end receives it."""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

# A GPU moves rows of a mask, a bias or its gradient in wide words if they are whole units of so many values.
UNIT = 16


class Attention(NamedTuple):
    q: Tensor  # (B,H,N,D), any strides; packed tokens are (N,H,D), or one batch entry
    k: Tensor  # it may have fewer heads, each for a run of those of q
    v: Tensor
    mask: Tensor | None  # 4-D, broadcasts to (sequences,H,queries,keys)
    q_offsets: Tensor | None  # contiguous int32 (sequences + 1), for packed tokens
    k_offsets: Tensor | None
    seed: Tensor | None
    dropout_p: float
    causal: bool
    scale: float
    window: int | None = None  # how far to each side a query sees
    bias: Tensor | None = None  # (1,H,queries,keys), which every sequence adds to its scores

    def on(self, q: Tensor, k: Tensor, v: Tensor) -> "Attention":
        return Attention(q, k, v, *self[3:])

    def batched(self) -> "Attention":
        """With packed tokens as one batch entry, which the other methods expect."""
        return self.on(as_batch(self.q), as_batch(self.k), as_batch(self.v))

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.q_offsets is None else self.q_offsets.shape[0] - 1

    def broadcast_mask(self) -> Tensor | None:
        """The mask, with a stride of zero wherever it broadcasts."""
        if self.mask is None:
            return None
        _, heads, queries, _ = self.q.shape
        rows, columns = self.mask.shape[2:]
        keys = self.k.shape[2]
        return self.mask.expand(
            self.sequences, heads, queries if rows == 1 else rows, keys if columns == 1 else columns
        )

    def spans(self) -> tuple[list[range], list[range]]:
        """Each packed sequence's queries and keys, checked. It reads the offsets, so a GPU kernel cannot."""
        assert self.q_offsets is not None
        assert self.k_offsets is not None
        queries = _spans("q_offsets", self.q_offsets, self.q.shape[2])
        keys = _spans("k_offsets", self.k_offsets, self.k.shape[2])
        for name, spans, dim in (("q_offsets", queries, 2), ("k_offsets", keys, 3)):
            longest = max(map(len, spans), default=0)
            if self.mask is not None and 1 != (size := self.mask.shape[dim]) < longest:
                raise ValueError(f"attn_mask covers {size} positions, but {name} has a sequence of {longest}")
            if self.bias is not None and (size := self.bias.shape[dim]) < longest:
                raise ValueError(f"bias covers {size} positions, but {name} has a sequence of {longest}")
        return queries, keys


def sizes_of(heads: Tensor) -> tuple[int, ...]:
    """The shape of `as_batch(heads)`."""
    shape = heads.shape
    return shape if len(shape) == 4 else (1, shape[1], shape[0], shape[2])


def as_batch(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None] if tensor.dim() == 3 else tensor


def _spans(name: str, offsets: Tensor, tokens: int) -> list[range]:
    bounds = offsets.tolist()
    if bounds[0] != 0 or bounds[-1] != tokens or bounds != sorted(bounds):
        raise ValueError(f"{name} must rise from 0 to the number of tokens, {tokens}, and never fall")
    return [range(start, end) for start, end in pairwise(bounds)]
