"""APGD as a step rule (Croce and Hein: arXiv:2003.01690, and arXiv:2103.01208 for sparse norms)."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import Loss, targeted_margin
from muonbench.attacks.ascent import Best, StepRule, ascend, choose
from muonbench.attacks.pairs import Pairs
from muonbench.threats.norm import Norm, Radius


class State(NamedTuple):
    x: Tensor
    point: Tensor
    previous: Tensor
    gradient: Tensor
    best: Tensor
    best_gradient: Tensor
    # The rest are (batch, 1).
    loss: Tensor
    best_loss: Tensor
    step_size: Tensor
    gains: Tensor
    """Steps since the last checkpoint that raised the loss."""
    mark: Tensor
    """The best loss at the last checkpoint, or −∞ if the step size was halved there."""
    support: Tensor
    """Pixels that the best point had changed at the last checkpoint."""
    width: Tensor
    """Pixels that a sparse step moves."""


def checkpoints(steps: int, sparse: bool) -> dict[int, int]:
    """The steps after which the step size is reconsidered, each with the length of the window that it closes."""
    window, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    if sparse:
        window = shortest = max(int(0.04 * steps), 1)
    found, step = {}, window
    while step <= steps:
        found[step] = window
        window = max(window - shrink, shortest)
        step += window
    return found


def _changed(x: Tensor, point: Tensor) -> Tensor:
    return (point - x).ne_(0).sum(1, keepdim=True)


@dataclass(frozen=True)
class Stepper(StepRule[State]):
    norm: Norm
    radius: Radius
    steps: int
    first_step: float = 1.0
    """As a share of APGD's own, which crosses the ball."""
    share: float | None = 0.2
    """The share of the pixels that move in the first sparse step. With None, about as many move as the start has
    changed."""
    inside: bool = True
    """False if `radius` is larger than the threat's."""

    @cached_property
    def _windows(self) -> dict[int, int]:
        return checkpoints(self.steps, self.norm.sparse)

    def is_inside(self, step: int) -> bool:
        return self.inside

    def begin(self, x: Tensor, point: Tensor) -> State:
        ones = torch.ones_like(x[:, :1])
        support = _changed(x, point) if self.share is None else ones * x.shape[1]
        width = support / 1.5 if self.share is None else support * self.share
        step_size, lowest = ones * self.radius * self.first_step * (1 if self.norm.sparse else 2), -torch.inf * ones
        return State(x, point, point, point, point, point, lowest, lowest, step_size, 0 * ones, lowest, support, width)

    def move(self, state: State, step: int) -> State:
        uphill = self.norm.ascent(state.gradient, state.width)
        point = self.norm.project(state.x, torch.addcmul(state.point, uphill, state.step_size), self.radius)
        if step > 1 and not self.norm.sparse:
            # point + 0.75·(step taken) + 0.25·(last move)
            blend = torch.lerp(point, state.previous, 0.25).add_(state.point - state.previous, alpha=0.5)
            point = self.norm.project(state.x, blend, self.radius)
        return state._replace(point=point, previous=state.point)

    def accept(self, state: State, step: int, loss: Tensor, gradient: Tensor) -> State:
        loss = loss[:, None]
        if not step:
            return state._replace(gradient=gradient, best_gradient=gradient, loss=loss, best_loss=loss)
        better = loss > state.best_loss
        state = state._replace(
            best=choose(better, state.point, state.best), best_loss=torch.where(better, loss, state.best_loss)
        )
        if step == self.steps:
            return state
        state = state._replace(
            gradient=gradient,
            best_gradient=choose(better, gradient, state.best_gradient),
            loss=loss,
            gains=state.gains + (loss > state.loss),
        )
        if not (window := self._windows.get(step)):
            return state
        state, back = self._adapt_sparsity(state) if self.norm.sparse else self._halve_if_stuck(state, window)
        return state._replace(
            point=choose(back, state.best, state.point), gradient=choose(back, state.best_gradient, state.gradient)
        )

    def _halve_if_stuck(self, state: State, window: int) -> tuple[State, Tensor]:
        stuck = (state.gains <= 0.75 * window) | (state.best_loss <= state.mark)
        return state._replace(
            step_size=torch.where(stuck, state.step_size / 2, state.step_size),
            gains=torch.zeros_like(state.gains),
            mark=torch.where(stuck, -torch.inf, state.best_loss),
        ), stuck

    def _adapt_sparsity(self, state: State) -> tuple[State, Tensor]:
        support = _changed(state.x, state.best)
        sparser = support < 0.95 * state.support
        longest = self.radius * self.first_step
        step_size = torch.where(sparser, longest, (state.step_size / 1.5).clamp_min(self.radius / 10))
        return state._replace(step_size=step_size, support=support, width=support / 1.5), sparser


def restart_apgd(
    arena: Arena, rows: Tensor, loss: Loss, targets: Tensor, steps: int, *key: int | str, salt: Tensor | None = None
) -> Best:
    """APGD from a random start. In a sparse norm the radius goes 3ε, 2ε, ε, so other pixels can win."""
    early = 3 * steps // 10
    phases = [(3, early), (2, early), (1, steps - 2 * early)] if arena.norm.sparse and early else [(1, steps)]
    x, point = arena.x[rows], arena.random_start(rows, *key, salt=targets if salt is None else salt, reach=phases[0][0])
    for phase, (reach, count) in enumerate(phases):
        share = None if phase else Stepper.share
        rule = Stepper(arena.norm, reach * arena.radii(rows), count, share=share, inside=reach == 1)
        state = ascend(arena, rule, rule.begin(x, arena.norm.project(x, point, rule.radius)), rows, loss, targets)
        point = state.best
    return Best(state.best_loss[:, 0], point)


def apgd_search(arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
    """`restart_apgd` as a `Search`."""
    return restart_apgd(arena, pairs.rows, targeted_margin, pairs.targets, steps, "race", salt=salt)
