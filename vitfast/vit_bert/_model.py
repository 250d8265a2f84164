"""ViT-BERT: image tokens or text tokens, one encoder, and a head for each task."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel, PreTrainedModel, initialization
from transformers.models.bert.modeling_bert import BertEmbeddings, BertLMPredictionHead, BertPreTrainedModel
from transformers.utils import ModelOutput, can_return_tuple

from vitfast.io import check_model_size
from vitfast.nn import DropIn, Rows, attention_mask_4d, output_options
from vitfast.ops import check_tensor
from vitfast.vit_bert._config import ViTBertConfig, check_config, check_multiple
from vitfast.vit_bert._distillation import UNLABELLED, cross_entropy
from vitfast.vit_bert._from_bert import copy_bert, load_bert
from vitfast.vit_bert._modules import ImageEmbeddings, SharedEncoder
from vitfast.vit_bert._vocabulary import embed_for_prediction

MASKED_TOKENS = "masked_tokens"


@dataclass
class ViTBertOutput(ModelOutput):
    """What `ViTBert` returns.

    Attributes:
        loss, logits: of the head that was named.
        last_hidden_state: (B,N,D).
        class_token: (B,D), which every task head reads.
        hidden_states, attentions: for each layer, if they were asked for.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    last_hidden_state: Tensor | None = None
    class_token: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class ViTBert(DropIn, BertPreTrainedModel):
    """Takes images or text, one kind in a call. `encoder` holds the parameters that the two share."""

    config: ViTBertConfig
    config_class = ViTBertConfig
    base_model_prefix = "vit_bert"
    _skip_padding = False  # set by `freeze`
    _no_split_modules: ClassVar = ["SharedEncoder"]
    _tied_weights_keys: ClassVar = {
        "vocabulary_head.decoder.weight": "text_embeddings.word_embeddings.weight",
        "vocabulary_head.decoder.bias": "vocabulary_head.bias",
    }

    def __init__(self, config: ViTBertConfig) -> None:
        check_config(config)
        super().__init__(config)
        self.image_embeddings = ImageEmbeddings(config)
        self.text_embeddings = BertEmbeddings(config)
        self.encoder = SharedEncoder(config)
        self.vocabulary_head = BertLMPredictionHead(config)
        self.heads = nn.ModuleDict({name: self._new_head(labels) for name, labels in config.heads.items()})
        self.post_init()

    @classmethod
    def from_bert(cls, bert: str | os.PathLike[str] | PreTrainedModel, **settings: Any) -> "ViTBert":
        """A model whose text embeddings, encoder and vocabulary head start as copies of a BERT's.

        Args:
            bert: a Hugging Face name, a folder, or a transformers or vitfast model.
            settings: fields of `ViTBertConfig`, such as `norm`, `image_size` and `patch_size`.
        """
        defaults = ViTBertConfig().to_dict()
        if unknown := [name for name in settings if name not in defaults]:
            raise TypeError(f"{unknown[0]} is not a field of ViTBertConfig")
        source = load_bert(bert) if isinstance(bert, (str, os.PathLike)) else bert
        if source.config.model_type != "bert":
            raise ValueError(f"bert is a {source.config.model_type} model, but a bert model is needed")
        inherited = {name: value for name, value in source.config.to_dict().items() if name in defaults}
        for name in ("model_type", "architectures", "dtype", "_name_or_path", "id2label", "label2id"):
            inherited.pop(name, None)
        model = cls(ViTBertConfig(**inherited | settings))
        copy_bert(source, model)
        return model.eval()

    def add_head(self, name: str, labels: int | Sequence[str]) -> nn.Module:
        """Add a task head on the class token, in place of any of that name. Returns it, for an optimizer.

        Args:
            name: what `forward` takes as `head`.
            labels: the classes' names, or their number. A head with one output does regression.
        """
        taken = name == MASKED_TOKENS or (hasattr(self.heads, name) and name not in self.heads)
        if taken or not name or "." in name:
            raise ValueError(f"a head cannot be named {name!r}")
        names = [str(label) for label in (range(labels) if isinstance(labels, int) else labels)]
        if isinstance(labels, str) or not names:
            raise ValueError(f"labels must be a positive number or a list of names, not {labels!r}")
        head = self._new_head(names).apply(self._init_weights)
        self.heads[name] = head.to(self.device, self.dtype).train(self.training)
        self.config.heads = {**self.config.heads, name: names}
        return head

    def resize_images(self, image_size: int) -> None:
        """Interpolate the image positions to a new size for good, as before fine-tuning at that size.

        Args:
            image_size: the side of a picture, in pixels.
        """
        check_multiple("image_size", image_size, "patch_size", self.config.patch_size)
        check_model_size(self.config.to_dict() | {"image_size": image_size}, "")
        positions = self.image_embeddings.positions_for(image_size, image_size)
        self.image_embeddings.positions = nn.Parameter(positions.detach())
        self.config.image_size = image_size

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        head: str | None = None,
        head_only: bool = False,
        skip_padding: bool | None = None,
        interpolate_pos_encoding: bool = False,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> ViTBertOutput:
        """Encode pictures or text.

        Args:
            input_ids, attention_mask, token_type_ids: text, each (B,N), as BERT takes it.
            pixel_values: pictures, (B,C,H,W).
            interpolate_pos_encoding: accept pictures of another size than the config's.
            output_attentions, output_hidden_states: also return those of each layer.
            labels: for the loss; -100 leaves a class or a token out. (B), or (B,N) for "masked_tokens".
            head: the name of a task head, or "masked_tokens" for the vocabulary. Given `labels`, that runs
                at labelled positions only, and `logits` is (those positions, vocabulary) in row-major order.
            head_only: compute only what the head reads, which is faster. `last_hidden_state` is then None.
            skip_padding: do no work on padded positions, and give zeros there.
        """
        needs_head = head is not None or labels is not None or head_only
        if needs_head and head != MASKED_TOKENS and head not in self.config.heads:
            raise ValueError(f"head must be one of {[*self.heads, MASKED_TOKENS]}, not {head!r}")
        self._check_inputs(input_ids, pixel_values)
        predict: Callable[[Tensor], Tensor] = self.vocabulary_head
        if input_ids is None:
            hidden = self.image_embeddings(pixel_values, interpolate_pos_encoding)
        elif head == MASKED_TOKENS:
            hidden, predict = embed_for_prediction(
                self.text_embeddings, self.vocabulary_head, input_ids, token_type_ids
            )
        else:
            hidden = self.text_embeddings(input_ids=input_ids, token_type_ids=token_type_ids)

        read: Rows = "visible" if (self._skip_padding if skip_padding is None else skip_padding) else "all"
        labelled = None
        if head == MASKED_TOKENS and labels is not None:
            check_tensor("labels", labels, hidden.shape[:2], (torch.int64,))
            labelled = labels != UNLABELLED
        if head_only:
            read = "first" if head != MASKED_TOKENS else read if labelled is None else labelled
        options = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        mask = attention_mask_4d(attention_mask, hidden)
        encoded = self.encoder(hidden, mask, rows=read, **output_options(self.config, options))

        logits = None
        if labelled is not None and labels is not None:
            logits = predict(encoded.hidden if head_only else encoded.hidden[labelled])
            labels = labels.flatten()[encoded.positions] if head_only else labels[labelled]
        elif head == MASKED_TOKENS:
            logits = predict(encoded.hidden)
        elif head is not None:
            logits = self.heads[head](encoded.first)
        return ViTBertOutput(
            loss=None if logits is None or labels is None else _loss(logits, labels),
            logits=logits,
            last_hidden_state=None if head_only else encoded.hidden,
            class_token=encoded.first,
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )

    def get_input_embeddings(self) -> nn.Module:
        return self.text_embeddings.word_embeddings

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        self.text_embeddings.word_embeddings = embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.vocabulary_head.decoder

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        self.vocabulary_head.decoder, self.vocabulary_head.bias = decoder, decoder.bias

    def _check_inputs(self, ids: Tensor | None, images: Tensor | None) -> None:
        if (ids is None) == (images is None):
            raise ValueError("give exactly one of input_ids and pixel_values")
        if ids is None:
            return
        check_tensor("input_ids", ids, ("batch", "tokens"), (torch.int64, torch.int32))
        if ids.shape[1] > (limit := self.config.max_position_embeddings):
            raise ValueError(f"input_ids has {ids.shape[1]} tokens, but the model has only {limit} positions")

    def _new_head(self, labels: Sequence[str]) -> nn.Module:
        width = self.config.hidden_size
        return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, len(labels)))

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ImageEmbeddings):
            initialization.normal_(module.class_token, std=self.config.initializer_range)
            initialization.normal_(module.positions, std=self.config.initializer_range)


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.shape[-1] > 1:
        return cross_entropy(logits, labels)
    if labels.shape not in (logits.shape, logits.shape[:1]):
        raise ValueError(f"labels must have shape ({len(logits)},), not {tuple(labels.shape)}")
    return F.mse_loss(logits.flatten().float(), labels.flatten().float())


AutoModel.register(ViTBertConfig, ViTBert)
