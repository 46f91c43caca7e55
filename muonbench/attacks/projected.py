"""Step rules of projected gradient ascent, which keep each row's highest-loss point."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.attacks.ascent import StepRule, choose
from muonbench.threats.l2 import L2
from muonbench.threats.norm import Norm, Radius


class Climb(NamedTuple):
    x: Tensor
    point: Tensor
    gradient: Tensor
    first_loss: Tensor
    best: Tensor
    best_loss: Tensor


@dataclass(frozen=True)
class KeepsBest(StepRule[Climb]):
    steps: int

    def begin(self, x: Tensor, point: Tensor) -> Climb:
        lowest = torch.full_like(x[:, 0], -torch.inf)
        return Climb(x, point, point, lowest, point, lowest)

    def accept(self, state: Climb, step: int, loss: Tensor, gradient: Tensor) -> Climb:
        if not step:
            return state._replace(gradient=gradient, first_loss=loss, best_loss=loss)
        better = loss > state.best_loss
        return state._replace(
            gradient=gradient if len(gradient) else state.gradient,
            best=choose(better[:, None], state.point, state.best),
            best_loss=loss.where(better, state.best_loss),
        )


@dataclass(frozen=True)
class Climber(KeepsBest):
    """In a ball."""

    norm: Norm
    radius: Radius


def sparse_unit(radius: Radius) -> Radius:
    """The Euclidean length that moves as many pixels as `radius` across the box."""
    return radius.minimum(radius.sqrt()) if isinstance(radius, Tensor) else min(radius, radius**0.5)


def dense_step(norm: Norm, x: Tensor, point: Tensor, gradient: Tensor, length: Radius, radius: Radius) -> Tensor:
    """A step of this Euclidean length along the whole gradient. In a sparse norm, the projection picks the pixels."""
    unit = L2().ascent(gradient, gradient)
    return norm.project(
        x, point + unit * length if isinstance(length, Tensor) else point.add(unit, alpha=length), radius
    )


@dataclass(frozen=True)
class DenseSteps(Climber):
    """Dense steps that get shorter. Their lengths are in `sparse_unit`s."""

    first_length: float = 3.0
    last_length: float = 1.0

    def progress(self, step: int) -> float:
        return (step - 1) / max(1, self.steps - 1)

    def move(self, state: Climb, step: int) -> Climb:
        units = self.first_length + (self.last_length - self.first_length) * self.progress(step)
        length = units * sparse_unit(self.radius)
        return state._replace(point=dense_step(self.norm, state.x, state.point, state.gradient, length, self.radius))
