"""One step of Algorithm 1: the objective attacks the batch and gives a loss, on which the optimizer steps."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from muonbench.data.masks import without_mask_channel
from muonbench.diagnostics.dynamics import Ceilings
from muonbench.errors import MuonbenchError, located
from muonbench.models.modes import buffers_kept, frozen_statistics_kept
from muonbench.objectives.base import make_objective
from muonbench.optimizers.build import innermost, make_optimizer, parameter_groups, parameter_roles, parameter_split
from muonbench.optimizers.muon import Muon
from muonbench.optimizers.sam import displaced
from muonbench.plugins import ADVERSARIES
from muonbench.runtime import ranks
from muonbench.runtime.compiled import Compiled
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of, frozen_copy
from muonbench.runtime.randomness import forked
from muonbench.training.adversaries.base import Setting, TrainingAttack
from muonbench.training.anchor import Anchor
from muonbench.training.batch_adversary import BatchAdversary
from muonbench.training.plan import Plan
from muonbench.training.schedule import rate_factor


class Part(NamedTuple):
    """The share of a batch that goes through the model at once."""

    images: Tensor
    labels: Tensor
    adversary: BatchAdversary


class Learner:
    """The model, its optimizer and its adversaries. Nothing in `step` waits for the device."""

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self.recipe, self.runtime, self.threats = plan.recipe, runtime, plan.threats
        self.total_steps = plan.steps_per_epoch * plan.recipe.epochs
        self._channels = plan.training.shape[0]
        self.model = plan.model.to(runtime.device).eval()
        example = plan.training.take(torch.arange(2)).to(runtime.device)
        try:
            self.roles = parameter_roles(self.model.network, example, self.model)
        except RuntimeError as error:
            raise MuonbenchError(f"{plan.recipe.arch} cannot take these images: {located(error)}") from error
        self.frozen = frozen_copy(self.model, example, not runtime.compile, runtime.channels_last)
        self._build_optimizer()
        contiguous = getattr(innermost(self.optimizer), "needs_contiguous_weights", False)
        if self.frozen and self.frozen.channels_last and not contiguous:
            for module in self.model.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(memory_format=torch.channels_last)
        averages = plan.recipe.ema or self._is_schedule_free
        self.average: Any = copy_of(self.model).requires_grad_(False) if averages else None
        self.anchor = Anchor(self.model, example, runtime) if plan.recipe.anchor and self.threats else None
        self._anchor_weight = plan.recipe.anchor
        self.objective = make_objective(plan.recipe.objective, plan.recipe.objective_opt, plan.recipe.label_smoothing)

        steps = [plan.recipe.steps_for(threat.norm) for threat in self.threats]
        setting = Setting(self.model, self.frozen, self.threats, steps, runtime)
        wanted = {"apgd": {}, plan.recipe.adversary: plan.recipe.adversary_opt}
        self.attacks: dict[str, TrainingAttack] = {
            name: ADVERSARIES.get(name)[0](setting, **options) for name, options in wanted.items()
        }
        self.attack = self.attacks[plan.recipe.adversary]
        """The loop changes it for an epoch that takes APGD."""

        with warnings.catch_warnings():  # The argument's successor is missing from the oldest torch that we support.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            self.parallel = DistributedDataParallel(self.model, broadcast_buffers=False) if ranks.count() > 1 else None
        network: Callable[[Tensor], Tensor] = self.parallel or self.model
        self.network = Compiled(network, runtime) if runtime.compile else network

    def _build_optimizer(self) -> None:
        recipe, network = self.recipe, self.model.network
        groups = parameter_groups(network, self.roles, recipe.decay_vectors)
        self.optimizer = make_optimizer(recipe.optimizer, groups, recipe.opt | ({"lr": recipe.lr} if recipe.lr else {}))
        self.rates = [group.get("lr") for group in self.optimizer.param_groups]
        self.matrices = {name: p for name, p in network.named_parameters() if self.roles[name] != "vector"}
        if isinstance(muon := innermost(self.optimizer), Muon):
            if not any(group["rule"] == "muon" for group in muon.param_groups):
                raise MuonbenchError(
                    f"Muon would update nothing, as {recipe.arch} has no hidden weight matrix to train. Give it the"
                    " first and the last layer with --opt matrices=all, or choose another optimizer"
                )
            muon.in_bfloat16, muon.shares_work = self.runtime.precision == "bf16", True
        self.ceilings = Ceilings(self.optimizer, self.matrices)
        if recipe.ema and self._is_schedule_free:
            raise MuonbenchError(f"{recipe.optimizer} averages the weights itself: leave out --ema")

    @property
    def _is_schedule_free(self) -> bool:
        """Such an optimizer takes its gradients at other weights than those that it is to be judged by."""
        return all(callable(getattr(innermost(self.optimizer), name, None)) for name in ("train", "eval"))

    @property
    def published(self) -> Any:
        """The model that is validated and saved."""
        return self.average or self.model

    @property
    def split(self) -> dict[str, int]:
        return parameter_split(self.optimizer, self.recipe.optimizer)

    def rate_factor(self, step: int) -> float:
        return rate_factor(self.recipe.schedule, self.recipe.warmup, step, self.total_steps)

    def step(self, step: int, images: Tensor, labels: Tensor, norms: list[int]) -> tuple[Tensor, Tensor]:
        """This rank's mean loss, and its counts (2, norms) of fooled and of attacked samples."""
        factor = self.rate_factor(step)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            if rate is not None:
                group["lr"] = rate * factor
        if self._is_schedule_free:
            innermost(self.optimizer).train()
        self._anchor_weight = self.recipe.anchor * (1 - step / self.total_steps)
        tally = images.new_zeros(2, len(self.threats))
        key = (self.recipe.seed, "step", step, ranks.rank())
        with forked(self.runtime.device, *key):
            grown = min(1.0, (step + 1) / max(1.0, self.recipe.radius_warmup * self.total_steps))
            strength = grown * self.recipe.strength
            loss = self._update(self.parts(images, labels, norms, key, tally, strength), key)
        self.ceilings.advance()
        self._share_buffers()
        self._update_average(step)
        return loss, tally

    def parts(
        self,
        images: Tensor,
        labels: Tensor,
        norms: list[int],
        key: tuple[int | str, ...],
        tally: Tensor | None = None,
        strength: float = 1.0,
    ) -> list[Part]:
        """Makes the model ready to be attacked and trained on this batch, which may have a mask as its last channel."""
        if norms and self.frozen and self.attack.searches_frozen_copy:
            self.frozen.refresh(self.model.eval())
        self.model.train()
        tally = images.new_zeros(2, len(self.threats)) if tally is None else tally
        chunks = zip(images.chunk(self.recipe.accumulate), labels.chunk(self.recipe.accumulate), strict=True)
        worst_of_all = self.recipe.norm_choice == "max"
        parts = []
        for number, (chunk, y) in enumerate(chunks):
            x, mask = without_mask_channel(chunk, self._channels)
            parts.append(
                Part(x, y, BatchAdversary(self.attack, norms, worst_of_all, tally, (*key, number), strength, mask))
            )
        return parts

    def _forward(self, images: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self.network(images).float()

    def _loss(self, part: Part) -> Tensor:
        drifts: list[Tensor] = []
        forward = self.anchor.watching(self._forward, part.images, drifts) if self.anchor else self._forward
        loss = self.objective(forward, part.images, part.labels, part.adversary.rewind())
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise MuonbenchError(
                f"the objective {self.recipe.objective} must return one number, as a tensor with a gradient"
            )
        return loss + self._anchor_weight * torch.stack(drifts).mean() if drifts else loss

    def backward(self, parts: list[Part]) -> Tensor:
        """The objective's loss. Its gradients take the place of the parameters' earlier ones."""
        self.model.zero_grad()
        total = parts[0].images.new_zeros(())
        for part in parts:
            with self.parallel.no_sync() if self.parallel and part is not parts[-1] else nullcontext():
                loss = self._loss(part)
                (loss / len(parts)).backward()
            total += loss.detach() / len(parts)
        return total

    def _update(self, parts: list[Part], key: tuple[int | str, ...]) -> Tensor:
        passes: list[Tensor] = []

        def gradients() -> None:
            # However many passes a step takes, BatchNorm's statistics see the batch once. Each pass draws the same
            # random numbers, so that an objective that mixes its images sees the same mix.
            with buffers_kept(self.model) if passes else nullcontext(), forked(self.runtime.device, *key):
                passes.append(self.backward(parts))

        @torch.enable_grad()
        def closure() -> Tensor:
            gradients()
            if self.recipe.awp:  # arXiv:2004.05884: each matrix moves uphill by a share of its own length.
                moved: list[Any] = [matrix for matrix in self.matrices.values() if matrix.grad is not None]
                offsets = [m.grad * (self.recipe.awp * m.detach().norm() / (m.grad.norm() + 1e-20)) for m in moved]
                with displaced(moved, offsets):
                    gradients()
            if self.recipe.clip_norm:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip_norm)
            return passes[-1]

        try:
            self.optimizer.step(closure)  # type: ignore[arg-type]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            what = f"{self.recipe.optimizer} on the objective {self.recipe.objective}"
            raise MuonbenchError(f"a step of the optimizer {what} failed: {located(error)}") from error
        if not passes:
            raise MuonbenchError(
                f"the optimizer {self.recipe.optimizer} must call the closure that its step() is given"
            )
        return passes[0]

    def refresh_statistics(self, batches: Iterable[tuple[Tensor, Tensor, list[int]]]) -> None:
        """BatchNorm's statistics for the present weights, from these images, labels and norms under attack."""
        key = (self.recipe.seed, "statistics", ranks.rank())
        parts = (part for number, batch in enumerate(batches) for part in self.parts(*batch, (*key, number)))
        with forked(self.runtime.device, *key), frozen_statistics_kept(self.model):
            update_bn([part.adversary(part.images, part.labels) for part in parts], self.model)
        self._share_buffers()

    def take_evaluation_weights(self, batches: Iterable[tuple[Tensor, Tensor, list[int]]]) -> None:
        """Under a schedule-free optimizer, `published` gets the weights to be judged, with statistics of their own."""
        if self._is_schedule_free:
            training = {name: tensor.clone() for name, tensor in self.model.train().state_dict().items()}
            innermost(self.optimizer).eval()
            self.refresh_statistics(batches)
            self.average.train().load_state_dict(self.model.state_dict())
            innermost(self.optimizer).train()
            self.model.load_state_dict(training)  # Switching back leaves rounding errors.

    def restart_from(self, weights: dict[str, Tensor]) -> None:
        """Go on from these weights of the network in eval mode, with an optimizer that remembers nothing."""
        for model in filter(None, (self.model, self.average)):
            model.eval().network.load_state_dict(weights)
        peak = self.ceilings.peak
        self._build_optimizer()
        self.ceilings.peak = peak

    def _share_buffers(self) -> None:
        """Each rank's BatchNorm saw its own share of the batch; their mean is the same on all."""
        statistics = [buffer for name, buffer in self.model.named_buffers() if ".running_" in name]
        if self.parallel and statistics:
            mean = ranks.total(torch.cat([buffer.flatten() for buffer in statistics])) / ranks.count()
            torch._foreach_copy_(statistics, mean.split([buffer.numel() for buffer in statistics]))

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        if self.recipe.ema:
            # The decay grows to its set value, so that a short run does not end near its random start.
            if not self.average.training:  # Both in one mode, in case a layer changes its weights with it.
                self.average.train()
            decay = min(self.recipe.ema, (step + 1) / (step + 10))
            torch._foreach_lerp_(list(self.average.parameters()), list(self.model.parameters()), 1 - decay)
            for own, current in zip(self.average.buffers(), self.model.buffers(), strict=True):
                own.copy_(own.lerp(current, 1 - decay) if own.is_floating_point() else current)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "average": self.average.state_dict() if self.average else None,
            "modes": [model.training for model in (self.model, self.published)],
            "optimizer": self.optimizer.state_dict(),
            "ceilings": (self.ceilings.now, self.ceilings.peak),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for model, mode in zip((self.model, self.published), state.get("modes", ()), strict=False):
            model.train(mode)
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
