"""Random search with square patches, after Andriushchenko et al. (arXiv:1912.00049). It needs no gradient.

It searches over a direction and lets the norm turn that into a corner of ball ∩ box, so one search serves every
norm and any image shape. In L∞ that is the Square attack itself.
"""

from bisect import bisect_left
from typing import ClassVar

import torch
from torch import Tensor

from muonbench.attacks.arena import Arena
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.losses import carlini_wagner
from muonbench.plugins import register_attack

_FIRST_AREA = 0.8
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
"""Shares of the queries after which a patch covers half the area."""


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


def random_search(arena: Arena, rows: Tensor, queries: int, *key: int | str, together: int = 1) -> Tensor:
    """The best point found for each of `rows`. Each step tries so many patches `together`, and keeps the best."""
    (channels, height, width), steps = arena.shape, max(1, queries // together)
    stripes = arena.noise(rows, channels * width, "stripes", *key).view(-1, channels, 1, width) - 0.5
    direction = stripes.expand(-1, -1, height, -1).clone()
    dice = arena.noise(rows, steps * together * (3 + channels), "square", *key).view(len(rows), steps, together, -1)
    x, best = arena.x[rows], arena.x[rows]
    best_loss = torch.full_like(x[:, 0], -torch.inf)
    falls = -1
    for step in range(steps):
        if falls != (falls := arena.falls):
            live = (~arena.fooled[rows]).nonzero()[:, 0]
            each, firsts = live.repeat_interleave(together), together * torch.arange(len(live), device=live.device)
        if not len(live):
            break
        area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, step / steps)
        candidate = _patched(direction[each], dice[live, step].flatten(0, 1), area) if step else direction[each]
        point = arena.norm.vertex(x[each], candidate.flatten(1), arena.radius)
        loss, chosen = arena.look(rows[each], point, carlini_wagner, gradient=False)[0].view(-1, together).max(1)
        # Equal counts as better, so that the search walks across the plateaus of a quantised model.
        better, chosen = loss >= best_loss[live], firsts + chosen
        weight = better.to(x.dtype)[:, None]  # Unlike a mask, it picks without a wait for the device.
        direction[live] = torch.lerp(direction[live], candidate[chosen], weight[..., None, None])
        best[live], best_loss[live] = torch.lerp(best[live], point[chosen], weight), loss.where(better, best_loss[live])
    arena.ledger.square_margin[rows] = -best_loss
    return best


@register_attack("square")
class Square(Attack):
    """Gradient-free random search with square patches."""

    black_box: ClassVar[bool] = True

    queries: Count = 5000

    def run(self, arena: Arena) -> None:
        for rows in arena.batches(arena.rows):
            random_search(arena, rows, self.queries)
