"""An attack on gradients that are estimated from the model's scores, for a model whose own gradients are of no use."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.base import EVERY_THREAT, Attack, Count
from muonbench.plugins import register_attack


@register_attack("finite-differences")
class FiniteDifferences(Attack):
    """Estimates every class's gradient from scores, and tries each one's linear optimum. It works under any threat."""

    black_box: ClassVar[bool] = True
    norms: ClassVar[tuple[str, ...] | None] = EVERY_THREAT

    jacobians: Count = 3
    """The number of estimates for an image. Each after the first is made halfway to the best point so far."""
    cells: Count = 3072
    """The most queries for one estimate. The pixels of a larger image are moved in blocks."""
    step: float = Field(0.01, gt=0, le=0.5)
    """How far a pixel is moved to measure its slope."""
    targets: Count = 9
    """The number of wrong classes, of those with the highest logits, that are aimed at."""

    def run(self, arena: Arena) -> None:
        for row, targets in zip(arena.rows[:, None], arena.likely_targets(self.targets), strict=True):
            may_change = arena.masked(row, torch.ones_like(arena.x[row]))[0].bool()
            if may_change.any():
                self._attack(arena, row, targets, self._cell_of_pixel(arena.shape, may_change))

    def _cell_of_pixel(self, shape: tuple[int, int, int], may_change: Tensor) -> Tensor:
        """The finest cells that the queries allow, counted from 0. A pixel that may not change is in none, at −1."""
        channels, height, width = shape
        shrink = min(1.0, math.sqrt(self.cells / int(may_change.sum())))
        while True:
            grid = (channels, max(1, int(height * shrink)), max(1, int(width * shrink)))
            numbers = torch.arange(math.prod(grid), dtype=torch.float32, device=may_change.device).view(1, *grid)
            numbers = F.interpolate(numbers, (height, width)).flatten().long()
            used, cells = numbers[may_change].unique(return_inverse=True)
            if len(used) <= max(self.cells, channels):
                return torch.full_like(numbers, -1).masked_scatter(may_change, cells)
            shrink *= 0.9

    def _attack(self, arena: Arena, row: Tensor, targets: Tensor, cell_of_pixel: Tensor) -> None:
        rows = row.repeat(len(targets))
        centre = arena.x[row]
        for _ in range(self.jacobians):
            gradients = self._gradients(arena, row, centre, targets, cell_of_pixel)
            optima = arena.vertex(rows, gradients)
            losses, _ = arena.look(rows, optima, carlini_wagner, gradient=False)
            if arena.fooled[row]:
                return
            centre = centre.lerp(optima[losses.argmax()], 0.5)

    def _gradients(self, arena: Arena, row: Tensor, centre: Tensor, targets: Tensor, cell_of_pixel: Tensor) -> Tensor:
        """The gradient of each target's lead over the true class, as (targets, pixels)."""

        def leads(points: Tensor) -> Tensor:
            logits = arena.logits(row.expand(len(points)), points)
            return logits[:, targets] - logits[:, arena.labels[row]]

        centre = centre.clamp_max(1 - self.step)
        cells = torch.arange(int(cell_of_pixel.max()) + 1, device=centre.device)
        moved = [
            leads(centre + self.step * (cell_of_pixel == batch[:, None]))
            for batch in cells.split(arena.model.batch_size)
        ]
        slopes = (torch.cat(moved) - leads(centre)).nan_to_num(0.0, 0.0, 0.0)
        return slopes.T[:, cell_of_pixel] * (cell_of_pixel >= 0)
