import torch
from torch import Tensor

from muonbench.norms.base import Norm, Radius, gaussian, may_stop_early, room, unit_peak
from muonbench.plugins import register_norm

_NEWTON_STEPS = 12


def _stretch(x: Tensor, direction: Tensor, radius: Radius, most: float) -> Tensor:
    """clip(x + t·direction) for the largest t² ≤ `most` that keeps it in the ball.

    Its squared length is concave and piecewise linear in t², so Newton's method from 0 never leaves the ball and
    ends on the exact value.
    """
    squares, limits = direction.square(), room(x, direction.sign()).square_()
    tiny = torch.finfo(x.dtype).tiny
    scale = (radius**2 / squares.sum(1, keepdim=True).clamp_min(tiny)).clamp_max(most)
    for _ in range(_NEWTON_STEPS):
        stretched = squares * scale
        missing = (radius**2 - torch.minimum(stretched, limits).sum(1, keepdim=True)).clamp_min(0)
        if may_stop_early(x) and bool(((missing <= 2e-6 * radius**2) | (scale >= most)).all()):
            break
        slope = stretched.lt_(limits).mul_(squares).sum(1, keepdim=True)
        scale = (scale + missing / slope.clamp_min(tiny)).clamp_max(most)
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
