"""The attack under `l0`: gradient steps for the pairs whose verdict is in doubt, and then Sparse-RS."""

from functools import partial
from typing import ClassVar, cast

import torch
from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.pairs import best_of_each
from muonbench.attacks.sparse.corners import climb, in_doubt, opening, random_start, with_better
from muonbench.attacks.sparse.random_search import random_search
from muonbench.plugins import register_attack
from muonbench.threats.l0 import L0

_ROUNDS = (
    (9, 15.0, 3, 1.0),
    (3, 4.0, 15, 3.0),
    (2, 1.5, 20, 2.0),
    (2, 0.8, 20, 4.0),
    (1, 0.5, 20, 1.0),
    *[(1, 0.3, 20, 3.0), (1, 0.2, 20, 2.0)] * 2,
)
"""A sample's best pairs that may enter, the limit on their margin ratio, the steps, and the reach at their start."""


def swap_pixels(pixels: int, x: Tensor, best: Tensor, steepest: Tensor, dice: Tensor) -> Tensor:
    """A few changed pixels go back. As many take a random corner of the colour cube: beside another changed pixel, at
    a steep one, or anywhere."""
    (count, channels, height, width), most = x.shape, min(3, 1 + pixels // 8)
    clean, point, each = x.flatten(2), best.flatten(2).clone(), torch.arange(count, device=x.device)
    for number in range(most):
        own = dice[:, 8 * number : 8 * number + 8]
        changed = (point != clean).any(1)
        ranks, total = changed.cumsum(1), changed.sum(1)
        leaving, anchor = ((ranks > (own[:, k] * total)[:, None]).byte().argmax(1) for k in (0, 1))
        near = anchor + (3 * own[:, 2]).long() - 1 + width * ((3 * own[:, 3]).long() - 1)
        steep = steepest[each, (own[:, 5] ** 2 * steepest.shape[1]).long()]
        anywhere = torch.where(own[:, 4] < 0.7, steep, (own[:, 5] * height * width).long())
        arriving = torch.where((own[:, 4] < 0.3) & (total > 0), near, anywhere) % (height * width)
        active = own[:, 6] < 0.3 if number else torch.ones_like(total, dtype=torch.bool)
        frees = active & (total >= pixels) & ~changed[each, arriving]
        point[each, :, leaving] = torch.where(frees[:, None], clean[each, :, leaving], point[each, :, leaving])
        colour = ((own[:, 7, None] * 2 ** (1 + torch.arange(channels, device=x.device) % 20)).floor() % 2).to(x)
        point[each, :, arriving] = torch.where(active[:, None], colour, point[each, :, arriving])
    return point


@register_attack("l0-race")
class L0Race(Attack):
    """Under `l0`: the linear optimum for each likely target, longer searches for the close pairs, and Sparse-RS."""

    norms: ClassVar[tuple[str, ...] | None] = ("l0",)
    pooled: ClassVar[bool] = True

    targets: Count = 9
    caution: float = Field(1.0, gt=0)
    """Multiplies every limit: above 1 is slower and safer."""

    def run(self, arena: Arena) -> None:
        pairs, pixels = opening(arena, self.targets), cast(L0, arena.threat_model).pixels
        if not pixels:
            return
        for number, (count, limit, steps, reach) in enumerate(_ROUNDS):
            if len((close := in_doubt(arena, pairs, self.caution * limit, count)).rows):
                start = random_start(arena, close.rows, "l0", number, salt=close.targets) if number > 1 else close.point
                pairs = with_better(
                    pairs, climb(arena, close, steps, start, reach=reach, soft=number % 2 == 0 < number)
                )
        random_search(arena, best_of_each(arena, pairs, 1), partial(swap_pixels, pixels), self.caution)
