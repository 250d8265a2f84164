"""`BertImgModel`: BERT over text tokens followed by projected regions."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.bert import modeling_bert
from transformers.models.bert.modeling_bert import BertLayer, BertPooler

from vitfast._families import bert_adapter
from vitfast.nn import (
    Cache,
    Encoded,
    Rows,
    attention_mask_4d,
    encode,
    encoder_of,
    is_hooked,
    is_plain,
    normalize,
    pack_projection,
    pool,
    project,
)
from vitfast.ops import may_read_values
from vitfast.oscar._config import BertConfig, required
from vitfast.oscar._pretrained import Pretrained

_LAYER_FIELDS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
)


def layer_config(config: BertConfig) -> transformers.BertConfig:
    """What transformers' modules, which hold the layers' weights, need to know."""
    fields = {name: getattr(config, name) for name in _LAYER_FIELDS}
    fields["layer_norm_eps"] = float(config.layer_norm_eps)
    return transformers.BertConfig(**fields, attn_implementation="sdpa")


def check_width(width: int, expected: int, source: object) -> None:
    if width == expected:
        return
    message = f"{source} has {width} values for each region, but the model takes {expected}"
    if width + 6 == expected:
        message += (
            ". The six position values are missing: append x1/W, y1/H, x2/W, y2/H, (x2-x1)/W and (y2-y1)/H, "
            "or make the features with `vitfast extract`"
        )
    raise ValueError(message)


class TextEmbeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=0)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        if token_type_ids is None:
            token_type_ids = torch.zeros_like(input_ids)
        total = self.word_embeddings(input_ids) + self.position_embeddings(position_ids)
        return self.dropout(normalize(self.LayerNorm, total + self.token_type_embeddings(token_type_ids)))


class Layers(nn.Module):
    _adapter = bert_adapter(modeling_bert, "Bert")._replace(layers="layer", outer_classes={}, embeddings=None)

    def __init__(self, config: transformers.BertConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(BertLayer(config) for _ in range(config.num_hidden_layers))

    def forward(self, hidden: Tensor, mask: Tensor | None, **options: Any) -> Encoded:
        return encode(encoder_of(self), hidden, mask, **options)


class BertImgModel(Pretrained):
    """The encoder, over text and then regions.

    Args:
        config: a `BertConfig`.
    """

    _skip_padding = False  # set by `freeze`

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.img_feature_type = getattr(config, "img_feature_type", "faster_r-cnn")
        if self.img_feature_type in ("dis_code", "dis_code_t", "dis_code_scale"):
            raise ValueError(f"img_feature_type {self.img_feature_type!r}: discrete codes are not supported")
        self.img_dim = required(config, "img_feature_dim", "the width of a region's features, 2054 in VinVL")
        self.use_img_layernorm = getattr(config, "use_img_layernorm", None)

        layers = layer_config(config)
        self.embeddings = TextEmbeddings(config)
        self.encoder = Layers(layers)
        self.pooler = BertPooler(layers)
        self.img_embedding = nn.Linear(self.img_dim, config.hidden_size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        if self.use_img_layernorm:
            eps = required(config, "img_layer_norm_eps", "use_img_layernorm is on; OSCAR+ has 1e-12")
            self.LayerNorm = nn.LayerNorm(config.hidden_size, eps)
        self.apply(self.init_weights)

    def forward(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        head_mask: Tensor | None = None,
        img_feats: Tensor | None = None,
        encoder_history_states: Sequence[Tensor] | None = None,
        *,
        skip_padding: bool | None = None,
        _rows: Rows = "all",
    ) -> tuple[Any, ...]:
        """Returns (sequence, pooled), then the hidden states and attention maps if the config asks for them.

        Args:
            input_ids, token_type_ids, position_ids: (batch, tokens), as BERT's.
            attention_mask: over the tokens and then the regions: (batch, keys) or (batch, queries, keys).
            head_mask: (heads) or (layers, heads), a factor on the attention weights.
            img_feats: (batch, regions, `config.img_feature_dim`).
            encoder_history_states: each layer's inputs at earlier positions, which serve as more keys.
            skip_padding: do no work on padded positions, and give zeros there.
        """
        history = encoder_history_states or None
        self._check(input_ids, token_type_ids, attention_mask, position_ids, img_feats, history)
        hidden = self.embeddings(input_ids, token_type_ids=token_type_ids, position_ids=position_ids)
        if img_feats is not None:
            hidden = torch.cat([hidden, self.embed_regions(img_feats)], dim=1)
        if attention_mask is not None and attention_mask.dim() > 3:
            raise ValueError(
                "attention_mask must have shape (batch, keys) or (batch, queries, keys), "
                f"not {tuple(attention_mask.shape)}"
            )
        mask = attention_mask_4d(attention_mask, hidden, history[0].shape[1] if history else 0)

        watched = is_hooked(self.encoder)
        skip_padding = self._skip_padding if skip_padding is None else skip_padding
        rows = "all" if watched else _rows
        if isinstance(rows, str) and (
            rows != "first" or is_hooked(self) or not is_plain(self.pooler, BertPooler)
        ):
            rows = "visible" if skip_padding and not watched else "all"
        every_row = isinstance(rows, str) and rows != "first" and not watched and may_read_values(hidden)
        # Padding's rows of a 3-D mask are all zero. What they give means nothing, so they are always skipped.
        spread = False
        if every_row and mask is not None and mask.shape[2] > 1:
            rows, spread = mask.any(dim=3)[:, 0].expand(hidden.shape[:2]), True
        encoded = self.encoder(
            hidden,
            mask,
            rows=rows,
            head_mask=head_mask,
            output_attentions=self.config.output_attentions,
            output_hidden_states=self.config.output_hidden_states,
            cache=self._history_cache(history) if history else None,
        )
        sequence = encoded.hidden
        if spread:
            blank = sequence.new_zeros(hidden.shape).flatten(0, 1)
            sequence = blank.index_copy(0, encoded.positions, sequence).view(hidden.shape)
        elif isinstance(_rows, Tensor) and encoded.positions is None:
            sequence = sequence[_rows]
        extras = (value for value in (encoded.hidden_states, encoded.attentions) if value is not None)
        return sequence, pool(self.pooler, encoded), *extras

    def embed_regions(self, img_feats: Tensor) -> Tensor:
        """The regions as the first layer reads them.

        Args:
            img_feats: (batch, regions, `config.img_feature_dim`).
        """
        check_width(img_feats.shape[-1], self.img_dim, "img_feats")
        regions = project(self.img_embedding, img_feats)
        return self.dropout(normalize(self.LayerNorm, regions) if self.use_img_layernorm else regions)

    def _freeze(self) -> None:
        pack_projection(self.img_embedding, next(self.parameters()))

    def _history_cache(self, history: Sequence[Tensor]) -> Cache:
        """History states are earlier inputs of each layer, so their keys and values are made again."""

        def extend(index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            attention = self.encoder.get_submodule(f"layer.{index}.attention.self")
            past_k, past_v = (
                attention.get_submodule(name)(history[index]).unflatten(-1, (k.shape[1], -1)).transpose(1, 2)
                for name in ("key", "value")
            )
            return torch.cat([past_k, k], dim=2), torch.cat([past_v, v], dim=2)

        return extend

    def _check(
        self,
        ids: Tensor,
        types: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        regions: Tensor | None,
        history: Sequence[Tensor] | None,
    ) -> None:
        if ids.dim() != 2:
            raise ValueError(f"input_ids must have shape (batch, tokens), not {tuple(ids.shape)}")
        if positions is None and ids.shape[1] > (limit := self.config.max_position_embeddings):
            raise ValueError(f"input_ids has {ids.shape[1]} tokens, but the model has only {limit} positions")
        if types is not None and types.shape[-1] != ids.shape[1]:
            raise ValueError(
                f"token_type_ids has shape {tuple(types.shape)} and input_ids {tuple(ids.shape)}. "
                "The second argument is token_type_ids, and the third attention_mask"
            )
        if history and (regions is not None or len(history) < len(self.encoder.layer)):
            raise ValueError("encoder_history_states needs a tensor for each layer, and no img_feats")
        if regions is not None and (regions.dim() != 3 or regions.shape[0] != ids.shape[0]):
            shape = tuple(regions.shape)
            raise ValueError(f"img_feats must have shape ({ids.shape[0]}, regions, width), not {shape}")
        if regions is not None and mask is None:
            raise ValueError("img_feats needs an attention_mask that covers the text and the regions")
