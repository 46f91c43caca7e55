"""A model's features: what its last layer is given."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from muonbench.errors import MuonbenchError
from muonbench.models.classifier import Classifier
from muonbench.models.head import find_heads
from muonbench.runtime.frozen import copy_of


def head_name(model: Classifier) -> str | None:
    """The name in `model` of its last layer. None if it shows none, or if the adapter cuts or pads its batches."""
    if model.convention.largest_batch or model.convention.least_batch > 1:
        return None
    with suppress(MuonbenchError):
        on_the_cpu = copy_of(model).cpu().network
        for name, head in reversed(find_heads(on_the_cpu, model.preprocessing.network_shape).items()):
            inputs = layer_inputs(on_the_cpu, head, torch.full((2, *model.preprocessing.network_shape), 0.5))
            # An auxiliary head does not run in eval mode, and a head may run once for each view of an image.
            if [len(each) for each in inputs] == [2]:
                return f"network.{name}"
    return None


@torch.no_grad()
def layer_inputs(model: nn.Module, layer: nn.Module, images: Tensor) -> list[Tensor]:
    """What `layer` is given, each time that it runs in a pass of `model`."""
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(each.float() for each in arguments[:1])):
        model(images)
    return inputs


class Features:
    """Reads the features of a model's latest pass. Without a `head`, the logits stand for them."""

    def __init__(self, model: nn.Module, head: str | None) -> None:
        self._has_head = head is not None
        self._latest: Tensor | None = None

        # A function, and not a method, so that a copy of the model does not copy this object. It is never removed, as
        # a compiled model would not notice a hook that comes and goes.
        def keep(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            self._latest = arguments[0]

        if head is not None:
            model.get_submodule(head).register_forward_pre_hook(keep)

    def of_pass(self, logits: Tensor) -> Tensor:
        """A row for each image of the pass that has just given `logits`."""
        features = self._latest if self._has_head else logits
        self._latest = None
        if features is None or len(features) != len(logits):
            raise MuonbenchError("the model's last layer did not run once on the whole batch: give --anchor 0")
        return features.float().flatten(1)
