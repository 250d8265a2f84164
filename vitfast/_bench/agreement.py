"""How far one way's answers are from the original's, in what a user would notice."""

import torch
from torch import Tensor
from torch.nn import functional as F

_NEIGHBOURS = 10


class Agreement:
    """It takes a batch at a time, since the logits of every token would not fit in memory.

    Args:
        measure: what is compared besides the values: "top_label", "neighbours" or None.
    """

    def __init__(self, measure: str | None) -> None:
        self.measure = measure
        self._differences: list[Tensor] = []
        self._cosines: list[Tensor] = []
        self._kept: list[Tensor] = []  # of the found and the expected answers, stacked

    def add(self, found: Tensor, expected: Tensor) -> None:
        """Both are (rows, values)."""
        both = torch.stack([found.float().cpu(), expected.float().cpu()])
        self._differences.append((both[0] - both[1]).abs().max())
        if both.shape[2] > 1:  # the cosine of two scores is only their sign
            self._cosines.append(F.cosine_similarity(both[0], both[1]).min())
        if self.measure:
            self._kept.append(both.argmax(dim=2) if self.measure == "top_label" else both)

    def figures(self) -> dict[str, float]:
        figures = {"largest_difference": float(torch.stack(self._differences).max())}
        if self._cosines:
            figures["least_cosine"] = float(torch.stack(self._cosines).min())
        if self.measure:
            found, expected = torch.cat(self._kept, dim=1)
            if self.measure == "top_label":
                figures["same_top_label"] = float((found == expected).double().mean())
            elif len(found) > _NEIGHBOURS + 1:  # or every row is a neighbour
                name = "same_ten_best" if found.shape[1] == 1 else "same_neighbours"
                shared = _nearest(found)[:, :, None] == _nearest(expected)[:, None]
                figures[name] = float(shared.any(dim=2).double().mean())
        return figures


def _nearest(rows: Tensor) -> Tensor:
    """The indices of each embedding's neighbours by cosine. Of scores, one row: those of the highest."""
    if rows.shape[1] == 1:
        return rows.T.topk(_NEIGHBOURS).indices
    rows = F.normalize(rows)
    return (rows @ rows.T).fill_diagonal_(-torch.inf).topk(_NEIGHBOURS).indices
