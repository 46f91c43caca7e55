"""The model adapter: whatever a user has, as a module that takes float32 images and returns logits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, fx, nn

from muonbench.errors import MuonbenchError, blaming_user_code, located
from muonbench.models.black_box import black_box_in
from muonbench.models.exported import example_inputs
from muonbench.models.modes import in_eval_mode, keep_frozen_layers, set_training
from muonbench.models.outputs import find_logits, finite_masks, two_classes
from muonbench.models.state import ADVICE, held_batch_sizes, require_stateless, state_kept
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import first_float
from muonbench.runtime.memory import is_out_of_memory
from muonbench.runtime.randomness import generator

Model = nn.Module | Callable[[Tensor], Any]
fx.wrap("find_logits")  # Tracing, which finds the BatchNorm layers to fold, does not enter it.
_USUAL_BATCHES = (4, 8, 10, 16, 32, 50, 64, 100, 128, 256)
_MOST_TRIED_VALUES = 2**25
"""In a batch that is only tried, to find out why a model fails."""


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


class Adapter(nn.Module):
    def __init__(self, network: nn.Module, convention: Convention | None = None) -> None:
        super().__init__()
        self.network = network
        self.convention = convention or Convention()

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            set_training(child, mode)
        keep_frozen_layers(self)
        return self

    def forward(self, x: Tensor) -> Tensor:
        convention = self.convention
        if convention.dtype or convention.mutates_input:
            x = x.to(convention.dtype or x.dtype, copy=convention.mutates_input)
        if convention.largest_batch:
            logits = torch.cat([self._call(part) for part in x.split(convention.largest_batch)])
        else:
            logits = self._call(x)
        if convention.single_output:
            return two_classes(logits, convention.single_output == "probability")
        return finite_masks(logits) if convention.masks_with_infinity else logits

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
    held = held_batch_sizes(network)
    larger = [
        count for count in dict.fromkeys([*held, *_USUAL_BATCHES]) if 2 < count <= _MOST_TRIED_VALUES / image.numel()
    ]
    with state_kept(network):
        size = next((count for count in larger[: 3 * len(_USUAL_BATCHES)] if works(count)), None)
    if size:
        state = f"its tensor {held[size]}" if size in held else "some tensor, unless its code has that number"
        raise MuonbenchError(
            f"the model takes a batch of {size} images but not one of 1 or 2, as it still holds state from a batch of"
            f" that size in {state}. {ADVICE}, and take the batch size from the input"
        )
    failure = failures[0]
    cause = f"the model cannot take images of shape {tuple(image.shape[1:])}: {located(failure)}"
    if isinstance(network, Function):
        cause = str(failure) if isinstance(failure, MuonbenchError) else cause
        raise MuonbenchError(f"{cause}. Give a function of NumPy arrays as muonbench.BlackBox(predict)") from failure
    if isinstance(failure, MuonbenchError):
        raise failure
    raise MuonbenchError(cause) from failure


def _is_probability(adapter: Adapter, image: Tensor) -> bool:
    """A single output is one if it stays in [0,1] even for inputs far outside the box."""
    noise = torch.randn(4, *image.shape[1:], generator=generator("single output")).to(image)
    values = torch.cat([adapter(image), adapter(noise.clamp(0, 1)), adapter((-noise).clamp(0, 1))])
    if not black_box_in(adapter):  # A predict function has been promised pixels in the box.
        with suppress(Exception):  # It may check its input.
            values = torch.cat([values, *(adapter(scale * noise) for scale in (-100, -1, 1, 100))])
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
    require_stateless(adapter, image)
    return Adapted(adapter, max(2, logits.shape[1]))


def materialise(network: nn.Module, shape: tuple[int, int, int], device: torch.device | None = None) -> None:
    """Lazy layers get their weights in their first pass."""
    if any(map(nn.parameter.is_lazy, (*network.parameters(), *network.buffers()))):
        with in_eval_mode(network), torch.no_grad(), blaming_user_code("the model's first pass"):
            network(torch.zeros(2, *shape, device=device))


def require_finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise MuonbenchError("the model gives NaN or infinite logits on clean images")
    return logits


@torch.no_grad()
def clean_logits(model: nn.Module, images: Tensor) -> Tensor:
    with true_fp32(images.device):
        return require_finite(model(images))
