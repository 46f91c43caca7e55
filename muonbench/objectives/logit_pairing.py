import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from muonbench.arena.losses import divergence
from muonbench.objectives.base import Adversary, Model
from muonbench.plugins import register_objective


@register_objective("logit-pairing")
def logit_pairing(
    model: Model,
    images: Tensor,
    labels: Tensor,
    adversary: Adversary,
    weight: NonNegativeFloat = 5.0,
    trades: NonNegativeFloat = 0.0,
    label_smoothing: float = 0.0,
) -> Tensor:
    """RAMP's loss (arXiv:2402.06827): CE on each image's worst norm + weight · KL(first norm ‖ other norms).

    The KL is averaged over the images whose point in the first norm is still classified correctly. With `trades`,
    TRADES at that beta takes the place of the cross-entropy.
    """
    attack = (divergence, adversary.logits(images)) if trades else ()
    points, worst_norm = adversary.in_each_norm(images, labels, *attack)
    logits = model(torch.cat([*points, *([images] if trades else [])])).unflatten(0, (-1, len(labels)))
    worst = logits[worst_norm, torch.arange(len(labels), device=labels.device)]
    loss = F.cross_entropy(logits[-1] if trades else worst, labels, label_smoothing=label_smoothing)
    if trades:
        loss = loss + trades * divergence(worst, labels, logits[-1]).mean()
    right, others = logits[0].argmax(1) == labels, logits[1 : len(points)]
    for other in others:
        gaps = divergence(other, labels, logits[0]) * right
        loss = loss + weight / len(others) * gaps.sum() / right.sum().clamp_min(1)
    return loss
