"""The model adapter: whatever a user has, as a module that takes float32 images and returns logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from muonbench.errors import MuonbenchError, located
from muonbench.runtime.device import first_float, true_fp32
from muonbench.runtime.memory import is_out_of_memory

Model = nn.Module | Callable[[Tensor], Any]


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def as_module(model: Model) -> nn.Module:
    if not callable(model):
        raise MuonbenchError(f"a model is a torch.nn.Module or a function, not a {type(model).__name__}")
    return model if isinstance(model, nn.Module) else Function(model)


class Adapter(nn.Module):
    """`network` gets its images in `dtype`, and a copy of them if it `mutates_input`."""

    def __init__(self, network: nn.Module, dtype: torch.dtype = torch.float32, mutates_input: bool = False) -> None:
        super().__init__()
        self.network, self.dtype, self.mutates_input = network, dtype, mutates_input

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x.to(self.dtype, copy=self.mutates_input))


class Adapted(NamedTuple):
    model: Adapter
    classes: int


@torch.no_grad()
def adapt(network: nn.Module, image: Tensor) -> Adapted:
    """Learn how to call `network`, which is in eval mode, by giving it a batch of one `image`. Or refuse it."""
    weight = first_float(network)
    dtype = torch.float32 if weight is None else weight.dtype
    given = image.to(dtype, copy=True)
    try:
        output: Any = network(given)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        shape = tuple(image.shape[1:])
        raise MuonbenchError(f"the model cannot take images of shape {shape}: {located(error)}") from error
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 1 or output.shape[1] < 2:
        found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise MuonbenchError(f"the model must return (batch, classes) logits of at least 2 classes, not {found}")
    return Adapted(Adapter(network, dtype, not torch.equal(given, image.to(dtype))).eval(), output.shape[1])


def require_finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise MuonbenchError("the model gives NaN or infinite logits on clean images")
    return logits


@torch.no_grad()
def clean_logits(model: nn.Module, images: Tensor) -> Tensor:
    with true_fp32(images.device):
        return require_finite(model(images))


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Eval mode and frozen parameters inside; afterwards the model's modes, buffers and flags are as they were."""
    modes = {module: module.training for module in model.modules()}
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    buffers = [(m, name, value, value.clone()) for m in modes for name, value in m.named_buffers(recurse=False)]
    try:
        model.eval()
        for parameter, _ in flags:
            parameter.requires_grad_(False)
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        with torch.no_grad():
            for module, name, buffer, value in buffers:
                # A write to an unchanged buffer would invalidate a graph that the caller has yet to run backward.
                setattr(module, name, buffer if torch.equal(buffer, value) else buffer.copy_(value))
