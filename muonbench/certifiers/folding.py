"""Selections, such as BatchNorm and the input's normalisation, go into the layer next to them. That tightens bounds."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.certifiers.operations import Affine, Concatenation, Conv, Dense, Network, Operation, Selection


def _by_channel(values: Tensor, channels: int, positions: int) -> Tensor | None:
    """One value for each channel, if `values`, which are laid out as (..., channels, positions), have no more."""
    table = values.view(-1, channels, positions)
    return table[0, :, 0] if (table == table[:1, :, :1]).all() else None


def _index(selection: Selection) -> Tensor:
    return torch.arange(selection.size, device=selection.weight.device) if selection.index is None else selection.index


def _without_idle_index(selection: Selection) -> Selection:
    every_input = torch.arange(selection.inputs[0].size, device=selection.weight.device)
    return replace(selection, index=None) if torch.equal(_index(selection), every_input) else selection


def _positions(layer: Conv | Dense, of_output: bool) -> int:
    if isinstance(layer, Dense):
        return 1
    return math.prod(layer.sliding.output_sides if of_output else layer.sliding.input_sides)


def _weight_with_next(layer: Conv | Dense, selection: Selection) -> Tensor | None:
    if selection.index is None:
        factors = _by_channel(selection.weight, len(layer.weight), _positions(layer, of_output=True))
        return None if factors is None else layer.weight * factors.view(-1, *[1] * (layer.weight.ndim - 1))
    if isinstance(layer, Dense) and layer.is_one_matrix and selection.size <= 2 * layer.size:
        return layer.weight[selection.index] * selection.weight[:, None]
    return None


def _weight_with_previous(selection: Selection, layer: Conv | Dense) -> Tensor | None:
    source = selection.inputs[0]
    if source.size > 4 * selection.size:  # The weight would be mostly zeros.
        return None
    if isinstance(layer, Dense) and layer.is_one_matrix:
        return selection.transposed(layer.weight)
    groups = layer.groups if isinstance(layer, Conv) else 1
    positions = _positions(layer, of_output=False)
    factors = _by_channel(selection.weight, groups * layer.weight.shape[1], positions)
    if factors is None:
        return None
    factors = factors.view(groups, 1, -1, *[1] * (layer.weight.ndim - 2))
    weight = (layer.weight.unflatten(0, (groups, -1)) * factors).flatten(0, 1)
    if selection.index is None:
        return weight
    # What is left is a conv that reads whole channels in another order, as for BGR.
    if groups > 1 or layer.grid is None or source.size % positions:
        return None
    shifts = selection.index.view(-1, positions) - torch.arange(positions, device=weight.device)
    starts = _by_channel(shifts, len(shifts), positions)
    if starts is None or (starts % positions).any():
        return None
    wider = weight.new_zeros(len(weight), source.size // positions, *weight.shape[2:])
    return wider.index_add_(1, starts // positions, weight)


def _padding_moved(selection: Selection, conv: Conv) -> tuple[Selection, Conv]:
    """If the selection pads the conv's input, as for `same`, the conv does that itself, with its kernel off centre.

    Only the weights of the two results mean anything, and not their biases.
    """
    if selection.index is None or conv.grid is None:
        return selection, conv
    is_read = selection.weight.view(conv.input_grid).ne(0).any(0).cpu()
    if not is_read.any():
        return selection, conv
    parts: list[slice] = []
    padding: list[int] = []
    extra_taps: list[int] = []
    for axis in (0, 1):
        places = is_read.any(1 - axis).nonzero()
        parts.append(slice(int(places[0]), int(places[-1]) + 1))
        before = conv.sliding.padding[axis] + parts[axis].start
        after = conv.sliding.padding[axis] + is_read.shape[axis] - parts[axis].stop
        shift, rest = divmod(after - before, conv.sliding.dilation[axis])
        if rest:
            return selection, conv
        padding.append(max(before, after))
        extra_taps = [max(shift, 0), max(-shift, 0), *extra_taps]
    weight, index = (each.view(conv.input_grid)[:, *parts] for each in (selection.weight, selection.index))
    kernel = F.pad(conv.weight, extra_taps)
    sliding = conv.sliding._replace(
        kernel=(kernel.shape[2], kernel.shape[3]),
        padding=(padding[0], padding[1]),
        input_sides=(weight.shape[1], weight.shape[2]),
    )
    inner = replace(selection, size=weight.numel(), weight=weight.flatten(), index=index.flatten())
    return _without_idle_index(inner), replace(conv, weight=kernel, sliding=sliding)


def _composed(first: Affine, second: Affine, first_is_shared: bool) -> Affine | None:
    changes: dict[str, Any]
    kind: Affine
    if isinstance(first, Selection) and isinstance(second, Selection):
        kind = second
        changes = {"weight": second.linear(first.weight), "index": second.picked(_index(first))}
    elif isinstance(first, Selection) and isinstance(second, Conv):
        inner, kind = _padding_moved(first, second)
        changes = {"weight": _weight_with_previous(inner, kind)}
    elif isinstance(first, Selection) and isinstance(second, Dense):
        kind = second
        changes = {"weight": _weight_with_previous(first, second)}
    elif isinstance(first, Conv | Dense) and isinstance(second, Selection) and not first_is_shared:
        kind = first
        changes = {"weight": _weight_with_next(first, second)}
    else:
        return None
    if changes["weight"] is None:
        return None
    changes["bias"] = second(first.bias[None])[0]
    changes["bias_size"] = second.absolute(first.bias_size[None])[0] + second.bias_size
    return replace(kind, inputs=first.inputs, size=second.size, **changes)


def _joined(concatenation: Concatenation) -> Selection | None:
    """Selections from one source, side by side, are one selection. So is a normalisation of each channel in turn."""
    parts = [part for part in concatenation.inputs if isinstance(part, Selection)]
    if len(parts) < len(concatenation.inputs) or len({part.inputs[0] for part in parts}) > 1:
        return None
    return Selection(
        "selection",
        parts[0].inputs,
        concatenation.size,
        torch.cat([part.weight for part in parts]),
        torch.cat([_index(part) for part in parts]),
        bias=torch.cat([part.bias for part in parts]),
        bias_size=torch.cat([part.bias_size for part in parts]),
    )


def _clamps_to_the_box(operation: Operation, device: torch.device) -> bool:
    """Such a clamp of the image changes no point that a certificate is about."""
    if operation.name != "clamp" or operation.inputs[0].inputs:
        return False
    walls = torch.arange(2.0, device=device)[:, None].expand(2, operation.size)
    return torch.equal(operation(walls), walls)


def _simplified(operation: Operation, input_is_shared: bool, device: torch.device) -> Operation:
    if _clamps_to_the_box(operation, device):
        return operation.inputs[0]
    if isinstance(operation, Concatenation):
        operation = _joined(operation) or operation
    elif isinstance(operation, Affine) and isinstance(operation.inputs[0], Affine):
        operation = _composed(operation.inputs[0], operation, input_is_shared) or operation
    return _without_idle_index(operation) if isinstance(operation, Selection) else operation


def folded(network: Network, device: torch.device) -> Network:
    """The same function on the box, in fewer operations."""
    uses = Counter(source for operation in network.operations for source in operation.inputs)
    became: dict[Operation, Operation] = {}
    for operation in network.operations:
        is_shared = any(uses[source] > 1 for source in operation.inputs)
        rewired = replace(operation, inputs=[became[source] for source in operation.inputs])
        became[operation] = _simplified(rewired, is_shared, device)
    return Network.ending_in(became[network.operations[-1]], list(dict.fromkeys(became.values())))
