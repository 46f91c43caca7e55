"""Dense gradient steps, projected onto a ball that shrinks to the radius.

In a sparse norm the projection picks the pixels. Over a few steps that moves the support further than APGD does,
whose steps touch only the steepest pixels.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from muonbench.arena.attacked_model import Context
from muonbench.arena.backward_passes import SoftReLU
from muonbench.attacks.projected import Climb, DenseSteps
from muonbench.threats.l2 import L2

FIRST_REACH = 3.0
_SOFT_SHARE = 0.75


@dataclass(frozen=True)
class Anneal(DenseSteps):
    first_length: float = 10.0
    last_length: float = 0.3
    shrinking: float = 0.6
    """The share of the steps after which the ball has its true radius."""
    momentum: float = 0.0
    softness: float = 0.0
    """ReLUs start with the gradient of a softplus this wide."""

    def reach(self, step: int) -> float:
        return max(1.0, FIRST_REACH - (FIRST_REACH - 1) * self.progress(step) / self.shrinking)

    def is_inside(self, step: int) -> bool:
        return step > 0 and self.reach(step) == 1

    def smoothing(self, step: int) -> Context | None:
        width = self.softness * max(0.0, 1 - step / (_SOFT_SHARE * self.steps)) ** 2
        return partial(SoftReLU, width) if width else None

    def accept(self, state: Climb, step: int, loss: Tensor, gradient: Tensor) -> Climb:
        """Only a point inside the ball can be the best."""
        if self.momentum and len(gradient):
            gradient = L2().ascent(gradient, gradient).add_(state.gradient, alpha=self.momentum if step else 0)
        return (
            super().accept(state, step, loss, gradient) if self.is_inside(step) else state._replace(gradient=gradient)
        )
