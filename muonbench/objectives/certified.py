import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from muonbench.objectives.base import Adversary, Model
from muonbench.plugins import register_objective


@register_objective("certified")
def certified(
    model: Model,
    images: Tensor,
    labels: Tensor,
    adversary: Adversary,
    reach: NonNegativeFloat = 1.5,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross-entropy on the worst logits that the Lipschitz bound allows within `reach` radii. It runs no attack."""
    return F.cross_entropy(model(images) + reach * adversary.most_rise(labels), labels, label_smoothing=label_smoothing)
