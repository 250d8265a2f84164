"""The region proposal network."""

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.vinvl import _boxes
from vitfast.vinvl._config import STRIDE, Config
from vitfast.vinvl._frozen import Part, Run
from vitfast.vinvl._layers import WideBuffers, normal, precisely
from vitfast.vinvl._lowering import refusal_of


class AnchorGenerator(nn.Module):
    def __init__(self, sizes: tuple[float, ...], ratios: tuple[float, ...]) -> None:
        super().__init__()
        aspect = torch.tensor(ratios, dtype=torch.float64)
        widths = (STRIDE**2 / aspect).sqrt().round()
        shapes = torch.stack([widths, (widths * aspect).round()], 1)
        half = ((shapes[:, None] * torch.tensor(sizes)[:, None] / STRIDE).flatten(0, 1) - 1) / 2
        self.cell_anchors = WideBuffers()
        self.cell_anchors.register_buffer("0", ((STRIDE - 1) / 2 + torch.cat([-half, half], 1)).float())

    def forward(self, height: int, width: int) -> Tensor:
        """(height * width * anchors, 4): by row, then column, then anchor."""
        cell = self.cell_anchors.get_buffer("0").float()
        ys, xs = (STRIDE * torch.arange(count, device=cell.device) for count in (height, width))
        return (torch.cartesian_prod(ys, xs)[:, None, [1, 0, 1, 0]] + cell).flatten(0, 1)


class ProposalHead(Part):
    def __init__(self, channels: int, anchors: int) -> None:
        super().__init__()
        self.conv = normal(nn.Conv2d(channels, channels, 3, padding=1), 0.01)
        self.cls_logits = normal(nn.Conv2d(channels, anchors, 1), 0.01)
        self.bbox_pred = normal(nn.Conv2d(channels, 4 * anchors, 1), 0.01)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Objectness logits (B,N) and deltas (B,N,4), in the anchors' order."""
        if (hidden := self._native(features)) is None:
            with self._narrowed(features):
                hidden = self.conv(features)
        hidden = hidden.relu()
        logits, deltas = (precisely(f, hidden).permute(0, 2, 3, 1) for f in (self.cls_logits, self.bbox_pred))
        return logits.flatten(1), deltas.reshape(len(features), -1, 4)

    def _runs(self) -> list[Run]:
        return [Run({"conv": self.conv}, refusal_of(self.conv))]


class ProposalNetwork(nn.Module):
    def __init__(self, cfg: Config, channels: int) -> None:
        super().__init__()
        sizes, ratios = cfg.MODEL.RPN.ANCHOR_SIZES, cfg.MODEL.RPN.ASPECT_RATIOS
        self.anchor_generator = AnchorGenerator(sizes, ratios)
        self.head = ProposalHead(channels, len(sizes) * len(ratios))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.anchor_generator(*features.shape[2:]), *self.head(features)


@torch.no_grad()
def propose(
    cfg: Config, anchors: Tensor, logits: Tensor, deltas: Tensor, sizes: Tensor, training: bool
) -> list[Tensor]:
    """Each image's best boxes. `sizes` (B,2) holds the widths and heights before padding."""
    rpn, phase = cfg.MODEL.RPN, "TRAIN" if training else "TEST"
    scores, best = logits.topk(min(rpn[f"PRE_NMS_TOP_N_{phase}"], logits.shape[1]))
    boxes = _boxes.decode(deltas.take_along_dim(best[..., None], 1), anchors[best])
    boxes = _boxes.clip(boxes, sizes[:, None])
    kept, counts = ops.nms_padded(
        boxes,
        scores,
        rpn.NMS_THRESH,
        min(rpn[f"POST_NMS_TOP_N_{phase}"], scores.shape[1]),
        valid=(_boxes.sides(boxes) >= rpn.MIN_SIZE).all(-1),
        convention=cfg.MODEL.NMS_CONVENTION,
    )
    return [boxes[image, kept[image, :count]] for image, count in enumerate(counts.tolist())]
