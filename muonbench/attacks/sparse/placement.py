"""Searches over the place of a patch, as a gradient at the clean image can't see every good one."""

import math
from typing import cast

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import Best, select
from muonbench.attacks.pairs import Pairs
from muonbench.attacks.sparse.corners import CornerSteps, climb
from muonbench.threats.patch import Patch

_HALVINGS = ((3, 12), (8, 4), (20, 1))
"""In a scan: the steps that each place gets, and how many of a pair's places go on after them."""
_PLACES_PER_STEP = 3.5


def _at_places(arena: Arena, pairs: Pairs, corners: Tensor, starts: Tensor | None, steps: int, keep: int) -> Best:
    """For each pair, the `keep` best of its places after so many steps, best first.

    `corners` is (pairs, places, 2), the top and the left of each square. `starts` is (pairs, places, pixels).
    """
    patch = cast(Patch, arena.threat_model)
    rule = CornerSteps(patch, arena.shape, steps, soft=True)
    count, places = corners.shape[:2]
    results = []
    for some in torch.arange(count, device=corners.device).split(max(1, arena.model.batch_size // places)):
        trials = select(pairs, some.repeat_interleave(places))
        x = arena.x[trials.rows].view(-1, *arena.shape)
        top, left = corners[some].flatten(0, 1).T
        squares = patch.square_at(top, left, *arena.shape[1:])
        start = x if starts is None else torch.where(squares, starts[some].reshape(x.shape), x)
        found = climb(arena, trials, start.flatten(1), rule, squares)
        loss, order = found.loss.view(len(some), places).topk(min(keep, places))
        each = torch.arange(len(some), device=order.device)[:, None]
        results.append(Best(loss, found.point.view(len(some), places, -1)[each, order]))
    return Best(*map(torch.cat, zip(*results, strict=True)))


def _corners_of(arena: Arena, pairs: Pairs, points: Tensor) -> Tensor:
    """The corners of the squares of `points`, which is (pairs, places, pixels)."""
    changes = (points - arena.x[pairs.rows, None]).view(-1, *arena.shape)
    mask = arena.mask_of(pairs.rows.repeat_interleave(points.shape[1]))
    return torch.stack(cast(Patch, arena.threat_model).corner_of(changes, mask), 1).view(*points.shape[:2], 2)


def _in_the_mask(arena: Arena, pairs: Pairs, corners: Tensor, salt: Tensor) -> Tensor:
    """Each place at which the patch would leave the mask gives way to a random one at which it fits."""
    mask = arena.mask_of(pairs.rows)
    if mask is None:
        return corners
    dice = arena.noise(pairs.rows, corners.shape[1], "places in the mask", salt=salt)
    return torch.stack(cast(Patch, arena.threat_model).moved_into(mask, corners[..., 0], corners[..., 1], dice), 2)


def _grid(arena: Arena, pairs: Pairs, lines: int, salt: Tensor) -> Tensor:
    """For each pair, a random place in each cell of a grid, as (pairs, places, 2)."""
    side = cast(Patch, arena.threat_model).side
    room = [length - side + 1 for length in arena.shape[1:]]
    counts = [min(lines, each) for each in room]
    cells = torch.cartesian_prod(*(torch.arange(each, device=salt.device) for each in counts))
    offsets = arena.noise(pairs.rows, cells.numel(), "places", salt=salt).view(len(salt), -1, 2)
    return ((cells + offsets) * offsets.new_tensor(room) / offsets.new_tensor(counts)).long()


def scan_places(arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
    """A `Search`: a few steps at many places, and more and more steps at fewer and fewer of them."""
    corners = _grid(arena, pairs, round(math.sqrt(_PLACES_PER_STEP * steps)), salt)
    corners = _in_the_mask(arena, pairs, corners, salt)
    points = None
    for count, keep in _HALVINGS:
        loss, points = _at_places(arena, pairs, corners, points, count, keep)
        corners = _corners_of(arena, pairs, points)
    assert points is not None
    return Best(loss[:, 0], points[:, 0])


def try_neighbours(arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
    """A `Search` at the best place and the eight around it, from the colours that they share with it."""
    shifts = torch.arange(-1, 2, device=salt.device)
    corners = _corners_of(arena, pairs, pairs.point[:, None]) + torch.cartesian_prod(shifts, shifts)
    corners = _in_the_mask(arena, pairs, corners, salt)
    starts = pairs.point[:, None].expand(-1, corners.shape[1], -1)
    loss, points = _at_places(arena, pairs, corners, starts, max(1, steps // 3), keep=1)
    return Best(loss[:, 0], points[:, 0])
