"""A few Frank–Wolfe steps towards each likely target class. On a linear model the first is the exact optimum."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.ascent import ascend
from muonbench.attacks.linearisation import candidate_classes, linearised
from muonbench.attacks.pairs import Pairs
from muonbench.attacks.projected import Climb, Climber

RANKED_CLASSES = 100


def frank_wolfe(arena: Arena, targets: int = 9, steps: int = 3) -> Iterator[Pairs]:
    """The pairs of each sample with its `targets` most promising classes, a batch at a time."""
    rows, chosen = arena.rows, arena.likely_targets(targets + 1)
    if chosen.shape[1] > targets:
        # Ranking takes a pass for each class, which a sample that falls to the likeliest one can do without.
        deque(towards(arena, rows, chosen[:, :1], steps), maxlen=0)
        rows = rows[~arena.fooled]
        if not len(rows):
            return
        chosen = _nearest_targets(arena, rows, targets)
    yield from towards(arena, rows, chosen, steps)


def _nearest_targets(arena: Arena, rows: Tensor, count: int) -> Tensor:
    """The classes that a linear model of the network puts nearest (after MALT, arXiv:2407.02240)."""
    wanted = candidate_classes(
        arena, rows, max(RANKED_CLASSES, count), arena.radius * arena.norm.l2_bound(arena.x.shape[1])
    )
    reached = torch.full(wanted.shape, -torch.inf, device=wanted.device)
    for pairs in forecasts(arena, rows, wanted):
        reached[torch.searchsorted(rows, pairs.rows), pairs.targets] = pairs.loss
    return reached.topk(count).indices


@dataclass(frozen=True)
class _FrankWolfe(Climber):
    """Each step goes part of the way to the best corner of ball ∩ box for the present gradient."""

    taken: int = 0
    """The steps that led to the start."""

    def move(self, state: Climb, step: int) -> Climb:
        corner = self.norm.vertex(state.x, state.gradient, self.radius)
        return state._replace(point=torch.lerp(state.point, corner, 2 / (self.taken + step + 1)))


def forecasts(arena: Arena, rows: Tensor, wanted: Tensor) -> Iterator[Pairs]:
    """Each pair in the mask `wanted` at the optimum of the network's linear model, with the loss of that model."""
    for places, classes, value, gradient in linearised(arena, rows, wanted):
        paired = rows[places]
        point = arena.vertex(paired, gradient)
        yield Pairs(paired, classes, value, value + (gradient * (point - arena.x[paired])).sum(1), point)


def after_steps(arena: Arena, forecast: Pairs, steps: int) -> Pairs:
    """At the best point within so many steps from their linear optima, with the network's own loss there."""
    loss, point = forecast.clean_loss.clone(), forecast.point.clone()
    for batch in arena.batches(forecast.rows):
        rows = forecast.rows[batch]
        rule = _FrankWolfe(steps, arena.norm, arena.radii(rows), taken=1)
        end = ascend(
            arena, rule, rule.begin(arena.x[rows], point[batch]), rows, targeted_margin, forecast.targets[batch]
        )
        loss[batch], point[batch] = end.best_loss.maximum(loss[batch]), end.best
    return forecast._replace(loss=loss, point=point)


def towards(arena: Arena, samples: Tensor, chosen: Tensor, steps: int) -> Iterator[Pairs]:
    """The pairs of `samples` with their `chosen` classes after so many steps, a batch at a time."""
    all_rows, all_targets = samples.repeat(chosen.shape[1]), chosen.T.flatten()
    rule = _FrankWolfe(steps, arena.norm, arena.radius)
    for batch in arena.batches(all_rows):
        rows, classes = all_rows[batch], all_targets[batch]
        x = arena.x[rows]
        end = ascend(arena, rule, rule.begin(x, x), rows, targeted_margin, classes)
        yield Pairs(rows, classes, end.first_loss, end.best_loss, end.best)
