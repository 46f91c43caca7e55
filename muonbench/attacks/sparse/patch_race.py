"""The attack under `patch`: places race one another as the targets do, and random search follows."""

import math
from collections.abc import Iterator
from functools import partial
from typing import ClassVar, cast

import torch
from pydantic import Field
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import joined, select
from muonbench.attacks.base import Attack, Count
from muonbench.attacks.pairs import Pairs, best_of_each
from muonbench.attacks.sparse.corners import climb, in_doubt, opening, random_start, with_better
from muonbench.attacks.sparse.random_search import random_search
from muonbench.plugins import register_attack
from muonbench.threats.patch import Patch

_FREE_ROUNDS = ((9, 60.0, 3, 1.0), (4, 25.0, 20, 2.0), (3, 12.0, 20, 1.5), (3, 6.0, 20, 2.5), *[(3, 3.0, 20, 2.0)] * 2)
"""In which the patch may move: a sample's best pairs that enter, the limit on their margin ratio, the steps, and the
reach at their start."""
_SCANNED = 10
"""Places along each side of the image."""
_HALVINGS = ((12, 9.0, 8), (4, 4.0, 20))
"""A sample's best trials that go on, the limit on their margin ratio, and the steps."""
_NEIGHBOURS = ((1, 3.0, 10), (2, 1.0, 20), (1, 0.3, 40))


def _place(patch: Patch, x: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The top and the left of each point's square."""
    places, across = (
        patch.totals((points - x).abs().sum(1, keepdim=True)).flatten(1).argmax(1),
        x.shape[3] - patch.side + 1,
    )
    return places // across, places % across


def _square(patch: Patch, top: Tensor, left: Tensor, height: int, width: int) -> Tensor:
    places = top.clamp(0, height - patch.side) * (width - patch.side + 1) + left.clamp(0, width - patch.side)
    return patch.square(places, height, width)


def move_or_repaint(patch: Patch, x: Tensor, best: Tensor, steepest: Tensor, dice: Tensor) -> Tensor:
    """One time in four the square moves with its colours. Else a small square in it takes one corner of the
    colour cube."""
    (count, channels, height, width), side, device = x.shape, patch.side, x.device
    top, left = _place(patch, x, best)
    reach = (dice[:, 0] < 0.25) * torch.where(dice[:, 1] < 0.5, 1, max(height, width))
    new_top = (top + ((2 * dice[:, 2] - 1) * (reach + 0.5)).round().long()) % (height - side + 1)
    new_left = (left + ((2 * dice[:, 3] - 1) * (reach + 0.5)).round().long()) % (width - side + 1)
    rows, columns = (
        torch.arange(height, device=device) - new_top[:, None],
        torch.arange(width, device=device) - new_left[:, None],
    )
    carried = best.gather(2, ((rows + top[:, None]) % height)[:, None, :, None].expand_as(x))
    carried = carried.gather(3, ((columns + left[:, None]) % width)[:, None, None].expand_as(x))
    size = (1 + (dice[:, 4] ** 3 * 0.7 * side).long()) * (reach == 0)
    rows, columns = (own - (dice[:, k] * (side - size + 1)).long()[:, None] for own, k in ((rows, 5), (columns, 6)))
    spot = ((rows >= 0) & (rows < size[:, None]))[:, None, :, None] & ((columns >= 0) & (columns < size[:, None]))[
        :, None, None
    ]
    colour = dice[:, 7 + torch.arange(channels, device=device) % 25].round().view(count, channels, 1, 1)
    return torch.where(_square(patch, new_top, new_left, height, width), torch.where(spot, colour, carried), x)


@register_attack("patch-race")
class PatchRace(Attack):
    """Under `patch`: the linear optimum for each likely target, a scan of places for the close pairs, and
    random search."""

    norms: ClassVar[tuple[str, ...] | None] = ("patch",)

    targets: Count = 9
    caution: float = Field(1.0, gt=0)
    """Multiplies every limit: above 1 is slower and safer."""

    def run(self, arena: Arena) -> None:
        pairs = opening(arena, self.targets)
        for number, (count, limit, steps, reach) in enumerate(_FREE_ROUNDS):
            if len((close := in_doubt(arena, pairs, self.caution * limit, count)).rows):
                start = (
                    random_start(arena, close.rows, "patch", number, salt=close.targets) if number > 1 else close.point
                )
                found = climb(arena, close, steps, start, reach=reach, blend=0.4, soft=number % 2 == 0 < number)
                pairs = with_better(pairs, found)
        trials = best_of_each(arena, joined([pairs, *self._scan(arena, pairs)]), _HALVINGS[0][0])
        for count, limit, steps in _HALVINGS:
            trials = best_of_each(arena, trials, count)
            near = trials.margin_ratio < self.caution * limit
            trials = joined([select(trials, ~near), self._shifted(arena, select(trials, near), [(0, 0)], steps)])
        around = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1)]
        for count, limit, steps in _NEIGHBOURS:
            close = in_doubt(arena, trials, self.caution * limit, count)
            trials = best_of_each(arena, joined([trials, self._shifted(arena, close, around, steps)]), 3)
        mutation = partial(move_or_repaint, cast(Patch, arena.threat_model))
        random_search(arena, best_of_each(arena, trials, 1), mutation, self.caution)

    def _scan(self, arena: Arena, pairs: Pairs) -> Iterator[Pairs]:
        """A few steps at each place of a grid, as a gradient at the clean image can't see every good place."""
        patch, (_, height, width) = cast(Patch, arena.threat_model), arena.shape
        best = best_of_each(arena, pairs, 3)
        first = best.rows != best.rows.roll(1)
        first[:1] = True
        close = select(best, best.margin_ratio < self.caution * torch.where(first, 12.0, 4.0))
        lines = (torch.linspace(0, side - patch.side, _SCANNED).round().long().unique() for side in (height, width))
        places = torch.cartesian_prod(*lines).to(arena.x.device)
        for some_pairs in torch.arange(len(close.rows), device=places.device).split(
            math.ceil(arena.model.batch_size / len(places))
        ):
            if len(some_pairs):
                own, (top, left) = (
                    select(close, some_pairs.repeat_interleave(len(places))),
                    places.repeat(len(some_pairs), 1).T,
                )
                squares, fresh = _square(patch, top, left, height, width), own._replace(loss=own.clean_loss)
                found = climb(arena, fresh, 3, arena.x[own.rows], squares, soft=True)
                yield best_of_each(arena, found, _HALVINGS[0][0])

    def _shifted(self, arena: Arena, trials: Pairs, shifts: list[tuple[int, int]], steps: int) -> Pairs:
        """The best that so many steps find at each shift of each trial's place."""
        if not len(trials.rows):
            return trials
        patch, offsets = (
            cast(Patch, arena.threat_model),
            torch.tensor(shifts, device=arena.x.device).repeat(len(trials.rows), 1),
        )
        own = select(trials, torch.arange(len(trials.rows), device=offsets.device).repeat_interleave(len(shifts)))
        x, points = arena.x[own.rows].view(-1, *arena.shape), own.point.view(-1, *arena.shape)
        top, left = _place(patch, x, points)
        squares = _square(patch, top + offsets[:, 0], left + offsets[:, 1], *arena.shape[1:])
        start = torch.where(squares, points, x).flatten(1)
        return climb(arena, own._replace(point=start, loss=own.clean_loss), steps, start, squares, soft=True)
