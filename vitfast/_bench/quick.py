"""The rows of `vitfast bench`: one for each kernel and two whole models, on random weights."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from vitfast import GradientMask, ops
from vitfast._bench.measure import Work, assert_agree, medians
from vitfast._bench.work import conv_cat_add, half_hidden_in_runs, projections, with_gradients
from vitfast._extras import MissingExtraError, import_extra
from vitfast.bert import BertForSequenceClassification
from vitfast.ops import clustered_boxes
from vitfast.vit import ViTForImageClassification

_SECONDS_PER_ROW = 6


class Row(NamedTuple):
    name: str
    ours: Work
    peer_name: str
    peer: Work
    check: Work | None = None  # where the returned values cannot show that the two agree


class Setting(NamedTuple):
    device: str
    dtype: torch.dtype
    batch: int


def measure_rows(setting: Setting) -> Iterator[dict[str, Any]]:
    for make in ROWS:
        try:
            row = make(setting)
        except MissingExtraError as error:
            print(f"vitfast: one row is left out. {error}", file=sys.stderr)
            continue
        answers = row.ours(), row.peer()
        assert_agree(*answers) if row.check is None else row.check()
        del answers

        ours, peer = medians([row.ours, row.peer], setting.device, _SECONDS_PER_ROW)
        yield {
            "work": row.name,
            "vitfast_ms": ours,
            "peer": row.peer_name,
            "peer_ms": peer,
            "ratio": peer / ours,
        }


def _attention(setting: Setting) -> Row:
    q, k, v, _ = projections(setting.batch, 12, 197, setting.dtype, setting.device)
    return Row("Attention, 197 tokens", partial(ops.attention, q, k, v), "SDPA", partial(sdpa, q, k, v))


def _masked_attention(setting: Setting) -> Row:
    *inputs, upstream = projections(setting.batch, 12, 178, setting.dtype, setting.device)
    inputs, mask = (
        [x.requires_grad_() for x in inputs],
        half_hidden_in_runs(setting.batch, 178, setting.device),
    )

    def step(attention: Callable[..., Tensor], dropout_p: float = 0.1) -> tuple[Tensor, ...]:
        return with_gradients(partial(attention, attn_mask=mask, dropout_p=dropout_p), inputs, upstream)

    return Row(
        "Attention with mask and dropout, training",
        partial(step, ops.attention),
        "SDPA",
        partial(step, sdpa),
        lambda: assert_agree(step(ops.attention, 0.0), step(sdpa, 0.0)),
    )


def _patch_embed(setting: Setting) -> Row:
    shapes = (setting.batch, 3, 224, 224), (768, 3, 16, 16), (768,), (1, 1, 768), (1, 197, 768)
    inputs = [torch.randn(shape, dtype=setting.dtype, device=setting.device) for shape in shapes]
    return Row(
        "Patch embedding",
        partial(ops.patch_embed, *inputs),
        "conv + cat + add",
        partial(conv_cat_add, *inputs),
    )


def _merge(setting: Setting) -> Row:
    text, image = (
        list(torch.randn(48, 768, 768, dtype=setting.dtype, device=setting.device)) for _ in range(2)
    )
    mask = GradientMask(text)
    mask.prune_(text, 0.5)
    dense, merged = mask.to_dense(), [grad.clone() for grad in text]

    def ours() -> list[Tensor]:
        mask.merge_(merged, image)
        return merged

    return Row("Gradient merge, 28M", ours, "torch.where", lambda: list(map(torch.where, dense, text, image)))


def _nms(setting: Setting) -> Row:
    torchvision = import_extra("torchvision", "bench")
    boxes, scores = clustered_boxes(6000), torch.randperm(6000) / 6000
    inputs = boxes.to(setting.device), scores.to(setting.device), 0.7
    return Row(
        "NMS, 300 of 6000 boxes",
        partial(ops.nms, *inputs, max_output=300),
        "torchvision",
        lambda: torchvision.ops.nms(*inputs)[:300],
    )


def _vit(setting: Setting) -> Row:
    pixels = torch.randn(setting.batch, 3, 224, 224, dtype=setting.dtype, device=setting.device)
    return _model_row("ViT-B/16", ViTForImageClassification, setting, pixels)


def _bert(setting: Setting) -> Row:
    ids = torch.randint(1000, (setting.batch, 128), device=setting.device)
    lengths = torch.linspace(128, 16, setting.batch)
    mask = (torch.arange(128) < lengths[:, None]).to(setting.device)
    return _model_row("BERT-base, 16 to 128 tokens", BertForSequenceClassification, setting, ids, mask)


def _model_row(
    name: str, model_class: type[transformers.PreTrainedModel], setting: Setting, *inputs: Tensor
) -> Row:
    config = model_class.config_class(num_labels=100)
    ours, original = model_class(config), getattr(transformers, model_class.__name__)(config)
    ours.load_state_dict(original.state_dict())
    for model in (ours, original):
        model.to(setting.device, setting.dtype).eval().requires_grad_(False)
    return Row(name, lambda: ours(*inputs).logits, "transformers", lambda: original(*inputs).logits)


ROWS = [_attention, _masked_attention, _patch_embed, _merge, _nms, _vit, _bert]
