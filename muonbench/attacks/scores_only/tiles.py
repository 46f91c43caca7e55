"""A search in L∞ for an image that has far more pixels than queries: it flips each tile of each channel in turn.

A deep network's gradient changes as soon as the whole image does, so an estimate of it goes stale before it is used.
A flip that is kept changes one tile, and keeps all that it has gained. The tiles are smallest where the scores are
most sensitive, since the gain from a region grows with its slope times the root of its queries.
"""

import math
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.ascent import Best

_REGIONS = 7
"""Along each side of the image."""
_TARGETS = 9
_TOGETHER = 12
"""So many flips are tried against one point, and those that gain are then made together."""


def _grid(box: Tensor, parts: int) -> Tensor:
    """The rows (top, bottom, left, right) of so many parts along each side of the box."""
    top, bottom, left, right = box.tolist()
    edges = [
        torch.linspace(start, end, min(parts, end - start) + 1).round().long().unfold(0, 2, 1)
        for start, end in ((top, bottom), (left, right))
    ]
    return torch.cat([edges[0].repeat_interleave(len(edges[1]), 0), edges[1].repeat(len(edges[0]), 1)], 1)


class _Tiles:
    def __init__(self, arena: Arena, row: Tensor) -> None:
        self.arena = arena
        self.row = row
        self.signs = torch.ones_like(arena.x[row]).view(arena.shape)
        self.signs[1::2] = -1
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

    def sensitivities(self, regions: Tensor) -> Tensor:
        """The squared change of the likeliest classes' leads when a region flips, smoothed over its neighbours."""
        targets = self.arena.likely_targets(_TARGETS)[self.row][0]
        leads = []
        for boxes in torch.cat([regions[:1] * 0, regions]).split(_TOGETHER):
            points = self.points(torch.stack([self._flipped([[-1, *box]]) for box in boxes.tolist()]))
            logits = self.arena.logits(self.row.expand(len(points)), points)
            leads.append(logits[:, targets] - logits[:, self.arena.labels[self.row]])
        self.queries += 1 + len(regions)
        changes = torch.cat(leads)
        squares = (changes[1:] - changes[0]).square().mean(1).nan_to_num(0.0, 0.0, 0.0).cpu()
        grid = squares.view(1, len(regions[:, 0].unique()), -1)
        return ((grid + 2 * F.avg_pool2d(grid, 3, 1, 1, count_include_pad=False)) / 3).flatten() + 1e-30

    def try_flips(self, tiles: list[list[int]]) -> None:
        losses = self._losses(torch.stack([self._flipped([tile]) for tile in tiles]))
        self.queries += len(tiles) + 1
        gaining = [tile for tile, gains in zip(tiles, (losses > self.loss).tolist(), strict=True) if gains]
        if not gaining or self.arena.fooled[self.row]:
            return
        together = self._flipped(gaining)
        loss = self._losses(together[None])
        self.signs = together if loss >= losses.max() else self._flipped([tiles[int(losses.argmax())]])
        self.loss = loss.maximum(losses.max())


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


def flip_tiles(arena: Arena, row: Tensor, queries: int) -> Best:
    """Spend at most so many queries on the one sample in `row`."""
    search = _Tiles(arena, row)
    regions = _grid(_box_around_the_mask(arena, row), min(_REGIONS, max(1, math.isqrt(queries // 12))))
    sensitivities = search.sensitivities(regions)
    flips = (queries - search.queries) * _TOGETHER // (_TOGETHER + 1)
    tiles = _tiles_for(regions, sensitivities, arena.shape[0], flips)
    order = arena.noise(row, len(tiles), "tiles")[0].argsort().cpu()
    for batch in cycle(tiles[order].split(_TOGETHER)):
        if arena.fooled[row] or search.queries + len(batch) + 1 > queries:
            break
        search.try_flips(batch.tolist())
    return Best(search.loss, search.points(search.signs[None]))
