"""The threat of any change whose norm is at most a radius."""

import torch
from torch import Tensor

from muonbench.runtime.device import in_float64
from muonbench.threats.base import ThreatModel
from muonbench.threats.norm import Norm, get_norm

TOLERANCE = 1e-7
"""x + radius may round outwards in float32, by half of this."""


def into_ball(norm: Norm, x: Tensor, points: Tensor, radius: float) -> Tensor:
    """`points` inside ball ∩ box by float64 arithmetic. Those that are inside already stay as they are."""
    home = x.device
    centre = in_float64(x)
    x = x.to(centre.device)
    points = points.to(centre.device).clamp(0, 1)
    outside = norm.size(points.double() - centre) > radius + TOLERANCE
    if outside.any():
        x, centre = x[outside], centre[outside]
        delta = norm.project(x, points[outside], radius).double() - centre
        delta *= (radius / norm.size(delta).clamp_min(1e-300)).clamp_max(1)[:, None]
        rounded = (centre + delta).float()
        points[outside] = torch.where((rounded.double() - centre).abs() > delta.abs(), rounded.nextafter(x), rounded)
    return points.to(home)


class Ball(ThreatModel):
    norm: str
    radius: float

    def admit(self, x: Tensor, proposal: Tensor) -> Tensor:
        return into_ball(get_norm(self.norm), x.flatten(1), proposal.flatten(1), self.radius).view_as(x)

    def contains(self, x: Tensor, images: Tensor) -> Tensor:
        in_ball = self._distance(x, images) <= self.radius + 10 * TOLERANCE
        return in_ball.to(images.device) & (images == images.clamp(0, 1)).flatten(1).all(1)

    def describe(self, x: Tensor, image: Tensor) -> str:
        return f"a distance of {float(self.size(x[None], image[None])):.3g}"

    def size(self, x: Tensor, images: Tensor) -> Tensor:
        return self._distance(x, images).clamp_max(self.radius).float().to(x.device)

    def _distance(self, x: Tensor, images: Tensor) -> Tensor:
        return get_norm(self.norm).size((in_float64(images) - in_float64(x)).flatten(1))
