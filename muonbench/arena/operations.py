"""Watching a model's operations under autograd, where TorchScript and exported programs show theirs too."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


class OperationMode(TorchDispatchMode):
    supports_higher_order_operators = True
    """Such as `torch.cond`, which is then one operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first operation would spend seconds on importing Dynamo.


@cache
def name_of(func: Any) -> str:
    """An operation has one name, whether it works in place or not."""
    return getattr(func, "overloadpacket", func).__name__.removesuffix("_")


def arguments_of(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, with the defaults filled in."""
    parameters = func._schema.arguments
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | {each.name: value for each, value in zip(parameters, args, strict=False)} | kwargs


@contextmanager
def scripts_unoptimised(model: nn.Module) -> Iterator[None]:
    """After a few runs, TorchScript merges a graph's operations into one node of autograd, and keeps that plan."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) and module._c._has_method("forward"):
            module._c._get_method("forward")._debug_flush_compilation_cache()
    with torch.jit.optimized_execution(False):
        yield
