"""How much of a network is switched off at an image.

A ReLU that is off shows nothing in the gradient, yet a perturbation may switch it on. Where such units weigh more than
those that are on, a class that looks far out of reach can be near.
"""

from functools import partial

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.soft_relu import SoftReLU
from muonbench.threats.norm import Radius

_WIDTH = 2.0
"""A softplus this wide passes a gradient through nearly every unit."""
UNKNOWN = 0.36
"""For a network in which the search sees no rectifier: a little more than the dormancy of smooth networks."""
_MOST = 2.0
_USUAL_CHANGE = 2 / 255
"""A perturbation that moves the pixels by this much or more, in root mean square, gets the full softening."""


def softness_factor(arena: Arena, radii: Radius) -> Radius:
    """Multiplies the width of a softened ReLU. A very small ball can switch on only the units that are barely off."""
    if not arena.threat.is_ball:
        return 1.0
    factor = radii / arena.radius * arena.change_of_a_pixel / _USUAL_CHANGE
    return factor.clamp_max(1) if isinstance(factor, Tensor) else min(factor, 1.0)


def _mean_lead(logits: Tensor, labels: Tensor, _: Tensor) -> Tensor:
    return logits.mean(1) - logits.gather(1, labels[:, None])[:, 0]


def dormancy(arena: Arena, rows: Tensor) -> Tensor:
    """For each sample of the arena: the part of the gradient through softened ReLUs that is at right angles to the true
    gradient, over the true gradient's length. It is measured for those of `rows` that stand."""
    found = torch.full_like(arena.lowest_margin, UNKNOWN)
    for batch in arena.batches(rows):
        samples = rows[batch]
        look = partial(arena.look, samples, arena.x[samples], _mean_lead, inside=False)
        softening = SoftReLU(_WIDTH * softness_factor(arena, arena.radii(samples)) ** 2)
        with arena.model.within(softening.as_context):
            _, soft = look()
        if not softening.has_met_a_relu:
            break
        _, true = look()
        length = true.norm(dim=1, keepdim=True).clamp_min(1e-30)
        true /= length
        soft /= length
        across = (soft - true * torch.linalg.vecdot(soft, true)[:, None]).norm(dim=1)
        found[samples] = across.nan_to_num(_MOST).clamp_max(_MOST)
    return found
