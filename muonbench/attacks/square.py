"""Random search with square patches, after Andriushchenko et al. (arXiv:1912.00049). It needs no gradient.

It searches over a direction and lets the threat turn that into an admissible image, so one search serves every
threat and any image shape. In L∞ that is the Square attack itself.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.ascent import Best, StepRule, ascend, choose
from muonbench.attacks.base import EVERY_THREAT, Attack, Count
from muonbench.attacks.pairs import QUERIES_PER_STEP, Pairs
from muonbench.plugins import register_attack

_FIRST_AREA = 0.8
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
"""Shares of the queries after which a patch covers half the area."""
_STEPS_ALONE = 30
"""A longer search tries several patches at once, which fills the batch of the few pairs that get one."""


def _tent(dice: Tensor, length: int, side: int) -> Tensor:
    """Along one axis: 0 outside a randomly placed window, and rising to about 1 at its middle."""
    offset = torch.arange(length, device=dice.device) - (dice[:, None] * (length - side + 1)).floor()
    return (torch.minimum(offset + 1, side - offset) * (2 / (side + 1))).clamp_min(0)


def _patched(direction: Tensor, dice: Tensor, area: float) -> Tensor:
    _, _, height, width = direction.shape
    side = max(1, min(round((area * height * width) ** 0.5), height, width))
    bump = _tent(dice[:, 0], height, side)[:, None, :, None] * _tent(dice[:, 1], width, side)[:, None, None, :]
    peak = direction.abs().amax((1, 2, 3), keepdim=True)
    # Up to twice the present peak, so that a patch can draw the budget of a norm to itself or give it up.
    heights = 2 * dice[:, 2, None] * (dice[:, 3:] - 0.5).sign()
    return torch.lerp(direction / peak.clamp_min(1e-30), bump * heights[:, :, None, None], bump.sign())


class _Search(NamedTuple):
    rows: Tensor
    dice: Tensor
    """(rows, steps, patches tried together, 3 + channels)."""
    direction: Tensor
    best: Tensor
    best_loss: Tensor
    candidates: Tensor
    """(rows, patches tried together, ...): directions."""
    point: Tensor
    """(rows, patches tried together, pixels): the corners that they lead to."""


@dataclass(frozen=True)
class _Patches(StepRule[_Search]):
    arena: Arena
    steps: int
    together: int

    def wants_gradient(self, step: int) -> bool:
        return False

    def query(self, state: _Search, step: int) -> Tensor:
        return state.point.flatten(0, 1)

    def move(self, state: _Search, step: int) -> _Search:
        rows, candidates = (each.repeat_interleave(self.together, 0) for each in (state.rows, state.direction))
        if step:
            area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, step / (self.steps + 1))
            candidates = _patched(candidates, state.dice[:, step].flatten(0, 1), area)
        point = self.arena.vertex(rows, candidates.flatten(1))
        by_row = (-1, self.together)
        return state._replace(candidates=candidates.unflatten(0, by_row), point=point.unflatten(0, by_row))

    def accept(self, state: _Search, step: int, loss: Tensor, gradient: Tensor) -> _Search:
        loss, chosen = loss.view(-1, self.together).max(1)
        # Equal counts as better, so that the search walks across the plateaus of a quantised model.
        better, each = loss >= state.best_loss, torch.arange(len(loss), device=loss.device)
        return state._replace(
            direction=choose(better[:, None, None, None], state.candidates[each, chosen], state.direction),
            best=choose(better[:, None], state.point[each, chosen], state.best),
            best_loss=loss.where(better, state.best_loss),
        )


def _centred_in_the_mask(arena: Arena, rows: Tensor, dice: Tensor) -> Tensor:
    """The first two dice of a patch place it. Afterwards, every patch covers a pixel that may change."""
    _, height, width = arena.shape
    down = dice[..., 0] * height
    pixels = down.long().clamp_max(height - 1) * width + (dice[..., 1] * width).long().clamp_max(width - 1)
    pixels = arena.pixels_in_mask(rows, pixels, down.frac())
    places = torch.stack([(pixels // width + 0.5) / height, (pixels % width + 0.5) / width], -1)
    return torch.cat([places, dice[..., 2:]], -1)


def random_search(arena: Arena, rows: Tensor, queries: int, salt: Tensor | int = 0, together: int = 1) -> Best:
    """The best point found for each of `rows`. Each step tries so many patches `together`, and keeps the best."""
    channels, height, width = arena.shape
    steps = max(1, queries // together)
    stripes = arena.noise(rows, channels * width, "stripes", salt=salt).view(-1, channels, 1, width) - 0.5
    dice = arena.noise(rows, steps * together * (3 + channels), "square", salt=salt).view(
        len(rows), steps, together, -1
    )
    if arena.mask is not None:
        dice = _centred_in_the_mask(arena, rows, dice)
    x = arena.x[rows]
    rule = _Patches(arena, steps - 1, together)
    start = _Search(rows, dice, stripes.expand(-1, -1, height, -1), x, torch.full_like(x[:, 0], -torch.inf), x, x)
    end = ascend(arena, rule, rule.move(start, 0), rows, carlini_wagner, arena.labels[rows])
    return Best(end.best_loss, end.best)


def square_search(arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
    """A `Search`. One query shows every class, so it aims at whichever is nearest."""
    return random_search(arena, pairs.rows, QUERIES_PER_STEP * steps, salt, together=1 + steps // _STEPS_ALONE)


@register_attack("square")
class Square(Attack):
    """Gradient-free random search with square patches."""

    black_box: ClassVar[bool] = True

    queries: Count = 5000

    def run(self, arena: Arena) -> None:
        for rows in arena.batches(arena.rows):
            random_search(arena, rows, self.queries)


@register_attack("admitted-square")
class AdmittedSquare(Square):
    """The same search under any threat, whose own `admit` turns each direction into an image."""

    norms: ClassVar[tuple[str, ...] | None] = EVERY_THREAT
