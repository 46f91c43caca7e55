"""A search by labels that keeps one estimate of the boundary's normal, and measures it where that normal leads.

A walk forgets each normal after one step. With more queries than pixels, they add up to a far better one.
"""

import math

from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.cosines import CosineBasis
from muonbench.attacks.labels_only.oracle import is_wrong
from muonbench.attacks.mixtures import MixedEstimate
from muonbench.attacks.momentum_steps import unit

_HANDFUL = 96
_PROBE_SIZE = 0.007
"""A pixel's change in a probe, as a share of the distance to the boundary. That distance is found to a third of it."""
_FIRST_STRIDE = 0.02
_LINE_QUERIES = 14
_MOST_RETREAT = 1.3
"""Where the boundary along the estimate is so many times as far as now, the search turns only a little."""
_TURN = 0.3


def _distance(arena: Arena, row: Tensor, direction: Tensor, guess: float) -> tuple[float, int]:
    """How far the boundary is along this direction, which is infinite if it was not found, and the queries spent."""
    near = 0.0
    far = math.inf
    for number in range(_LINE_QUERIES):
        if is_wrong(arena, row, (arena.x[row] + guess * direction).clamp(0, 1)):
            far = guess
        else:
            near = guess
        if far < near * (1 + _PROBE_SIZE / 3):
            return math.sqrt(near * far), number + 1
        stride = 1 + _FIRST_STRIDE * 3**number
        guess = near * stride if far == math.inf else math.sqrt(near * far) or far / stride
    return far, _LINE_QUERIES


def follow_normal(arena: Arena, row: Tensor, change: Tensor, queries: int) -> None:
    """Spend at most so many queries on the one sample in `row`, from a `change` that just makes the model err."""
    estimate = MixedEstimate(arena, row, CosineBasis.within_the_mask(arena, row, queries))
    direction = unit(change)
    distance = first_distance = float(change.norm())
    while queries >= _HANDFUL + 1 + 2 * _LINE_QUERIES and not arena.fooled[row]:
        centre = (arena.x[row] + distance * direction).clamp(0, 1)
        answers = is_wrong(arena, row.expand(_HANDFUL), estimate.probes(centre, _HANDFUL, _PROBE_SIZE * distance))
        estimate.take_in(answers.to(centre), weight=min(first_distance / distance, 1e3) ** 2)
        normal = unit(estimate.direction())
        arena.submit(row, arena.vertex(row, normal))
        queries -= _HANDFUL + 1
        for turned, limit in ((normal, _MOST_RETREAT * distance), (unit(direction + _TURN * normal), math.inf)):
            found, spent = _distance(arena, row, turned, distance)
            queries -= spent
            if found < limit:
                direction = turned
                distance = found
                break
