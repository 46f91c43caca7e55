"""Accuracy on the held-out split under a short form of the race. It picks checkpoints and learning rates."""

from dataclasses import replace

import torch
from torch import nn

from muonbench.attacks.arena import Arena
from muonbench.attacks.attacked_model import AttackedModel
from muonbench.attacks.losses import misclassified
from muonbench.attacks.race import ShortRace
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime, cudnn_tuning
from muonbench.runtime.frozen import frozen_copy
from muonbench.training.plan import Plan

_BATCHES_IN_A_BLOCK = 4


@torch.no_grad()
@cudnn_tuning(False)  # The batches shrink as images fall, and each new size would be tuned.
def validate(model: nn.Module, plan: Plan, runtime: Runtime) -> dict[str, float]:
    images, threats, device = plan.validation, plan.validation_threats, runtime.device
    size = max(plan.recipe.batch_size // plan.recipe.accumulate // ranks.count(), 1)
    frozen = frozen_copy(model.eval(), images.take(torch.arange(1)).to(device))
    attacked = AttackedModel(model, images.shape, replace(runtime, compile=False), size, stand_in=frozen)
    race = ShortRace(steps=plan.recipe.val_steps)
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
