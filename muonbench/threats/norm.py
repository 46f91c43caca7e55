"""What an attack may ask of a norm. Images are flattened: every tensor is (batch, pixels)."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from muonbench.plugins import NORMS

Radius = float | Tensor


class Norm(ABC):
    reference_name: ClassVar[str | None] = None
    """What pyautoattack calls it."""
    sparse: ClassVar[bool] = False
    """Whether good perturbations touch few pixels, so that steps should too."""
    by_signs: ClassVar[bool] = False
    """Whether each pixel has a limit of its own, so that `vertex` reads only the signs of a gradient."""
    radius_by_row: ClassVar[bool] = False
    """Whether `project` and `vertex` also take a (batch, 1) tensor of radii in place of a float. Curves need that."""

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def dual_size(self, gradient: Tensor) -> Tensor:
        """The most that a linear function with this gradient gains in the unit ball."""

    @abstractmethod
    def project(self, x: Tensor, point: Tensor, radius: Any) -> Tensor:
        """The nearest point that is both in the ball around `x` and in the box [0,1]."""

    @abstractmethod
    def vertex(self, x: Tensor, gradient: Tensor, radius: Any) -> Tensor:
        """The point of ball ∩ box at which a linear function with this gradient is largest."""

    @abstractmethod
    def ascent(self, gradient: Tensor, support: Tensor) -> Tensor:
        """An uphill step of norm 1. A sparse norm spreads it over about `support` (batch, 1) pixels."""

    @abstractmethod
    def random_start(self, x: Tensor, radius: float, uniform: Tensor) -> Tensor:
        """A random point of ball ∩ box, made from noise in [0,1)."""

    @abstractmethod
    def l2_bound(self, pixels: int) -> float:
        """The largest L2 length in the unit ball."""

    def ball_share(self, x: Tensor, gradient: Tensor, radius: float) -> Tensor:
        """The part of the gradient that `most_gain` charges to the ball. Any is sound, and the best makes it exact."""
        return gradient

    def most_gain(self, x: Tensor, gradient: Tensor, radius: float) -> Tensor:
        """At least what a linear function gains in ball ∩ box: one part of it in the ball, and the rest in the box."""
        share = self.ball_share(x, gradient, radius)
        rest = gradient - share
        return radius * self.dual_size(share) + (rest.abs() * room(x, rest.sign())).sum(1)


def get_norm(name: str) -> Norm:
    return NORMS.get(name)[0]()


def room(x: Tensor, sign: Tensor) -> Tensor:
    """How far each pixel can move in the direction `sign` before it leaves the box; 0 where `sign` is 0."""
    return torch.addcmul(sign.clamp_min(0), x, sign, value=-1)


def gaussian(uniform: Tensor) -> Tensor:
    """Standard normal noise, made from noise in [0,1)."""
    uniform = uniform.clamp(1e-6, 1 - 1e-6)
    if uniform.device.type == "mps":  # It has no ndtri.
        return 2**0.5 * torch.erfinv(2 * uniform - 1)
    return torch.special.ndtri(uniform)


def unit_peak(gradient: Tensor) -> Tensor:
    """Each row scaled to a largest magnitude of 1, so that its squares neither overflow nor vanish."""
    return gradient / gradient.abs().amax(1, keepdim=True).clamp_min(torch.finfo(gradient.dtype).tiny)


def may_stop_early(tensor: Tensor) -> bool:
    """Whether a solver may look at its values. On an accelerator that is a host sync, and it breaks a graph.

    So a CPU finds the thresholds of a projection by a few rounds of root finding, and an accelerator by one sort.
    """
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()
