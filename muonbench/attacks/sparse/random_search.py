"""Sparse-RS (Croce et al., arXiv:2006.12834): change a few pixels at random, and keep the change if the loss rises."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.ascent import Best, StepRule, ascend, choose
from muonbench.attacks.pairs import Pairs

Mutation = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From clean images, the best points so far, the steepest pixels there and `DICE` uniform numbers, to new points."""
DICE, _STEEPEST = 32, 48


class Round(NamedTuple):
    queries: int
    limit: float
    """A sample enters while its margin ratio is under this."""
    patience: float
    """It also enters while its margin is under this many times what the last round removed."""


_ROUNDS = (
    Round(40, math.inf, 0),
    Round(120, 0.4, 25),
    Round(300, 0.2, 12),
    Round(800, 0.08, 6),
    Round(2000, 0.03, 4),
    *[Round(3000, 0.01, 3)] * 2,
)


class _Search(NamedTuple):
    x: Tensor
    steepest: Tensor
    dice: Tensor
    point: Tensor
    best: Tensor
    best_loss: Tensor


@dataclass(frozen=True)
class _Mutations(StepRule[_Search]):
    mutate: Mutation
    shape: tuple[int, int, int]
    steps: int

    def wants_gradient(self, step: int) -> bool:
        return False

    def move(self, state: _Search, step: int) -> _Search:
        x, best = (each.view(-1, *self.shape) for each in (state.x, state.best))
        return state._replace(point=self.mutate(x, best, state.steepest, state.dice[:, step - 1]).flatten(1))

    def accept(self, state: _Search, step: int, loss: Tensor, gradient: Tensor) -> _Search:
        better = loss >= state.best_loss  # Equal counts, so that the search walks across plateaus.
        return state._replace(
            best=choose(better[:, None], state.point, state.best), best_loss=loss.maximum(state.best_loss)
        )


def mutated(
    arena: Arena, rows: Tensor, mutate: Mutation, points: Tensor, loss: Tensor, steepest: Tensor, dice: Tensor
) -> Best:
    """The best that a chain of mutations makes of `points`. `dice` is (rows, queries, `DICE`)."""
    rule = _Mutations(mutate, arena.shape, steps=dice.shape[1])
    start = _Search(arena.x[rows], steepest, dice, points, points, loss)
    end = ascend(arena, rule, start, rows, carlini_wagner, arena.labels[rows])
    return Best(end.best_loss, end.best)


def random_search(arena: Arena, pairs: Pairs, mutate: Mutation, caution: float) -> None:
    """From the points of `pairs`, one a sample.

    It goes on for as long as its own progress says that it may succeed, however little the gradients achieved.
    """
    rows, best, loss = pairs.rows, pairs.point.clone(), -arena.lowest_margin[pairs.rows]
    clean, removed = arena.ledger.clean_margin[rows], torch.zeros_like(loss)
    for number, (queries, limit, patience) in enumerate(_ROUNDS):
        close = -loss <= caution * torch.maximum(limit * (clean + loss).clamp_min(1e-30), patience * removed)
        places, removed = close.nonzero()[:, 0], torch.zeros_like(removed)
        for batch in (places[each] for each in arena.batches(rows[places])):
            searched = rows[batch]
            before, gradient = arena.look(searched, best[batch], carlini_wagner)
            slopes = gradient.view(len(batch), arena.shape[0], -1).abs().sum(1)
            steepest = slopes.topk(min(_STEEPEST, slopes.shape[1])).indices
            dice = arena.noise(searched, queries * DICE, "sparse-rs", number).view(len(batch), queries, DICE)
            loss[batch], best[batch] = mutated(arena, searched, mutate, best[batch], before, steepest, dice)
            removed[batch] = loss[batch] - before
