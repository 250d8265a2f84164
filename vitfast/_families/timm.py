"""timm's `VisionTransformer` on the fused encoder, for `vitfast.fuse`."""

import functools
from typing import Any

from timm import layers
from timm.models import vision_transformer as original
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitfast.nn import Adapter, Block, Branch, Rows, embed_patches, encode, encoder_of, is_plain, is_unpatched
from vitfast.ops import announce_fallback

_ATTENTION_VARIANTS = {"norm": "scale_attn_norm", "gate": "a gate"}


def _describe(layer: Any) -> Block:
    attention, mlp = layer.attn, layer.mlp
    parts = {name: getattr(attention, name, None) for name in _ATTENTION_VARIANTS}
    variants = [name for name, part in parts.items() if part is not None and not is_plain(part, nn.Identity)]
    return Block(
        pre_norm=True,
        qkv=(attention.qkv,),
        head_width=attention.head_dim,
        scale=attention.head_dim**-0.5 if attention.fused_attn else attention.scale,
        attention_dropout=attention.attn_drop,
        qk_norms=(attention.q_norm, attention.k_norm),
        attention=Branch(attention.proj, layer.norm1, (attention.proj_drop, layer.ls1, layer.drop_path1)),
        expansion=(mlp.fc1,),
        activation=mlp.act,
        inner=(mlp.drop1, mlp.norm),
        mlp=Branch(mlp.fc2, layer.norm2, (mlp.drop2, layer.ls2, layer.drop_path2)),
        unsupported=_ATTENTION_VARIANTS[variants[0]] if variants else None,
    )


class VisionTransformer(original.VisionTransformer):
    _original = original.VisionTransformer
    _adapter = Adapter(
        "blocks",
        {"": original.Block, "attn": layers.Attention, "mlp": layers.Mlp},
        _describe,
        {"blocks": nn.Sequential},
        "norm",
    )

    def forward_features(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        return self._encode(x, attn_mask, is_causal, "all")

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if not is_unpatched(self._original):
            return super().forward(x, attn_mask, is_causal)
        reads_first = self.global_pool == "token" and self.attn_pool is None
        if not reads_first or vars(self).keys() & {"forward_features", "forward_head", "pool"}:
            return self.forward_head(self.forward_features(x, attn_mask, is_causal))
        return self.forward_head(self._encode(x, attn_mask, is_causal, "first"))

    def _encode(self, images: Tensor, mask: Tensor | None, is_causal: bool, rows: Rows) -> Tensor:
        encoder = encoder_of(self)
        reason = "it was given is_causal" if is_causal else encoder.refusal and encoder.refusal.reason
        if reason or not is_unpatched(self._original):
            reason = reason or "its code is patched"
            announce_fallback(f"a VisionTransformer runs on timm's own forward pass: {reason}")
            return super().forward_features(images, mask, is_causal)
        hidden = self.norm_pre(self.patch_drop(self._embed(images)))
        mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
        recompute = functools.partial(checkpoint, use_reentrant=False) if self.grad_checkpointing else None
        return encode(encoder, hidden, mask, rows=rows, checkpoint=recompute).hidden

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
