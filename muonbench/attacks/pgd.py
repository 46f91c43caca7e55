"""Projected gradient ascent with a fixed step, on cross-entropy or on the Carlini–Wagner margin."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from muonbench.attacks import losses
from muonbench.attacks.arena import Arena
from muonbench.attacks.base import Attack, Count
from muonbench.plugins import register_attack

_SPARSE_SHARE = 0.01


@register_attack("pgd")
class PGD(Attack):
    """PGD on cross-entropy, from a random start."""

    loss: ClassVar[str] = "cross_entropy"

    steps: Count = 100
    step_size: float = Field(0.25, gt=0)
    """As a share of the radius."""
    restarts: Count = 1

    def run(self, arena: Arena) -> None:
        self.ascend(arena, judged=True)

    def ascend(self, arena: Arena, judged: bool) -> Tensor:
        """The highest-loss point of each sample. Unless `judged`, no sample falls, so each gets every step."""
        best, best_loss = arena.x.clone(), torch.full_like(arena.lowest_margin, -torch.inf)
        loss = getattr(losses, self.loss)
        for restart in range(self.restarts):
            for rows in arena.batches(arena.rows):
                point = arena.random_start(rows, "pgd", self.loss, restart)
                for step in range(self.steps + 1):
                    value, gradient = arena.look(rows, point, loss, gradient=step < self.steps, inside=judged)
                    better = value > best_loss[rows]
                    best[rows[better]], best_loss[rows[better]] = point[better], value[better]
                    standing = ~arena.fooled[rows]
                    if step == self.steps or not standing.any():
                        break
                    rows, point, gradient = rows[standing], point[standing], gradient[standing]
                    direction = arena.norm.ascent(
                        gradient, torch.full_like(point[:, :1], _SPARSE_SHARE * point.shape[1])
                    )
                    point = point.add(direction, alpha=self.step_size * arena.radius)
                    point = arena.norm.project(arena.x[rows], point, arena.radius)
        return best


@register_attack("cw")
class CW(PGD):
    """PGD on the Carlini–Wagner margin."""

    loss: ClassVar[str] = "carlini_wagner"
