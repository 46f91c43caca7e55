"""Projected gradient ascent with a fixed step, on cross-entropy or on the Carlini–Wagner margin."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from muonbench.arena import losses
from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import ascend
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.projected import Climb, Climber
from muonbench.plugins import register_attack

_SPARSE_SHARE = 0.01


@dataclass(frozen=True)
class _FixedSteps(Climber):
    step_size: float
    judged: bool

    def is_inside(self, step: int) -> bool:
        return self.judged

    def move(self, state: Climb, step: int) -> Climb:
        support = torch.full_like(state.x[:, :1], _SPARSE_SHARE * state.x.shape[1])
        point = state.point.add(self.norm.ascent(state.gradient, support), alpha=self.step_size * float(self.radius))
        return state._replace(point=self.norm.project(state.x, point, self.radius))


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
        rule = _FixedSteps(self.steps, arena.norm, arena.radius, self.step_size, judged)
        for restart in range(self.restarts):
            for rows in arena.batches(arena.rows):
                start = rule.begin(arena.x[rows], arena.random_start(rows, "pgd", self.loss, restart))
                end = ascend(arena, rule, start, rows, getattr(losses, self.loss), arena.labels[rows])
                better = end.best_loss > best_loss[rows]
                best[rows[better]], best_loss[rows[better]] = end.best[better], end.best_loss[better]
        return best


@register_attack("cw")
class CW(PGD):
    """PGD on the Carlini–Wagner margin."""

    loss: ClassVar[str] = "carlini_wagner"
