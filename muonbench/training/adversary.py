"""APGD's training driver: a fixed number of steps at a fixed shape, so that it can be compiled and captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.attacks import losses
from muonbench.attacks.apgd_step import Stepper, checkpoints, finite
from muonbench.norms.base import get_norm
from muonbench.runtime.device import Runtime
from muonbench.specs.threat import Threat

FIRST_SPARSITY = 0.05


class Adversary:
    """Finds the highest-loss points of a batch under one threat, with no host sync."""

    def __init__(
        self, model: nn.Module, threat: Threat, steps: int, runtime: Runtime, loss: losses.Loss = losses.cross_entropy
    ) -> None:
        # Not a method: stored on `self`, it would form a cycle that keeps the model in memory after its run.
        def score(images: Tensor, labels: Tensor, extra: Tensor) -> tuple[Tensor, Tensor]:
            with runtime.autocast():
                logits = model(images).float()
            return loss(logits, labels, extra), losses.misclassified(logits, labels)

        self.steps = steps
        self.stepper = Stepper(get_norm(threat.norm), float(threat.radius))
        self.windows = checkpoints(steps, self.stepper.norm.sparse)
        self.score: Callable[..., Any] = score
        self.propose: Callable[..., Any] = self.stepper.propose
        self.accept: Callable[..., Any] = self.stepper.accept
        if runtime.compile:
            self.score, self.propose, self.accept = (
                torch.compile(part, dynamic=False) for part in (self.score, self.propose, self.accept)
            )

    def _look(self, images: Tensor, labels: Tensor, extra: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images = images.detach().requires_grad_()
        with torch.enable_grad():
            loss, wrong = self.score(images, labels, extra)
            (gradient,) = torch.autograd.grad(loss.sum(), images)
        return *finite(loss.detach(), gradient.flatten(1)), wrong

    @torch.no_grad()
    def __call__(self, images: Tensor, labels: Tensor, start: Tensor, extra: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The highest-loss points, their loss, and whether any point on the way was misclassified."""
        loss, gradient, fooled = self._look(start, labels, extra)
        state = self.stepper.start(images.flatten(1), start.flatten(1), loss, gradient, FIRST_SPARSITY)
        for step in range(1, self.steps + 1):
            point = self.propose(state, step == 1)
            if step < self.steps:
                loss, gradient, wrong = self._look(point.view(images.shape), labels, extra)
                state = self.accept(state, point, loss, gradient, self.windows.get(step, 0))
            else:  # Nothing would use the last gradient.
                loss, wrong = self.score(point.view(images.shape), labels, extra)
                state = self.accept(state, point, loss, state.gradient, 0)
            fooled = fooled | wrong
        return state.best.view(images.shape), state.best_loss[:, 0], fooled


class Captured:
    """A function of CUDA tensors, recorded as one graph for the shapes of its first call and replayed after."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.function = function
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.graph is None:
            self._capture(inputs)
        if [tensor.shape for tensor in inputs] != [tensor.shape for tensor in self.inputs]:
            return self.function(*inputs)
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        assert self.graph is not None
        self.graph.replay()
        return tuple(tensor.clone() for tensor in self.outputs)

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        self.inputs = [tensor.clone() for tensor in inputs]
        # Compilation and cuDNN's autotuning sync with the host, so they must be over before the capture.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):
                self.function(*self.inputs)
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.outputs = self.function(*self.inputs)
