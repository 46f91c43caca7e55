"""Frank–Wolfe steps with momentum under any threat, for searches that make a direction of their own."""

from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.threats.l2 import L2

_MOMENTUM = 0.6


def unit(gradient: Tensor) -> Tensor:
    """Each row with a Euclidean length of 1, or zero where it is of no use."""
    gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
    return L2().ascent(gradient, gradient)


def momentum_step(
    arena: Arena, rows: Tensor, point: Tensor, direction: Tensor, uphill: Tensor, step: int
) -> tuple[Tensor, Tensor]:
    """The point and the running direction after the step with this number, which counts from 0."""
    if not arena.threat.is_ball:  # Between two admissible points there may be none, so the directions are averaged.
        direction = direction.lerp(uphill, 2 / (step + 2))
        return arena.vertex(rows, direction), direction
    direction = _MOMENTUM * direction + uphill
    return point.lerp(arena.vertex(rows, direction), 2 / (step + 2)), direction
