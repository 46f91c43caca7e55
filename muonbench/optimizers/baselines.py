"""SGD and AdamW."""

import torch
from pydantic import NonNegativeFloat
from torch.optim.optimizer import ParamsT

from muonbench.plugins import register_optimizer


@register_optimizer("sgd")
def sgd(
    params: ParamsT,
    lr: float = 0.05,
    momentum: NonNegativeFloat = 0.9,
    weight_decay: NonNegativeFloat = 5e-4,
    nesterov: bool = False,
) -> torch.optim.Optimizer:
    """Stochastic gradient descent with momentum."""
    return torch.optim.SGD(params, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)


@register_optimizer("adamw")
def adamw(
    params: ParamsT,
    lr: float = 3e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: NonNegativeFloat = 1e-8,
    weight_decay: NonNegativeFloat = 5e-4,
) -> torch.optim.Optimizer:
    """Adam with decoupled weight decay."""
    return torch.optim.AdamW(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
