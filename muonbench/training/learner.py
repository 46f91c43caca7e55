"""One step of Algorithm 1: attack the batch in eval mode, then update on the highest-loss points in train mode."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from muonbench.attacks import losses
from muonbench.diagnostics.dynamics import Ceilings
from muonbench.errors import MuonbenchError, located
from muonbench.norms.base import get_norm
from muonbench.optimizers.build import make_optimizer, parameter_groups, parameter_roles
from muonbench.optimizers.sam import displaced
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import frozen_copy
from muonbench.runtime.randomness import forked
from muonbench.training.adversary import Adversary, Captured
from muonbench.training.objective import Batch, training_loss
from muonbench.training.plan import Plan
from muonbench.training.schedule import rate_factor


class Learner:
    """The model, its optimizer and its adversaries. Nothing in `step` waits for the device."""

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self.recipe, self.runtime, self.threats = plan.recipe, runtime, plan.threats
        self.total_steps = plan.steps_per_epoch * plan.recipe.epochs
        self.model = plan.model.to(runtime.device).eval()
        example = plan.training.take(torch.arange(2)).to(runtime.device)
        try:
            self.roles = parameter_roles(self.model.network, example, self.model)
        except RuntimeError as error:
            raise MuonbenchError(f"{plan.recipe.arch} cannot take these images: {located(error)}") from error
        self.frozen = frozen_copy(self.model, example, subpixel=not runtime.compile)
        if self.frozen and self.frozen.channels_last:
            for module in self.model.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(memory_format=torch.channels_last)
        self.average = copy.deepcopy(self.model).requires_grad_(False) if plan.recipe.ema else None

        rate = {} if plan.recipe.lr is None else {"lr": plan.recipe.lr}
        groups = parameter_groups(self.model.network, self.roles)
        self.optimizer = make_optimizer(plan.recipe.optimizer, groups, plan.recipe.opt | rate)
        self.rates = [group.get("lr") for group in self.optimizer.param_groups]
        self.matrices = {name: p for name, p in self.model.network.named_parameters() if self.roles[name] != "vector"}
        self.ceilings = Ceilings(self.optimizer, self.matrices)

        loss = losses.divergence if plan.recipe.trades else losses.cross_entropy
        self.adversaries: list[Callable[..., tuple[Tensor, ...]]] = [
            Adversary(self.frozen or self.model, threat, plan.recipe.steps_for(threat.norm), runtime, loss)
            for threat in self.threats
        ]
        if runtime.compile and runtime.device.type == "cuda":
            self.adversaries = [Captured(adversary) for adversary in self.adversaries]
        self.parallel = DistributedDataParallel(self.model, broadcast_buffers=False) if ranks.count() > 1 else None
        network: Callable[[Tensor], Tensor] = self.parallel or self.model
        self.network = torch.compile(network, dynamic=False) if runtime.compile else network

    @property
    def published(self) -> Any:
        """The model that is validated and saved."""
        return self.average or self.model

    def step(self, step: int, images: Tensor, labels: Tensor, norms: list[int]) -> tuple[Tensor, Tensor]:
        """This rank's mean loss, and its count of fooled samples in each norm of the recipe."""
        factor = rate_factor(self.recipe, step, self.total_steps)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            if rate is not None:
                group["lr"] = rate * factor
        fooled = images.new_zeros(len(self.threats))
        with forked(self.runtime.device, self.recipe.seed, "step", step, ranks.rank()):
            if norms and self.frozen:
                self.frozen.refresh(self.model)
            self.model.eval()
            parts = zip(images.chunk(self.recipe.accumulate), labels.chunk(self.recipe.accumulate), strict=True)
            batches = [self._attack(x, y, norms, fooled) for x, y in parts]
            self.model.train()
            loss = self._update(batches)
        self.ceilings.advance()
        self._share_buffers()
        self._update_average(step)
        return loss, fooled

    @torch.no_grad()
    def _attack(self, images: Tensor, labels: Tensor, norms: list[int], fooled: Tensor) -> Batch:
        if not norms:
            return Batch(images, labels, images[None], torch.zeros_like(labels))
        extra = labels
        if self.recipe.trades:
            with self.runtime.autocast():
                extra = (self.frozen or self.model)(images).float()
        points, scores = [], []
        for index in norms:
            start, threat = images, self.threats[index]
            if self.recipe.trades:  # The divergence has no gradient at the image itself.
                noisy = (images + 1e-3 * torch.randn_like(images)).flatten(1)
                start = get_norm(threat.norm).project(images.flatten(1), noisy, float(threat.radius)).view_as(images)
            point, score, wrong = self.adversaries[index](images, labels, start, extra)
            points.append(point)
            scores.append(score)
            fooled[index] += wrong.sum()
        return Batch(images, labels, torch.stack(points), torch.stack(scores).argmax(0))

    def _forward(self, images: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self.network(images)

    def _backward(self, batches: list[Batch]) -> Tensor:
        self.model.zero_grad()
        total = batches[0].images.new_zeros(())
        for batch in batches:
            with self.parallel.no_sync() if self.parallel and batch is not batches[-1] else nullcontext():
                loss = training_loss(self._forward, batch, self.recipe) / len(batches)
                loss.backward()
            total += loss.detach()
        return total

    def _update(self, batches: list[Batch]) -> Tensor:
        passes: list[Tensor] = []
        buffers = list(self.model.buffers())

        def gradients() -> None:
            # However many passes a step takes, BatchNorm's statistics see the batch once.
            kept = [buffer.clone() for buffer in buffers] if passes else None
            passes.append(self._backward(batches))
            if kept:
                torch._foreach_copy_(buffers, kept)

        @torch.enable_grad()
        def closure() -> Tensor:
            gradients()
            if self.recipe.awp:  # arXiv:2004.05884: each matrix moves uphill by a share of its own length.
                moved: list[Any] = [matrix for matrix in self.matrices.values() if matrix.grad is not None]
                offsets = [m.grad * (self.recipe.awp * m.detach().norm() / (m.grad.norm() + 1e-20)) for m in moved]
                with displaced(moved, offsets):
                    gradients()
            return passes[-1]

        try:
            self.optimizer.step(closure)  # type: ignore[arg-type]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise MuonbenchError(f"a step of the optimizer {self.recipe.optimizer} failed: {located(error)}") from error
        if not passes:
            raise MuonbenchError(
                f"the optimizer {self.recipe.optimizer} must call the closure that its step() is given"
            )
        return passes[0]

    def _share_buffers(self) -> None:
        """Each rank's BatchNorm saw its own share of the batch; their mean is the same on all."""
        statistics = [buffer for name, buffer in self.model.named_buffers() if ".running_" in name]
        if self.parallel and statistics:
            mean = ranks.total(torch.cat([buffer.flatten() for buffer in statistics])) / ranks.count()
            torch._foreach_copy_(statistics, mean.split([buffer.numel() for buffer in statistics]))

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        if self.average:
            # The decay grows to its set value, so that a short run does not end near its random start.
            decay = min(self.recipe.ema, (step + 1) / (step + 10))
            torch._foreach_lerp_(list(self.average.parameters()), list(self.model.parameters()), 1 - decay)
            for own, current in zip(self.average.buffers(), self.model.buffers(), strict=True):
                own.copy_(own.lerp(current, 1 - decay) if own.is_floating_point() else current)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "average": self.average.state_dict() if self.average else None,
            "optimizer": self.optimizer.state_dict(),
            "ceilings": (self.ceilings.now, self.ceilings.peak),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        if self.average:
            self.average.load_state_dict(state["average"])
        self.optimizer.load_state_dict(state["optimizer"])
        # Stored tensors are contiguous. In the parameter's own layout, sums run in the order that they did before.
        for parameter, values in self.optimizer.state.items():
            for name, value in values.items():
                if isinstance(value, Tensor) and value.ndim == 4 and value.shape == parameter.shape:
                    values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        self.ceilings.now, self.ceilings.peak = state["ceilings"]
