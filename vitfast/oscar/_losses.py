"""The original's losses, in float32 or wider."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitfast.oscar._config import BertConfig

IGNORED = -1


def widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def classification_loss(logits: Tensor, labels: Tensor, kind: str) -> Tensor:
    """Summed over classes and averaged over rows. Any `kind` but "mse", "bce" and "kl" is cross-entropy."""
    logits, dense = widened(logits), kind in ("mse", "bce", "kl")
    if labels.numel() != (logits.numel() if dense else len(logits)):
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but the {kind} loss of {tuple(logits.shape)} logits "
            f"takes one value for each {'logit' if dense else 'row'}"
        )
    if not dense:
        return F.cross_entropy(logits, labels.flatten())
    labels = labels.reshape(logits.shape).to(logits.dtype)
    if kind == "mse":
        return F.mse_loss(logits, labels)
    if kind == "bce":
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(logits)
    return F.kl_div(logits.log_softmax(dim=1), labels, reduction="batchmean")


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Mean cross-entropy over the labelled tokens, and zero if there is none."""
    logits, labels = widened(logits).flatten(0, -2), labels.flatten()
    total = F.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
    return total / (labels != IGNORED).sum().clamp(min=1)


class TokenDivergence(nn.Module):
    """Each row's KL divergence from its smoothed target."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.label_smoothing = getattr(config, "label_smoothing", 0)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        log_probs = widened(logits).log_softmax(dim=1)
        hit = log_probs.gather(1, target[:, None]).squeeze(1)
        if not (smoothing := self.label_smoothing):
            return -hit
        kept, other = 1 - smoothing, smoothing / (logits.shape[1] - 1)  # no (rows, vocabulary) targets
        entropy = -smoothing * math.log(other) - (kept * math.log(kept) if kept else 0)
        return -entropy - (kept - other) * hit - other * log_probs.sum(dim=1)


class CaptionLoss(TokenDivergence):
    """The mean divergence. After `drop_worst_after` calls it leaves out the worst rows."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.drop_worst_ratio = getattr(config, "drop_worst_ratio", 0)
        self.drop_worst_after = getattr(config, "drop_worst_after", 0)
        self.iter = 0

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        self.iter += 1
        losses = super().forward(logits, target)
        if self.drop_worst_ratio > 0 and self.iter > self.drop_worst_after and len(losses) > 1:
            count = max(1, int(len(losses) * (1 - self.drop_worst_ratio)))
            losses = losses.topk(count, largest=False).values
        return losses.sum() / max(1, len(losses))


def caption_loss(loss: nn.Module, logits: Tensor, masked_ids: Tensor) -> Tensor:
    """`loss` against the ids that are not 0, one for each row of `logits`, with no wait for the device.

    Ids on a GPU cannot be counted without one, so there a wrong number of them gives NaN and no error.
    """
    ids = masked_ids.flatten()
    count = ids.count_nonzero()
    if len(ids) < len(logits) or (ids.is_cpu and count != len(logits)):
        raise ValueError(f"masked_pos marks {len(logits)} tokens, but masked_ids has {count}")
    targets = ids[torch.nonzero_static(ids, size=len(logits)).squeeze(1)]
    if not ids.is_cpu:
        return loss(logits, targets).masked_fill(count != len(logits), math.nan)
    return loss(logits, targets.to(logits.device, non_blocking=True))
