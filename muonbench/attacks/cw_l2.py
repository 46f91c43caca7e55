"""The minimum-norm L2 attack of Carlini and Wagner (arXiv:1608.04644)."""

from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.ascent import StepRule, ascend, choose
from muonbench.attacks.base import Attack, Count
from muonbench.plugins import register_attack


class _State(NamedTuple):
    x: Tensor
    constant: Tensor
    point: Tensor
    nearest: Tensor
    distance: Tensor


class _AdamSteps(StepRule[_State]):
    """Adam on a latent image, whose tanh lies in the box."""

    def __init__(self, x: Tensor, steps: int, lr: float) -> None:
        self.steps, self.latent = steps, torch.atanh((2 * x - 1) * (1 - 1e-3))
        self.optimizer = torch.optim.Adam([self.latent], lr=lr)

    def is_inside(self, step: int) -> bool:
        return False

    def move(self, state: _State, step: int) -> _State:
        self.optimizer.step()
        return state._replace(point=(self.latent.tanh() + 1) / 2)

    def accept(self, state: _State, step: int, loss: Tensor, gradient: Tensor) -> _State:
        change = state.point - state.x
        length = torch.linalg.vector_norm(change, dim=1)
        if len(gradient):
            pull = 2 * change - state.constant * (loss <= 0)[:, None] * gradient
            self.latent.grad = pull * (1 - self.latent.tanh().square()) / 2
        nearer = (loss > 0) & (length < state.distance)
        nearest = choose(nearer[:, None], state.point, state.nearest)
        return state._replace(nearest=nearest, distance=length.where(nearer, state.distance))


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
        rule = _AdamSteps(x, self.steps - 1, self.lr)
        start = rule.move(_State(x, constant, x, x, torch.full_like(x[:, 0], torch.inf)), 0)
        end = ascend(arena, rule, start, rows, carlini_wagner, arena.labels[rows], shrink=False)
        arena.submit(rows, end.nearest)
        return end.distance.isfinite()
