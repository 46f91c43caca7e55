"""A network's last layers: finding them, and replacing them for other classes."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from muonbench.errors import MuonbenchError
from muonbench.models.adapter import adapt
from muonbench.models.modes import in_eval_mode

Layer = nn.Linear | nn.Conv2d


def _outputs(network: nn.Module, shape: tuple[int, int, int]) -> int:
    adapter, classes = adapt(network, torch.full((1, *shape), 0.5))
    return 1 if adapter.convention.single_output else classes


def find_heads(network: nn.Module, shape: tuple[int, int, int]) -> dict[str, Layer]:
    """By name, the layers that have a row of weights for each class. `network` is on the CPU.

    They are those whose output reaches the logits through no further layer, and the auxiliary heads, which do not run
    in eval mode.
    """
    layers = {
        name: layer
        for name, layer in network.named_modules()
        # Attention uses the weights of this kind of layer without running it.
        if isinstance(layer, Layer) and not isinstance(layer, NonDynamicallyQuantizableLinear)
    }
    outputs: list[tuple[nn.Module, Tensor]] = []

    def cut_off(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        outputs.append((layer, output.detach().requires_grad_()))
        return outputs[-1][1].clone()

    image = torch.full((1, *shape), 0.5)
    with in_eval_mode(network), ExitStack() as hooks:
        adapter, classes = adapt(network, image)
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(cut_off))
        with torch.enable_grad():
            total = adapter(image).sum()
    if not outputs:
        return {}
    last = [outputs[-1][0]]
    if total.requires_grad:
        gradients = torch.autograd.grad(total, [output for _, output in outputs], allow_unused=True)
        last = [layer for (layer, _), gradient in zip(outputs, gradients, strict=True) if gradient is not None]
    ran = {layer for layer, _ in outputs}
    width = 1 if adapter.convention.single_output else classes
    fitting = {
        name: layer
        for name, layer in layers.items()
        if len(layer.weight) == width and isinstance(layer.weight, nn.Parameter)
    }
    if not any(layer in last for layer in fitting.values()):
        return {}
    return {name: layer for name, layer in fitting.items() if layer in last or layer not in ran}


def _resize(head: Layer, weight: Tensor, bias: Tensor | None) -> None:
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", len(weight))
    head.weight = nn.Parameter(weight)
    head.bias = None if bias is None else nn.Parameter(bias)  # type: ignore[assignment]


def _choices(heads: list[Layer]) -> Iterator[list[Layer]]:
    """A gate that weighs as many experts as there are classes looks like one more head."""
    yield heads
    if len(heads) > 1:
        for gate in heads:
            yield [head for head in heads if head is not gate]


def replace_head(network: nn.Module, classes: int, shape: tuple[int, int, int]) -> None:
    """Every head gets fresh weights for `classes` outputs."""
    heads = list(find_heads(network, shape).values())
    for chosen in _choices(heads) if heads else ():
        before = [(head, head.weight, head.bias) for head in chosen]
        for head, weight, bias in before:
            _resize(
                head, weight.new_empty(classes, *weight.shape[1:]), None if bias is None else bias.new_empty(classes)
            )
            head.reset_parameters()
        with in_eval_mode(network), suppress(MuonbenchError):
            if _outputs(network, shape) == classes:
                return
        for head, weight, bias in before:
            _resize(head, weight, bias)
    raise MuonbenchError(
        f"the model needs {classes} new outputs, but does not end in linear layers that could be replaced. Build it"
        " with a new head in a FILE.py:FUNCTION"
    )
