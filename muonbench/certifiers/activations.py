"""The activations that have a bound, by torch's name for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from muonbench.certifiers.nonlinear import Activation, Relu
from muonbench.certifiers.operations import Operation

_FIXED: dict[str, tuple[Callable[[Tensor], Tensor], float, tuple[float, ...], float]] = {
    "abs": (torch.abs, 1.0, (0.0,), 0.0),
    "hardsigmoid": (F.hardsigmoid, 0.16667, (-3.0, 3.0), 0.0),
    "hardswish": (F.hardswish, 1.5, (-3.0, 3.0), 0.334),
    "mish": (F.mish, 1.09, (), 0.65),
    "sigmoid": (torch.sigmoid, 0.25, (), 0.1),
    "silu": (F.silu, 1.1, (), 0.5),
    "tanh": (torch.tanh, 1.0, (), 0.77),
}
"""Each activation that has no options, with its largest slope, its kinks and its largest curvature."""
_SMOOTH_THRESHOLD = 17
"""Softplus jumps at its threshold. From this one on, the jump is lost in rounding."""


def clamp(x: Operation, low: Tensor | None, high: Tensor | None) -> Activation:
    kinks = [end for end in (low, high) if end is not None]
    return Activation("clamp", [x], x.size, partial(torch.clamp, min=low, max=high), 1.0, kinks)


def _leaky(name: str, x: Operation, slopes: Tensor) -> Activation:
    steepest = max(1.0, float(slopes.abs().max()))
    return Activation(name, [x], x.size, lambda z: torch.where(z > 0, z, z * slopes), steepest, (0.0,))


def _elu(name: str, x: Operation, alpha: float, scale: float, rate: float) -> Activation | None:
    if rate <= 0:
        return None
    slope = abs(scale) * max(1.0, abs(alpha) * rate)
    function = partial(torch.ops.aten.elu, alpha=alpha, scale=scale, input_scale=rate)
    return Activation(name, [x], x.size, function, slope, (0.0,), abs(scale * alpha) * rate**2)


def activation(name: str, x: Operation, options: dict[str, Any], flat: Callable[[Any], Any]) -> Activation | None:
    """torch's operation `name` on `x`, if it is a known activation. `flat` spreads an option over the elements."""
    match name:
        case "relu":
            return Relu(name, [x], x.size)
        case "leaky_relu":
            return _leaky(name, x, flat(options["negative_slope"]))
        case "_prelu_kernel":
            return _leaky("prelu", x, flat(options["weight"]))
        case "clamp" | "clamp_min" | "clamp_max":
            return clamp(x, flat(options.get("min")), flat(options.get("max")))
        case "hardtanh":
            return clamp(x, flat(options["min_val"]), flat(options["max_val"]))
        case "elu":
            return _elu(name, x, options["alpha"], options["scale"], options["input_scale"])
        case "celu":
            return _elu(name, x, options["alpha"], 1.0, 1 / options["alpha"])
        case "gelu":
            return Activation(name, [x], x.size, partial(F.gelu, approximate=options["approximate"]), 1.13, (), 0.8)
        case "softplus" if options["beta"] > 0 and options["threshold"] >= _SMOOTH_THRESHOLD:
            function = partial(F.softplus, beta=options["beta"], threshold=options["threshold"])
            return Activation(name, [x], x.size, function, 1.0, (), options["beta"] / 4)
        case _ if name in _FIXED:
            return Activation(name, [x], x.size, *_FIXED[name])
    return None
