"""Dense gradient steps, projected onto a ball that shrinks to the radius.

In a sparse norm the projection picks the pixels. Over a few steps that moves the support further than APGD does,
whose steps touch only the steepest pixels.
"""

from dataclasses import dataclass

from torch import Tensor

from muonbench.arena.attacked_model import Context
from muonbench.arena.backward_passes import fading_soft_relu
from muonbench.attacks.projected import Climb, DenseSteps
from muonbench.threats.l2 import L2


@dataclass(frozen=True)
class Anneal(DenseSteps):
    first_length: float = 10.0
    last_length: float = 0.3
    first_reach: float = 3.0
    """The first ball, as a multiple of the radius."""
    shrinking: float = 0.6
    """The share of the steps after which the ball has its true radius."""
    momentum: float = 0.0
    softness: float = 0.0
    """ReLUs start with the gradient of a softplus this wide."""

    def reach(self, step: int) -> float:
        return max(1.0, self.first_reach - (self.first_reach - 1) * self.progress(step) / self.shrinking)

    def is_inside(self, step: int) -> bool:
        return step > 0 and self.reach(step) == 1

    def smoothing(self, step: int) -> Context | None:
        return fading_soft_relu(self.softness, step / self.steps)

    def accept(self, state: Climb, step: int, loss: Tensor, gradient: Tensor) -> Climb:
        """Only a point inside the ball can be the best."""
        if self.momentum and len(gradient):
            gradient = L2().ascent(gradient, gradient).add_(state.gradient, alpha=self.momentum if step else 0)
        return (
            super().accept(state, step, loss, gradient) if self.is_inside(step) else state._replace(gradient=gradient)
        )
