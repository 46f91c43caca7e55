"""The threat of any change whose norm is at most a radius."""

import torch
from torch import Tensor

from muonbench.runtime.device import with_float64
from muonbench.threats.base import ThreatModel
from muonbench.threats.norm import Norm, get_norm

TOLERANCE = 1e-7
"""x + radius may round outwards in float32, by half of this."""


def into_ball(norm: Norm, x: Tensor, points: Tensor, radius: float) -> Tensor:
    """`points` inside ball ∩ box by float64 arithmetic. Those that are inside already stay as they are."""
    home, x = x.device, with_float64(x)
    points, centre = with_float64(points).clamp(0, 1), x.double()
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
        size = get_norm(self.norm).size((images.double() - x).flatten(1))
        return (size <= self.radius + 10 * TOLERANCE) & (images == images.clamp(0, 1)).flatten(1).all(1)

    def describe(self, x: Tensor, image: Tensor) -> str:
        return f"a distance of {float(self.size(x[None], image[None])):.3g}"

    def size(self, x: Tensor, images: Tensor) -> Tensor:
        change = with_float64(images).double() - with_float64(x).double()
        return get_norm(self.norm).size(change.flatten(1)).clamp_max(self.radius).float().to(x.device)
