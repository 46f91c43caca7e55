"""Counterexamples on the grid of 8-bit images, which stay counterexamples when they are saved as files."""

from dataclasses import dataclass

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import rivals, targeted_margin
from muonbench.attacks.ascent import ascend
from muonbench.attacks.projected import Climb, Climber
from muonbench.threats.ball import TOLERANCE
from muonbench.threats.norm import Norm, Radius

_STEPS, _BISECTIONS, _MOST_STRETCH = 60, 12, 3.0


def rounded(images: Tensor) -> Tensor:
    return (255 * images).round().clamp(0, 255) / 255


def _on_grid(norm: Norm, x: Tensor, point: Tensor, radius: Radius) -> Tensor:
    """The change, stretched as far as its rounded form stays in the ball."""
    low, high = torch.zeros_like(x[:, :1]), torch.full_like(x[:, :1], _MOST_STRETCH)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        inside = norm.size(rounded(x.lerp(point, middle)) - x)[:, None] <= radius + TOLERANCE
        low, high = middle.where(inside, low), high.where(inside, middle)
    return rounded(x.lerp(point, low))


@dataclass(frozen=True)
class _GridSteps(Climber):
    """The point moves freely, by the gradient at its rounded form."""

    def query(self, state: Climb, step: int) -> Tensor:
        return _on_grid(self.norm, state.x, state.point, self.radius)

    def move(self, state: Climb, step: int) -> Climb:
        corner = self.norm.vertex(state.x, state.gradient, self.radius)
        return state._replace(point=state.point.lerp(corner, 0.02 if self.norm.sparse else 0.1))


def search_grid(arena: Arena, points: Tensor) -> Tensor:
    """Propose 8-bit images at and near the counterexamples `points`. Returns which samples got one that is valid."""
    if arena.threat.is_ball:
        x = arena.x.view(-1, *arena.shape)
        fits = arena.threat_model.contains(x, rounded(points).view_as(x))
        arena.submit(arena.rows[fits], rounded(points)[fits])
        rivals_at = rivals(arena.logits(arena.rows, points), arena.labels).argmax(1)
        rule = _GridSteps(_STEPS, arena.norm, arena.radius)
        for rows in arena.batches(arena.rows):
            ascend(arena, rule, rule.begin(arena.x[rows], points[rows]), rows, targeted_margin, rivals_at[rows])
    else:
        arena.submit(arena.rows, rounded(points))
    # The verifier moves a point that lies outside the threat, and so off the grid.
    return arena.fooled & ((arena.counterexamples - rounded(arena.counterexamples)).abs().amax(1) < 1e-6)
