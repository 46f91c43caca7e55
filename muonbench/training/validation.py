"""Accuracy on the held-out split under the training attack: a guide for selection, not a result to report."""

import torch
from torch import nn

from muonbench.attacks.losses import misclassified
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import frozen_copy
from muonbench.training.adversary import Adversary
from muonbench.training.plan import Plan


@torch.no_grad()
def validate(model: nn.Module, plan: Plan, runtime: Runtime) -> dict[str, float]:
    eager, images, threats = Runtime(runtime.device, runtime.precision), plan.validation, plan.validation_threats
    model.eval()
    searched = frozen_copy(model, images.take(torch.arange(1)).to(runtime.device)) or model
    adversaries = [Adversary(searched, threat, plan.recipe.val_steps, eager) for threat in threats]
    names = ["clean", *(threat.norm for threat in threats), *(["union"] if threats else [])]
    counts = torch.zeros(len(names), device=runtime.device)
    size = max(plan.recipe.batch_size // plan.recipe.accumulate // ranks.count(), 1)
    for ids in torch.arange(len(images)).split(size)[ranks.rank() :: ranks.count()]:
        x, labels = images.take(ids).to(runtime.device), images.labels[ids].to(runtime.device)
        right = ~misclassified(model(x), labels)
        x, labels = x[right], labels[right]
        counts[0] += len(x)
        if len(x) and adversaries:
            survived = torch.stack([~adversary(x, labels, x, labels)[2] for adversary in adversaries])
            counts[1:-1] += survived.sum(1)
            counts[-1] += survived.all(0).sum()
    return {f"val_{name}": count / len(images) for name, count in zip(names, ranks.total(counts).tolist(), strict=True)}
