"""APGD in training: a fixed number of steps at a fixed shape, so that it can be captured as a CUDA graph."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from muonbench.arena import losses
from muonbench.attacks.apgd_step import Stepper
from muonbench.attacks.ascent import ascend_at_fixed_shape
from muonbench.attacks.projected import Climber
from muonbench.models.modes import in_eval_mode
from muonbench.plugins import ADVERSARIES
from muonbench.runtime.captured import Captured
from muonbench.runtime.compiled import Compiled
from muonbench.runtime.device import Runtime
from muonbench.threats.norm import Norm, get_norm
from muonbench.training.adversaries.base import Found, Request, Setting, TrainingAttack

FIRST_SPARSITY = 0.05


class FixedAscent:
    """Finds the highest-loss points of a batch by one step rule, with no host sync."""

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        rule: Stepper | Climber,
        runtime: Runtime,
        loss: losses.Loss = losses.cross_entropy,
        scores_last_step: bool = True,
    ) -> None:
        """A last step that is not scored is taken for the best, which saves a pass."""
        self.model = model
        self.rule: Any = rule
        self.runtime = runtime
        self.loss = loss
        self.scores_last_step = scores_last_step

    @torch.no_grad()
    def __call__(
        self, images: Tensor, labels: Tensor, start: Tensor, extra: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The highest-loss points, their loss, and whether any point on the way was misclassified."""
        fooled = torch.zeros_like(labels, dtype=torch.bool)

        def look(points: Tensor, step: int) -> tuple[Tensor, Tensor]:
            if step == self.rule.steps and not self.scores_last_step:
                return images.new_full((len(images),), torch.inf), images.new_empty(0)
            wanted = self.rule.wants_gradient(step)
            points = (points.view(images.shape) if step else start).detach().requires_grad_(wanted)
            with torch.set_grad_enabled(wanted):
                with self.runtime.autocast():
                    logits = self.model(points).float()
                loss = self.loss(logits, labels, extra)
                gradient = torch.autograd.grad(loss.sum(), points)[0].flatten(1) if wanted else loss.new_empty(0)
            if wanted and mask is not None:
                gradient = gradient * mask.flatten(1)
            fooled.logical_or_(losses.misclassified(logits, labels))
            return losses.finite(loss.detach(), gradient)

        end = ascend_at_fixed_shape(self.rule, self.rule.begin(images.flatten(1), start.flatten(1)), look)
        return end.best.view(images.shape), end.best_loss.flatten(), fooled


@ADVERSARIES.register("apgd")
class APGDInTraining(TrainingAttack):
    """--attack-steps of APGD on the model in eval mode."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._graphs: dict[Any, Captured] = {}
        searched = setting.frozen or setting.model
        # Only the model repays compiling. A CUDA graph saves the launches of the steps.
        self._model = Compiled(searched, setting.runtime) if setting.runtime.compile else searched

    def rule(self, norm: Norm, radius: float, steps: int) -> Stepper | Climber:
        return Stepper(norm, radius, steps, share=FIRST_SPARSITY)

    def _driver(self, index: int, loss: losses.Loss) -> Callable[..., tuple[Tensor, ...]]:
        """A graph would freeze the tensors that a loss has captured, so only a loss without any is recorded."""
        runtime = self.setting.runtime
        threat = self.setting.threats[index]
        rule = self.rule(get_norm(threat.norm), float(threat.radius), self.setting.steps[index])
        driver = FixedAscent(self._model, rule, runtime, loss, self.setting.needs_scores)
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
                noisy = request.confined(images + 1e-3 * torch.randn_like(images)).flatten(1)
                start = get_norm(threat.norm).project(images.flatten(1), noisy, float(threat.radius)).view_as(images)
            inputs = (images, request.labels, start, request.extra, *([] if request.mask is None else [request.mask]))
            with in_eval_mode(self.setting.model):
                point, score, wrong = self._driver(index, request.loss)(*inputs)
            points.append(point)
            scores.append(score)
            fooled[index] += wrong.sum()
            attacked[index] += len(images)
        return Found(torch.stack(points), torch.stack(scores), fooled, attacked)
