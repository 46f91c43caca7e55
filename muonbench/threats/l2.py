import torch
from torch import Tensor

from muonbench.plugins import register_norm
from muonbench.threats.norm import Norm, Radius, gaussian, may_stop_early, room, unit_peak

_NEWTON_STEPS = 12


def _scale_by_newton(squares: Tensor, limits: Tensor, budget: Radius, most: float) -> Tensor:
    """The sum is concave and piecewise linear in the scale, so Newton's method from 0 never passes the budget."""
    tiny = torch.finfo(squares.dtype).tiny
    scale = (budget / squares.sum(1, keepdim=True).clamp_min(tiny)).clamp_max(most)
    for _ in range(_NEWTON_STEPS):
        stretched = squares * scale
        missing = (budget - torch.minimum(stretched, limits).sum(1, keepdim=True)).clamp_min(0)
        if bool(((missing <= 2e-6 * budget) | (scale >= most)).all()):
            break
        slope = stretched.lt_(limits).mul_(squares).sum(1, keepdim=True)
        scale = (scale + missing / slope.clamp_min(tiny)).clamp_max(most)
    return scale


def _scale_by_sorting(squares: Tensor, limits: Tensor, budget: Radius, most: float) -> Tensor:
    """Pixels reach the walls in a fixed order. With the first k of them there, the sum is a line in the scale.

    The true sum is the lowest of those lines, so it reaches the budget where the last of them does.
    """
    order = (limits / squares).argsort(1)
    squares, limits = squares.gather(1, order), limits.gather(1, order)
    at_the_walls, moving = limits.cumsum(1).sub_(limits), squares.flip(1).cumsum(1).flip(1)
    scales = (budget - at_the_walls).div_(moving.clamp_min_(torch.finfo(squares.dtype).tiny))
    return scales.amax(1, keepdim=True).clamp_max(most)


def _stretch(x: Tensor, direction: Tensor, radius: Radius, most: float) -> Tensor:
    """clip(x + t·direction) for the largest scale t² ≤ `most` at which Σ min(t²·direction², room²) ≤ radius²."""
    solve = _scale_by_newton if may_stop_early(x) else _scale_by_sorting
    scale = solve(direction.square(), room(x, direction.sign()).square_(), radius**2, most)
    return torch.addcmul(x, direction, scale.sqrt()).clamp_(0, 1)


@register_norm("l2")
class L2(Norm):
    """The Euclidean length of the change is at most the radius."""

    reference_name = "L2"
    radius_by_row = True

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=1)

    def dual_size(self, gradient: Tensor) -> Tensor:
        return self.size(gradient)

    def project(self, x: Tensor, point: Tensor, radius: Radius) -> Tensor:
        return _stretch(x, point - x, radius, most=1.0)

    def vertex(self, x: Tensor, gradient: Tensor, radius: Radius) -> Tensor:
        return _stretch(x, unit_peak(gradient), radius, most=1e24)

    def ascent(self, gradient: Tensor, support: Tensor) -> Tensor:
        direction = unit_peak(gradient)
        return direction.div_(self.size(direction).clamp_min(1)[:, None])

    def random_start(self, x: Tensor, radius: float, uniform: Tensor) -> Tensor:
        return self.vertex(x, gaussian(uniform), radius)

    def l2_bound(self, pixels: int) -> float:
        return 1.0

    def ball_share(self, x: Tensor, gradient: Tensor, radius: float) -> Tensor:
        """The pixels that reach a wall keep only as much of their slope as would take them there."""
        limits, direction = room(x, gradient.sign()), unit_peak(gradient)
        scale = _scale_by_sorting(direction.square().clamp_min(1e-30), limits.square(), radius**2, 1e24).sqrt()
        ball_matters = self.size(limits)[:, None] > radius
        return gradient * (limits / (scale * direction.abs()).clamp_min(1e-30)).clamp_max(1) * ball_matters
