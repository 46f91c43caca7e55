"""A search that runs on a twin alone, while the model itself gives every verdict."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from muonbench.arena.attacked_model import AttackedModel


class _Judged(nn.Module):
    """The model's own answers. Only a pass that is differentiated, as no verdict's is, goes through the twin."""

    def __init__(self, model: nn.Module, twin: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.twin = twin
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        return self.twin(images) if images.requires_grad and torch.is_grad_enabled() else self.model(images)


def judged_by(model: nn.Module, twin: AttackedModel, slack: float) -> AttackedModel:
    """`twin`, with the verdicts of `model`, which gets every point at which the twin's margin is under `slack`."""
    return replace(
        twin,
        model=_Judged(model, twin.model),
        stand_in=twin.stand_in or twin.model,
        slack=max(twin.slack, slack / twin.temperature),
    )
