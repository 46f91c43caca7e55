"""APGD's training driver: a fixed number of steps at a fixed shape, so that it can be captured as a CUDA graph."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.attacks import losses
from muonbench.attacks.apgd_step import Stepper, checkpoints, finite
from muonbench.models.adapter import in_eval_mode
from muonbench.norms.base import get_norm
from muonbench.plugins import ADVERSARIES
from muonbench.runtime.captured import Captured
from muonbench.runtime.device import Runtime
from muonbench.specs.threat import Threat
from muonbench.training.adversaries.base import Found, Request, Setting, TrainingAttack

FIRST_SPARSITY = 0.05


class FixedAPGD:
    """Finds the highest-loss points of a batch under one threat, with no host sync."""

    def __init__(
        self, model: nn.Module, threat: Threat, steps: int, runtime: Runtime, loss: losses.Loss = losses.cross_entropy
    ) -> None:
        # Only the model repays compiling. An L1 step takes a minute to compile, and a CUDA graph saves its launches.
        self.model: Callable[[Tensor], Tensor] = torch.compile(model, dynamic=False) if runtime.compile else model
        self.steps, self.runtime, self.loss = steps, runtime, loss
        self.stepper = Stepper(get_norm(threat.norm), float(threat.radius))
        self.windows = checkpoints(steps, self.stepper.norm.sparse)

    def _score(self, images: Tensor, labels: Tensor, extra: Tensor) -> tuple[Tensor, Tensor]:
        with self.runtime.autocast():
            logits = self.model(images).float()
        return self.loss(logits, labels, extra), losses.misclassified(logits, labels)

    def _look(self, images: Tensor, labels: Tensor, extra: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images = images.detach().requires_grad_()
        with torch.enable_grad():
            loss, wrong = self._score(images, labels, extra)
            (gradient,) = torch.autograd.grad(loss.sum(), images)
        return *finite(loss.detach(), gradient.flatten(1)), wrong

    @torch.no_grad()
    def __call__(self, images: Tensor, labels: Tensor, start: Tensor, extra: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The highest-loss points, their loss, and whether any point on the way was misclassified."""
        loss, gradient, fooled = self._look(start, labels, extra)
        state = self.stepper.start(images.flatten(1), start.flatten(1), loss, gradient, FIRST_SPARSITY)
        for step in range(1, self.steps + 1):
            point = self.stepper.propose(state, step == 1)
            if step < self.steps:
                loss, gradient, wrong = self._look(point.view(images.shape), labels, extra)
                state = self.stepper.accept(state, point, loss, gradient, self.windows.get(step, 0))
            else:  # Nothing would use the last gradient.
                loss, wrong = self._score(point.view(images.shape), labels, extra)
                state = self.stepper.accept(state, point, loss, state.gradient, 0)
            fooled = fooled | wrong
        return state.best.view(images.shape), state.best_loss[:, 0], fooled


@ADVERSARIES.register("apgd")
class APGDInTraining(TrainingAttack):
    """--attack-steps of APGD on the model in eval mode."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._graphs: dict[Any, Captured] = {}

    def driver_class(self, threat: Threat) -> type[FixedAPGD]:
        return FixedAPGD

    def _driver(self, index: int, loss: losses.Loss) -> Callable[..., tuple[Tensor, ...]]:
        """A graph would freeze the tensors that a loss has captured, so only a loss without any is recorded."""
        model, frozen, threats, steps, runtime = self.setting
        driver = self.driver_class(threats[index])(frozen or model, threats[index], steps[index], runtime, loss)
        if not (runtime.compile and runtime.device.type == "cuda" and isinstance(loss, FunctionType)):
            return driver
        if loss.__closure__ or loss.__defaults__ or loss.__kwdefaults__:
            return driver
        return self._graphs.setdefault((index, loss.__code__), Captured(driver))

    def __call__(self, request: Request) -> Found:
        images, threats = request.images, self.setting.threats
        fooled, attacked = images.new_zeros(len(threats)), images.new_zeros(len(threats))
        points, scores = [], []
        for index in request.norms:
            start, threat = images, threats[index]
            if request.noisy_start:
                noisy = (images + 1e-3 * torch.randn_like(images)).flatten(1)
                start = get_norm(threat.norm).project(images.flatten(1), noisy, float(threat.radius)).view_as(images)
            with in_eval_mode(self.setting.model):
                point, score, wrong = self._driver(index, request.loss)(images, request.labels, start, request.extra)
            points.append(point)
            scores.append(score)
            fooled[index] += wrong.sum()
            attacked[index] += len(images)
        return Found(torch.stack(points), torch.stack(scores), fooled, attacked)
