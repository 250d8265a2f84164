"""timm's `VisionTransformer` on the fused encoder, for `vitfast.fuse`."""

import functools
from typing import Any

from timm import layers
from timm.models import vision_transformer as original
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitfast.nn._blocks import Block, Branch, Layer
from vitfast.nn._encoder import Rows, encode
from vitfast.nn._modules import is_plain
from vitfast.nn._sublayers import embed_patches
from vitfast.ops import announce_fallback

_ATTENTION_VARIANTS = {"q_norm": "qk_norm", "k_norm": "qk_norm", "norm": "scale_attn_norm", "gate": "a gate"}


class VisionTransformer(original.VisionTransformer):
    def forward_features(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        return self._encode(x, attn_mask, is_causal, "all")

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        reads_first = self.global_pool == "token" and self.attn_pool is None
        if not reads_first or vars(self).keys() & {"forward_features", "forward_head", "pool"}:
            return self.forward_head(self.forward_features(x, attn_mask, is_causal))
        return self.forward_head(self._encode(x, attn_mask, is_causal, "first"))

    def _encode(self, images: Tensor, mask: Tensor | None, is_causal: bool, rows: Rows) -> Tensor:
        if is_causal or not is_plain(self.blocks, nn.Sequential):
            reason = "it was given is_causal" if is_causal else "its `blocks` is hooked or replaced"
            announce_fallback(f"a VisionTransformer runs on timm's own forward pass: {reason}")
            return super().forward_features(images, mask, is_causal)
        hidden = self.norm_pre(self.patch_drop(self._embed(images)))
        mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
        blocks = [_block(layer, self.grad_checkpointing) for layer in self.blocks]
        return encode(blocks, hidden, mask, rows=rows, final_norm=self.norm).hidden

    def _embed(self, images: Tensor) -> Tensor:
        patches = self.patch_embed
        if (
            is_plain(patches, layers.PatchEmbed)
            and is_plain(patches.norm, nn.Identity)
            and images.shape[2:] == patches.img_size
            and not (self.dynamic_img_size or patches.dynamic_img_pad or self.no_embed_class)
            and self.cls_token is not None
            and self.pos_embed is not None
            and self.reg_token is None
        ):
            return self.pos_drop(embed_patches(patches.proj, images, self.cls_token, self.pos_embed))
        return self._pos_embed(patches(images))


def _block(layer: Any, recompute: bool) -> Layer:
    if not (
        is_plain(layer, original.Block)
        and is_plain(attention := layer.attn, layers.Attention)
        and is_plain(mlp := layer.mlp, layers.Mlp)
        and _attention_variant(attention) is None
    ):
        return layer
    return Block(
        pre_norm=True,
        qkv=(attention.qkv,),
        head_width=attention.head_dim,
        scale=attention.scale,
        attention_dropout=attention.attn_drop.p if attention.training else 0.0,
        attention=Branch(
            attention.proj, attention.proj_drop, layer.norm1, _active(layer.ls1, layer.drop_path1)
        ),
        expansion=(mlp.fc1, *_active(mlp.act, mlp.drop1, mlp.norm)),
        mlp=Branch(mlp.fc2, mlp.drop2, layer.norm2, _active(layer.ls2, layer.drop_path2)),
        checkpoint=functools.partial(checkpoint, use_reentrant=False) if recompute else None,
    )


def _active(*modules: nn.Module) -> tuple[nn.Module, ...]:
    return tuple(
        module
        for module in modules
        if not is_plain(module, nn.Identity) and (module.training or not is_plain(module, layers.DropPath))
    )


def _attention_variant(attention: nn.Module) -> str | None:
    for part, variant in _ATTENTION_VARIANTS.items():
        if (module := getattr(attention, part, None)) is not None and type(module) is not nn.Identity:
            return variant
    return None


def _variant(model: Any) -> str | None:
    if type(model) not in (original.VisionTransformer, VisionTransformer):
        return "a forward pass of its own"
    for layer in model.blocks:
        if type(layer) is not original.Block:
            return type(layer).__name__
        for part, kind in ((layer.attn, layers.Attention), (layer.mlp, layers.Mlp)):
            if type(part) is not kind:
                return type(part).__name__
        if variant := _attention_variant(layer.attn):
            return variant
    return None


def fused_class(model: nn.Module) -> type:
    if variant := _variant(model):
        raise ValueError(f"cannot fuse this {type(model).__name__}: it uses {variant}")
    return VisionTransformer


def adopt(model: nn.Module, kind: type) -> None:
    model.__class__ = kind
    for module in model.modules():
        if type(module) is layers.LayerNorm and not module._fast_norm:
            module.__class__ = (
                nn.LayerNorm
            )  # the same function, under the class that the kernel stands in for
