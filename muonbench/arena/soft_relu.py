"""Gradients through softened rectifiers, so that the search feels the units that are just switched off."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from muonbench.arena.attacked_model import Context
from muonbench.arena.operations import OperationMode, arguments_of, name_of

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
_GATES = {"maximum", "fmax", "where", "masked_fill", "mul"}
"""With a mask or with zeros, these spell a ReLU out. Only their result shows whether they did."""


def _own_bend(func: Any, args: Any, kwargs: dict[str, Any]) -> float | None:
    """The width over which a rectifier's own slope rises. It is None for any other operation."""
    name = name_of(func)
    if name in _SHARP:
        return 0.0
    if name in _SMOOTH:
        return _USUAL_BEND
    if name == "softplus":
        return 1 / arguments_of(func, args, kwargs).get("beta", 1)
    if name in _LIMITS:
        limits = [arguments_of(func, args, kwargs).get(each) for each in _LIMITS[name]]
        are_numbers = not any(isinstance(limit, Tensor) for limit in limits)
        if are_numbers and limits in ([0, None], [0, 6]):
            return 0.0
    return None


def _is_layer(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.ndim > 1


def _gated_layer(name: str, args: Any) -> Tensor | None:
    """The one layer that the operation may be gating."""
    layers = [each for each in args if _is_layer(each)] if name in _GATES else []
    if len(layers) != 1:
        return None
    is_scaled = name == "mul" and any(getattr(each, "shape", None) != layers[0].shape for each in args)
    return None if is_scaled else layers[0]


def _with_extra_slope(extra: Tensor, of_inputs: Any, of_outputs: Any) -> Any:
    """A hook for autograd's node of a rectifier. The first input that has a gradient is the layer."""
    gradients = list(of_inputs)
    for place, gradient in enumerate(gradients):
        if gradient is not None:
            gradients[place] = torch.addcmul(gradient, of_outputs[0], extra)
            break
    return tuple(gradients)


class SoftReLU(OperationMode):
    """A ReLU, or any of its relatives, gets the gradient of a softplus. Its values stay as they are.

    The softplus bends over `width` times the mean size of the layer's inputs. A tensor has a width for each image.
    """

    def __init__(self, width: float | Tensor) -> None:
        super().__init__()
        self.width = width
        self.has_met_a_relu = False
        self._last: tuple[Tensor, Tensor] | None = None
        """The last rectifier's result, to which autograd has yet to give a node, and the slope to add in that node."""

    @contextmanager
    def as_context(self) -> Iterator[None]:
        with self:
            yield
        self._soften_the_last()

    def _widths(self, size: Tensor) -> float | Tensor:
        if not isinstance(self.width, Tensor):
            return self.width
        rows = torch.arange(len(size), device=size.device).clamp_max(len(self.width) - 1)  # A batch may be padded.
        return self.width[rows].view_as(size).to(size.dtype)

    def _extra_slope(self, x: Tensor, own_bend: float) -> Tensor:
        size = x.abs().mean(tuple(range(1, x.ndim)), keepdim=True)
        bend = (size * self._widths(size)).clamp_min(1e-20)
        if not own_bend:
            return x.div(bend).sigmoid_().sub_(x.sign().relu_())
        return x.div((bend**2 + own_bend**2).sqrt()).sigmoid_().sub_(x.div(own_bend).sigmoid_())

    def _soften_the_last(self) -> None:
        if self._last is None:
            return
        result, extra = self._last
        self._last = None
        if result._base is None and result.grad_fn is not None:  # The node of a view takes its base's gradient.
            result.grad_fn.register_hook(partial(_with_extra_slope, extra))
            self.has_met_a_relu = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._soften_the_last()
        kwargs = kwargs or {}
        operation = partial(func, *args, **kwargs)
        if not torch.is_grad_enabled():
            return operation()
        own_bend = _own_bend(func, args, kwargs)
        if own_bend is not None and _is_layer(args[0]):
            extra = self._extra_slope(args[0], own_bend)
            result = operation()
            self._last = result, extra
            return result
        layer = _gated_layer(name_of(func), args)
        if layer is None:
            return operation()
        layer = layer.clone()  # The operation may work in place.
        result = operation()
        if torch.equal(result, layer.relu()) and not torch.equal(result, layer):
            self._last = result, self._extra_slope(layer, 0.0)
        return result


def fading_soft_relu(first_width: float | Tensor, progress: float, until: float = 0.75) -> Context | None:
    """For a run that has taken the share `progress` of its steps. After the share `until`, gradients are true."""
    return SoftReLU(first_width * (1 - progress / until) ** 2).as_context if progress < until else None
