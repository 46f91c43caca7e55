"""Gradients through softened rectifiers, so that the search feels the units that are just switched off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from muonbench.arena.attacked_model import Context
from muonbench.arena.operations import OperationMode
from muonbench.arena.rectifiers import Rectifier, rectifier_of


def _with_extra_slope(extra: Tensor, place: int, of_inputs: Any, of_outputs: Any) -> tuple[Tensor | None, ...]:
    """A hook for autograd's node of a rectifier."""
    gradients = list(of_inputs)
    present = [index for index, gradient in enumerate(gradients) if gradient is not None]
    if place < len(present):
        index = present[place]
        incoming = of_outputs[0]
        gradients[index] = torch.addcmul(gradients[index], incoming, extra.reshape_as(incoming))
    return tuple(gradients)


def _owner_of_the_node(result: Tensor) -> Tensor | None:
    """What is done to a view in place gets a node of its base. That serves only if the view is the base reshaped."""
    base = result._base
    if base is None:
        return result
    is_reshaped = base.numel() == result.numel() and base.is_contiguous() and result.is_contiguous()
    return base if is_reshaped else None


class SoftReLU(OperationMode):
    """A ReLU, or any of its relatives, gets the gradient of a softplus. Its values stay as they are.

    The softplus bends over `width` times the mean size of the layer's inputs. A tensor has a width for each image.
    """

    def __init__(self, width: float | Tensor) -> None:
        super().__init__()
        self.width = width
        self.has_met_a_relu = False
        self._last: tuple[Tensor, Callable[..., Any]] | None = None
        """The last rectifier's result, to which autograd has yet to give a node, and the hook for that node."""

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

    def _extra_slope(self, rectifier: Rectifier) -> Tensor:
        """The slope of the wider softplus, less that of one which bends as the rectifier does."""
        x, own_bend, height, _ = rectifier
        size = x.abs().mean(tuple(range(1, x.ndim)), keepdim=True)
        bend = (size * self._widths(size)).clamp_min(1e-20)
        if not own_bend:
            return x.div(bend).sigmoid_().sub_(x.sign().relu_())
        return x.div((bend**2 + own_bend**2).sqrt()).sigmoid_().sub_(x.div(own_bend).sigmoid_()).mul_(height)

    def _soften_the_last(self) -> None:
        if self._last is None:
            return
        result, hook = self._last
        self._last = None
        owner = _owner_of_the_node(result)
        if owner is not None and owner.grad_fn is not None:
            owner.grad_fn.register_hook(hook)
            self.has_met_a_relu = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._soften_the_last()
        kwargs = kwargs or {}
        rectifier = rectifier_of(func, args, kwargs) if torch.is_grad_enabled() else None
        if rectifier is None:
            return func(*args, **kwargs)
        hook = partial(_with_extra_slope, self._extra_slope(rectifier), rectifier.place)
        result = func(*args, **kwargs)
        self._last = result, hook
        return result


def fading_soft_relu(first_width: float | Tensor, progress: float, until: float = 0.75) -> Context | None:
    """For a run that has taken the share `progress` of its steps. After the share `until`, gradients are true."""
    return SoftReLU(first_width * (1 - progress / until) ** 2).as_context if progress < until else None
