"""Holding a model's features near those that it began with.

A label says little about an image, and a short run under attack forgets most of what the model knew. The initial
model's features of the clean image are a far richer target, as in FARE (arXiv:2402.12336).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from muonbench.models.classifier import Classifier
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of, frozen_copy
from muonbench.training.features import Features, head_name

_LEAST_SPREAD = 0.01
"""A share of the features' mean square. It stands for their variance in a batch whose images are all alike."""


class Anchor:
    def __init__(self, model: Classifier, example: Tensor, runtime: Runtime) -> None:
        """`model` is in eval mode, and has its initial weights."""
        head = head_name(model)
        frozen = frozen_copy(model, example, channels_last=runtime.channels_last)
        self._initial = frozen.model if frozen else copy_of(model).requires_grad_(False)
        self._initial_features = Features(self._initial, head)
        self._features = Features(model, head)
        self._runtime = runtime

    def watching(
        self, forward: Callable[[Tensor], Tensor], images: Tensor, drifts: list[Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """`forward`, which also adds to `drifts` whenever it is given one or more versions of `images`.

        A drift is the mean squared distance from the initial features of the clean images, over their variance.
        """
        with torch.no_grad(), self._runtime.autocast():
            targets = self._initial_features.of_pass(self._initial(images))
        spread = targets.var(0, correction=0).mean().maximum(_LEAST_SPREAD * targets.square().mean()).clamp_min(1e-12)

        def watched(points: Tensor) -> Tensor:
            logits = forward(points)
            if len(points) % len(images) == 0:
                versions = self._features.of_pass(logits).unflatten(0, (-1, len(images)))
                drifts.append((versions - targets).square().mean() / spread)
            return logits

        return watched
