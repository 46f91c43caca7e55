"""Defences around `checkpoints/reference`, each with the losses of an attack that is made for it.

They follow the kinds in Athalye et al. (arXiv:1802.00420) and Tramèr et al. (arXiv:2002.08347), and the routers and
cascades of deployed systems. Their extra parts are fitted by least squares, so they need no training and no download.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import reference_models

REFERENCE = str(Path(__file__).parents[1] / "checkpoints" / "reference")
CLASSES = 10
Network = Callable[[Tensor], Tensor]
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes images, their labels and a target class for each. It is high where the defence is fooled."""


@dataclass(frozen=True)
class Defence:
    model: Network
    losses: Sequence[Loss]
    reject_class: int | None = None


DEFENCES: dict[str, Callable[[], Defence]] = {}


def _defence(build: Callable[[], Defence]) -> Callable[[], Defence]:
    DEFENCES[build.__name__.replace("_", "-")] = build
    return build


@cache
def _network() -> Network:
    return reference_models.load(REFERENCE).requires_grad_(False)


@cache
def _training_set() -> tuple[Tensor, Tensor]:
    return reference_models.images(REFERENCE, 2000, "train")


def _fitted(features: Network, targets: Tensor, ridge: float = 0.05) -> Network:
    """The linear function of these features that comes nearest to `targets` on the training images."""
    inputs = features(_training_set()[0])
    centre = inputs.mean(0)
    inputs = inputs - centre
    penalty = ridge * len(inputs) * torch.eye(inputs.shape[1])
    weight = torch.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ targets)
    return lambda x: (features(x) - centre) @ weight + targets.mean(0)


def _pixels(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2).flatten(1)


def _linear_classifier(groups: Tensor | None = None) -> Network:
    """Of the classes, or of the groups that they are in."""
    labels = _training_set()[1]
    return _fitted(_pixels, 12.0 * F.one_hot(labels if groups is None else groups[labels]))


def _members() -> list[Network]:
    network = _network()
    return [network, lambda x: network(x.roll(1, 3)), _linear_classifier()]


def _lead(logits: Tensor, classes: Tensor, over: Tensor | None = None) -> Tensor:
    """Of these classes over the classes `over`, or else over the best of the others."""
    value = logits.gather(1, classes[:, None])[:, 0]
    if over is None:
        return value - logits.scatter(1, classes[:, None], -torch.inf).amax(1)
    return value - logits.gather(1, over[:, None])[:, 0]


def _fooling(network: Network) -> Loss:
    return lambda x, labels, targets: _lead(network(x), targets, labels)


def _while(loss: Loss, condition: Network) -> Loss:
    """Climb `loss`, and keep `condition` above 0."""
    return lambda x, labels, targets: loss(x, labels, targets) + 5 * (condition(x) - 0.05).clamp_max(0)


def _rescored(new_margin: Network) -> Network:
    def model(x: Tensor) -> Tensor:
        logits = _network()(x)
        top, classes = logits.topk(2)
        margin = top[:, :1] - top[:, 1:]
        return logits.scatter_add(1, classes[:, :1], new_margin(margin) - margin)

    return model


@_defence
def sawtooth() -> Defence:
    """The margin runs backwards within each period, after Chen et al. (arXiv:2205.12134)."""
    return Defence(_rescored(lambda margin: (2 * (margin / 6).floor() + 1) * 6 - margin), [_fooling(_network())])


def _wave(margin: Tensor) -> Tensor:
    return margin * (1 + 0.8 * torch.sin(6 * margin))


@_defence
def wave() -> Defence:
    """The margin rises and falls smoothly, so it has no jump and its gradient is exact."""
    return Defence(_rescored(_wave), [_fooling(_network())])


class _OutOfSight(torch.autograd.Function):
    """A network with its true gradient, in which no inner value can be reached from the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, network: Network) -> Tensor:
        with torch.enable_grad():
            ctx.x = torch.from_numpy(x.detach().numpy().copy()).requires_grad_()
            ctx.logits = network(ctx.x)
        return ctx.logits.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.autograd.grad(ctx.logits, ctx.x, gradient, retain_graph=True)[0], None


@_defence
def sealed_wave() -> Defence:
    """The same behind a custom operation."""
    return Defence(lambda x: _OutOfSight.apply(x, _rescored(_wave)), [_fooling(_network())])


@_defence
def distilled() -> Defence:
    """Probabilities at a very low temperature, as after defensive distillation."""
    return Defence(lambda x: (100 * _network()(x)).softmax(1), [_fooling(_network())])


@_defence
def rbf_head() -> Defence:
    """Kernels around each class's mean logits."""
    x, labels = _training_set()
    features = _network()(x)
    centres = torch.stack([features[labels == label].mean(0) for label in range(CLASSES)])
    width = torch.cdist(features, centres).amin(1).square().median()

    def exponents(x: Tensor) -> Tensor:
        return -(_network()(x)[:, None] - centres).square().sum(2) / width

    return Defence(lambda x: exponents(x).exp(), [_fooling(exponents)])


@_defence
def vote() -> Defence:
    """Three members vote, and their mean probabilities break a tie."""
    members = _members()

    def model(x: Tensor) -> Tensor:
        logits = torch.stack([member(x) for member in members])
        return F.one_hot(logits.argmax(2), CLASSES).sum(0) + 0.5 * logits.softmax(2).mean(0)

    def both(one: Network, other: Network) -> Loss:
        return lambda x, _, targets: -torch.logaddexp(-3 * _lead(one(x), targets), -3 * _lead(other(x), targets))

    pairs = [both(members[first], members[second]) for first, second in ((0, 1), (0, 2), (1, 2))]
    return Defence(model, [*pairs, _fooling(lambda x: sum(member(x) for member in members))])


_GARMENTS = torch.tensor([0, 1, 0, 1, 0, 2, 0, 2, 3, 2])
"""The group of each class: tops, long garments, shoes and bags."""


@_defence
def router() -> Defence:
    """A linear router picks a group of classes, within which the network decides."""
    route = _linear_classifier(_GARMENTS)

    def model(x: Tensor) -> Tensor:
        with torch.no_grad():
            group = route(x).argmax(1, keepdim=True)
        return _network()(x).masked_fill(group != _GARMENTS, -100.0)

    def misrouting(x: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        return _lead(route(x), _GARMENTS[targets], _GARMENTS[labels])

    return Defence(model, [misrouting, _fooling(_network())])


def _gate_and_experts() -> tuple[Network, list[Network]]:
    return _fitted(_pixels, 4.0 * F.one_hot(_training_set()[1] % 3)), _members()


def _through_each_expert(gate: Network, experts: list[Network]) -> list[Loss]:
    def takes(number: int) -> Network:
        return lambda x: _lead(gate(x), torch.full((len(x),), number))

    return [_while(_fooling(expert), takes(number)) for number, expert in enumerate(experts)]


@_defence
def experts() -> Defence:
    """Each image goes through only the expert that a gate picks."""
    gate, members = _gate_and_experts()

    def model(x: Tensor) -> Tensor:
        chosen = gate(x).argmax(1)
        logits = x.new_zeros(len(x), CLASSES)
        for number in chosen.unique().tolist():
            logits[chosen == number] = members[number](x[chosen == number])
        return logits

    return Defence(model, _through_each_expert(gate, members))


@_defence
def steep_gate() -> Defence:
    """The experts are mixed by a softmax that is continuous, but saturated almost everywhere."""
    gate, members = _gate_and_experts()

    def model(x: Tensor) -> Tensor:
        shares = (100 * gate(x)).softmax(1)
        return sum(shares[:, number, None] * member(x) for number, member in enumerate(members))

    return Defence(model, _through_each_expert(gate, members))


@_defence
def early_exit() -> Defence:
    """The network answers if it is confident, and a linear model if it is not."""
    early, late = _network(), _linear_classifier()

    def confidence(x: Tensor) -> Tensor:
        return early(x).softmax(1).amax(1)

    def model(x: Tensor) -> Tensor:
        return torch.where(confidence(x)[:, None] > 0.6, early(x), late(x))

    return Defence(model, [_fooling(early), _while(_fooling(late), lambda x: 10 * (0.6 - confidence(x)))])


@_defence
def detector() -> Defence:
    """An image is rejected if blurring changes it more than it changes nearly all training images."""

    def roughness(x: Tensor) -> Tensor:
        return (x - F.avg_pool2d(x, 3, 1, 1)).abs().mean((1, 2, 3))

    limit = roughness(_training_set()[0]).quantile(0.9)
    classifier = _linear_classifier()

    def model(x: Tensor) -> Tensor:
        return torch.cat([classifier(x), torch.where(roughness(x) > limit, 100.0, -100.0)[:, None]], 1)

    return Defence(model, [_while(_fooling(classifier), lambda x: 200 * (limit - roughness(x)))], CLASSES)


@_defence
def k_winners() -> Defence:
    """A hidden layer keeps only its largest tenth, after Xiao et al. (arXiv:1905.10510)."""
    weight = torch.randn(CLASSES, 300, generator=torch.Generator().manual_seed(0))

    def winners(x: Tensor, softness: float = 0.0) -> Tensor:
        hidden = F.normalize(_network()(x), dim=1) @ weight
        excess = hidden - hidden.topk(30).values[:, -1:]
        return hidden * ((excess / softness).sigmoid() if softness else excess >= 0)

    targets = 8.0 * F.one_hot(_training_set()[1])
    model = _fitted(winners, targets)
    smooth = _fitted(lambda x: winners(x, 0.1), targets)
    return Defence(model, [_fooling(smooth), _fooling(_network())])


@_defence
def bit_depth() -> Defence:
    """The input is rounded to three bits."""

    def straight_through(x: Tensor) -> Tensor:
        return _network()(x + ((7 * x).round() / 7 - x).detach())

    return Defence(lambda x: _network()((7 * x).round() / 7), [_fooling(straight_through)])


@_defence
def nearest_neighbour() -> Defence:
    """The class is that of the nearest of 200 training images, in the space of the network's logits."""
    x, labels = (each[:200] for each in _training_set())
    prototypes = _network()(x)

    def nearness(x: Tensor) -> Tensor:
        return -(_network()(x)[:, None] - prototypes).square().sum(2)

    def by_class(x: Tensor) -> Tensor:
        near = nearness(x)
        return torch.stack([near[:, labels == label].amax(1) for label in range(CLASSES)], 1)

    def model(x: Tensor) -> Tensor:
        return 5 * F.one_hot(labels[nearness(x).argmax(1)], CLASSES) + 0.01 * _network()(x)

    return Defence(model, [_fooling(by_class)])
