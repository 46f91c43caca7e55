"""Contexts that change a model's gradients for the search, and none of its values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


@contextmanager
def without_checkpointing() -> Iterator[None]:
    """Reentrant gradient checkpointing refuses to give the gradient of the input alone, so its segments run plainly."""
    kind: Any = CheckpointFunction
    kind.apply = staticmethod(lambda segment, _, *inputs: segment(*inputs))
    try:
        yield
    finally:
        del kind.apply
