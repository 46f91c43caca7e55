"""Sparse-RS (Croce et al., arXiv:2006.12834): change a few pixels at random, and keep the change if the loss rises."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.ascent import Best, StepRule, ascend, choose
from muonbench.attacks.pairs import QUERIES_PER_STEP, Pairs
from muonbench.threats.l0 import L0
from muonbench.threats.patch import Patch, square_mask
from muonbench.threats.sparse import redrawn_within

Mutation = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From clean images, the best points so far, the steepest pixels there, `DICE` uniform numbers and any mask, to new
points."""
DICE, _STEEPEST = 32, 48


def swap_pixels(pixels: int, x: Tensor, best: Tensor, steepest: Tensor, dice: Tensor, mask: Tensor | None) -> Tensor:
    """A few changed pixels go back. As many take a random corner of the colour cube: beside another changed pixel, at
    a steep one, or anywhere."""
    count, channels, height, width = x.shape
    clean = x.flatten(2)
    point = best.flatten(2).clone()
    each = torch.arange(count, device=x.device)
    for number in range(min(3, 1 + pixels // 8)):
        throw = dice[:, 8 * number : 8 * number + 8]
        changed = (point != clean).any(1)
        ranks = changed.cumsum(1)
        total = changed.sum(1)
        leaving, anchor = ((ranks > (throw[:, k] * total)[:, None]).byte().argmax(1) for k in (0, 1))
        near = anchor + (3 * throw[:, 2]).long() - 1 + width * ((3 * throw[:, 3]).long() - 1)
        steep = steepest[each, (throw[:, 5] ** 2 * steepest.shape[1]).long()]
        anywhere = torch.where(throw[:, 4] < 0.7, steep, (throw[:, 5] * height * width).long())
        arriving = torch.where((throw[:, 4] < 0.3) & (total > 0), near, anywhere) % (height * width)
        if mask is not None:
            arriving = redrawn_within(mask.flatten(1), arriving, dice[:, -1 - number])
        active = throw[:, 6] < 0.3 if number else torch.ones_like(total, dtype=torch.bool)
        frees = active & (total >= pixels) & ~changed[each, arriving]
        point[each, :, leaving] = torch.where(frees[:, None], clean[each, :, leaving], point[each, :, leaving])
        colour = ((throw[:, 7, None] * 2 ** (1 + torch.arange(channels, device=x.device) % 20)).floor() % 2).to(x)
        point[each, :, arriving] = torch.where(active[:, None], colour, point[each, :, arriving])
    return point


def move_or_repaint(
    patch: Patch, x: Tensor, best: Tensor, steepest: Tensor, dice: Tensor, mask: Tensor | None
) -> Tensor:
    """One time in four the square moves with its colours. Else a small square in it takes one corner of the
    colour cube."""
    count, channels, height, width = x.shape
    side = patch.side
    device = x.device
    top, left = patch.corner_of(best - x, mask)
    reach = (dice[:, 0] < 0.25) * torch.where(dice[:, 1] < 0.5, 1, max(height, width))
    new_top = (top + ((2 * dice[:, 2] - 1) * (reach + 0.5)).round().long()) % (height - side + 1)
    new_left = (left + ((2 * dice[:, 3] - 1) * (reach + 0.5)).round().long()) % (width - side + 1)
    if mask is not None:
        new_top, new_left = patch.moved_into(mask, new_top, new_left, dice[:, 4])
    rows = torch.arange(height, device=device) - new_top[:, None]
    columns = torch.arange(width, device=device) - new_left[:, None]
    carried = best.gather(2, ((rows + top[:, None]) % height)[:, None, :, None].expand_as(x))
    carried = carried.gather(3, ((columns + left[:, None]) % width)[:, None, None].expand_as(x))
    size = (1 + (dice[:, 4] ** 3 * 0.7 * side).long()) * (reach == 0)
    spot_top, spot_left = (dice[:, 5:7] * (side - size + 1)[:, None]).long().T
    spot = square_mask(rows - spot_top[:, None], columns - spot_left[:, None], size[:, None])
    colour = dice[:, 7 + torch.arange(channels, device=device) % 25].round().view(count, channels, 1, 1)
    return torch.where(patch.square_at(new_top, new_left, height, width), torch.where(spot, colour, carried), x)


def _mutation(arena: Arena) -> Mutation:
    if isinstance(arena.threat_model, L0):
        return partial(swap_pixels, arena.threat_model.pixels)
    return partial(move_or_repaint, cast(Patch, arena.threat_model))


class _Search(NamedTuple):
    x: Tensor
    mask: Tensor
    """The arena's, or empty without one."""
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
        mask = state.mask if state.mask.numel() else None
        return state._replace(point=self.mutate(x, best, state.steepest, state.dice[:, step - 1], mask).flatten(1))

    def accept(self, state: _Search, step: int, loss: Tensor, gradient: Tensor) -> _Search:
        better = loss >= state.best_loss  # Equal counts, so that the search walks across plateaus.
        return state._replace(
            best=choose(better[:, None], state.point, state.best), best_loss=loss.maximum(state.best_loss)
        )


def mutated(arena: Arena, rows: Tensor, points: Tensor, loss: Tensor, steepest: Tensor, dice: Tensor) -> Best:
    """The best that a chain of mutations makes of `points`. `dice` is (rows, queries, `DICE`)."""
    rule = _Mutations(_mutation(arena), arena.shape, steps=dice.shape[1])
    mask = arena.mask_of(rows)
    start = _Search(arena.x[rows], dice[:, :0] if mask is None else mask, steepest, dice, points, points, loss)
    end = ascend(arena, rule, start, rows, carlini_wagner, arena.labels[rows])
    return Best(end.best_loss, end.best)


def mutate(arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
    """A `Search` from the best point. One query shows every class, so it aims at whichever is nearest."""
    loss, gradient = arena.look(pairs.rows, pairs.point, carlini_wagner)
    slopes = gradient.view(len(loss), arena.shape[0], -1).abs().sum(1)
    steepest = slopes.topk(min(_STEEPEST, slopes.shape[1])).indices
    dice = arena.noise(pairs.rows, QUERIES_PER_STEP * steps * DICE, "sparse-rs", salt=salt).view(len(loss), -1, DICE)
    return mutated(arena, pairs.rows, pairs.point, loss, steepest, dice)
