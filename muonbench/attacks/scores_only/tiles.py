"""Searches in L∞ that flip the sign of one tile of one channel at a time.

A deep network's gradient changes as soon as the whole image does, so on an image with far more pixels than queries an
estimate of it goes stale before it is used. A flip that is kept changes one tile, and keeps all that it has gained.
The tiles are smallest where the scores are most sensitive, since the gain from a region grows with its slope times
the root of its queries. On a small image, flips of single pixels finish what the estimate began.
"""

import math
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.scores_only.leads import Leads

_REGIONS = 7
"""Along each side of the image."""
_TOGETHER = 12
"""So many flips are tried against one point, and those that gain are then made together."""
_RETRIED_SHARE = 0.3
"""After every pixel has been flipped once, this share of them is tried again: those whose flips changed least."""


def _grid(box: Tensor, parts: int) -> Tensor:
    """The rows (top, bottom, left, right) of so many parts along each side of the box."""
    top, bottom, left, right = box.tolist()
    edges = [
        torch.linspace(start, end, min(parts, end - start) + 1).round().long().unfold(0, 2, 1)
        for start, end in ((top, bottom), (left, right))
    ]
    return torch.cat([edges[0].repeat_interleave(len(edges[1]), 0), edges[1].repeat(len(edges[0]), 1)], 1)


class _Tiles:
    def __init__(self, arena: Arena, row: Tensor, signs: Tensor) -> None:
        self.arena = arena
        self.row = row
        self.signs = signs.view(arena.shape)
        self.loss = self._losses(self.signs[None])
        self.queries = 1

    def points(self, signs: Tensor) -> Tensor:
        return self.arena.vertex(self.row.expand(len(signs)), signs.flatten(1))

    def _losses(self, signs: Tensor) -> Tensor:
        return self.arena.look(self.row.expand(len(signs)), self.points(signs), carlini_wagner, gradient=False)[0]

    def _flipped(self, tiles: list[list[int]]) -> Tensor:
        """A tile is a channel, or −1 for all, and a box."""
        signs = self.signs.clone()
        for channel, top, bottom, left, right in tiles:
            signs[slice(None) if channel < 0 else channel, top:bottom, left:right] *= -1
        return signs

    def sensitivities(self, leads: Leads, regions: Tensor) -> Tensor:
        """The squared change of the likeliest classes' leads when a region flips, smoothed over its neighbours."""
        seen = []
        for boxes in torch.cat([regions[:1] * 0, regions]).split(_TOGETHER):
            points = self.points(torch.stack([self._flipped([[-1, *box]]) for box in boxes.tolist()]))
            seen.append(leads.at(points))
        self.queries += 1 + len(regions)
        changes = torch.cat(seen)
        squares = (changes[1:] - changes[0]).square().mean(1).nan_to_num(0.0, 0.0, 0.0).cpu()
        grid = squares.view(1, len(regions[:, 0].unique()), -1)
        return ((grid + 2 * F.avg_pool2d(grid, 3, 1, 1, count_include_pad=False)) / 3).flatten() + 1e-30

    def try_flips(self, tiles: list[list[int]]) -> Tensor:
        """Returns what each flip gained alone."""
        losses = self._losses(torch.stack([self._flipped([tile]) for tile in tiles]))
        self.queries += len(tiles) + 1
        gains = losses - self.loss
        gaining = [tile for tile, gain in zip(tiles, gains.tolist(), strict=True) if gain > 0]
        if gaining and not self.arena.fooled[self.row]:
            together = self._flipped(gaining)
            loss = self._losses(together[None])
            self.signs = together if loss >= losses.max() else self._flipped([tiles[int(losses.argmax())]])
            self.loss = loss.maximum(losses.max())
        return gains

    def may_flip(self, tiles: Tensor, queries: int) -> bool:
        """Whether the sample stands, and its `queries` are enough for these flips too."""
        return self.queries + len(tiles) + 1 <= queries and not self.arena.fooled[self.row]


def _tiles_for(regions: Tensor, sensitivities: Tensor, channels: int, queries: int) -> Tensor:
    """About so many tiles, as rows of a channel and a box."""
    wanted = queries / channels * sensitivities / sensitivities.sum()
    boxes = torch.cat([_grid(box, max(1, round(math.sqrt(count)))) for box, count in zip(regions, wanted, strict=True)])
    return torch.cat([F.pad(boxes, (1, 0), value=channel) for channel in range(channels)])


def _box_around_the_mask(arena: Arena, row: Tensor) -> Tensor:
    mask = arena.mask_of(row)
    if mask is None or not mask.any():
        return torch.tensor([0, arena.shape[1], 0, arena.shape[2]])
    down, across = mask[0, 0].nonzero().cpu().T
    return torch.stack([down.min(), down.max() + 1, across.min(), across.max() + 1])


def flip_tiles(leads: Leads, queries: int) -> None:
    """Spend at most so many queries on one sample."""
    arena = leads.arena
    row = leads.row
    signs = arena.x.new_ones(arena.shape)
    signs[1::2] = -1
    search = _Tiles(arena, row, signs)
    regions = _grid(_box_around_the_mask(arena, row), min(_REGIONS, max(1, math.isqrt(queries // 12))))
    sensitivities = search.sensitivities(leads, regions)
    flips = (queries - search.queries) * _TOGETHER // (_TOGETHER + 1)
    tiles = _tiles_for(regions, sensitivities, arena.shape[0], flips)
    order = arena.noise(row, len(tiles), "tiles")[0].argsort().cpu()
    for batch in cycle(tiles[order].split(_TOGETHER)):
        if not search.may_flip(batch, queries):
            return
        search.try_flips(batch.tolist())


def flip_pixels(arena: Arena, row: Tensor, corner: Tensor, queries: int) -> None:
    """Spend at most so many queries on the one sample in `row`, from this `corner` of its ball."""
    x = arena.x[row]
    is_raised = (corner > x) | (corner == 1)
    search = _Tiles(arena, row, 2 * is_raised.to(x) - 1)
    channel, top, left = arena.masked(row, torch.ones_like(x)).view(arena.shape).nonzero().cpu().T
    tiles = torch.stack([channel, top, top + 1, left, left + 1], 1)
    gains = torch.zeros(len(tiles))
    order = arena.noise(row, len(tiles), "pixels")[0].argsort().cpu()
    while len(order):
        for batch in order.split(_TOGETHER):
            if not search.may_flip(batch, queries):
                return
            gains[batch] = search.try_flips(tiles[batch].tolist()).cpu()
        if not (gains[order] > 0).any():
            return
        order = gains.abs().argsort(stable=True)[: math.ceil(_RETRIED_SHARE * len(tiles))]
