"""The minimum-norm L2 attack of Carlini and Wagner (arXiv:1608.04644)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from muonbench.attacks.arena import Arena
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.losses import carlini_wagner
from muonbench.plugins import register_attack


@register_attack("cw-l2")
class CWL2(Attack):
    """Minimises ‖δ‖² + c·margin and bisects on c; a sample falls if a misclassified point lies within the radius."""

    norms: ClassVar[tuple[str, ...] | None] = ("l2",)

    steps: Count = 100
    searches: Count = 6
    lr: float = Field(0.01, gt=0)
    constant: float = Field(0.1, gt=0)

    def run(self, arena: Arena) -> None:
        constant = torch.full_like(arena.lowest_margin, self.constant)
        low, high = torch.zeros_like(constant), torch.full_like(constant, torch.inf)
        for _ in range(self.searches):
            crossed = torch.zeros_like(arena.fooled)
            for rows in arena.batches(arena.rows):
                crossed[rows] = self._descend(arena, rows, constant[rows, None])
            low, high = torch.where(crossed, low, constant), torch.where(crossed, constant, high)
            constant = torch.where(high.isinf(), 10 * constant, (low + high) / 2)

    def _descend(self, arena: Arena, rows: Tensor, constant: Tensor) -> Tensor:
        """Whether each sample was misclassified at any distance."""
        x = arena.x[rows]
        latent = torch.atanh((2 * x - 1) * (1 - 1e-3))
        optimizer = torch.optim.Adam([latent], lr=self.lr)
        nearest, distance = x.clone(), torch.full_like(x[:, 0], torch.inf)
        for _ in range(self.steps):
            squashed = latent.tanh()
            point = (squashed + 1) / 2
            loss, gradient = arena.look(rows, point, carlini_wagner, inside=False)
            length = arena.norm.size(point - x)
            nearer = (loss > 0) & (length < distance)
            nearest[nearer], distance[nearer] = point[nearer], length[nearer]
            latent.grad = (2 * (point - x) - constant * (loss <= 0)[:, None] * gradient) * (1 - squashed.square()) / 2
            optimizer.step()
        arena.submit(rows, nearest)
        return distance.isfinite()
