"""An ascent that believes neither the model's scores nor the sign of its gradients.

A rescoring that keeps the classes makes the margin a function of the true one. Its gradient is then still parallel to
the true gradient, but may point either way.
"""

from typing import ClassVar

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.base import EVERY_THREAT, Attack, Count
from muonbench.attacks.momentum_steps import momentum_step, unit
from muonbench.plugins import register_attack


def keep_going(arena: Arena, rows: Tensor, steps: int, first_sign: int) -> None:
    """Start along the margin's gradient or against it, and turn each later gradient to agree with the way so far."""
    point = arena.x[rows]
    direction = torch.zeros_like(point)
    no_gradient = arena.no_gradient.clone()
    for step in range(steps + 1):
        _, gradient = arena.look(rows, point, carlini_wagner, gradient=step < steps)
        standing = ~arena.fooled[rows]
        if step == steps or not standing.any():
            break
        rows, point, direction, gradient = (each[standing] for each in (rows, point, direction, gradient))
        uphill = unit(gradient)
        sign = (uphill * direction).sum(1, keepdim=True).sign() if step else first_sign
        point, direction = momentum_step(arena, rows, point, direction, sign * uphill, step)
    arena.no_gradient = no_gradient  # A flat spot on the way down is no fault of the model's gradients.


@register_attack("unsigned-ascent")
class UnsignedAscent(Attack):
    """Follows the margin's gradient both ways, whatever the scores say. It works under any threat."""

    norms: ClassVar[tuple[str, ...] | None] = EVERY_THREAT

    steps: Count = 30
    """The number of steps each way."""

    @property
    def passes(self) -> int:
        """For one image that survives."""
        return 2 * (2 * self.steps + 1)

    def run(self, arena: Arena) -> None:
        for first_sign in (-1, 1):
            for rows in arena.batches(arena.rows):
                keep_going(arena, rows, self.steps, first_sign)
