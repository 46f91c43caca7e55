"""The training loss on a batch that has been attacked."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.attacks.losses import divergence
from muonbench.specs.recipe import Recipe


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    points: Tensor
    """(norms, batch, ...): the highest-loss point in each norm that attacked it."""
    worst: Tensor
    """For each sample, the norm whose point has the highest loss."""


def training_loss(forward: Callable[[Tensor], Tensor], batch: Batch, recipe: Recipe) -> Tensor:
    """One forward pass serves all the terms, as DDP expects."""
    rows = torch.arange(len(batch.labels), device=batch.labels.device)
    attacked = list(batch.points) if recipe.logit_pairing else [batch.points[batch.worst, rows]]
    logits = forward(torch.cat([*attacked, *([batch.images] if recipe.trades else [])]))
    logits = logits.float().unflatten(0, (-1, len(rows)))
    worst = logits[batch.worst, rows] if recipe.logit_pairing else logits[0]
    # TRADES (arXiv:1901.08573) fits the clean images and keeps the attacked ones near them.
    loss = F.cross_entropy(logits[-1] if recipe.trades else worst, batch.labels, label_smoothing=recipe.label_smoothing)
    if recipe.trades:
        loss = loss + recipe.trades * divergence(worst, batch.labels, logits[-1]).mean()
    if recipe.logit_pairing:
        # After RAMP (arXiv:2402.06827): where the first norm's point is still right, the other norms' should agree.
        right = logits[0].argmax(1) == batch.labels
        gaps = torch.stack([divergence(other, batch.labels, logits[0]) for other in logits[1 : len(attacked)]])
        loss = loss + recipe.logit_pairing * (gaps.mean(0) * right).sum() / right.sum().clamp_min(1)
    return loss
