"""A search by labels in L∞, after RayS (Chen and Gu, arXiv:2006.12792).

A ray is a vector of signs, and its radius is how far along it the model first errs. Blocks of the signs are flipped,
from coarse to fine, and a flip is kept if the model still errs at the present radius. The radius then shrinks in a
few steps. Every sample makes exactly one query a step, whichever of the two it is doing.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import select
from muonbench.attacks.labels_only.oracle import is_wrong

_FIRST_SHRINK = 0.04
_LEAST_SHRINK = 0.004
"""As shares of the radius."""


class _Rays(NamedTuple):
    rows: Tensor
    signs: Tensor
    radius: Tensor
    """The model errs there. It is 1, the far corner of the box, until a ray has been found at all."""
    shrink: Tensor
    """The share by which the next query shrinks the radius, or 0 if it flips a block."""
    bracketed: Tensor
    """Whether a shrink has failed since the last flip that was kept."""
    flips: Tensor
    """The number of blocks tried so far."""
    order: Tensor
    useful: Tensor
    """So many first blocks in `order` touch the sample's mask."""


def _blocks(shape: tuple[int, int, int]) -> Tensor:
    """Rows of (channel, top, bottom, left, right): each channel whole, and then halved across and down in turn."""
    channels, height, width = shape
    levels = []
    down = 1
    across = 1
    while True:
        tops = torch.arange(down + 1) * height // down
        lefts = torch.arange(across + 1) * width // across
        row, column, channel = torch.cartesian_prod(torch.arange(down), torch.arange(across), torch.arange(channels)).T
        levels.append(torch.stack([channel, tops[row], tops[row + 1], lefts[column], lefts[column + 1]], 1))
        if (down, across) == (height, width):
            return torch.cat(levels)
        if across < width and (across <= down or down == height):
            across = min(2 * across, width)
        else:
            down = min(2 * down, height)


def _masks(blocks: Tensor, shape: tuple[int, int, int]) -> Tensor:
    channel, top, bottom, left, right = blocks.T[:, :, None]
    channels, rows, columns = (torch.arange(size, device=blocks.device) for size in shape)
    in_rows = (top <= rows) & (rows < bottom)
    in_columns = (left <= columns) & (columns < right)
    return ((channels == channel)[:, :, None, None] & in_rows[:, None, :, None] & in_columns[:, None, None]).flatten(1)


def _touch_the_mask(blocks: Tensor, mask: Tensor) -> Tensor:
    """(samples, blocks), from a summed-area table of the masks (samples, 1, height, width)."""
    sums = F.pad(mask[:, 0].cumsum(1).cumsum(2), (1, 0, 1, 0))
    _, top, bottom, left, right = blocks.T
    return sums[:, bottom, right] - sums[:, top, right] - sums[:, bottom, left] + sums[:, top, left] > 0


def _useful_blocks(arena: Arena, rows: Tensor, blocks: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The columns `order` and `useful` of the rays, for at `most` so many flips."""
    mask = arena.mask_of(rows)
    is_useful = blocks.new_ones(len(rows), len(blocks)).bool() if mask is None else _touch_the_mask(blocks, mask)
    order = is_useful.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
    return order, is_useful.sum(1).clamp(1, order.shape[1])


def _step(arena: Arena, rays: _Rays, blocks: Tensor) -> _Rays:
    flipping = rays.shrink == 0
    numbers = rays.order.gather(1, (rays.flips % rays.useful)[:, None])[:, 0]
    flipped = _masks(blocks[numbers], arena.shape) & flipping[:, None]
    signs = torch.where(flipped, -rays.signs, rays.signs)
    radius = (rays.radius * (1 - rays.shrink)).clamp_min(arena.radius)
    points = torch.addcmul(arena.x[rays.rows], signs, radius[:, None]).clamp_(0, 1)
    wrong = is_wrong(arena, rays.rows, points, admissible=radius <= arena.radius)
    bracketed = ~flipping & (rays.bracketed | ~wrong)
    shrink = torch.where(bracketed, rays.shrink / 2, (2 * rays.shrink).clamp_max(0.5))
    shrink = torch.where(flipping, _FIRST_SHRINK * wrong, shrink * (shrink >= _LEAST_SHRINK))
    signs = signs.where(wrong[:, None], rays.signs)
    radius = radius.where(wrong, rays.radius)
    return rays._replace(signs=signs, radius=radius, shrink=shrink, bracketed=bracketed, flips=rays.flips + flipping)


def search_rays(arena: Arena, rows: Tensor, queries: int) -> None:
    """Spend at most so many queries on each of `rows`."""
    blocks = _blocks(arena.shape).to(rows.device)
    x = arena.x[rows]
    zeros = torch.zeros_like(x[:, 0])
    useful = _useful_blocks(arena, rows, blocks, max(1, queries))
    rays = _Rays(rows, torch.ones_like(x), zeros + 1, zeros, zeros.bool(), torch.zeros_like(rows), *useful)
    known_falls = arena.falls
    for _ in range(queries):
        rays = _step(arena, rays, blocks)
        if arena.falls != known_falls:
            known_falls = arena.falls
            rays = select(rays, ~arena.fooled[rays.rows])
        if not len(rays.rows):
            return
