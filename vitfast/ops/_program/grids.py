"""The size of the grid that each step makes, for pictures of any size."""

from typing import NamedTuple

from vitfast.ops._program import steps


class Grid(NamedTuple):
    """A square of so many cells on a side, or with None the batch's own grid, after some windows."""

    side: int | None = None
    windows: tuple[tuple[int, int], ...] = ()  # the cells that each loses at the edges, and its stride

    def size(self, batch_grid: tuple[int, int]) -> tuple[int, int]:
        height, width = batch_grid if self.side is None else (self.side, self.side)
        for lost, stride in self.windows:
            height, width = ((cells - lost - 1) // stride + 1 for cells in (height, width))
        return height, width

    def after(self, size: int, stride: int, padding: int, dilation: int) -> "Grid":
        if min(size, stride, dilation, padding + 1) < 1:
            raise ValueError("its size, stride, dilation or padding is too small")
        window = dilation * (size - 1) - 2 * padding, stride
        grid = self if window == (0, 1) else self._replace(windows=(*self.windows, window))
        return grid if self.side is None else Grid(grid.size((0, 0))[0])


def grid_after(step: steps.Step | steps.GridStep, grid: Grid) -> Grid:
    """What a step makes of the grid that it reads."""
    match step:
        case steps.Convolution():
            return grid.after(step.kernel.size, step.stride, step.padding, step.dilation)
        case steps.MaxPool():
            return grid.after(step.size, step.stride, step.padding, 1)
        case steps.RoiAlign():
            return Grid(step.bins).after(1, step.stride, 0, 1)
        case steps.Mean():
            return Grid(1)
    return grid
