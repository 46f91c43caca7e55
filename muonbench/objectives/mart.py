import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from muonbench.arena.losses import divergence, rivals
from muonbench.objectives.base import Adversary, Model
from muonbench.plugins import register_objective


@register_objective("mart")
def mart(
    model: Model,
    images: Tensor,
    labels: Tensor,
    adversary: Adversary,
    beta: NonNegativeFloat = 5.0,
    label_smoothing: float = 0.0,
) -> Tensor:
    """MART: CE(attacked) − log(1 − p of its best wrong class) + beta · KL(clean ‖ attacked) · (1 − p_label(clean))."""
    attacked, clean = model(torch.cat([adversary(images, labels), images])).chunk(2)
    fit = F.cross_entropy(attacked, labels, label_smoothing=label_smoothing)
    best_wrong = rivals(attacked.softmax(1), labels).amax(1)
    clean_error = 1 - clean.softmax(1).gather(1, labels[:, None])[:, 0]
    return fit + (beta * divergence(attacked, labels, clean) * clean_error - (1.0001 - best_wrong).log()).mean()
