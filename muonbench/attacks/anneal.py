"""Dense gradient steps, projected onto a ball that shrinks to the radius.

In a sparse norm the projection picks the pixels. Over a few steps that moves the support further than APGD does,
whose steps touch only the steepest pixels.
"""

from dataclasses import dataclass

from torch import Tensor

from muonbench.attacks.projected import Climb, DenseSteps

FIRST_REACH = 3.0
_SHRINKING = 0.6
"""The share of the steps after which the ball has its true radius."""


@dataclass(frozen=True)
class Anneal(DenseSteps):
    last_length: float = 0.3

    def reach(self, step: int) -> float:
        return max(1.0, FIRST_REACH - (FIRST_REACH - 1) * self.progress(step) / _SHRINKING)

    def is_inside(self, step: int) -> bool:
        return step > 0 and self.reach(step) == 1

    def accept(self, state: Climb, step: int, loss: Tensor, gradient: Tensor) -> Climb:
        """Only a point inside the ball can be the best."""
        return (
            super().accept(state, step, loss, gradient) if self.is_inside(step) else state._replace(gradient=gradient)
        )
