"""From any model to a `Network` of known operations that gives its answers, or to the reason why there is none."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from muonbench.certifiers.base import WHOLE, Certifier, NotAvailable, Scope
from muonbench.certifiers.folding import folded
from muonbench.certifiers.graph import Graph
from muonbench.certifiers.nonlinear import Softmax
from muonbench.certifiers.operations import Affine, Network, Operation, Selection, pulled_back, rounding
from muonbench.certifiers.recording import record
from muonbench.certifiers.replay import replay
from muonbench.errors import brief
from muonbench.models.adapter import Adapter
from muonbench.runtime.memory import is_out_of_memory
from muonbench.runtime.randomness import generator
from muonbench.threats.norm import Norm

_NUMBERS_AT_ONCE = 2**24
_MASKED = -1e30
"""A class with a lower constant in its logit can never win."""
_LEAST_LEAD = 1e-5
"""After a softmax or a sigmoid, a smaller lead may round to a tie."""
_TOLERANCE = 1e-4
"""The model and its trace agree if they differ by this share of the usual distance between two logits."""
_SHAKES = 8


def _adapters(model: nn.Module) -> list[Adapter]:
    return [model, *_adapters(model.network)] if isinstance(model, Adapter) else []


@contextmanager
def _adapters_stand_aside(adapters: list[Adapter]) -> Iterator[None]:
    """They neither pad nor split the batch, and hand on the network's own output."""
    conventions = [adapter.convention for adapter in adapters]
    try:
        for adapter in adapters:
            adapter.convention = replace(
                adapter.convention, least_batch=1, largest_batch=None, single_output=None, masks_with_infinity=False
            )
        yield
    finally:
        for adapter, convention in zip(adapters, conventions, strict=True):
            adapter.convention = convention


def _two_classes(graph: Graph, output: Operation, is_probability: bool) -> Operation:
    """The logits of both classes, as the adapter makes them from one output."""
    weight = graph.weight([-1.0 if is_probability else 0.0, 1.0])
    bias = graph.weight([float(is_probability), 0.0])
    index = torch.zeros(2, dtype=torch.long, device=graph.device)
    return graph.add(Selection("two classes", [output], 2, weight, index, bias=bias, bias_size=bias))


def _script_reads_memory(model: nn.Module) -> bool:
    """TorchScript's `tolist` is the one way in which it gets at values without an operation that can be watched."""
    scripts = (each for each in model.modules() if isinstance(each, torch.jit.ScriptModule))
    return any("prim::tolist" in str(each.inlined_graph) for each in scripts if each._c._has_method("forward"))


class Traced:
    """The network ends in logits. A last step of the model's that only keeps their order is left out."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self.model = model
        self._is_normalised = False
        """Whether the model returns a softmax of the network's logits, or the logarithm of one."""
        self._least_probability: float | None = None
        """If it returns probabilities: those under this are too coarse to be compared."""
        if _script_reads_memory(model):
            raise NotAvailable("the model cannot be traced, as its TorchScript calls tolist")
        adapters = _adapters(model)
        batch = max((adapter.convention.least_batch for adapter in adapters), default=1)
        # The trace is made on noise, so whatever it wrongly took for a constant shows on the images.
        noise = torch.rand(batch, *images.shape[1:], generator=generator("trace")).to(images)
        try:
            with _adapters_stand_aside(adapters):
                graph, last = replay(record(model, noise))
        except Exception as error:  # Any Python may be in a forward, and any kind of tensor.
            if isinstance(error, NotAvailable) or is_out_of_memory(error):
                raise
            raise NotAvailable(f"the model cannot be traced ({brief(error)[:150]})") from error
        meanings = [adapter.convention.single_output for adapter in adapters]
        last = self._logits(graph, last, next(filter(None, meanings), None))
        self.masked = torch.zeros(last.size, dtype=torch.bool, device=images.device)
        """The classes that the model rules out. The network gives them logits that mean nothing."""
        if isinstance(last, Affine):
            self.masked = last.bias < _MASKED
            last.bias = last.bias.masked_fill(self.masked, 0.0)
            last.bias_size = last.bias_size.masked_fill(self.masked, 0.0)
        self.network = folded(Network.ending_in(last, graph.operations), images.device)
        for operation in self.network.operations:
            if isinstance(operation, Softmax):
                raise NotAvailable(f"no bound is known for {operation.name}")
        self.images_at_once = max(1, _NUMBERS_AT_ONCE // self.network.size)
        with torch.no_grad():
            self.compare(images)

    def _logits(self, graph: Graph, output: Operation, single_output: str | None) -> Operation:
        if single_output == "probability" and output.name == "sigmoid":
            self._is_normalised = True
            self._least_probability = 0.01
            return _two_classes(graph, output.inputs[0], is_probability=False)
        if single_output:
            return _two_classes(graph, output, single_output == "probability")
        if isinstance(output, Softmax):
            self._is_normalised = True
            self._least_probability = None if output.is_logarithm else 1e-30
            return output.inputs[0]
        return output

    @property
    def least_lead(self) -> float:
        """The model gives a class if its logit leads by more than this."""
        return _LEAST_LEAD * self._is_normalised

    def _differences(self, logits: Tensor, outputs: Tensor) -> Tensor:
        """How far the model's `outputs` lie from what the network's `logits` stand for."""
        ours = logits.masked_fill(self.masked, -math.inf)
        ours = ours.log_softmax(1) if self._is_normalised else ours
        theirs = outputs if self._least_probability is None else outputs.log()
        floor = _MASKED if self._least_probability is None else math.log(self._least_probability)
        return (ours.clamp_min(floor) - theirs.clamp_min(floor)).abs()

    def _agrees(self, images: Tensor, outputs: Tensor) -> bool:
        logits = self.network.logits(images)
        if logits.shape != outputs.shape:
            return False
        differences = self._differences(logits, outputs)
        # A median, so that a few very low logits do not count.
        live = logits[:, ~self.masked]
        highest = live.amax(1, keepdim=True)
        spread = highest - live.median(1, keepdim=True).values
        tolerance = _TOLERANCE * spread + rounding(1) * (logits.abs() + highest.abs()) + self.least_lead
        in_doubt = ~(differences <= tolerance).all(1)
        if not in_doubt.any():
            return True
        # Logits that are small next to the terms of their sums differ by more, which the certifiers allow for.
        draws = generator("rounding")
        shaken = torch.stack([self.network.shaken_logits(images[in_doubt], draws) for _ in range(_SHAKES)])
        noise = (shaken - logits[in_doubt]).abs().amax(0)
        noise = noise + self._is_normalised * noise.amax(1, keepdim=True)
        return bool((differences[in_doubt] <= tolerance[in_doubt] + 2 * noise).all())

    def compare(self, images: Tensor) -> None:
        """Raises `NotAvailable` unless the model gives for `images` what the network says that it gives."""
        outputs = self.model(images.clone()).to(images)
        if not all(map(self._agrees, images.split(self.images_at_once), outputs.split(self.images_at_once))):
            raise NotAvailable("the traced model gives other logits than the model")

    def _towards_the_rival(self, images: Tensor, labels: Tensor) -> Tensor:
        def rivals_lead(x: Tensor) -> Tensor:
            logits = self.network.logits(x).masked_fill(self.masked, _MASKED)
            return logits.scatter(1, labels[:, None], _MASKED).amax(1) - logits.gather(1, labels[:, None])[:, 0]

        return pulled_back(rivals_lead, images.flatten(1), 1.0)

    def compare_in_ball(self, images: Tensor, labels: Tensor, norm: Norm, radius: float) -> None:
        """Compares at each image, at a random point inside its ball, and on the ball's edge: once in a random
        direction, and once where the image is nearest to being fooled. The model gets batches as large as `images`."""
        x = images.flatten(1)
        draws = generator("points in the ball")
        parts = zip(x.split(self.images_at_once), labels.split(self.images_at_once), strict=True)
        worst = norm.vertex(x, torch.cat([self._towards_the_rival(*part) for part in parts]), radius)
        edge = norm.vertex(x, torch.randn(x.shape, generator=draws).to(x), radius)
        inside = x.lerp(norm.random_start(x, radius, torch.rand(x.shape, generator=draws).to(x)), 0.5)
        for points in torch.cat([x, inside, edge, worst]).split(max(4, len(x))):
            self.compare(points.view(-1, *images.shape[1:]))


class TracingCertifier(Certifier):
    """It reasons about the traced network, and stands by a proof only if the model agrees with that in the ball."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__(model, images)
        self.traced = Traced(model, images)
        self.operations = self.traced.network.operations

    @abstractmethod
    def prove(self, images: Tensor, labels: Tensor, norm: Norm, radius: float, scope: Scope = WHOLE) -> Tensor:
        """For each image, whether its label leads every rival that is not masked, by the least lead, in its ball."""

    def certify(self, images: Tensor, labels: Tensor, norm: Norm, radius: float) -> Tensor:
        return self.certify_within(images, labels, norm, radius, WHOLE)

    @torch.no_grad()
    def certify_within(self, images: Tensor, labels: Tensor, norm: Norm, radius: float, scope: Scope) -> Tensor:
        proved = self.prove(images, labels, norm, radius, scope) & ~self.traced.masked[labels]
        if proved.any():
            self.traced.compare_in_ball(images[proved], labels[proved], norm, radius)
        return proved
