"""The keyword-argument ViT of vit-pytorch 0.2.7, with that version's parameter names and arithmetic."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitfast import ops
from vitfast.nn import Adapter, Block, Branch, encode, encoder_of, is_plain
from vitfast.ops import check_tensor

_FEWEST_PATCHES = 17


class ViT(nn.Module):
    """A pre-norm ViT with a two-layer head.

    Args:
        image_size, patch_size: the sides of a picture and of a patch, in pixels.
        num_classes: the head's outputs.
        dim, depth, heads, mlp_dim: the width, the layers, the attention heads and the MLP's width.
        channels: of a picture.
        dropout, emb_dropout: the rates in the layers, and on the embeddings.
        pool: the head reads the class token ("cls") or the mean of the tokens ("mean").
    """

    def __init__(
        self,
        *,
        image_size: int,
        patch_size: int,
        num_classes: int,
        dim: int,
        depth: int,
        heads: int,
        mlp_dim: int,
        channels: int = 3,
        dropout: float = 0.0,
        emb_dropout: float = 0.0,
        pool: Literal["cls", "mean"] = "cls",
    ) -> None:
        super().__init__()
        if image_size % patch_size:
            raise ValueError(f"image_size, {image_size}, must be divisible by patch_size, {patch_size}")
        if (patches := (image_size // patch_size) ** 2) < _FEWEST_PATCHES:
            raise ValueError(
                f"patch_size leaves {patches} patches, and at least {_FEWEST_PATCHES} are needed"
            )
        if dim % heads:
            raise ValueError(f"dim, {dim}, must be divisible by heads, {heads}")
        if pool not in ("cls", "mean"):
            raise ValueError(f'pool must be "cls" or "mean", not {pool!r}')
        self.image_size, self.patch_size, self.channels, self.pool = image_size, patch_size, channels, pool

        self.pos_embedding = nn.Parameter(torch.randn(1, patches + 1, dim))
        self.patch_to_embedding = nn.Linear(channels * patch_size**2, dim)
        self.cls_token = nn.Parameter(torch.randn(1, 1, dim))
        self.dropout = nn.Dropout(emb_dropout)
        self.transformer = _Transformer([_Layer(dim, heads, mlp_dim, dropout) for _ in range(depth)])
        self.to_cls_token = nn.Identity()
        self.mlp_head = nn.Sequential(nn.LayerNorm(dim), *_mlp(dim, mlp_dim, num_classes, dropout))

    def forward(self, img: Tensor, mask: Tensor | None = None) -> Tensor:
        """The logits, (batch, classes).

        Args:
            img: (batch, channels, image_size, image_size).
            mask: boolean, a value for each patch of each image. A False patch reaches no other token.
        """
        check_tensor("img", img, ("batch", self.channels, self.image_size, self.image_size))
        visible = None
        if mask is not None:
            check_tensor("mask", mask, dtypes=(torch.bool,), device=img.device)
            check_tensor(
                "mask", mask.flatten(1), (img.shape[0], self.pos_embedding.shape[1] - 1), (torch.bool,)
            )
            visible = F.pad(mask.flatten(1), (1, 0), value=True)

        first_only = self.pool == "cls" and is_plain(self.transformer, _Transformer)
        hidden = self.transformer(self.dropout(self._embed(img)), visible, first_only)
        if self.pool == "cls":
            pooled = hidden[:, 0]
        elif visible is None:
            pooled = hidden.mean(dim=1)
        else:
            pooled = hidden.masked_fill(~visible[..., None], 0).sum(dim=1) / visible.sum(dim=1, keepdim=True)
        return self.mlp_head(self.to_cls_token(pooled))

    def _embed(self, img: Tensor) -> Tensor:
        """A flattened patch runs (row, column, channel)."""
        linear, size = self.patch_to_embedding, self.patch_size
        if is_plain(linear, nn.Linear):
            weight = linear.weight.unflatten(1, (size, size, self.channels)).permute(0, 3, 1, 2)
            return ops.patch_embed(img, weight, linear.bias, self.cls_token, self.pos_embedding)
        patches = img.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1)
        tokens = linear(patches.flatten(3).flatten(1, 2))
        return torch.cat([self.cls_token.expand(img.shape[0], -1, -1), tokens], dim=1) + self.pos_embedding


def _mlp(width: int, inner: int, out: int, dropout: float) -> list[nn.Module]:
    return [nn.Linear(width, inner), nn.GELU(), nn.Dropout(dropout), nn.Linear(inner, out)]


# The modules below give the parameters their names, and run only in a layer that is hooked or changed.
class _Layer(nn.ModuleList):
    def __init__(self, dim: int, heads: int, mlp_dim: int, dropout: float) -> None:
        branches = _Attention(dim, heads, dropout), _FeedForward(dim, mlp_dim, dropout)
        super().__init__(_Residual(_PreNorm(dim, branch)) for branch in branches)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self[1](self[0](x, mask=mask))


class _Residual(nn.Module):
    def __init__(self, fn: nn.Module) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return x + self.fn(x, **options)


class _PreNorm(nn.Module):
    def __init__(self, dim: int, fn: nn.Module) -> None:
        super().__init__()
        self.norm, self.fn = nn.LayerNorm(dim), fn

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return self.fn(self.norm(x), **options)


class _Attention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_width, self.scale = dim // heads, dim**-0.5  # by the whole width, not a head's
        self.to_qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.to_out = nn.Sequential(nn.Linear(dim, dim), nn.Dropout(dropout))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, -1, self.head_width)).permute(2, 0, 3, 1, 4)
        return self.to_out(ops.attention(q, k, v, mask, scale=self.scale).transpose(1, 2).flatten(2))


class _FeedForward(nn.Module):
    def __init__(self, dim: int, mlp_dim: int, dropout: float) -> None:
        super().__init__()
        self.net = nn.Sequential(*_mlp(dim, mlp_dim, dim, dropout), nn.Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


def _describe(layer: Any) -> Block:
    attention, mlp = layer[0].fn, layer[1].fn
    expansion, activation, *inner, projection, dropout = mlp.fn.net
    output, *after = attention.fn.to_out
    return Block(
        pre_norm=True,
        qkv=(attention.fn.to_qkv,),
        head_width=attention.fn.head_width,
        scale=attention.fn.scale,
        attention_dropout=0.0,
        attention=Branch(output, attention.norm, tuple(after)),
        expansion=(expansion,),
        activation=activation,
        inner=tuple(inner),
        mlp=Branch(projection, mlp.norm, (dropout,)),
    )


class _Transformer(nn.Module):
    _adapter = Adapter(
        "layers",
        {
            "": _Layer,
            "0": _Residual,
            "0.fn": _PreNorm,
            "0.fn.fn": _Attention,
            "0.fn.fn.to_out": nn.Sequential,
            "1": _Residual,
            "1.fn": _PreNorm,
            "1.fn.fn": _FeedForward,
            "1.fn.fn.net": nn.Sequential,
        },
        _describe,
    )

    def __init__(self, layers: list[_Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor, visible: Tensor | None = None, first_only: bool = False) -> Tensor:
        mask = None if visible is None else visible[:, None, None]
        return encode(encoder_of(self), x, mask, rows="first" if first_only else "visible").hidden
