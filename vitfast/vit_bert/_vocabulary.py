"""The word embeddings, read at both ends of the model for the price of one gradient.

Left to autograd, the lookup's gradient is a whole table of mostly zeros, and adding it to the vocabulary
head's makes a third. Here its few rows are added to the head's in place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.bert.modeling_bert import BertEmbeddings, BertLMPredictionHead

from vitfast.nn import is_plain


def embed_for_prediction(
    embeddings: nn.Module, head: nn.Module, ids: Tensor, types: Tensor | None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The embedded tokens, and what to call in place of `head`."""
    if not (
        torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and is_plain(embeddings, BertEmbeddings)
        and is_plain(head, BertLMPredictionHead)
        and is_plain(words := embeddings.word_embeddings, nn.Embedding)
        and is_plain(decoder := head.decoder, nn.Linear)
        and decoder.weight is words.weight
    ):
        return embeddings(input_ids=ids, token_type_ids=types), head
    rows, table = _LookUpAndPassOn.apply(words.weight, ids, words.padding_idx)
    hidden = embeddings(inputs_embeds=rows, token_type_ids=types)
    return hidden, lambda states: F.linear(head.transform(states), table, decoder.bias)


class _LookUpAndPassOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding = padding
        return F.embedding(ids, table), table

    @staticmethod
    def backward(ctx: Any, rows_grad: Tensor, table_grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        if ctx.padding is not None:
            rows_grad = rows_grad.masked_fill((ids == ctx.padding)[..., None], 0)
        # Only the head's product reads the table that was passed on, so nobody else holds its gradient.
        return table_grad.index_add_(0, ids.flatten(), rows_grad.flatten(0, 1)), None, None
