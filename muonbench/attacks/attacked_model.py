"""The model under attack, in two forms: as given, for verdicts, and made fast and well-scaled, for the search."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from muonbench.attacks.losses import Loss, margin
from muonbench.errors import MuonbenchError
from muonbench.runtime.device import Runtime, true_fp32
from muonbench.runtime.memory import is_out_of_memory

Value = TypeVar("Value")


class StraightThrough(TorchFunctionMode):
    """Rounding and detaching keep their values but pass gradients on (BPDA, arXiv:1802.00420)."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        blocking = getattr(func, "__name__", "") in ("round", "floor", "ceil", "trunc", "sign", "detach")
        if blocking and args and isinstance(args[0], Tensor) and args[0].requires_grad:
            return result.detach() + (args[0] - args[0].detach())
        return result


class Look(NamedTuple):
    loss: Tensor
    margin: Tensor
    gradient: Tensor
    """Of the loss, flat; empty where none was asked for."""


@dataclass
class AttackedModel:
    """Takes flat images. It counts passes, one for each image that goes through the model.

    `evaluation.probe` chooses the fields after `batch_size` from the model's behaviour.
    """

    model: nn.Module
    """As the user gave it, behind the model adapter."""
    shape: tuple[int, int, int]
    runtime: Runtime
    batch_size: int
    stand_in: Callable[[Tensor], Tensor] | None = None
    """What the search runs instead of `model`: the same function, made faster."""
    probabilities: bool = False
    """The outputs are probabilities, so the search takes their logarithms."""
    straight_through: bool = False
    usable_gradients: bool = True
    temperature: float = 1.0
    """The search divides the logits by this."""
    slack: float = 0.0
    """A point whose margin in the search is under this goes to the verifier."""
    forwards: int = 0
    backwards: int = 0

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

    @torch.no_grad()
    def true_logits(self, points: Tensor) -> Tensor:
        """The model as given, in true fp32. It gets a copy, as it may normalise its input in place."""
        self.forwards += len(points)
        with true_fp32(points.device):
            return torch.cat([self.model(part.clone().view(-1, *self.shape)) for part in points.split(self.batch_size)])

    def logits(self, points: Tensor, autocast: bool = True) -> Tensor:
        """The search's view of one batch."""
        self.forwards += len(points)
        precision = self.runtime.autocast() if autocast else true_fp32(points.device)
        with precision, StraightThrough() if self.straight_through else nullcontext():
            logits = (self.stand_in or self.model)(points.view(-1, *self.shape)).float()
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
