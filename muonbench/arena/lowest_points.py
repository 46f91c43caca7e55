"""For a search whose margins are noisy or rounded: the point at which each sample's margin looked lowest."""

import torch
from torch import Tensor


class LowestPoints:
    def __init__(self, x: Tensor) -> None:
        self._margins = x.new_full((len(x),), torch.inf)
        self._points = x.new_empty(len(x) + 1, x.shape[1])
        """The last row takes the points that are not kept, as selecting the others would wait for the device."""

    def note(self, rows: Tensor, points: Tensor, margins: Tensor) -> None:
        """A sample may be in `rows` several times. Of points with equal margins, the latest is kept."""
        self._margins.scatter_reduce_(0, rows, margins, "amin")
        places = torch.arange(len(rows), device=rows.device)
        lowest = places.where(margins <= self._margins[rows], -1)
        latest = rows.new_full(self._margins.shape, -1).scatter_reduce_(0, rows, lowest, "amax")
        self._points[rows.where(latest[rows] == places, len(self._margins))] = points.detach()

    def found(self) -> tuple[Tensor, Tensor]:
        """The rows that have a point, and their points."""
        rows = (self._margins < torch.inf).nonzero()[:, 0]
        return rows, self._points[rows]
