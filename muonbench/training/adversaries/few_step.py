"""One step in a dense norm and a few in L1, with each image in the norm that is likelier to break it.

A model soon learns to mislead a single L1 step, and a second step costs little where only a share of the batch takes it.
"""

from torch import Tensor

from muonbench.attacks.projected import dense_step
from muonbench.errors import MuonbenchError
from muonbench.plugins import ADVERSARIES
from muonbench.threats.norm import get_norm
from muonbench.training.adversaries.base import Request, Setting
from muonbench.training.adversaries.single_step import SPARSE_REACH, SingleStep

_L1_STEP = 2.0
"""As a multiple of √radius."""


@ADVERSARIES.register("few-step")
class FewStep(SingleStep):
    """One step in L∞ or L2, and a few in L1 for the images whose gradient is most concentrated."""

    def __init__(
        self, setting: Setting, shares: tuple[float, ...] = (), noise: float = 2.0, step: float = 1.0, l1_steps: int = 2
    ) -> None:
        """`noise` and `step` are for the dense norm."""
        if [get_norm(threat.norm).sparse for threat in setting.threats] != [False, True]:
            raise MuonbenchError("few-step needs --norms linf,l1 or l2,l1. For other norms, use single-step")
        if not (isinstance(l1_steps, int) and l1_steps >= 1):
            raise MuonbenchError(f"l1_steps must be a whole number of at least 1, not {l1_steps}")
        super().__init__(setting, shares, noise, step)
        self.l1_steps = l1_steps

    def _l1_points(self, request: Request, gradient: Tensor) -> Tensor:
        """The first step goes from the images themselves, along `gradient`."""
        threat = self.setting.threats[1]
        norm, radius = get_norm(threat.norm), float(threat.radius)
        x = points = request.images.flatten(1)
        for step in range(self.l1_steps):
            gradient = self._gradient(points, request) if step else gradient
            points = dense_step(norm, x, points, gradient, _L1_STEP * radius**0.5, SPARSE_REACH * radius)
        return points

    def _attack(self, request: Request, parts: dict[int, slice]) -> Tensor:
        """`parts` say only how many images L1 gets. The pass that all images share says which."""
        x, dense = request.images.flatten(1), self.setting.threats[0]
        start = self._start(x, dense)
        gradient = self._gradient(start, request)
        points = self._advance(x, start, gradient, dense)
        if 1 in parts:
            concentration = gradient.norm(dim=1) / gradient.norm(1, dim=1).clamp_min(1e-20)
            ids = concentration.topk(len(x[parts[1]])).indices
            chosen = request._replace(images=request.images[ids], labels=request.labels[ids], extra=request.extra[ids])
            points[ids] = self._l1_points(chosen, gradient[ids])
        return points.view_as(request.images)
