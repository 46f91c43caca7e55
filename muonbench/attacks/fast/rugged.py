"""Searches for rugged loss surfaces, on which the gradient at a point says little about the rest of the ball.

`fast` gives them to its closest survivors. None is registered, as each starts from what the race has found.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import Context
from muonbench.arena.backward_passes import fading_soft_relu
from muonbench.arena.losses import carlini_wagner, cross_entropy, targeted_margin
from muonbench.attacks.apgd_step import continue_apgd
from muonbench.attacks.ascent import StepRule, ascend
from muonbench.attacks.base import Attack, Count, Stage
from muonbench.attacks.frank_wolfe import towards
from muonbench.attacks.pairs import Pairs
from muonbench.attacks.square import random_search
from muonbench.threats.norm import Norm, Radius, gaussian

_RIVAL, _ANY = -2, -1
_AIMS = (_RIVAL, _ANY, 0, _RIVAL, 1, 2, _RIVAL, _ANY, 3, 0, 1, 4, _RIVAL, 5, 2, 6, _ANY, 7, 8)
"""What each start aims at: the class that has come nearest so far, any wrong class, or the n-th likeliest."""
_GRIDS = ((1, None), (4, 4), (None, 1), (7, 7), (None, None), (2, 2), (14, 14))
"""The rows and columns of each start's random pattern; None is one for each pixel."""
_MOMENTUM, _FIRST_STEP, _LAST_STEP = 0.8, 0.5, 0.02
_SMOOTHED_SHARE = 0.75
"""Of the steps. The smoothing fades over these, and the rest climb the model's own loss."""
_FIRST_WIDTH = 0.3


def _aimed_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    targeted = targeted_margin(logits, labels, targets.clamp_min(0))
    return torch.where(targets == _ANY, cross_entropy(logits, labels, targets), targeted)


def _patterned_start(arena: Arena, start: int) -> Tensor:
    """A corner of ball ∩ box in the direction of random stripes or blocks, to which convolutions respond strongly."""
    channels, *size = arena.shape
    grid = [min(side, cells or side) for side, cells in zip(size, _GRIDS[start % len(_GRIDS)], strict=True)]
    pattern = gaussian(arena.noise(arena.rows, channels * grid[0] * grid[1], "pattern", start))
    return arena.norm.vertex(arena.x, F.interpolate(pattern.view(-1, channels, *grid), size).flatten(1), arena.radius)


class _Smoothed(NamedTuple):
    x: Tensor
    point: Tensor
    direction: Tensor
    shift: Tensor
    """Noise of the size of the ball."""
    best_loss: Tensor


@dataclass(frozen=True)
class _SmoothedSteps(StepRule[_Smoothed]):
    norm: Norm
    radius: Radius
    steps: int
    soft_relu: bool

    def begin(self, x: Tensor, point: Tensor, shift: Tensor) -> _Smoothed:
        return _Smoothed(x, point, torch.zeros_like(point), shift, torch.full_like(x[:, 0], -torch.inf))

    def _strength(self, step: int) -> float:
        return max(0.0, 1 - step / (_SMOOTHED_SHARE * (self.steps + 1)))

    def wants_gradient(self, step: int) -> bool:
        return True

    def is_inside(self, step: int) -> bool:
        return self.soft_relu or not self._strength(step)

    def smoothing(self, step: int) -> Context | None:
        return fading_soft_relu(_FIRST_WIDTH, step / (self.steps + 1)) if self.soft_relu else None

    def query(self, state: _Smoothed, step: int) -> Tensor:
        if self.is_inside(step):
            return state.point
        # Rotating one draw of noise gives each pixel a fresh value, for far less than a new draw costs.
        return state.point.add(state.shift.roll(37 * step, 1), alpha=self._strength(step)).clamp_(0, 1)

    def accept(self, state: _Smoothed, step: int, loss: Tensor, gradient: Tensor) -> _Smoothed:
        unit = gradient / gradient.abs().sum(1, keepdim=True).clamp_min(1e-30)
        best = state.best_loss.maximum(loss) if self.is_inside(step) else state.best_loss
        return state._replace(direction=_MOMENTUM * state.direction + unit, best_loss=best)

    def move(self, state: _Smoothed, step: int) -> _Smoothed:
        length = _LAST_STEP + _FIRST_STEP * (1 - (step - 1) / (self.steps + 1))
        corner = self.norm.vertex(state.x, state.direction, self.radius)
        return state._replace(point=torch.lerp(state.point, corner, length))


def soft_ascent(arena: Arena, pairs: Pairs, start: Tensor, steps: int) -> Tensor:
    """The highest losses of a run with momentum, in which ReLUs start with the gradient of a softplus."""
    x, rule = arena.x[pairs.rows], _SmoothedSteps(arena.norm, arena.radii(pairs.rows), steps, soft_relu=True)
    return ascend(arena, rule, rule.begin(x, start, x[:, :0]), pairs.rows, targeted_margin, pairs.targets).best_loss


class SmoothedAscent(Attack):
    """Short Frank–Wolfe runs with momentum from patterned starts, on a smoothed loss.

    The loss is smoothed by taking each gradient at a randomly displaced point or, with `soft_relu`, by giving ReLUs
    the gradient of a softplus.
    """

    starts: Count
    steps: Count = 25
    first_start: int = 0
    """The number of the first start, which sets its noise and its aim."""
    soft_relu: bool = False

    def run(self, arena: Arena) -> None:
        likely, numbers = arena.likely_targets(max(_AIMS) + 1), range(self.first_start, self.first_start + self.starts)
        aims = {_RIVAL: arena.ledger.rival.clone(), _ANY: torch.full_like(arena.labels, _ANY)}
        chosen = [_AIMS[number % len(_AIMS)] for number in numbers]
        targets = torch.cat([aims[aim] if aim < 0 else likely[:, aim % likely.shape[1]] for aim in chosen])
        points = torch.cat([_patterned_start(arena, number) for number in numbers])
        rows = arena.rows.repeat(self.starts)
        salt = torch.tensor(numbers, device=rows.device).repeat_interleave(len(arena.rows))
        for batch in arena.batches(rows):
            self._ascend(arena, rows[batch], points[batch], targets[batch], salt[batch])

    def _ascend(self, arena: Arena, rows: Tensor, point: Tensor, targets: Tensor, salt: Tensor) -> None:
        noise = arena.noise(rows, point.shape[1], "smoothing", salt=salt)
        shift = arena.norm.random_start(torch.full_like(point, 0.5), arena.radius, noise) - 0.5
        rule = _SmoothedSteps(arena.norm, arena.radius, self.steps - 1, self.soft_relu)
        no_gradient = arena.no_gradient.clone()
        ascend(arena, rule, rule.begin(arena.x[rows], point, shift), rows, _aimed_loss, targets)
        arena.no_gradient = no_gradient  # A flat spot at a random corner is no fault of the model's gradients.


class LinearStep(Attack):
    """One step towards the class that has come nearest. On a linear model it gives the lowest margin exactly."""

    def run(self, arena: Arena) -> None:
        deque(towards(arena, arena.rows, arena.ledger.rival.clamp_min(0)[:, None], steps=1), maxlen=0)


class PolishedSquare(Attack):
    """Square, and then APGD from the best point that it found."""

    queries: Count
    steps: int = 0
    """Of APGD."""
    attempt: int = 0

    def stages(self) -> list[Stage]:
        return [Stage("", self.run, black_box=True)]

    def run(self, arena: Arena) -> None:
        arena.clean_logits()
        no_gradient, together = arena.no_gradient.clone(), 1 + self.queries // 1000
        for rows in arena.batches(arena.rows):
            best = random_search(arena, rows, self.queries, "polished", self.attempt, together=together)
            if self.steps:
                continue_apgd(arena, rows, best, carlini_wagner, arena.labels[rows], self.steps)
        arena.no_gradient = no_gradient
