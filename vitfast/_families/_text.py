"""What the models of text share: how ids become tokens, and what positions mean."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_bidirectional_mask

from vitfast import ops
from vitfast.nn import Embedded, Embeddings, Encoder, Fused, check_text

ROTARY = "positions"
_MASKS_AS_TENSORS = SimpleNamespace(_attn_implementation="sdpa")


def bert_embeddings(kind: type[nn.Module], *after: str) -> Embeddings:
    """For a module with BERT's names, which need not have all of its tables."""
    tables = {"input_ids": "word", "token_type_ids": "token_type", "position_ids": "position"}
    return Embeddings(
        {"embeddings": kind},
        {name: f"embeddings.{table}_embeddings" for name, table in tables.items()},
        ("embeddings.LayerNorm", "embeddings.dropout", *after),
    )


class Text(Fused):
    _counts_real_tokens: ClassVar[bool] = False  # whether positions go on from the padding's id, as RoBERTa's

    def _embed(
        self: Any,
        encoder: Encoder,
        input_ids: Any,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
    ) -> Embedded:
        tokens = check_text(input_ids, inputs_embeds)
        if position_ids is None:
            self._check_length(input_ids, tokens)
        given = input_ids, token_type_ids, position_ids
        if encoder.embeddings and inputs_embeds is None and all(_are_ids(x, tokens) for x in given):
            hidden, like = self._ids(encoder.embeddings[0], *given), encoder.like
        else:
            hidden = like = self._hidden(*given, inputs_embeds)
        if position_ids is not None and self._parts_texts:
            attention_mask = self._texts_apart(tokens, attention_mask, position_ids)
        return Embedded(hidden, attention_mask, **self._relative(like, tokens.shape[1], position_ids))

    def _hidden(self: Any, ids: Any, types: Any, positions: Any, embeds: Any) -> Tensor:
        """As the original embeds them."""
        return self.embeddings(
            input_ids=ids, token_type_ids=types, position_ids=positions, inputs_embeds=embeds
        )

    def _positions(self: Any, ids: Tensor) -> Tensor:
        embeddings = self.embeddings
        if self._counts_real_tokens:
            return embeddings.create_position_ids_from_input_ids(ids, embeddings.padding_idx)
        return embeddings.position_ids[:, : ids.shape[1]]

    def _relative(self, like: Tensor, length: int, positions: Tensor | None) -> dict[str, Any]:
        """The `bias` or the `rotary` tables of an `Embedded`."""
        return {}

    def _ids(
        self: Any, tables: Mapping[str, nn.Embedding], ids: Tensor, types: Any, positions: Any
    ) -> dict[str, Tensor]:
        if positions is None and "position_ids" in tables:
            positions = self._positions(ids)
        if types is None and "token_type_ids" in tables and "position_ids" in tables:
            types = self.embeddings.token_type_ids.expand(ids.shape[0], -1).gather(
                1, positions.expand(ids.shape)
            )
        elif types is None and "token_type_ids" in tables:
            types = torch.zeros_like(ids)
        found = {"input_ids": ids, "token_type_ids": types, "position_ids": positions}
        return {name: found[name] for name in tables}

    def _check_length(self: Any, ids: Tensor | None, tokens: Tensor) -> None:
        table = getattr(self._modules.get("embeddings"), "_modules", {}).get("position_embeddings")
        if type(table) is not nn.Embedding:
            return
        padding = self.embeddings.padding_idx if self._counts_real_tokens else -1
        length, limit = tokens.shape[1], table.weight.shape[0] - padding - 1
        if length > limit and ids is not None and self._counts_real_tokens:  # padding takes no position
            length = int((ids != padding).sum(1).max()) if ops.may_read_values(ids) else limit
        if length > limit:
            name = "inputs_embeds" if ids is None else "input_ids"
            raise ValueError(f"{name} has {length} tokens, but the model has only {limit} positions")

    def _texts_apart(self, tokens: Tensor, mask: Tensor | None, positions: Tensor) -> Tensor | None:
        """Positions that restart mark separate texts. Each attention function has its own rule for when."""
        if "flash" not in (self.config._attn_implementation or ""):
            like = tokens.new_empty((*tokens.shape[:2], 0), dtype=torch.float32)
            return self._packed_mask(like, positions) if mask is None else mask
        if tokens.shape[0] > 1 or (mask is not None and (mask.dim() != 2 or not mask.all())):
            return mask
        texts = (positions == positions.min()).cumsum(-1).view(1, -1)
        return texts[:, :, None] == texts[:, None]

    def _packed_mask(self, like: Tensor, positions: Tensor) -> Tensor | None:
        return create_bidirectional_mask(_MASKS_AS_TENSORS, like, None, position_ids=positions)


class Rotary(Text):
    """For a model with one `rotary_emb`, whose layers name its table `ROTARY`."""

    def _relative(self: Any, like: Tensor, length: int, positions: Tensor | None) -> dict[str, Any]:
        positions = torch.arange(length, device=like.device)[None] if positions is None else positions
        return {"rotary": {ROTARY: self.rotary_emb(like, positions)}}


def configured_layers(model: Any) -> list[nn.Module]:
    return list(model.layers)[: model.config.num_hidden_layers]


def _are_ids(ids: Tensor | None, tokens: Tensor) -> bool:
    """Whether there is one for each token. Of any others, the original's module knows what to say."""
    if ids is None:
        return True
    is_usual = ids.dtype == torch.int64 and ids.dim() == 2 and ids.shape[1] == tokens.shape[1]
    return is_usual and (ids is tokens or ids.shape[0] == tokens.shape[0] or ids.shape[0] == 1)
