"""One gradient step from a noisy start, in every norm at once.

In a dense norm it is N-FGSM (arXiv:2202.01181), whose point may lie outside the ball. In a sparse norm it is
Fast-EG-l1, a Euclidean step that is projected on a ball of twice the radius. The noise and the reach beyond the ball
are what keep the model from learning to mislead a single step.
"""

from itertools import accumulate, pairwise

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from muonbench.arena.losses import finite
from muonbench.attacks.projected import dense_step
from muonbench.errors import MuonbenchError
from muonbench.formats.threat import Threat
from muonbench.models.modes import buffers_kept
from muonbench.options import listed
from muonbench.plugins import ADVERSARIES
from muonbench.runtime.compiled import Compiled
from muonbench.threats.norm import get_norm
from muonbench.training.adversaries.base import Found, Request, Setting, TrainingAttack

_SPARSE_REACH = 2.0


@ADVERSARIES.register("single-step")
class SingleStep(TrainingAttack):
    """One step from a noisy start, with each batch split among the norms."""

    splits_batches = True
    searches_frozen_copy = False
    may_collapse = True

    def __init__(
        self,
        setting: Setting,
        shares: tuple[PositiveFloat, ...] = (),
        noise: NonNegativeFloat = 2.0,
        step: PositiveFloat = 1.0,
    ) -> None:
        """`shares` weigh the norms, in the order L∞, L2, L1. `noise` and `step` are multiples of the radius."""
        super().__init__(setting)
        self.shares = listed(shares) or [1.0] * len(setting.threats)
        self.noise = noise
        self.step = step
        if len(self.shares) != len(setting.threats):
            names = ", ".join(threat.norm for threat in setting.threats)
            raise MuonbenchError(f"the adversary needs one share above 0 for each of the norms {names}, not {shares}")
        self.model = Compiled(setting.model, setting.runtime) if setting.runtime.compile else setting.model

    def _start(self, x: Tensor, threat: Threat) -> Tensor:
        norm, radius = get_norm(threat.norm), float(threat.radius)
        if not norm.sparse:
            return norm.random_start(x, self.noise * radius, torch.rand_like(x))
        uniform = 2 * torch.rand_like(x) - 1
        laplace = uniform.sign() * uniform.abs().clamp_min(1e-12).log()
        return (x + laplace * (self.noise / 2 * radius / norm.size(laplace).clamp_min(1e-12))[:, None]).clamp(0, 1)

    def _advance(self, x: Tensor, start: Tensor, gradient: Tensor, threat: Threat) -> Tensor:
        norm, radius = get_norm(threat.norm), float(threat.radius)
        if not norm.sparse:
            return start.add(norm.ascent(gradient, gradient), alpha=self.step * radius).clamp(0, 1)
        return dense_step(norm, x, start, gradient, self.step * radius**0.5, _SPARSE_REACH * radius)

    def _losses(self, points: Tensor, request: Request) -> Tensor:
        with self.setting.runtime.autocast():
            logits = self.model(points.view_as(request.images)).float()
        return request.loss(logits, request.labels, request.extra)

    def _gradient(self, points: Tensor, request: Request) -> Tensor:
        points = points.detach().requires_grad_()
        with torch.enable_grad():
            loss = self._losses(points, request)
            gradient = finite(loss, torch.autograd.grad(loss.sum(), points)[0])[1]
        return gradient if request.mask is None else gradient * request.mask.flatten(1)

    def _attack(self, request: Request, parts: dict[int, slice]) -> Tensor:
        """Each norm takes its part of the batch, and all share one pass."""
        x, threats = request.images.flatten(1), self.setting.threats
        start = torch.cat([self._start(x[part], threats[index]) for index, part in parts.items()])
        start = request.confined(start)
        gradient = self._gradient(start, request)
        points = [self._advance(x[part], start[part], gradient[part], threats[index]) for index, part in parts.items()]
        return torch.cat(points).view_as(request.images)

    @torch.no_grad()
    def __call__(self, request: Request) -> Found:
        count, attacked = len(request.images), request.images.new_zeros(len(self.shares))
        with buffers_kept(self.setting.model):  # BatchNorm uses the batch's statistics, and learns nothing from it.
            if request.every_norm:
                points = torch.stack([self._attack(request, {index: slice(count)}) for index in request.norms])
                losses = torch.stack([self._losses(version, request) for version in points])
                return Found(points, losses, 0 * attacked, attacked + count)
            edges = [round(count * total / sum(self.shares)) for total in accumulate(self.shares, initial=0)]
            parts = {index: slice(low, high) for index, (low, high) in enumerate(pairwise(edges)) if high > low}
            for index, part in parts.items():
                attacked[index] += part.stop - part.start
            return Found(self._attack(request, parts)[None], attacked.new_zeros(1, count), 0 * attacked, attacked)
