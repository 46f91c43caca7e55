"""A new last layer, for fine-tuning a network on other classes."""

import torch
from torch import nn

from muonbench.errors import MuonbenchError
from muonbench.models.adapter import adapt
from muonbench.models.modes import in_eval_mode


def replace_head(network: nn.Module, classes: int, shape: tuple[int, int, int]) -> None:
    """The last linear layer or conv to run gets fresh weights for `classes` outputs. So does each head beside it."""
    ran: list[nn.Linear | nn.Conv2d] = []
    layers = [each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    hooks = [layer.register_forward_hook(lambda module, *_: ran.append(module)) for layer in layers]
    with in_eval_mode(network):
        try:
            before = adapt(network, torch.full((1, *shape), 0.5)).classes
        finally:
            for hook in hooks:
                hook.remove()
        if not ran or len(ran[-1].weight) not in (before, 1) or not isinstance(ran[-1].weight, nn.Parameter):
            raise MuonbenchError(
                f"the data has {classes} classes that are not the {before} of --init, and that model does not end in a"
                " linear layer that could be replaced. Build it with a new one in a FILE.py:FUNCTION"
            )
        # An auxiliary head runs only in train mode.
        for head in {ran[-1], *(each for each in layers if each not in ran and len(each.weight) == before)}:
            setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", classes)
            head.weight = nn.Parameter(head.weight.new_empty(classes, *head.weight.shape[1:]))
            head.bias = None if head.bias is None else nn.Parameter(head.bias.new_empty(classes))  # type: ignore[assignment]
            head.reset_parameters()
