import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from muonbench.arena.losses import divergence
from muonbench.objectives.base import Adversary, Model
from muonbench.plugins import register_objective


@register_objective("trades")
def trades(
    model: Model,
    images: Tensor,
    labels: Tensor,
    adversary: Adversary,
    beta: NonNegativeFloat = 6.0,
    label_smoothing: float = 0.0,
) -> Tensor:
    """TRADES (arXiv:1901.08573): CE(clean) + beta · KL(clean ‖ attacked), with an attack on that KL."""
    points = adversary(images, labels, divergence, adversary.logits(images))
    attacked, clean = model(torch.cat([points, images])).chunk(2)
    fit = F.cross_entropy(clean, labels, label_smoothing=label_smoothing)
    return fit + beta * divergence(attacked, labels, clean).mean()
