"""Gradient steps that choose both the pixels and their colours, and the pairs that a race of such steps keeps."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import Context
from muonbench.arena.backward_passes import fading_soft_relu
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.ascent import StepRule, ascend, choose, joined, select
from muonbench.attacks.frank_wolfe import RANKED_CLASSES, forecasts
from muonbench.attacks.linearisation import candidate_classes, likeliest_class
from muonbench.attacks.pairs import Pairs, best_of_each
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
    """Of its new colour, that each pixel has taken."""
    fixed: Tensor
    """The pixels that may change, or none if the steps may choose them."""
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
        support = torch.where(state.fixed.flatten(1).any(1).view(-1, 1, 1, 1), state.fixed, threat.support(gains))
        share = support.to(gains) if self.is_inside(step) else torch.lerp(state.share, support.to(gains), self.blend)
        point = torch.lerp(state.x.view(-1, *self.shape), colours.view(-1, *self.shape), share)
        return state._replace(colours=colours, share=share, point=point.flatten(1))


def climb(arena: Arena, pairs: Pairs, steps: int, start: Tensor, fixed: Tensor | None = None, **options: Any) -> Pairs:
    """`pairs` at the best points that so many steps from `start` reach. `fixed` is a mask of the pixels to keep to."""
    rule = CornerSteps(cast(SparseThreat, arena.threat_model), arena.shape, steps, **options)
    point, loss = pairs.point.clone(), pairs.loss.clone()
    for batch in arena.batches(pairs.rows):
        x, own = arena.x[pairs.rows[batch]], start[batch]
        held = x.new_zeros(len(x), 1, *arena.shape[1:], dtype=torch.bool) if fixed is None else fixed[batch]
        begun = _State(x, own, own, torch.zeros_like(x), torch.zeros_like(held).to(x), held, point[batch], loss[batch])
        end = ascend(arena, rule, begun, pairs.rows[batch], targeted_margin, pairs.targets[batch])
        point[batch], loss[batch] = end.best, end.best_loss
    return pairs._replace(point=point, loss=loss)


def _tried(arena: Arena, pairs: Pairs) -> Pairs:
    loss = arena.look(pairs.rows, pairs.point, targeted_margin, pairs.targets, gradient=False)[0]
    return pairs._replace(loss=loss)


def opening(arena: Arena, targets: int) -> Pairs:
    """The pairs of each sample with its most promising classes, at their linear optima. On a linear model that
    is exact."""
    length = (cast(SparseThreat, arena.threat_model).most_pixels() * arena.shape[0]) ** 0.5
    likeliest = likeliest_class(arena)
    found = [_tried(arena, joined(list(forecasts(arena, arena.rows, likeliest))))]
    # A few samples at a time, as each may have a hundred pairs.
    for rows in arena.rows[~arena.fooled].split(max(1, arena.model.batch_size // 8)) if not arena.fooled.all() else ():
        if (wanted := candidate_classes(arena, rows, max(RANKED_CLASSES, targets), length) & ~likeliest[rows]).any():
            pairs = joined(list(forecasts(arena, rows, wanted)))
            found.append(_tried(arena, best_of_each(arena, pairs, max(1, targets - 1))))
    return joined(found)


def in_doubt(arena: Arena, pairs: Pairs, limit: float, count: int) -> Pairs:
    """Of each sample's `count` best pairs, those whose margin ratio is under `limit`."""
    best = best_of_each(arena, pairs, count)
    return select(best, (best.margin_ratio < limit).nonzero()[:, 0])


def with_better(pairs: Pairs, found: Pairs) -> Pairs:
    """`pairs`, with those that have the sample and the target of one of `found` replaced by it."""
    old, new = (each.rows * 2**32 + each.targets for each in (pairs, found))
    return joined([select(pairs, (~torch.isin(old, new)).nonzero()[:, 0]), found])


def random_start(arena: Arena, rows: Tensor, *key: int | str, salt: Tensor | int = 0) -> Tensor:
    """Random corners of the colour cube, on random pixels."""
    x = arena.x[rows].view(-1, *arena.shape)
    noise = arena.noise(rows, x[0].numel() + x[0, 0].numel(), *key, salt=salt).view(len(x), -1, *arena.shape[1:])
    support = cast(SparseThreat, arena.threat_model).support(noise[:, :1])
    return torch.where(support, noise[:, 1:].round(), x).flatten(1)
