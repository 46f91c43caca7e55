"""Scales, such as BatchNorm and the input's normalisation, go into the layer next to them. That tightens its norm."""

from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor

from muonbench.certifiers.operations import Affine, Conv, Dense, Operation, Scale


def _by_channel(scale: Scale, layer: Affine) -> Tensor | None:
    """One factor for each channel or feature of `layer`, if the scale has no more than that."""
    axis = 1 if isinstance(layer, Conv) else -1
    factors = scale.weight.expand(scale.shape).movedim(axis, 0).reshape(scale.shape[axis], -1)
    return factors[:, 0] if (factors == factors[:, :1]).all() else None


def _weight(first: Affine, second: Affine) -> tuple[Affine, Tensor] | None:
    """The one of the two whose kind both together have, and its new weight."""
    if isinstance(first, Scale) and isinstance(second, Scale):
        return first, first.weight * second.weight
    if isinstance(first, Conv | Dense) and isinstance(second, Scale):
        factors = _by_channel(second, first)
        return None if factors is None else (first, first.weight * factors.view(-1, *[1] * (first.weight.ndim - 1)))
    if isinstance(first, Scale) and isinstance(second, Conv | Dense) and getattr(second, "groups", 1) == 1:
        factors = _by_channel(first, second)
        return None if factors is None else (second, second.weight * factors.view(-1, *[1] * (second.weight.ndim - 2)))
    return None


def _composed(first: Operation, second: Operation) -> Affine | None:
    if not (isinstance(first, Affine) and isinstance(second, Affine) and (found := _weight(first, second))):
        return None
    bias, size = (each.expand(1, *first.shape) for each in (first.bias, first.bias_size))
    constants: Any = {"bias": second(bias)[0], "bias_size": second.absolute(size)[0] + second.bias_size}
    return replace(found[0], inputs=first.inputs, weight=found[1], **constants)  # type: ignore[call-arg]


def folded(operations: list[Operation]) -> list[Operation]:
    uses = Counter(each for operation in operations for each in operation.inputs)
    became: dict[Operation, Operation] = {}
    for operation in operations:
        sources, operation.inputs = operation.inputs, [became[each] for each in operation.inputs]
        both = _composed(operation.inputs[0], operation) if len(sources) == 1 == uses[sources[0]] else None
        became[operation] = both or operation
        if both:
            del became[sources[0]]
    return list(became.values())
