"""Accuracy on the held-out split under the race, or a short form of it. It picks checkpoints and learning rates."""

import math
from dataclasses import replace

import torch
from torch import nn

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.losses import misclassified
from muonbench.attacks.fast.race import Race, ShortRace
from muonbench.runtime import ranks
from muonbench.runtime.backends import cudnn_tuning
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import frozen_copy
from muonbench.training.plan import Plan

_BATCHES_IN_A_BLOCK = 4
_MOST_WORK_FOR_WHOLE_RACE = 1e11
"""Parameters × pixels × images. Up to this, the whole race takes seconds on a CPU."""
_FEWEST_STEPS_FOR_WHOLE_RACE = 5
"""A lower --val-steps asks for speed, and always gets the short form."""


def validation_attack(model: nn.Module, plan: Plan) -> Race:
    """The whole race where it is cheap, as a model can learn to mislead a short one."""
    parameters, steps = sum(each.numel() for each in model.parameters()), plan.recipe.val_steps
    cheap = parameters * math.prod(plan.validation.shape) * len(plan.validation) <= _MOST_WORK_FOR_WHOLE_RACE
    return Race() if cheap and steps >= _FEWEST_STEPS_FOR_WHOLE_RACE else ShortRace(steps=steps)


@torch.no_grad()
@cudnn_tuning(False)  # The batches shrink as images fall, and each new size would be tuned.
def validate(model: nn.Module, plan: Plan, runtime: Runtime) -> dict[str, float]:
    images, threats, device = plan.validation, plan.validation_threats, runtime.device
    size = max(plan.recipe.batch_size // plan.recipe.accumulate // ranks.count(), 1)
    frozen = frozen_copy(model.eval(), images.take(torch.arange(1)).to(device))
    attacked = AttackedModel(model, images.shape, replace(runtime, compile=False), size, stand_in=frozen)
    race = validation_attack(model, plan)
    names = ["clean", *(threat.norm for threat in threats), *(["union"] if threats else [])]
    counts = torch.zeros(len(names), device=device)
    for ids in torch.arange(len(images))[ranks.rank() :: ranks.count()].split(_BATCHES_IN_A_BLOCK * size):
        if not len(ids):
            continue
        x, labels = images.take(ids).to(device), images.labels[ids].to(device)
        right = ~misclassified(attacked.true_logits(x), labels)
        counts[0] += right.sum()
        arenas = [Arena(attacked, threat, ids[right.cpu()], x[right], labels[right], 0) for threat in threats]
        if right.any() and arenas:
            for arena in arenas:
                race.run(arena)
            survived = torch.stack([~(arena.fooled | arena.errored) for arena in arenas])
            counts[1:-1] += survived.sum(1)
            counts[-1] += survived.all(0).sum()
    return {f"val_{name}": count / len(images) for name, count in zip(names, ranks.total(counts).tolist(), strict=True)}
