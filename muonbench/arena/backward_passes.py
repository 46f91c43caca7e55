"""Contexts that change a model's gradients for the search, and none of its values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction


def _is_one_of(func: Any, names: tuple[str, ...], args: Any) -> bool:
    return getattr(func, "__name__", "") in names and bool(args) and getattr(args[0], "requires_grad", False)


class StraightThrough(TorchFunctionMode):
    """Rounding and detaching keep their values but pass gradients on (BPDA, arXiv:1802.00420)."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_one_of(func, ("round", "floor", "ceil", "trunc", "sign", "detach"), args):
            return result.detach() + (args[0] - args[0].detach())
        return result


class IgnoreNoGrad(TorchFunctionMode):
    """What the model runs under `torch.no_grad()` keeps its gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_set_grad_enabled":
            return None
        return func(*args, **(kwargs or {}))


class SoftReLU(TorchFunctionMode):
    """A ReLU gets the gradient of a softplus, so that the search feels the units that are just switched off.

    The softplus bends over `width` times the mean size of the layer's inputs. A tensor has a width for each image.
    """

    def __init__(self, width: float | Tensor) -> None:
        super().__init__()
        self.width = width
        self.has_met_a_relu = False

    def as_context(self) -> "SoftReLU":
        return self

    def _widths(self, size: Tensor) -> float | Tensor:
        if not isinstance(self.width, Tensor):
            return self.width
        rows = torch.arange(len(size), device=size.device).clamp_max(len(self.width) - 1)  # A batch may be padded.
        return self.width[rows].view_as(size).to(size.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (_is_one_of(func, ("relu", "relu_"), args) and args[0].ndim > 1):
            return func(*args, **(kwargs or {}))
        self.has_met_a_relu = True
        x: Tensor = args[0]
        value = x.detach()
        size = value.abs().mean(tuple(range(1, x.ndim)), keepdim=True)
        scale = (size * self._widths(size)).clamp_min(1e-20)
        result = torch.addcmul(value.relu(), x - value, torch.sigmoid(value / scale))
        return x.copy_(result) if func.__name__ == "relu_" or (kwargs or {}).get("inplace") else result


def fading_soft_relu(
    first_width: float | Tensor, progress: float, until: float = 0.75
) -> Callable[[], SoftReLU] | None:
    """For a run that has taken the share `progress` of its steps. After the share `until`, gradients are true."""
    return partial(SoftReLU, first_width * (1 - progress / until) ** 2) if progress < until else None


@contextmanager
def without_checkpointing() -> Iterator[None]:
    """Reentrant gradient checkpointing refuses to give the gradient of the input alone, so its segments run plainly."""
    kind: Any = CheckpointFunction
    kind.apply = staticmethod(lambda segment, _, *inputs: segment(*inputs))
    try:
        yield
    finally:
        del kind.apply
