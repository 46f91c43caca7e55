"""One step in a dense norm and a few in L1.

A model soon learns to mislead a single L1 step, and another step costs little where only a share of the batch takes it.
"""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from muonbench.plugins import ADVERSARIES
from muonbench.threats.norm import get_norm
from muonbench.training.adversaries.base import Request, Setting
from muonbench.training.adversaries.single_step import SingleStep


@ADVERSARIES.register("few-step")
class FewStep(SingleStep):
    """As single-step, but the L1 share of each batch takes more steps."""

    def __init__(
        self,
        setting: Setting,
        shares: tuple[PositiveFloat, ...] = (),
        noise: NonNegativeFloat = 2.0,
        step: PositiveFloat = 1.0,
        l1_steps: Annotated[int, Field(ge=1)] = 2,
    ) -> None:
        super().__init__(setting, shares, noise, step)
        self.l1_steps = l1_steps

    def _attack(self, request: Request, parts: dict[int, slice]) -> Tensor:
        points = super()._attack(request, parts).flatten(1)
        for index, part in parts.items():
            threat = self.setting.threats[index]
            if not get_norm(threat.norm).sparse:
                continue
            share = request.part(part)
            for _ in range(self.l1_steps - 1):
                gradient = self._gradient(points[part], share)
                points[part] = self._advance(share.images.flatten(1), points[part], gradient, threat)
        return points.view_as(request.images)
