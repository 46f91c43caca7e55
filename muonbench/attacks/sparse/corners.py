"""Gradient steps that choose both the pixels and their colours."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import Context
from muonbench.arena.losses import targeted_margin
from muonbench.arena.soft_relu import fading_soft_relu
from muonbench.attacks.ascent import Best, StepRule, ascend, choose
from muonbench.attacks.pairs import Pairs
from muonbench.threats.sparse import SparseThreat

_MOMENTUM, _SOFT_WIDTH = 0.5, 0.3
_SHRINKING = 0.6
"""The share of the steps after which the threat has its true size."""


class _State(NamedTuple):
    x: Tensor
    point: Tensor
    colours: Tensor
    """What each pixel would become if it were chosen."""
    direction: Tensor
    """A running mean of the gradients."""
    share: Tensor
    """The share of its new colour that each pixel has taken."""
    fixed: Tensor
    """The pixels that may change, or none if the steps may choose them."""
    mask: Tensor
    """The arena's, or empty without one."""
    best: Tensor
    best_loss: Tensor


@dataclass(frozen=True)
class CornerSteps(StepRule[_State]):
    """Colours move towards the corner of the colour cube that the mean gradient favours, and the best pixels take them.

    One gradient says little about a change across the whole box. The mean over the points that were tried says more.
    """

    threat: SparseThreat
    shape: tuple[int, int, int]
    steps: int
    reach: float = 1.0
    """The steps start under a threat that is so many times as large, and then drop the pixels that help least."""
    blend: float = 1.0
    """Until then, pixels fade in and out at this rate, so that several places can be tried at once."""
    soft: bool = False
    """Whether ReLUs start with the gradient of a softplus."""

    def _excess(self, step: int) -> float:
        return max(0.0, 1 - (step - 1) / (_SHRINKING * self.steps)) if self.reach > 1 and step else 0.0

    def is_inside(self, step: int) -> bool:
        return not self._excess(step)

    def smoothing(self, step: int) -> Context | None:
        return fading_soft_relu(_SOFT_WIDTH, step / self.steps) if self.soft else None

    def accept(self, state: _State, step: int, loss: Tensor, gradient: Tensor) -> _State:
        loss = loss if self.is_inside(step) else state.best_loss
        better = loss > state.best_loss
        state = state._replace(
            best=choose(better[:, None], state.point, state.best), best_loss=loss.maximum(state.best_loss)
        )
        if not len(gradient):
            return state
        unit = gradient / gradient.abs().sum(1, keepdim=True).clamp_min(1e-30)
        return state._replace(direction=_MOMENTUM * state.direction + unit)

    def move(self, state: _State, step: int) -> _State:
        corner = torch.where(state.direction == 0, state.colours, (state.direction > 0).to(state.x))
        colours = torch.lerp(state.colours, corner, 1 - 0.9 * (step - 1) / self.steps)
        gains = (state.direction * (colours - state.x)).view(-1, *self.shape).sum(1, keepdim=True)
        threat = self.threat.enlarged(1 + (self.reach - 1) * self._excess(step), self.shape)
        # A threat that is still too large may reach beyond the mask, where no pixel has a gain.
        chosen = threat.support_within(gains, state.mask if state.mask.numel() and self.is_inside(step) else None)
        support = torch.where(state.fixed.flatten(1).any(1).view(-1, 1, 1, 1), state.fixed, chosen)
        share = support.to(gains) if self.is_inside(step) else torch.lerp(state.share, support.to(gains), self.blend)
        point = torch.lerp(state.x.view(-1, *self.shape), colours.view(-1, *self.shape), share)
        return state._replace(colours=colours, share=share, point=point.flatten(1))


def climb(arena: Arena, pairs: Pairs, start: Tensor, rule: CornerSteps, fixed: Tensor | None = None) -> Best:
    """The best points that `rule` reaches from `start`. `fixed` is a mask of the pixels to keep to."""
    x = arena.x[pairs.rows]
    if fixed is None:
        fixed = x.new_zeros(len(x), 1, *arena.shape[1:], dtype=torch.bool)
    nothing = torch.full_like(pairs.loss, -torch.inf)
    mask = arena.mask_of(pairs.rows)
    mask = fixed[:, :0] if mask is None else mask
    state = _State(x, start, start, torch.zeros_like(x), torch.zeros_like(fixed).to(x), fixed, mask, start, nothing)
    end = ascend(arena, rule, state, pairs.rows, targeted_margin, pairs.targets)
    return Best(end.best_loss, end.best)


@dataclass(frozen=True)
class Corners:
    """A `Search`. `CornerSteps` explains its fields."""

    reach: float = 1.0
    blend: float = 1.0
    soft: bool = False
    restarts: bool = True
    """Whether it starts from random pixels, and not from the best point."""

    def __call__(self, arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
        start = arena.random_start(pairs.rows, "corners", salt=salt) if self.restarts else pairs.point
        threat = cast(SparseThreat, arena.threat_model)
        return climb(arena, pairs, start, CornerSteps(threat, arena.shape, steps, self.reach, self.blend, self.soft))
