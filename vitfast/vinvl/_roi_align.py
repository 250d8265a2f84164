"""ROIAlign (`aligned=False`) on a channels-last map.

A bin is a weighted sum of the cells under it, and the weights separate by axis. So bins are bags of rows of
the (cells, channels) table, which `embedding_bag` sums with whole vectors and returns channels-last. A cell
is read once for a bin, however many samples touch it, and bins that a stride would skip are never made.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Axis(NamedTuple):
    cells: Tensor  # (regions, bins, window)
    weights: Tensor


class RegionGrid:
    """Where each region's bins lie.

    Args:
        boxes: (R,4), in cells of the map.
        images: (R), the map of the batch that each box lies on.
        size: the map's height and width.
        samples: per bin and axis; 0 takes one for each cell that a bin spans.
    """

    def __init__(self, boxes: Tensor, images: Tensor, size: torch.Size, bins: int, samples: int) -> None:
        height, width = size
        rows = _axis(boxes[:, 1], boxes[:, 3], height, bins, samples)
        self._rows = _Axis((rows.cells + images[:, None, None] * height) * width, rows.weights)
        self._columns = _axis(boxes[:, 0], boxes[:, 2], width, bins, samples)

    def pool(self, features: Tensor, regions: slice = slice(None), stride: int = 1) -> Tensor:
        """(B,C,H,W) to (regions,C,bins,bins), keeping each `stride`-th bin."""
        row_cells, row_weights = (part[regions, ::stride, None, :, None] for part in self._rows)
        column_cells, column_weights = (part[regions, None, ::stride, None, :] for part in self._columns)
        weights = row_weights * column_weights
        used = weights.flatten().nonzero().squeeze(1)
        starts = torch.arange(0, weights.numel(), weights[0, 0, 0].numel(), device=used.device)
        table = features.permute(0, 2, 3, 1).flatten(0, 2)
        bins = F.embedding_bag(
            (row_cells + column_cells).take(used),
            table.contiguous(),
            torch.searchsorted(used, starts),
            mode="sum",
            per_sample_weights=weights.take(used).to(table.dtype),
        )
        return bins.view(*weights.shape[:3], -1).permute(0, 3, 1, 2)


def _axis(low: Tensor, high: Tensor, cells: int, bins: int, samples: int) -> _Axis:
    def steps(count: int) -> Tensor:
        return torch.arange(count, device=low.device)

    bin_size = ((high - low).clamp(min=1) / bins)[:, None, None]
    widest = int(bin_size.max().ceil())
    counts = torch.full_like(bin_size, samples) if samples else bin_size.ceil()
    sample = steps(samples or widest)
    points = low[:, None, None] + steps(bins)[:, None] * bin_size + (sample + 0.5) * bin_size / counts
    shares = (
        (sample < counts) & (points >= -1) & (points <= cells)
    ) / counts  # beyond that, a sample is zero
    points = points.clamp(0, cells - 1)
    window = points[..., :1].long() + steps(min(widest + 2, cells))
    tents = (1 - (points[..., None] - window[:, :, None]).abs()).clamp(min=0)
    return _Axis(window, (tents * shares[..., None]).sum(2))
