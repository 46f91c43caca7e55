"""Proposition 2.1: the margin over the dual norm of its input gradient. An estimate, never a certificate."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from muonbench.arena.losses import margin
from muonbench.data.images import Images
from muonbench.runtime.device import first_float
from muonbench.threats.norm import get_norm


def margins_and_gradients(
    model: nn.Module, images: Images, samples: int, batch_size: int = 32
) -> tuple[Tensor, Tensor]:
    """Takes those among the first `samples` images that the model gets right."""
    weight = first_float(model)
    margins, gradients = [], []
    for ids in torch.arange(min(samples, len(images))).split(batch_size):
        x = images.take(ids).to(None if weight is None else weight.device).requires_grad_()
        with torch.enable_grad():
            values = margin(model(x), images.labels[ids].to(x.device))
            (gradient,) = torch.autograd.grad(values.sum() + 0 * x.sum(), x)  # A model may detach its input.
        margins.append(values.detach()[values > 0])
        gradients.append(gradient.flatten(1)[values > 0])
    return torch.cat(margins), torch.cat(gradients)


def first_order_radii(margins: Tensor, gradients: Tensor, norms: Iterable[str]) -> dict[str, float]:
    """The median in each norm, as `radius_estimate_NORM`."""
    return {
        f"radius_estimate_{norm}": float((margins / get_norm(norm).dual_size(gradients).clamp_min(1e-12)).median())
        for norm in norms
        if len(margins)
    }
