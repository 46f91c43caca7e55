"""RAMP's gradient projection (arXiv:2402.06827): each epoch also takes what agrees with it from a normal epoch."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from muonbench.training.learner import Learner

Projection = dict[str, tuple[Tensor, Tensor]]
"""For each parameter: its value at the epoch's start, and how a normal epoch from there changed it."""


def try_normal_epoch(learner: Learner, epoch: Callable[[], None]) -> Projection:
    """Run `epoch`, note what it changed, and undo it."""
    start = copy.deepcopy(learner.state_dict())
    try:
        epoch()
        before = start["model"]
        return {name: (before[name], p.detach() - before[name]) for name, p in learner.model.named_parameters()}
    finally:
        learner.load_state_dict(start)


@torch.no_grad()
def project(learner: Learner, projection: Projection, share: float) -> None:
    """After the adversarial epoch: w ← w₀ + share · max(cos(g_n, g_a), 0) · g_n + (1 − share) · g_a, by tensor."""
    for name, parameter in learner.model.named_parameters():
        start, normal = (tensor.to(parameter.device) for tensor in projection[name])
        adversarial = parameter - start
        agreement = torch.cosine_similarity(normal.flatten(), adversarial.flatten(), dim=0).clamp_min(0)
        parameter.copy_(start + share * agreement * normal + (1 - share) * adversarial)
    learner.ceilings.start_afresh()
