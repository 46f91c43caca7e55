"""An objective is a function `(model, images, labels, adversary, **options)` that returns the loss of one batch."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any, Protocol

from torch import Tensor

from muonbench.arena.losses import Loss, cross_entropy
from muonbench.errors import MuonbenchError
from muonbench.plugins import OBJECTIVES, resolve_options

Model = Callable[[Tensor], Tensor]
"""The model in train mode: images in [0,1] in, float32 logits out."""


class Adversary(Protocol):
    """The run's training attack, in the norms of this batch. Under `--norms none` it returns the images.

    SAM and AWP call an objective several times for one batch. The attacks run in the first call, and the later calls
    get the same points, so an objective must ask for the same things in the same order each time.
    """

    def __call__(
        self, images: Tensor, labels: Tensor, loss: Loss = cross_entropy, extra: Tensor | None = None
    ) -> Tensor:
        """The points with the highest `loss(logits, labels, extra)`, which gives one value for each image."""

    def in_each_norm(
        self, images: Tensor, labels: Tensor, loss: Loss = cross_entropy, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Points (norms, batch, ...) in all of the run's norms, and for each image the norm with the highest loss."""

    def logits(self, images: Tensor) -> Tensor:
        """The logits of the model in eval mode, without gradients."""

    def most_rise(self, labels: Tensor) -> Tensor:
        """(batch, classes), with gradients: the most that any attack in the run's norms can raise each logit against
        the true one. The network must have a method `margin_slopes(labels)`, as `lipschitz-cnn` has."""


Objective = Callable[[Model, Tensor, Tensor, Adversary], Tensor]


def objective_options(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    function = OBJECTIVES.get(name)[0]
    supplied = (*list(signature(function).parameters)[:4], "label_smoothing")
    if len(supplied) < 5:
        raise MuonbenchError(f"the objective {name} must take the arguments (model, images, labels, adversary)")
    return resolve_options(function, given, name, supplied)


def make_objective(name: str, options: Mapping[str, Any], label_smoothing: float = 0.0) -> Objective:
    function, options = OBJECTIVES.get(name)[0], objective_options(name, options)
    if "label_smoothing" in signature(function).parameters:
        options["label_smoothing"] = label_smoothing
    elif label_smoothing:
        raise MuonbenchError(f"the objective {name} has no label_smoothing argument: leave out --label-smoothing")
    return partial(function, **options)
