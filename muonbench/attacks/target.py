"""The model under attack, in two forms: as given, for verdicts, and made fast and well-scaled, for the search."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from muonbench.attacks.losses import Loss, margin
from muonbench.errors import MuonbenchError
from muonbench.runtime.device import Runtime, first_float, true_fp32

Value = TypeVar("Value")


class StraightThrough(TorchFunctionMode):
    """Rounding and detaching keep their values but pass gradients on (BPDA, arXiv:1802.00420)."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        blocking = getattr(func, "__name__", "") in ("round", "floor", "ceil", "trunc", "sign", "detach")
        if blocking and args and isinstance(args[0], Tensor) and args[0].requires_grad:
            return result.detach() + (args[0] - args[0].detach())
        return result


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory")
    )


class Look(NamedTuple):
    loss: Tensor
    margin: Tensor
    gradient: Tensor
    """Of the loss, flat; empty where none was asked for."""


class Target:
    """Takes flat images. It counts passes, one for each image that goes through the model."""

    def __init__(self, model: nn.Module, shape: tuple[int, int, int], runtime: Runtime, batch_size: int) -> None:
        self.model, self.shape, self.runtime, self.batch_size = model, shape, runtime, batch_size
        weight = first_float(model)
        self.dtype = torch.float32 if weight is None else weight.dtype
        self.forwards = self.backwards = 0
        # `evaluation.probe` sets these from the model's behaviour.
        self.searched: Callable[[Tensor], Tensor] = model
        self.probabilities = self.straight_through = self.mutates_input = False
        self.temperature = 1.0
        self.slack = 0.0
        """A point whose margin in the search is under this goes to the verifier."""

    def with_enough_memory(self, work: Callable[[], Value]) -> Value:
        """Run `work`, again and with half the batch each time that memory runs out."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.batch_size == 1:
                    raise MuonbenchError("the device is out of memory even with one image at a time") from error
            self.batch_size //= 2

    def _images(self, points: Tensor) -> Tensor:
        return points.view(-1, *self.shape).to(self.dtype)

    @torch.no_grad()
    def true_logits(self, points: Tensor) -> Tensor:
        """The model as given, in true fp32. It gets a copy, as it may normalise its input in place."""
        self.forwards += len(points)
        with true_fp32(points.device):
            return torch.cat([self.model(self._images(part.clone())) for part in points.split(self.batch_size)])

    def logits(self, points: Tensor, autocast: bool = True) -> Tensor:
        """The search's view of one batch."""
        self.forwards += len(points)
        images = self._images(points.clone() if self.mutates_input else points)
        precision = self.runtime.autocast() if autocast else true_fp32(points.device)
        with precision, StraightThrough() if self.straight_through else nullcontext():
            logits = self.searched(images).float()
        if self.probabilities:
            logits = logits.clamp_min(1e-37).log()
        if points.requires_grad and torch.is_grad_enabled() and not logits.requires_grad:
            logits = logits + 0 * points.flatten(1)[:, :1]
        return logits if self.temperature == 1 else logits / self.temperature

    def look(self, points: Tensor, labels: Tensor, loss: Loss, extra: Tensor, gradient: bool = True) -> Look:
        parts = zip(*(tensor.split(self.batch_size) for tensor in (points, labels, extra)), strict=True)
        looks = [self._look(own, classes, more, loss, gradient) for own, classes, more in parts]
        return looks[0] if len(looks) == 1 else Look(*map(torch.cat, zip(*looks, strict=True)))

    def _look(self, points: Tensor, labels: Tensor, extra: Tensor, loss: Loss, gradient: bool) -> Look:
        with torch.set_grad_enabled(gradient):
            points = points.detach().requires_grad_(gradient)
            logits = self.logits(points)
            values = loss(logits, labels, extra)
            slope = points.new_empty(0)
            if gradient:
                self.backwards += len(points)
                (slope,) = torch.autograd.grad(values.sum(), points, materialize_grads=True)
        return Look(values.detach(), margin(logits.detach(), labels), slope)
