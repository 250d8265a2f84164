"""ViT-BERT's own parts: the image tokens, and the weights of the encoder that images and text share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from vitfast.nn import (
    Adapter,
    Block,
    Branch,
    Encoded,
    Encoder,
    checkpoint_of,
    embed_patches,
    encode,
    encoder_of,
)
from vitfast.ops import check_tensor
from vitfast.vit_bert._config import ViTBertConfig


class ImageEmbeddings(nn.Module):
    def __init__(self, config: ViTBertConfig) -> None:
        super().__init__()
        self.config, width, patch = config, config.hidden_size, config.patch_size
        self.projection = nn.Conv2d(config.num_channels, width, patch, stride=patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, 1 + (config.image_size // patch) ** 2, width))
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, images: Tensor, interpolate: bool = False) -> Tensor:
        size = ("height", "width") if interpolate else (self.config.image_size,) * 2
        check_tensor("pixel_values", images, ("batch", self.config.num_channels, *size))
        images, positions = images.to(self.positions.dtype), self.positions_for(*images.shape[2:])
        return self.dropout(embed_patches(self.projection, images, self.class_token, positions))

    def positions_for(self, height: int, width: int) -> Tensor:
        patch = self.config.patch_size
        grid, wanted = (self.config.image_size // patch,) * 2, (height // patch, width // patch)
        if wanted == grid:
            return self.positions
        planes = self.positions[:, 1:].transpose(1, 2).unflatten(2, grid)
        resized = F.interpolate(planes, wanted, mode="bicubic").flatten(2).transpose(1, 2)
        return torch.cat([self.positions[:, :1], resized], dim=1)


class SharedLayer(nn.Module):
    gradient_checkpointing = False  # set by transformers

    def __init__(self, config: ViTBertConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.query, self.key, self.value, self.attention_output = (nn.Linear(width, width) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.intermediate = nn.Linear(width, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.output = nn.Linear(config.intermediate_size, width)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def block(self) -> Block:
        head_width = self.config.hidden_size // self.config.num_attention_heads
        return Block(
            pre_norm=self.config.norm == "pre",
            qkv=(self.query, self.key, self.value),
            head_width=head_width,
            scale=head_width**-0.5,
            attention_dropout=self.config.attention_probs_dropout_prob if self.training else 0.0,
            attention=Branch(self.attention_output, self.attention_norm, (self.dropout,)),
            expansion=(self.intermediate,),
            activation=self.activation,
            mlp=Branch(self.output, self.mlp_norm, (self.dropout,)),
            checkpoint=checkpoint_of(self),
            config=self.config,
        )

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """Called only when the layer is hooked or wrapped."""
        return encode(Encoder.of_block(self.block()), hidden, mask).hidden


class SharedEncoder(nn.Module):
    _adapter = Adapter("layers", {"": SharedLayer}, SharedLayer.block, final_norm="norm")

    def __init__(self, config: ViTBertConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(SharedLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps) if config.norm == "pre" else None

    def forward(self, hidden: Tensor, mask: Tensor | None, **options: Any) -> Encoded:
        return encode(encoder_of(self), hidden, mask, **options)
