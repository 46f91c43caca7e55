"""The smallest perturbation that fools the model, within the radius.

A linear model of the network gives the likeliest class's distance, which is exact if the network is linear. Gradient
steps follow in a ball that shrinks while the point is adversarial and grows while it is not, as in FMN
(arXiv:2102.12827). The race then looks for other classes and other optima just inside that distance.
Each point is submitted, so every distance is that of a verified counterexample.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import Context
from muonbench.arena.losses import rivals, targeted_margin
from muonbench.arena.soft_relu import fading_soft_relu
from muonbench.attacks.ascent import StepRule, ascend
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.dormancy import softness_factor
from muonbench.attacks.fast.courses import Course
from muonbench.attacks.fast.race import Race
from muonbench.attacks.projected import dense_step, sparse_unit
from muonbench.runtime.randomness import derive_seed
from muonbench.threats.l2 import L2
from muonbench.threats.norm import Norm, Radius

_INSIDE = 0.99
"""The share of a known distance within which the race searches."""
_ROUNDS = 3
_SPARSE_ROUNDS = 6
"""The most rounds of that race. Its limits alone would let each sample into every round."""
_BISECTIONS = 14
_PULLS = 8
"""So many bisections find the boundary on the last quarter of a line to a thousandth of its length."""
_SMALLEST = 1e-6
"""As a share of the radius: the lower end of the bisection."""
_OVERSHOOT = 1.002
_FIRST_SHRINK, _LAST_SHRINK = 0.1, 0.001
_MOMENTUM = 0.5
_SOFT_WIDTH, _SOFT_SHARE = 0.3, 0.6
"""ReLUs start with the gradient of a softplus this wide, and have their own after this share of the steps."""
_FIRST_STEP, _LAST_STEP = 1.0, 0.01
"""As shares of the ball's radius."""


class _Pairs(NamedTuple):
    """(sample, target) pairs, each with a point in a ball of its own."""

    rows: Tensor
    targets: Tensor
    clean_loss: Tensor
    radius: Tensor
    """(pairs, 1)."""
    point: Tensor


def _linear_distance(arena: Arena, x: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
    """The least radius at which `value` + `gradient`·δ reaches 0 in ball ∩ box, as (batch, 1).

    Beyond the arena's radius it is extrapolated, which still orders the classes.
    """

    def gain(radius: Tensor) -> Tensor:
        return (gradient * (arena.norm.vertex(x, gradient, radius) - x)).sum(1, keepdim=True)

    needed, high = -value[:, None], torch.full_like(x[:, :1], arena.radius)
    low, most = _SMALLEST * high, gain(high)
    for _ in range(_BISECTIONS):
        middle = (low * high).sqrt()
        enough = gain(middle) >= needed
        low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
    return torch.where(most >= needed, high, (arena.radius * needed / most.clamp_min(1e-30)).clamp_max(1e30))


def _linear_solution(arena: Arena, rows: Tensor, targets: Tensor) -> _Pairs:
    x = arena.x[rows]
    value, gradient = arena.look(rows, x, targeted_margin, targets, inside=False)
    radius = (_OVERSHOOT * _linear_distance(arena, x, value, gradient)).clamp_max(arena.radius)
    return _Pairs(rows, targets, value, radius, arena.norm.vertex(x, gradient, radius))


class _Descent(NamedTuple):
    x: Tensor
    clean_loss: Tensor
    point: Tensor
    direction: Tensor
    radius: Tensor
    best: Tensor
    best_radius: Tensor


@dataclass(frozen=True)
class _ShrinkingBall(StepRule[_Descent]):
    norm: Norm
    largest: float
    steps: int
    slack: float
    softness: Radius | None

    def _fading(self, step: int) -> float:
        return (1 + math.cos(math.pi * step / (self.steps + 1))) / 2

    def is_inside(self, step: int) -> bool:
        return False

    def smoothing(self, step: int) -> Context | None:
        if self.softness is None:
            return None
        return fading_soft_relu(self.softness, step / (self.steps + 1), _SOFT_SHARE)

    def accept(self, state: _Descent, step: int, loss: Tensor, gradient: Tensor) -> _Descent:
        size, adversarial = self.norm.size(state.point - state.x)[:, None], (loss > self.slack)[:, None]
        nearer = adversarial & (size < state.best_radius)
        best, best_radius = torch.where(nearer, state.point, state.best), torch.where(nearer, size, state.best_radius)
        shrink = _LAST_SHRINK + (_FIRST_SHRINK - _LAST_SHRINK) * self._fading(step) ** 2
        # Until it has crossed the boundary, the ball grows to where the loss would reach 0 at its mean rate so far.
        secant = (state.clean_loss / (state.clean_loss - loss).clamp_max(-1e-30)).clamp(1, 2)[:, None]
        growth = torch.where(best_radius.isinf(), secant, 1.0) * (1 + shrink)
        radius = torch.where(adversarial, state.radius.minimum(best_radius) * (1 - shrink), state.radius * growth)
        direction = _MOMENTUM * state.direction + L2().ascent(gradient, gradient) if len(gradient) else state.direction
        return state._replace(
            direction=direction, radius=radius.clamp_max(self.largest), best=best, best_radius=best_radius
        )

    def move(self, state: _Descent, step: int) -> _Descent:
        x, _, point, direction, radius, *_ = state
        length = _LAST_STEP + _FIRST_STEP * self._fading(step - 1)
        if self.norm.sparse:
            point = dense_step(self.norm, x, point, direction, 3 * length * sparse_unit(radius), radius)
        else:
            point = self.norm.project(x, point + self.norm.ascent(direction, direction) * (length * radius), radius)
        return state._replace(point=point)


def _descend(arena: Arena, pairs: _Pairs, steps: int, soft: bool) -> None:
    """Submits the nearest adversarial point that each pair meets."""
    rows, targets, clean_loss, radius, point = pairs
    softness = _SOFT_WIDTH * softness_factor(arena, radius) if soft else None
    rule = _ShrinkingBall(arena.norm, arena.radius, steps - 1, arena.model.slack, softness)
    unknown = torch.full_like(radius, torch.inf)
    start = _Descent(arena.x[rows], clean_loss, point, torch.zeros_like(point), radius, point, unknown)
    end = ascend(arena, rule, start, rows, targeted_margin, targets, shrink=False)
    found = end.best_radius.isfinite()
    arena.submit(rows[found[:, 0]], end.best[found[:, 0]], nearer=True)


class _RaceForNearer(Race):
    """Every sample is close to falling here, so the later rounds are kept for those with a rugged network."""

    def course(self, arena: Arena) -> Course:
        course = super().course(arena)
        return course if arena.norm.sparse else replace(course, only_if_rugged=course.searches[1:])


class MinimumNorm(Attack):
    """Runs after a suite, on the samples that it has fooled."""

    steps: Count = 30
    """The number of steps of each descent."""
    races: Count = 6
    """The most times that the race looks for a nearer counterexample."""

    def run(self, arena: Arena) -> None:
        for rows in arena.rows.split(arena.model.batch_size):
            start = _linear_solution(arena, rows, arena.likely_targets(1)[rows, 0])
            arena.submit(rows, start.point, nearer=True)
            _descend(arena, start, self.steps, soft=True)
        rows = arena.rows
        for attempt in range(self.races):
            rows = self._race_for_nearer(arena, rows, attempt)
            if not len(rows):
                break
        self._pull_in(arena)

    def _race_for_nearer(self, arena: Arena, rows: Tensor, attempt: int) -> Tensor:
        """Races just inside each sample's distance, and descends from what it finds. Returns the samples that fell."""
        known = arena.ledger.distance[rows]
        inner = arena.narrowed(rows, (_INSIDE * known).clamp_max(arena.radius))
        inner.seed = derive_seed(arena.seed, "curve", attempt)
        _RaceForNearer(rounds=_SPARSE_ROUNDS if arena.norm.sparse else _ROUNDS).run(inner)
        arena.errored[rows] |= inner.errored
        fallen = inner.fooled.nonzero()[:, 0]
        for places in fallen.split(arena.model.batch_size) if len(fallen) else ():
            samples = rows[places]
            points = inner.counterexamples[places]
            arena.submit(samples, points, nearer=True)
            targets = rivals(arena.logits(samples, points), arena.labels[samples]).argmax(1)
            linear = _linear_solution(arena, samples, targets)
            arena.submit(samples, linear.point, nearer=True)
            nearest = linear._replace(radius=arena.ledger.distance[samples, None], point=arena.counterexamples[samples])
            _descend(arena, nearest, self.steps, soft=False)
        return rows[fallen]

    def _pull_in(self, arena: Arena) -> None:
        """Bisect the line from each image to its counterexample."""
        rows = arena.rows[arena.fooled]
        x, far = arena.x[rows], arena.counterexamples[rows]
        low, high = torch.full_like(x[:, :1], 0.75), torch.ones_like(x[:, :1])
        for _ in range(_PULLS):
            middle = (low + high) / 2
            fools = arena.submit(rows, torch.lerp(x, far, middle), nearer=True)[:, None]
            low, high = torch.where(fools, low, middle), torch.where(fools, middle, high)
