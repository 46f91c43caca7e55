"""The search for a target that must pass several harmless classes at once, as under `--errors` or `--reject-class`.

The best point then lies where those classes tie, and gradient steps zigzag across that ridge. So this search makes a
linear model of each lead, and solves for the point at which the least of them is highest. On a linear network that is
the exact optimum. It is a saddle point between the image and weights on the classes, which the primal-dual method of
Chambolle and Pock (2011) finds without a pass through the model.
"""

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.ascent import Best
from muonbench.attacks.pairs import Pairs

_MOST_CLASSES = 9
"""So many harmless classes, of those with the highest logits, get a linear model."""
_ITERATIONS = 200
_SHARES = (1.0, 0.5, 0.25, 0.1, 0.03)
"""A network is linear only nearby, so these shares of the way to the solution are all tried."""


def _onto_simplex(weights: Tensor) -> Tensor:
    """The nearest weights that are not negative and sum to 1."""
    ranks = torch.arange(1, weights.shape[1] + 1, device=weights.device)
    levels = (weights.sort(dim=1, descending=True).values.cumsum(1) - 1) / ranks
    return (weights - levels.amax(1, keepdim=True)).clamp_min(0)


def _saddle_point(arena: Arena, rows: Tensor, start: Tensor, leads: Tensor, slopes: Tensor) -> Tensor:
    """In ball ∩ box, where the least of `leads` + `slopes`·(point − `start`) is highest.

    `leads` is (rows, classes), and `slopes` (rows, classes, pixels).
    """
    x = arena.x[rows]
    radii = arena.radii(rows)
    mean = slopes.mean(1)
    spread = (slopes - mean[:, None]).norm(dim=2).amax(1, keepdim=True).maximum(0.01 * mean.norm(dim=1, keepdim=True))
    spread = spread.clamp_min(1e-20)
    length = (arena.vertex(rows, mean) - x).norm(dim=1, keepdim=True).clamp_min(1e-10)
    weights = torch.full_like(leads, 1 / leads.shape[1])
    point = best = start
    values = leads
    highest = leads.amin(1, keepdim=True)
    for _ in range(_ITERATIONS):
        uphill = (weights[:, None] @ slopes)[:, 0]
        point = arena.norm.project(x, torch.addcmul(point, uphill, length / spread), radii)
        before = values
        values = leads + (slopes @ (point - start)[:, :, None])[:, :, 0]
        weights = _onto_simplex(weights - (2 * values - before) / (length * spread))
        least = values.amin(1, keepdim=True)
        best = point.where(least > highest, best)
        highest = highest.maximum(least)
    return best


def saddle_search(arena: Arena, pairs: Pairs, steps: int, salt: Tensor) -> Best:
    """A `Search` in a ball, from the best point. Each solution takes about as many passes as ten steps."""
    best = pairs._replace(loss=torch.full_like(pairs.loss, -torch.inf))
    for _ in range(max(1, steps // 10)):
        start = best.point
        leads, slopes = arena.leads_over_harmless(pairs.rows, start, pairs.targets, _MOST_CLASSES)
        solution = _saddle_point(arena, pairs.rows, start, leads, slopes)
        for share in _SHARES:
            point = start.lerp(solution, share)
            loss, _ = arena.look(pairs.rows, point, targeted_margin, pairs.targets, gradient=False)
            best = best.improved_by(Best(loss, point))
            if arena.fooled[pairs.rows].all():
                return Best(best.loss, best.point)
    return Best(best.loss, best.point)
