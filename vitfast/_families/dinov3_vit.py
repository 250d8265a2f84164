"""DINOv3: DINOv2's layers, with rotary positions on the patches alone."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.models.dinov3_vit import modeling_dinov3_vit as original

from vitfast._families.dinov2 import LikeDinov2
from vitfast.nn import Adapter, Block, Branch, Embedded, checkpoint_of

# Older versions of transformers have the first name.
_ROTARY_EMBEDDING = "rope_embeddings" if hasattr(original, "DINOv3ViTRopePositionEmbedding") else "rotary_emb"


def _describe(layer: Any) -> Block:
    attention, mlp = layer.attention, layer.mlp
    return Block(
        pre_norm=True,
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        head_width=attention.head_dim,
        scale=attention.scaling,
        attention_dropout=attention.dropout if attention.training else 0.0,
        attention=Branch(attention.o_proj, layer.norm1, (layer.layer_scale1, layer.drop_path)),
        expansion=(mlp.up_proj,) if type(mlp) is original.DINOv3ViTMLP else (mlp.gate_proj, mlp.up_proj),
        activation=mlp.act_fn,
        mlp=Branch(mlp.down_proj, layer.norm2, (layer.layer_scale2, layer.drop_path)),
        rotary="patches",
        checkpoint=checkpoint_of(layer),
        config=attention.config,
    )


class DINOv3ViTModel(LikeDinov2, original.DINOv3ViTModel):
    _adapter = Adapter(
        "model.layer",
        {
            "": original.DINOv3ViTLayer,
            "attention": original.DINOv3ViTAttention,
            "mlp": (original.DINOv3ViTMLP, original.DINOv3ViTGatedMLP),
        },
        _describe,
        {"model": original.DINOv3ViTEncoder},
        "norm",
        calls_layers=False,
    )

    def _embed(self, pixel_values: Tensor, bool_masked_pos: Tensor | None) -> Embedded:
        images = pixel_values.to(self.embeddings.patch_embeddings.weight.dtype)
        hidden = self.embeddings(images, bool_masked_pos=bool_masked_pos)
        cos, sin = getattr(self, _ROTARY_EMBEDDING)(images)
        prefix = 0, 0, hidden.shape[1] - len(cos), 0  # the class token and the registers turn by no angle
        return Embedded(
            hidden, rotary={"patches": (F.pad(cos, prefix, value=1)[None], F.pad(sin, prefix)[None])}
        )
