"""The gradient search in a ball: projected steps that get shorter, on a loss whose smoothing fades.

The gradient at one point of a rugged model says little about the rest of the ball. So the first steps may take it at a
displaced point, through softened ReLUs, or in a larger ball. The last steps climb the true loss in the true ball.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import Context
from muonbench.arena.losses import targeted_margin
from muonbench.arena.soft_relu import fading_soft_relu
from muonbench.attacks.ascent import Best, StepRule, ascend, choose
from muonbench.attacks.dormancy import softness_factor
from muonbench.attacks.pairs import Pairs
from muonbench.attacks.projected import dense_step, sparse_unit
from muonbench.threats.l2 import L2
from muonbench.threats.norm import Norm, Radius

_MOMENTUM = 0.4


@dataclass(frozen=True)
class Anneal:
    """A `Search`."""

    length: float = 1.0
    """The length of the first step, in radii. In a sparse norm, the unit moves as many pixels as the radius across the
    box."""
    softness: float = 0.0
    """ReLUs start with the gradient of a softplus this wide."""
    jitter: float = 0.0
    """The first gradients are taken at random points so many radii away."""
    reach: float = 1.0
    """The first ball, in radii. In a sparse norm, a larger one lets other pixels win."""
    fade: float = 0.65
    """The share of the steps over which those three fade."""
    undone: float | None = None
    """If set, it starts from the best point with this share of its changes undone, and not from a random one."""

    def _start(self, arena: Arena, pairs: Pairs, salt: Tensor) -> Tensor:
        if self.undone is None:
            return arena.random_start(pairs.rows, "anneal", salt=salt, reach=self.reach)
        stays = arena.noise(pairs.rows, arena.x.shape[1], "anneal", salt=salt) >= self.undone
        return pairs.point.where(stays, arena.x[pairs.rows])

    def _shift(self, arena: Arena, rows: Tensor, salt: Tensor) -> Tensor:
        if not self.jitter:
            return arena.x[rows, :0]
        noise = arena.noise(rows, arena.x.shape[1], "jitter", salt=salt)
        change = arena.norm.random_start(torch.full_like(noise, 0.5), arena.radius, noise) - 0.5
        if arena.mask is not None:  # The part of the change that lies in the mask gets the length of the whole.
            change *= (arena.norm.size(change) / arena.norm.size(arena.masked(rows, change)).clamp_min(1e-20))[:, None]
        return change.mul_(self.jitter * arena.radii(rows) / arena.radius)

    def __call__(self, arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        rows = pairs.rows
        start = self._start(arena, pairs, salt)
        nothing = torch.full_like(pairs.loss, -torch.inf)
        state = _State(arena.x[rows], start, torch.zeros_like(start), self._shift(arena, rows, salt), start, nothing)
        radii = arena.radii(rows)
        rule = _Steps(self, arena.norm, radii, steps, self.softness * softness_factor(arena, radii))
        end = ascend(arena, rule, state, rows, targeted_margin, pairs.targets)
        return Best(end.best_loss, end.best)


class _State(NamedTuple):
    x: Tensor
    point: Tensor
    direction: Tensor
    shift: Tensor
    best: Tensor
    best_loss: Tensor


@dataclass(frozen=True)
class _Steps(StepRule[_State]):
    search: Anneal
    norm: Norm
    radius: Radius
    steps: int
    softness: Radius

    def _strength(self, step: int) -> float:
        """The strength of the smoothing."""
        return max(0.0, 1 - step / (self.search.fade * self.steps))

    def is_inside(self, step: int) -> bool:
        return not self._strength(step) or (not self.search.jitter and self.search.reach == 1)

    def smoothing(self, step: int) -> Context | None:
        return fading_soft_relu(self.softness, step / self.steps, self.search.fade) if self.search.softness else None

    def query(self, state: _State, step: int) -> Tensor:
        if not (jitter := self.search.jitter and self._strength(step)):
            return state.point
        # Rotating one draw of noise gives each pixel a fresh value, for far less than a new draw costs.
        return state.point.add(state.shift.roll(37 * step, 1), alpha=jitter).clamp_(0, 1)

    def accept(self, state: _State, step: int, loss: Tensor, gradient: Tensor) -> _State:
        if len(gradient):
            state = state._replace(direction=L2().ascent(gradient, gradient).add_(state.direction, alpha=_MOMENTUM))
        if not self.is_inside(step):
            return state
        best = choose((loss > state.best_loss)[:, None], state.point, state.best)
        return state._replace(best=best, best_loss=loss.maximum(state.best_loss))

    def move(self, state: _State, step: int) -> _State:
        length = self.search.length * (self.steps - step + 0.25) / self.steps
        radius = self.radius * (1 + (self.search.reach - 1) * self._strength(step))
        if self.norm.sparse:
            length = length * sparse_unit(self.radius)  # type: ignore[assignment]
            return state._replace(point=dense_step(self.norm, state.x, state.point, state.direction, length, radius))
        uphill = self.norm.ascent(state.direction, state.direction) * (length * self.radius)
        return state._replace(point=self.norm.project(state.x, uphill.add_(state.point), radius))
