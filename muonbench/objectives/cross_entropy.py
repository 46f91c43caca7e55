import torch.nn.functional as F
from torch import Tensor

from muonbench.objectives.base import Adversary, Model
from muonbench.plugins import register_objective


@register_objective("cross-entropy")
def cross_entropy(
    model: Model, images: Tensor, labels: Tensor, adversary: Adversary, label_smoothing: float = 0.0
) -> Tensor:
    """Cross-entropy on the attacked images."""
    return F.cross_entropy(model(adversary(images, labels)), labels, label_smoothing=label_smoothing)
