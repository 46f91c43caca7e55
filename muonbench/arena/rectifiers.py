"""Which of a model's operations are a ReLU or one of its relatives, however the model spells them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muonbench.arena.operations import arguments_of, name_of

_SHARP = {"relu", "leaky_relu", "_prelu_kernel"}
_SMOOTH = {"gelu", "silu", "mish", "hardswish", "elu", "celu"}
_USUAL_BEND = 0.5
"""The slope of each smooth rectifier rises over about this width."""
_LIMITS = {
    "clamp": ("min", "max"),
    "clamp_min": ("min", "max"),
    "hardtanh": ("min_val", "max_val"),
    "threshold": ("threshold", "max"),
}
"""The operations that are a ReLU or a ReLU6 at some limits, with the names of those arguments."""
_MASKING = {"maximum", "fmax", "where", "masked_fill", "mul"}
"""With a mask or with zeros, these spell a ReLU out. Only their result shows whether they did."""


class Rectifier(NamedTuple):
    layer: Tensor
    """Its input."""
    bend: float
    """The width over which its slope rises."""
    height: float = 1.0
    """The slope that it rises to."""
    place: int = 0
    """Where `layer` stands among those of the operation's arguments that have a gradient."""


def _is_layer(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.ndim > 1


def _bend_by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> float | None:
    name = name_of(func)
    if name in _SHARP:
        return 0.0
    if name in _SMOOTH:
        return _USUAL_BEND
    if name == "softplus":
        return 1 / arguments_of(func, args, kwargs).get("beta", 1)
    if name in _LIMITS:
        arguments = arguments_of(func, args, kwargs)
        limits = [arguments.get(each) for each in _LIMITS[name]]
        are_numbers = not any(isinstance(limit, Tensor) for limit in limits)
        if are_numbers and limits in ([0, None], [0, 6]):
            return 0.0
    return None


def _gated(factors: list[Tensor]) -> Rectifier | None:
    """A product of a layer and a gate that is half open where the layer is 0, as in SiLU. GELU's gate opens to 2."""
    for place, (layer, gate) in enumerate((factors, factors[::-1])):
        height = 2.0 if gate.max() > 1 else 1.0
        if layer.min() < 0 <= gate.min() and ((gate - height / 2) * layer).min() >= 0:
            return Rectifier(layer, _USUAL_BEND, height, place)
    return None


def _masked(layer: Tensor, result_on_copies: Callable[[], Tensor]) -> Rectifier | None:
    is_relu = layer.min() < 0 and torch.equal(result_on_copies(), layer.relu())
    return Rectifier(layer, 0.0) if is_relu else None


def rectifier_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Rectifier | None:
    """For an operation that is about to run. A rectifier counts only if a gradient passes through it."""
    bend = _bend_by_name(func, args, kwargs)
    if bend is not None:
        return Rectifier(args[0], bend) if _is_layer(args[0]) else None
    name = name_of(func)
    layers = [each for each in args if _is_layer(each) and each.numel()] if name in _MASKING else []
    if not layers:
        return None
    if name == "mul" and any(getattr(each, "shape", None) != layers[0].shape for each in args):
        return None
    if len(layers) > 1:
        return _gated(layers) if name == "mul" else None
    return _masked(layers[0], lambda: func(args[0].clone(), *args[1:], **kwargs))  # It may work in place.
