"""Dense gradient steps, projected onto a ball that shrinks to the radius.

In a sparse norm the projection picks the pixels. Over a few steps that moves the support further than APGD does,
whose steps touch only the steepest pixels.
"""

import torch
from torch import Tensor

from muonbench.attacks.arena import Arena
from muonbench.attacks.losses import Loss
from muonbench.norms.l2 import L2

FIRST_REACH = 3.0
_SHRINKING = 0.6
"""The share of the steps after which the ball has its true radius."""
_FIRST_LENGTH, _LAST_LENGTH = 3.0, 0.3


def step_length(radius: float, progress: float, last: float = _LAST_LENGTH) -> float:
    """In L2, as `progress` goes from 0 to 1. Its unit, √radius, moves `radius` pixels across the box."""
    return min(radius, radius**0.5) * (_FIRST_LENGTH + (last - _FIRST_LENGTH) * progress)


def anneal(arena: Arena, rows: Tensor, point: Tensor, loss: Loss, targets: Tensor, steps: int) -> Tensor:
    """The highest loss inside the ball for each of `rows`; a sample that falls leaves at once."""
    reached, live = torch.full_like(point[:, 0], -torch.inf), torch.arange(len(rows), device=rows.device)
    _, gradient = arena.look(rows, point, loss, targets, inside=False)
    for step in range(steps):
        progress = step / (steps - 1)
        reach = max(1.0, FIRST_REACH - (FIRST_REACH - 1) * progress / _SHRINKING)
        point = point.add(L2().ascent(gradient, gradient), alpha=step_length(arena.radius, progress))
        point = arena.norm.project(arena.x[rows], point, reach * arena.radius)
        value, gradient = arena.look(rows, point, loss, targets, gradient=step < steps - 1, inside=reach == 1)
        if reach == 1:
            reached[live] = reached[live].maximum(value)
        standing = ~arena.fooled[rows]
        if step == steps - 1 or not standing.any():
            break
        if not standing.all():
            live, rows, targets, point, gradient = (t[standing] for t in (live, rows, targets, point, gradient))
    return reached
