"""A learner whose fast path has been compared with the eager fp32 one, on the run's own model and first batch."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from muonbench.arena.losses import cross_entropy
from muonbench.models.modes import buffers_kept
from muonbench.runtime import ranks
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of
from muonbench.runtime.layout import prefers_channels_last
from muonbench.runtime.randomness import forked
from muonbench.runtime.self_check import Values, fallback_notice, mismatch, simpler
from muonbench.threats.norm import get_norm
from muonbench.training.learner import Learner
from muonbench.training.plan import Plan

log = logging.getLogger(__name__)

_TOLERANCES = {"loss": 0.05, "gradient": 0.6, "attack's gain in loss": 0.35, "attack's distance": 0.1}
"""Wide enough for bf16 on a deep network at its random start, where gradients are at their noisiest."""


def images_in_fp32(plan: Plan) -> int:
    """So many fit the device in eager fp32, if the images of one pass fit it on the run's own path."""
    at_once = plan.recipe.batch_size // ranks.count() // plan.recipe.accumulate
    return max(at_once // 4, min(at_once // 2, 16), min(at_once, 2))


def _checked_batch(plan: Plan, runtime: Runtime) -> tuple[Tensor, Tensor]:
    """Each pass has few images. A compiled path is built for one shape, so it gets them repeated to that size.

    Repeats change no mean, and so neither the loss nor the statistics of BatchNorm.
    """
    distinct = images_in_fp32(plan)
    at_once = plan.recipe.batch_size // ranks.count() // plan.recipe.accumulate if runtime.compile else distinct
    ids = (distinct * torch.arange(plan.recipe.accumulate)[:, None] + torch.arange(at_once) % distinct).flatten()
    return plan.training.take(ids).to(runtime.device), plan.training.labels[ids].to(runtime.device)


def _trial(learner: Learner, plan: Plan, seed: int = 0) -> Values:
    """The attack in each norm and the update, each from the same inputs on every path. It changes no weight."""
    device = learner.runtime.device
    images, labels = _checked_batch(plan, learner.runtime)
    norms = list(range(len(plan.threats)))

    def mean_loss(points: Tensor) -> Tensor:
        with torch.no_grad(), true_fp32(device), forked(device, "self-check"):
            model = learner.model.train(not learner.attack.searches_frozen_copy)
            return cross_entropy(model(points), labels[: len(points)], labels).mean()

    with buffers_kept(learner.model), forked(device, "self-check", seed):
        found = {"loss": learner.backward(learner.parts(images, labels, [], ("self-check",)))}
        found["gradient"] = torch.cat([p.grad.flatten() for p in learner.model.parameters() if p.grad is not None])
        learner.model.zero_grad()
    with buffers_kept(learner.model):
        if norms:
            x, y, adversary = learner.parts(images, labels, norms, ("self-check", seed))[0]
            versions = adversary.in_each_norm(x, y)[0][:, : images_in_fp32(plan)]
            x = x[: images_in_fp32(plan)]
            found["attack's gain in loss"] = torch.stack([mean_loss(points) - mean_loss(x) for points in versions])
            pairs = zip(plan.threats, versions, strict=True)
            sizes = [get_norm(t.norm).size((p - x).flatten(1)).max() / max(float(t.radius), 1e-9) for t, p in pairs]
            found["attack's distance"] = torch.stack(sizes)
    return found


def training_mismatch(learner: Learner, plan: Plan) -> str | None:
    """Why the steps of `learner` can't be trusted, on any rank, if there is a reason."""
    device = learner.runtime.device
    with true_fp32(device):
        eager = Learner(replace(plan, model=copy_of(plan.model)), Runtime(device))
        expected, again = (_trial(eager, plan, seed) for seed in (0, 1))
    del eager
    causes = ranks.gather(mismatch(partial(_trial, learner, plan), expected, _TOLERANCES, again))
    return next(filter(None, causes), None)


def _with_the_faster_layout(plan: Plan, runtime: Runtime) -> Runtime:
    """All ranks take the first one's choice, as DDP needs one layout."""
    if runtime.device.type == "cpu" or runtime.precision != "fp32":
        return runtime
    images = plan.training.take(torch.arange(images_in_fp32(plan))).to(runtime.device)
    channels_last = prefers_channels_last(copy_of(plan.model).to(runtime.device).eval(), images, runtime)
    return replace(runtime, channels_last=ranks.gather(channels_last)[0])


def proven_learner(plan: Plan, runtime: Runtime, keeps_precision: bool = False) -> Learner:
    """On the fastest path, from `runtime` down, that passes. A resumed run `keeps_precision`."""
    while runtime.compile or (runtime.precision != "fp32" and not keeps_precision):
        learner = Learner(replace(plan, model=copy_of(plan.model)), _with_the_faster_layout(plan, runtime))
        if not (cause := training_mismatch(learner, plan)):
            return learner
        log.warning("%s", fallback_notice(runtime, cause))
        runtime = simpler(runtime)
        del learner  # The next one needs its memory.
    return Learner(plan, _with_the_faster_layout(plan, runtime))
