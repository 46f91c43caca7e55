"""APGD, except that L1 takes dense gradient steps and leaves the choice of pixels to the projection.

APGD's L1 steps touch only the steepest pixels, and over a few steps a model can learn to point those the wrong way.
"""

import torch
from torch import Tensor

from muonbench.attacks.anneal import step_length
from muonbench.norms.base import get_norm
from muonbench.norms.l2 import L2
from muonbench.plugins import ADVERSARIES
from muonbench.specs.threat import Threat
from muonbench.training.adversaries.apgd import APGDInTraining, FixedAPGD

_LAST_LENGTH = 1.0


class DenseSteps(FixedAPGD):
    @torch.no_grad()
    def __call__(self, images: Tensor, labels: Tensor, start: Tensor, extra: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        norm, radius, x = self.stepper.norm, self.stepper.radius, images.flatten(1)
        best_loss, gradient, fooled = self._look(start, labels, extra)
        point = best = start.flatten(1)
        for step in range(self.steps):
            length = step_length(radius, step / max(1, self.steps - 1), _LAST_LENGTH)
            moved = point.add(L2().ascent(gradient, gradient), alpha=length)
            point = norm.project(x, moved, radius)
            if step < self.steps - 1:
                loss, gradient, wrong = self._look(point.view_as(images), labels, extra)
            else:
                loss, wrong = self._score(point.view_as(images), labels, extra)
            better, fooled = loss > best_loss, fooled | wrong
            best, best_loss = point.where(better[:, None], best), loss.where(better, best_loss)
        return best.view_as(images), best_loss, fooled


@ADVERSARIES.register("apgd-dense-l1")
class APGDWithDenseL1(APGDInTraining):
    """--attack-steps of APGD, but in L1 of projected gradient ascent, which a model finds harder to mislead."""

    def driver_class(self, threat: Threat) -> type[FixedAPGD]:
        return DenseSteps if get_norm(threat.norm).sparse else FixedAPGD
