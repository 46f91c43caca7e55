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
"""In L2, as multiples of √radius: the length of a change that moves `radius` pixels across the box."""


def anneal(arena: Arena, rows: Tensor, point: Tensor, loss: Loss, targets: Tensor, steps: int) -> Tensor:
    """The highest loss inside the ball for each of `rows`; a sample that falls leaves at once."""
    reached, live = torch.full_like(point[:, 0], -torch.inf), torch.arange(len(rows), device=rows.device)
    _, gradient = arena.look(rows, point, loss, targets, inside=False)
    unit = min(arena.radius, arena.radius**0.5)
    for step in range(steps):
        progress = step / (steps - 1)
        reach = max(1.0, FIRST_REACH - (FIRST_REACH - 1) * progress / _SHRINKING)
        length = unit * (_FIRST_LENGTH + (_LAST_LENGTH - _FIRST_LENGTH) * progress)
        point = point.add(L2().ascent(gradient, gradient), alpha=length)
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
