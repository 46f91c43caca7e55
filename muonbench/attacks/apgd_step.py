"""APGD as a map from state to state (Croce and Hein: arXiv:2003.01690, and arXiv:2103.01208 for sparse norms).

Every tensor is batch-first and nothing here reads a value back to the host. Training runs the step a fixed number
of times at a fixed shape; evaluation slices the state down to the survivors between steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.norms.base import Norm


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

    def select(self, keep: Tensor) -> "State":
        return State(*(tensor[keep] for tensor in self))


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


def _choose(flag: Tensor, new: Tensor, old: Tensor) -> Tensor:
    # Exact for finite values, and on a CPU three times as fast as `where` over whole images.
    return torch.lerp(old, new, flag.to(old.dtype))


def _changed(x: Tensor, point: Tensor) -> Tensor:
    return (point - x).ne_(0).sum(1, keepdim=True)


@dataclass(frozen=True)
class Stepper:
    norm: Norm
    radius: float
    first_step: float = 1.0
    """As a share of APGD's own, which crosses the ball."""

    def start(self, x: Tensor, point: Tensor, loss: Tensor, gradient: Tensor, share: float | None) -> State:
        """`share` of the pixels move in the first sparse step; None goes on from the support of `point`."""
        loss = loss[:, None]
        ones = torch.ones_like(loss)
        support = _changed(x, point) if share is None else ones * x.shape[1]
        width = support / 1.5 if share is None else support * share
        step_size = ones * self.radius * self.first_step * (1 if self.norm.sparse else 2)
        return State(
            x,
            point,
            point,
            gradient,
            point,
            gradient,
            loss,
            loss,
            step_size,
            0 * ones,
            -torch.inf * ones,
            support,
            width,
        )

    def propose(self, state: State, first: bool) -> Tensor:
        """The next point to look at."""
        step = self.norm.ascent(state.gradient, state.width)
        point = self.norm.project(state.x, torch.addcmul(state.point, step, state.step_size), self.radius)
        if first or self.norm.sparse:
            return point
        # point + 0.75·(step taken) + 0.25·(last move)
        blend = torch.lerp(point, state.previous, 0.25).add_(state.point - state.previous, alpha=0.5)
        return self.norm.project(state.x, blend, self.radius)

    def accept(self, state: State, point: Tensor, loss: Tensor, gradient: Tensor, window: int) -> State:
        """Move to `point`. A `window` above 0 makes this step a checkpoint."""
        loss = loss[:, None]
        better = loss > state.best_loss
        state = state._replace(
            point=point,
            previous=state.point,
            gradient=gradient,
            best=_choose(better, point, state.best),
            best_gradient=_choose(better, gradient, state.best_gradient),
            loss=loss,
            best_loss=torch.where(better, loss, state.best_loss),
            gains=state.gains + (loss > state.loss),
        )
        if not window:
            return state
        state, back = self._adapt_sparsity(state) if self.norm.sparse else self._halve_if_stuck(state, window)
        return state._replace(
            point=_choose(back, state.best, state.point), gradient=_choose(back, state.best_gradient, state.gradient)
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


def finite(loss: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """A NaN loss is never the best, and a NaN gradient moves nothing."""
    return loss.nan_to_num(-torch.inf, torch.inf, -torch.inf), gradient.nan_to_num(0.0, 1e30, -1e30)
