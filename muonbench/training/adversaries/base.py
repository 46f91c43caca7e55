"""What every training attack is given, and what it returns."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from muonbench.arena.losses import Loss
from muonbench.formats.threat import Threat
from muonbench.runtime.device import Runtime


class Setting(NamedTuple):
    model: nn.Module
    """The model that is being trained, in train mode."""
    frozen: nn.Module | None
    """A faster copy of it in eval mode, if one could be made."""
    threats: list[Threat]
    steps: list[int]
    """The recipe's attack steps for each threat."""
    runtime: Runtime
    needs_scores: bool = True
    """If False, nobody reads the losses or the count of fooled images, so an attack need not score its last step."""


class Request(NamedTuple):
    images: Tensor
    labels: Tensor
    norms: list[int]
    """Positions among the threats: the one that was drawn for this batch, or all."""
    loss: Loss
    extra: Tensor
    """The third argument of `loss`."""
    noisy_start: bool
    """The loss has no gradient at the image itself."""
    every_norm: bool
    """Each image is wanted in each of `norms`."""
    mask: Tensor | None = None
    """In the shape of the images: True where they may change."""

    def part(self, rows: slice) -> "Request":
        mask = None if self.mask is None else self.mask[rows]
        return self._replace(images=self.images[rows], labels=self.labels[rows], extra=self.extra[rows], mask=mask)

    def confined(self, points: Tensor) -> Tensor:
        """`points`, flat or not, with the images' own pixels outside the mask. That makes no change longer."""
        if self.mask is None:
            return points
        return torch.where(self.mask, points.view_as(self.images), self.images).view_as(points)


class Found(NamedTuple):
    points: Tensor
    """(versions, batch, ...). There is a version for each norm if every norm was wanted, and else one."""
    losses: Tensor
    """(versions, batch). With one version, they may be zeros."""
    fooled: Tensor
    """For each threat, the images on which the attack saw a wrong answer."""
    attacked: Tensor
    """For each threat, the images that it took."""


class TrainingAttack(ABC):
    """Keyword arguments of the constructor become --adversary-opt options. No call may wait for the device."""

    splits_batches: ClassVar[bool] = False
    """Whether it gives each norm a part of every batch, so that no norm is drawn and no robust error is measured."""
    searches_frozen_copy: ClassVar[bool] = True
    may_collapse: ClassVar[bool] = False
    """Whether a model can learn to mislead it within an epoch, so that a dip in validation rolls the run back."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    @abstractmethod
    def __call__(self, request: Request) -> Found: ...
