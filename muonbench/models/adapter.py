"""The model adapter: whatever a user has, as a module that takes float32 images and returns logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, fx, nn

from muonbench.errors import MuonbenchError, blaming_user_code, located
from muonbench.models.exported import example_inputs
from muonbench.models.outputs import find_logits, finite_masks, two_classes
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import first_float
from muonbench.runtime.memory import is_out_of_memory
from muonbench.runtime.randomness import generator

Model = nn.Module | Callable[[Tensor], Any]
fx.wrap("find_logits")  # Tracing, which finds the BatchNorm layers to fold, does not enter it.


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


@dataclass(frozen=True)
class Convention:
    """How a network wants to be called, and what its output means. `adapt` finds it out."""

    dtype: torch.dtype | None = None
    mutates_input: bool = False
    least_batch: int = 1
    """Smaller batches are padded, as for a network with a bare `squeeze()`."""
    largest_batch: int | None = None
    """Larger batches are split, as for a network that was exported at one size."""
    single_output: Literal["logit", "probability"] | None = None
    masks_with_infinity: bool = False


def set_training(model: nn.Module, mode: bool) -> None:
    """An exported module refuses to switch, because its mode is part of its graph."""
    try:
        model.train(mode)
    except NotImplementedError:
        for module in model.modules():
            module.training = mode


class Adapter(nn.Module):
    def __init__(self, network: nn.Module, convention: Convention | None = None) -> None:
        super().__init__()
        self.network, self.convention = network, convention or Convention()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            set_training(child, mode)
        return self

    def forward(self, x: Tensor) -> Tensor:
        own = self.convention
        if own.dtype or own.mutates_input:
            x = x.to(own.dtype or x.dtype, copy=own.mutates_input)
        logits = torch.cat([*map(self._call, x.split(own.largest_batch))]) if own.largest_batch else self._call(x)
        if own.single_output:
            return two_classes(logits, own.single_output == "probability")
        return finite_masks(logits) if own.masks_with_infinity else logits

    def _call(self, x: Tensor) -> Tensor:
        if self.convention.least_batch == 1 or len(x) >= self.convention.least_batch:
            return find_logits(self.network(x), x, self.training)
        padded = torch.cat([x, x[:1].detach().expand(self.convention.least_batch - len(x), -1, -1, -1)])
        return find_logits(self.network(padded), padded, self.training)[: len(x)]


class Adapted(NamedTuple):
    model: Adapter
    classes: int


def _batch_limits(network: nn.Module, image: Tensor) -> tuple[int, int | None]:
    """The least and the largest batch for which `network` gives logits."""
    failures: list[Exception] = []

    def works(count: int) -> bool:
        images = image.repeat(count, 1, 1, 1)
        try:
            find_logits(network(images), images, training=False)
        except Exception as error:  # A user's model may raise anything.
            if is_out_of_memory(error) and count == 1:
                raise
            failures.append(error)
            return is_out_of_memory(error)
        return True

    if works(2) and works(3):
        return 1 if works(1) else 2, None
    exported = [each.shape[0] for each in example_inputs(network) if type(each.shape[0]) is int]
    if size := next(filter(works, (1, 2, *exported)), None):
        return size, size
    if isinstance(failures[0], MuonbenchError):
        raise failures[0]
    shape = tuple(image.shape[1:])
    raise MuonbenchError(f"the model cannot take images of shape {shape}: {located(failures[0])}") from failures[0]


def _is_probability(adapter: Adapter, image: Tensor) -> bool:
    """A single output is one if it stays in [0,1] even for inputs far outside the box."""
    noise = torch.randn(4, *image.shape[1:], generator=generator("single output")).to(image)
    try:
        values = torch.cat([adapter(image), *(adapter(scale * noise) for scale in (-100, -1, 1, 100))])
    except Exception:  # It checks its input.
        values = torch.cat([adapter(image), adapter(noise.clamp(0, 1)), adapter((-noise).clamp(0, 1))])
    return not ((values < 0) | (values > 1)).any()


@torch.no_grad()
def adapt(network: nn.Module, image: Tensor) -> Adapted:
    """Learn how to call `network`, which is in eval mode, by giving it copies of one `image`. Or refuse it."""
    weight = first_float(network)
    dtype = None if weight is None or weight.dtype == torch.float32 else weight.dtype
    image = image.to(dtype or image.dtype)
    least, largest = _batch_limits(network, image)
    given = image.repeat(least, 1, 1, 1)
    version, logits = given._version, find_logits(network(given), given, training=False)
    # A write that changes no value, such as a clamp in place, still can't be made to an input that needs a gradient.
    mutates = given._version != version or not torch.equal(given[:1], image)
    adapter = Adapter(network, Convention(dtype, mutates, least, largest, None, bool(logits.isneginf().any())))
    adapter.training = False
    if logits.shape[1] == 1:
        meaning: Any = "probability" if _is_probability(adapter, image) else "logit"
        adapter.convention = replace(adapter.convention, single_output=meaning)
    return Adapted(adapter, max(2, logits.shape[1]))


def materialise(network: nn.Module, shape: tuple[int, int, int], device: torch.device | None = None) -> None:
    """Lazy layers get their weights in their first pass."""
    if any(map(nn.parameter.is_lazy, (*network.parameters(), *network.buffers()))):
        modes = {module: module.training for module in network.modules()}
        set_training(network, False)
        with torch.no_grad(), blaming_user_code("the model's first pass"):
            network(torch.zeros(2, *shape, device=device))
        for module, mode in modes.items():
            module.training = mode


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
        set_training(model, False)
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


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    before = model.training
    set_training(model, False)
    try:
        yield
    finally:
        set_training(model, before)


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Passes inside leave no trace in BatchNorm's statistics or any other buffer."""
    buffers = [buffer.data for buffer in model.buffers()]
    kept = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        if buffers:
            torch._foreach_copy_(buffers, kept)
