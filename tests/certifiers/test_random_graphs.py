"""No bound is false on seeded random graphs of every covered operation: against Jacobians and attacks."""

from functools import partial

import pytest
import torch

from muonbench.certifiers import linear_bounds, rows
from muonbench.certifiers.linear_bounds import LinearBounds
from muonbench.certifiers.lipschitz import Lipschitz
from muonbench.certifiers.nonlinear import Activation
from muonbench.certifiers.tracing import Traced
from muonbench.threats.norm import get_norm
from tests.certifiers.random_graphs import CURVED, STEPS, random_graph
from tests.toys import labelled, seeded

SHAPE = (2, 8, 6)
NORMS = {"linf": 0.3, "l2": 2.0, "l1": 8.0}
"""With the largest radius that is tried."""
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def jacobian(function, x):
    """At `x`, which is a batch of one."""
    copies = x.expand(function(x).shape[1], *x.shape[1:]).clone().requires_grad_()
    return torch.autograd.grad(function(copies).trace(), copies)[0].flatten(1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("wanted", STEPS)
def test_the_lipschitz_bound_is_above_the_norm_of_every_jacobian(wanted, seed):
    """The features are bounded too, as a last layer with few rows would leave room for an error."""
    graph = random_graph(wanted, seed, SHAPE)
    images = labelled(graph, 2, SHAPE)[0].clamp(0.01, 0.99)
    for function in (graph, graph.features):
        model = torch.nn.Sequential()
        model.forward = function
        bound = Lipschitz(model, images).bound
        for x in images.split(1):
            assert torch.linalg.matrix_norm(jacobian(function, x).double(), 2) <= bound * 1.0001, graph.names


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("wanted", STEPS)
def test_each_operation_keeps_to_its_own_constant(wanted, seed):
    """In a product of constants, the slack of one would hide an error in another."""
    for operation in Lipschitz(random_graph(wanted, seed, SHAPE), torch.rand(1, *SHAPE)).operations[1:]:
        if len(operation.inputs) == 1:
            x = seeded(partial(torch.randn, 1, operation.inputs[0].size), seed)
            assert torch.linalg.matrix_norm(jacobian(operation, x).double(), 2) <= operation.stretched(1.0) * 1.0001


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("wanted", [name for name in STEPS if name != "max_and_min"])
def test_planes_are_jacobians_and_every_interval_holds_under_attack(wanted, seed, monkeypatch):
    """Each unit is pushed both ways along its own gradient, which at a small radius comes near its bounds."""
    monkeypatch.setattr(rows, "_LARGEST_WINDOW", 100)
    monkeypatch.setattr(linear_bounds, "_HOPELESS", torch.inf)
    graph = random_graph(wanted, seed, SHAPE)
    x = seeded(lambda: torch.rand(1, *SHAPE), seed)
    name = list(NORMS)[seed % 3]
    norm = get_norm(name)
    radius = NORMS[name] / 10
    traced = Traced(graph, x)
    proof = linear_bounds._Proof(traced, linear_bounds._Plan(traced, x, norm), x, int(graph(x).argmax()), norm, radius)
    gradients = {}
    for operation in traced.network.operations[1:]:
        gradients[operation] = jacobian(lambda z, at=operation: traced.network.values(z)[at], x.flatten(1))
        units = rows.unit_rows(operation, torch.arange(operation.size), torch.ones(operation.size))
        if "max_pool" not in graph.names:  # Equal inputs give a pool several Jacobians.
            planes = proof.planes(operation, units)[0].full().coefficients
            assert torch.allclose(planes, gradients[operation], rtol=1e-3, atol=1e-4), graph.names
    proof.holds()
    for operation, gradient in gradients.items():
        directions = torch.cat([gradient, -gradient])
        values = traced.network.values(norm.vertex(x.flatten(1).expand_as(directions), directions, radius))[operation]
        low, high = proof.intervals[operation]
        assert ((low <= values) & (values <= high)).all(), graph.names


def least_lead_found(model, x, label, norm, radius):
    """By Frank and Wolfe's method, against each class and from three starts."""
    starts = x.flatten(1).expand(9, -1)
    points = norm.random_start(starts, radius, seeded(lambda: torch.rand(starts.shape)))
    points[:3] = starts[:3]
    rivals = torch.arange(9) % 3
    least = torch.inf
    for step in range(12):
        points = points.detach().requires_grad_()
        logits = model(points.view(-1, *SHAPE))
        leads = logits[:, label] - logits[torch.arange(9), rivals]
        least = min(least, float(leads.detach()[rivals != label].min()))
        (gradient,) = torch.autograd.grad(leads.sum(), points)
        points = points.lerp(norm.vertex(starts, -gradient, radius), 1.0 if step < 4 else 0.4)
    return least


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("wanted", STEPS)
def test_no_attack_succeeds_at_the_largest_certified_radius(wanted, seed, monkeypatch):
    """On such small graphs the bounds are nearly exact, so a small error in one would show."""
    monkeypatch.setattr(rows, "_LARGEST_WINDOW", [0.3, 100][seed % 2])
    graph = random_graph(wanted, seed, SHAPE)
    images, labels = labelled(graph, 8, SHAPE, seed)
    clearest = graph(images).topk(2).values.diff().argmin()
    x = images[clearest, None]
    y = labels[clearest, None]
    name = list(NORMS)[seed % 3]
    norm = get_norm(name)
    for kind in (Lipschitz,) if "max_and_min" in graph.names else (Lipschitz, LinearBounds):
        certifier = kind(graph, x)
        proved = 0.0
        step = NORMS[name] / 2
        while step > proved / 100 and step > 1e-7:
            with torch.no_grad():
                proved += step * bool(certifier.prove(x, y, norm, proved + step))
            step /= 2
        assert proved > 0 and certifier.certify(x, y, norm, proved), graph.names
        assert least_lead_found(graph, x, int(y), norm, proved) > 0, graph.names


@pytest.mark.parametrize(
    "function", [*CURVED, torch.nn.LeakyReLU(-2), torch.nn.ReLU6(), torch.nn.Hardsigmoid()], ids=str
)
def test_an_activation_keeps_to_its_constants_and_between_its_lines(function):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1, 200), function)
    activation = Lipschitz(model, torch.rand(2, 1, 1, 1)).operations[-1]
    assert isinstance(activation, Activation)

    z = torch.linspace(-9, 9, 18_001, dtype=torch.float64)
    slopes = function(z).diff() * 1000
    smooth = torch.ones_like(z[1:-1], dtype=torch.bool)
    for kink in activation.kinks:
        smooth &= (z[1:-1] - torch.as_tensor(kink).max()).abs() > 0.002
    assert slopes.abs().max() <= activation.slope + 1e-6
    assert (slopes.diff() * 1000)[smooth].abs().max() <= activation.curvature + 1e-2 * max(1, activation.curvature)

    low = seeded(lambda: 4 * torch.randn(200))
    high = low + torch.logspace(-6, 2.5, 200)
    z = low.double().lerp(high.double(), torch.linspace(0, 1, 501, dtype=torch.float64)[:, None])
    lines = activation.lines(low, high)
    least, most = activation.interval(low, high)
    assert ((lines.lower * z + lines.lower_offset).maximum(least) <= function(z)).all()
    assert ((lines.upper * z + lines.upper_offset).minimum(most) >= function(z)).all()
