"""The model under attack, in two forms: as given, for verdicts, and made fast and well-scaled, for the search."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from muonbench.arena.criterion import MASKED_LOGIT, judged_logits
from muonbench.arena.losses import Loss, rivals, targeted_margin
from muonbench.errors import MuonbenchError
from muonbench.formats.criterion import EVERY_MISTAKE, Criterion
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import is_out_of_memory, padded_size

Value = TypeVar("Value")
Context = Callable[[], AbstractContextManager[Any]]

OFF_THE_WALLS = 2.0**-22
"""Gradients are taken this far inside the box [0,1], because a clamp has none at exactly its bounds."""


class Look(NamedTuple):
    loss: Tensor
    margin: Tensor
    gradient: Tensor
    """The gradient of the loss, flat. It is empty where none was asked for."""


@dataclass
class AttackedModel:
    """Takes flat images. It counts passes, one for each image that goes through the model."""

    model: nn.Module
    """As the user gave it, behind the model adapter."""
    shape: tuple[int, int, int]
    runtime: Runtime
    batch_size: int
    # What the user said about the defence.
    eot: int | None = None
    """The model is randomised: the search averages this many passes, and verdicts go by majority."""
    criterion: Criterion = EVERY_MISTAKE
    """Which answers are a break."""
    twin: "AttackedModel | None" = None
    """Gives the gradients, at the same points."""
    # What `evaluation.probe` found.
    stand_in: Callable[[Tensor], Tensor] | None = None
    """What the search runs instead of `model`: the same function, made faster."""
    contexts: Sequence[Context] = ()
    """From `backward_passes`, for the search to run in."""
    probabilities: bool = False
    """The outputs are probabilities, so the search takes their logarithms."""
    temperature: float = 1.0
    """The search divides the logits by this."""
    masks_classes: bool = False
    slack: float = 0.0
    """A point whose margin in the search is under this goes to the verifier."""
    close_call: float = 0.0
    """In bf16, this much of a margin may be due to rounding."""
    usable_gradients: bool = True
    gradient_error: float | None = None
    """If the gradients disagree with finite differences: by this share."""
    pads_batches: bool = False
    """Each pass is filled up to one of a few batch sizes, with rows at its end that are dropped from the logits."""
    may_compile: bool = False
    """It is not compiled yet, and `compile_if_it_repays` may do that."""
    held_to_fp32: bool = False
    forwards: int = 0
    backwards: int = 0

    @contextmanager
    def within(self, context: Context) -> Iterator[None]:
        """Add a context to the search for a while."""
        source = self.twin or self
        before, source.contexts = source.contexts, [*source.contexts, context]
        try:
            yield
        finally:
            source.contexts = before

    @contextmanager
    def counting_every_mistake(self) -> Iterator[None]:
        """Give the search the model's own logits for a while."""
        before = self.criterion
        self.criterion = EVERY_MISTAKE
        try:
            yield
        finally:
            self.criterion = before

    @property
    def in_bf16(self) -> bool:
        return self.runtime.precision == "bf16" and not self.held_to_fp32

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        """Search without bf16 for a while."""
        before, self.held_to_fp32 = self.held_to_fp32, self.runtime.precision != "fp32"
        try:
            yield
        finally:
            self.held_to_fp32 = before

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
            parts = points.split(self.batch_size)
            return torch.cat([self._run(self.model, part.clone().view(-1, *self.shape)) for part in parts])

    def _run(self, network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        missing = padded_size(len(images), self.batch_size) - len(images) if self.pads_batches else 0
        if not missing:
            return network(images)
        filling = images[:1].detach().expand(missing, -1, -1, -1)
        return network(torch.cat([images, filling]))[: len(images)]

    def logits(self, points: Tensor, autocast: bool = True) -> Tensor:
        """The search's view of one batch. For a randomised model, it is the mean of several passes."""
        if not self.eot:
            return self._one_pass(points, autocast)
        return torch.stack([self._one_pass(points, autocast) for _ in range(self.eot)]).mean(0)

    def _one_pass(self, points: Tensor, autocast: bool = True) -> Tensor:
        differentiated = points.requires_grad and torch.is_grad_enabled()
        autocast = autocast and not self.held_to_fp32
        if self.twin and differentiated:
            values, smooth = self._one_pass(points.detach(), autocast), self.twin._one_pass(points, autocast)
            self.forwards += len(points)
            # A twin may lack the reject class, if that is the last.
            return values + nn.functional.pad(smooth - smooth.detach(), (0, values.shape[1] - smooth.shape[1]))
        self.forwards += len(points)
        images = points.view(-1, *self.shape)
        with ExitStack() as stack:
            if autocast:
                stack.enter_context(self.runtime.autocast())
            if differentiated:
                images = torch.lerp(images, images.new_full((), 0.5), 2 * OFF_THE_WALLS)
                for context in self.contexts:
                    stack.enter_context(context())
            # Each of these kinds of call would be one more graph to compile.
            is_single = len(points) == 1 and not self.pads_batches
            if self.runtime.compile and (is_single or not autocast or (differentiated and self.contexts)):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            logits = self._run(self.model if self.stand_in is None else self.stand_in, images).float()
        if self.probabilities:
            logits = logits.clamp_min(1e-37).log()
        if differentiated and not logits.requires_grad:
            logits = logits + 0 * points.flatten(1)[:, :1]
        logits = logits if self.temperature == 1 else logits / self.temperature
        return logits.maximum(logits.detach().amax(1, keepdim=True) - MASKED_LOGIT) if self.masks_classes else logits

    def look(self, points: Tensor, labels: Tensor, loss: Loss, extra: Tensor, gradient: bool = True) -> Look:
        parts = zip(*(tensor.split(self.batch_size) for tensor in (points, labels, extra)), strict=True)
        looks = [self._expected(own, classes, more, loss, gradient) for own, classes, more in parts]
        return looks[0] if len(looks) == 1 else Look(*map(torch.cat, zip(*looks, strict=True)))

    def slopes(self, points: Tensor, labels: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each column of `targets`, that class's lead over the true one and its gradient. One batch of points."""
        done, columns = 0, targets.T
        if len(columns) > 1 and not (self.eot or self.runtime.compile):  # A compiled backward pass frees its graph.
            points = points.detach().requires_grad_()
            with torch.enable_grad():
                logits = judged_logits(self.criterion, self._one_pass(points), labels)
                leads = [targeted_margin(logits, labels, classes) for classes in columns]
                sums = [lead.sum() for lead in leads]  # With `grad_outputs`, torch would take a second to import SymPy.
            for lead, total in zip(leads, sums, strict=True):
                try:
                    (slope,) = torch.autograd.grad(total, points, retain_graph=True, materialize_grads=True)
                except Exception as error:  # A user's backward pass may be good for only one call.
                    if is_out_of_memory(error):
                        raise
                    break
                done, self.backwards = done + 1, self.backwards + len(points)
                yield lead.detach(), slope
        for classes in columns[done:]:
            look = self.look(points, labels, targeted_margin, classes)
            yield look.loss, look.gradient

    def _expected(self, points: Tensor, labels: Tensor, extra: Tensor, loss: Loss, gradient: bool) -> Look:
        """Expectation over transformation (arXiv:1707.07397). The median margin has the sign of the majority."""
        first = self._look(points, labels, extra, loss, gradient)
        if not self.eot:
            return first
        values, margins, slope = first.loss, [first.margin], first.gradient
        for _ in range(self.eot - 1):
            look = self._look(points, labels, extra, loss, gradient)
            values, slope = values + look.loss, slope + look.gradient
            margins.append(look.margin)
        return Look(values / self.eot, torch.stack(margins).median(0).values, slope / self.eot)

    def _look(self, points: Tensor, labels: Tensor, extra: Tensor, loss: Loss, gradient: bool) -> Look:
        with torch.set_grad_enabled(gradient):
            points = points.detach().requires_grad_(gradient)
            logits = judged_logits(self.criterion, self._one_pass(points), labels)
            values = loss(logits, labels, extra)
            slope = points.new_empty(0)
            if gradient:
                self.backwards += len(points)
                (slope,) = torch.autograd.grad(values.sum(), points, materialize_grads=True)
        highest = rivals(logits.detach(), labels).amax(1)
        return Look(values.detach(), logits.detach().gather(1, labels[:, None])[:, 0] - highest, slope)
