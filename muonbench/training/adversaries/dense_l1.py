"""APGD, except that L1 takes dense gradient steps and leaves the choice of pixels to the projection.

APGD's L1 steps touch only the steepest pixels, and over a few steps a model can learn to point those the wrong way.
"""

from muonbench.attacks.apgd_step import Stepper
from muonbench.attacks.projected import Climber, DenseSteps
from muonbench.plugins import ADVERSARIES
from muonbench.threats.norm import Norm
from muonbench.training.adversaries.apgd import APGDInTraining


@ADVERSARIES.register("apgd-dense-l1")
class APGDWithDenseL1(APGDInTraining):
    """--attack-steps of APGD, but in L1 of projected gradient ascent, which a model finds harder to mislead."""

    def rule(self, norm: Norm, radius: float, steps: int) -> Stepper | Climber:
        return DenseSteps(steps, norm, radius) if norm.sparse else super().rule(norm, radius, steps)
