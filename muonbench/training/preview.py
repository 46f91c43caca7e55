"""What `--dry-run` shows: the resolved recipe, the parameter split, and a time taken from real steps."""

import json
import math
import time

import torch

from muonbench.optimizers.build import parameter_split
from muonbench.runtime import ranks
from muonbench.runtime.backends import set_for_training
from muonbench.runtime.device import Runtime
from muonbench.runtime.progress_bar import clock
from muonbench.threats.norm import get_norm
from muonbench.training.folder import Run
from muonbench.training.learner import Learner
from muonbench.training.plan import Plan
from muonbench.training.proven import proven_learner
from muonbench.training.sampler import NormSampler

_TIMED_SECONDS = 1.0
_DENSE_PASSES = 2.25
_SPARSE_PASSES = 7.5
"""The passes forward and backward for an image and each of --val-steps, in L∞ or L2 and in L1."""


def validation_passes(plan: Plan) -> float:
    """The passes forward and backward that one validation typically takes."""
    rates = [_SPARSE_PASSES if get_norm(each.norm).sparse else _DENSE_PASSES for each in plan.validation_threats]
    return len(plan.validation) * (0.5 + plan.recipe.val_steps * sum(rates))


def estimate_seconds(plan: Plan, learner: Learner) -> float:
    """For the whole run. It trains `learner` for a few steps."""
    recipe, device = plan.recipe, learner.runtime.device
    ids = torch.arange(recipe.batch_size // ranks.count())
    images, labels = plan.training.take(ids).to(device), plan.training.labels[ids].to(device)
    drawn = (
        list(range(len(recipe.norms)))
        if learner.attack.splits_batches
        else NormSampler(len(plan.threats), plan.recipe.norm_choice, plan.recipe.batch_size, plan.recipe.seed).choose(0)
    )
    choices = [[norm] for norm in range(len(recipe.norms))] if len(drawn) == 1 else [drawn]

    def round_of_steps() -> float:
        start = time.monotonic()
        for norms in choices:
            with set_for_training(device):
                float(learner.step(0, images, labels, norms)[0])
        return max(ranks.gather((time.monotonic() - start) / len(choices)))

    times = [round_of_steps()]
    # The first round pays for compilation and caches. On a CPU, a slow model is not worth a second.
    if learner.runtime.compile or times[0] < 5:
        times = [round_of_steps()]
        while sum(times) < _TIMED_SECONDS and len(times) < 10:
            times.append(round_of_steps())
    # A step's cost, in passes forward and backward: one for each step of the attack, and about two for the update.
    steps = sum(recipe.steps_for(recipe.norms[norm]) for norms in choices for norm in norms) / len(choices)
    passes = 2 + (1 if learner.attack.splits_batches else steps)
    epochs = float(recipe.epochs)
    if recipe.gradient_projection:
        epochs += recipe.epochs * 2 / passes
    if learner.attack.splits_batches:
        epochs += min(recipe.apgd_epochs, recipe.epochs) * (steps / max(len(drawn), 1) - 1) / passes
    validations = math.ceil(recipe.epochs / recipe.val_every)
    steps_of_a_validation = validation_passes(plan) / recipe.batch_size / passes
    return min(times) * (plan.steps_per_epoch * epochs + validations * steps_of_a_validation)


def preview(plan: Plan, run: Run, runtime: Runtime) -> str:
    learner = proven_learner(plan, runtime)
    split = parameter_split(learner.optimizer, plan.recipe.optimizer)
    lines = [f"Run: {run.path}", "Recipe:"]
    lines += [f"  {name} = {json.dumps(value)}" for name, value in plan.identity.recipe.items() if value is not None]
    lines += [f"Parameters: {sum(split.values()):,}", *(f"  {rule}: {count:,}" for rule, count in split.items())]
    duration = clock(estimate_seconds(plan, learner))
    return "\n".join([*lines, f"Estimated time: {duration} for {learner.total_steps:,} steps on {runtime.device}"])
