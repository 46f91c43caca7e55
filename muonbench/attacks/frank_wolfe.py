"""A few Frank–Wolfe steps from the optimum of a linear model, which on a linear network is the exact one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.ascent import Best, ascend
from muonbench.attacks.pairs import Pairs
from muonbench.attacks.projected import Climb, Climber


@dataclass(frozen=True)
class _FrankWolfe(Climber):
    """Each step goes part of the way to the best corner of ball ∩ box for the present gradient."""

    def move(self, state: Climb, step: int) -> Climb:
        corner = self.norm.vertex(state.x, state.gradient, self.radius)
        return state._replace(point=torch.lerp(state.point, corner, 2 / (step + 2)))


def frank_wolfe(arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
    rule = _FrankWolfe(steps, arena.norm, arena.radii(pairs.rows))
    start = rule.begin(arena.x[pairs.rows], pairs.point)
    end = ascend(arena, rule, start, pairs.rows, targeted_margin, pairs.targets)
    return Best(end.best_loss, end.best)
