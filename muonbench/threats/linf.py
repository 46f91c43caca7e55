from torch import Tensor

from muonbench.plugins import register_norm
from muonbench.threats.norm import Norm, Radius, room


@register_norm("linf")
class Linf(Norm):
    """No pixel moves by more than the radius."""

    reference_name = "Linf"
    by_signs = True
    radius_by_row = True

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(1)

    def dual_size(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sum(1)

    def project(self, x: Tensor, point: Tensor, radius: Radius) -> Tensor:
        return (point - x).clamp_(-radius, radius).add_(x).clamp_(0, 1)  # type: ignore[arg-type]

    def vertex(self, x: Tensor, gradient: Tensor, radius: Radius) -> Tensor:
        return gradient.sign().mul_(radius).add_(x).clamp_(0, 1)

    def ascent(self, gradient: Tensor, support: Tensor) -> Tensor:
        return gradient.sign()

    def random_start(self, x: Tensor, radius: float, uniform: Tensor) -> Tensor:
        return (x + radius * (2 * uniform - 1)).clamp_(0, 1)

    def l2_bound(self, pixels: int) -> float:
        return pixels**0.5

    def ball_share(self, x: Tensor, gradient: Tensor, radius: float) -> Tensor:
        return gradient * (room(x, gradient.sign()) > radius)
