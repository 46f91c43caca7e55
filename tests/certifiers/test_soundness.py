"""No certificate is false: against exact distances, a solver, the SVD and the attacks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

from benchmarks import reference_models
from muonbench import evaluate
from muonbench.architectures.preact import Block
from muonbench.attacks.fast.race import Race
from muonbench.certifiers.base import NotAvailable
from muonbench.certifiers.conv_norm import conv_norm
from muonbench.certifiers.linear_bounds import LinearBounds
from muonbench.certifiers.lipschitz import Lipschitz
from muonbench.formats.masks import to_mask
from muonbench.models.classifier import build_network
from muonbench.threats.norm import get_norm
from tests.toys import RADII, Wrapped, best_gain, exactly_robust, labelled, linear, seeded

pytestmark = pytest.mark.usefixtures("_no_grad")


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


@given(
    st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(1, 2), st.integers(1, 2), st.integers(0, 99)
)
def test_a_convs_bound_is_above_its_norm(kernel, stride, padding, dilation, groups, seed):
    weight, how = (
        seeded(lambda: torch.randn(4, 2, kernel, max(1, kernel - seed % 2)), seed),
        (stride, padding, dilation),
    )
    outputs = F.conv2d(torch.eye(2 * groups * 56).view(-1, 2 * groups, 8, 7), weight, None, *how, groups)
    bound = conv_norm(weight, (8, 7), outputs.shape[2:], *((each, each) for each in how), groups)
    exact = float(torch.linalg.matrix_norm(outputs.flatten(1).double(), 2))
    assert exact <= bound * (1 + 1e-6) and (dilation > 1 or padding != 1 or bound <= 1.35 * exact)


@pytest.mark.parametrize("norm", RADII)
def test_the_most_that_a_plane_gains_is_the_solvers(norm):
    x, slopes = labelled(linear(), 12)[0].flatten(1), seeded(lambda: torch.randn(12, 16) * (torch.rand(12, 16) < 0.8))
    for radius in (RADII[norm], 12 * RADII[norm]):
        exact = [
            best_gain(g.double().numpy(), p.double().numpy(), norm, radius) for g, p in zip(slopes, x, strict=True)
        ]
        assert get_norm(norm).most_gain(x, slopes, radius).tolist() == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize("norm", RADII)
def test_a_linear_model_is_certified_exactly(norm):
    model = linear()
    x, y = labelled(model, 40)
    result, truth = (
        evaluate(model, x, y, {norm: RADII[norm]}, certify=True),
        exactly_robust(model, x, y, norm, RADII[norm]),
    )
    assert torch.equal(result.certified[norm], truth) and 5 < truth.sum() < 35
    assert result.certified_accuracy[norm] == result.robust_accuracy[norm]


def least_lead(model, x, label, other, radius):
    """Of a network with two hidden layers, in L∞, by a mixed-integer program."""
    layers = [
        (each.weight.double().numpy(), each.bias.double().numpy()) for each in model if isinstance(each, nn.Linear)
    ]
    pixels, width, big = len(x), len(layers[0][1]), 50.0
    size, rows, inputs = pixels + 4 * width, [], slice(0, pixels)
    for number, (weight, bias) in enumerate(layers[:2]):
        start = pixels + 2 * width * number
        z, out, on = (np.zeros((width, size)) for _ in range(3))
        z[:, inputs], out[:, start : start + width], on[:, start + width : start + 2 * width] = (
            weight,
            np.eye(width),
            np.eye(width),
        )
        rows += [LinearConstraint(out - z, lb=bias), LinearConstraint(out - z + big * on, ub=bias + big)]
        rows.append(LinearConstraint(out - big * on, ub=0))
        inputs = slice(start, start + width)
    (weight, bias), cost = layers[2], np.zeros(size)
    cost[inputs] = weight[label] - weight[other]
    is_switch = np.r_[np.zeros(pixels), np.tile(np.repeat([0, 1], width), 2)]
    low = np.r_[(x - radius).clip(0), np.zeros(4 * width)]
    high = np.r_[(x + radius).clip(0, 1), np.where(is_switch[pixels:], 1, big)]
    return milp(cost, constraints=rows, integrality=is_switch, bounds=Bounds(low, high)).fun + bias[label] - bias[other]


def centred(network, shape):
    """So that no class wins everywhere."""
    last = [each for each in network.modules() if isinstance(each, nn.Linear)][-1]
    last.bias.data -= network.eval()(labelled(nn.Flatten(), 64, shape)[0]).mean(0)
    return network


@pytest.mark.parametrize("seed", range(3))
def test_a_solver_confirms_every_certificate_of_a_tiny_relu_network(seed):
    layers = lambda: [nn.Flatten(), nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 2)]  # noqa: E731
    model = centred(seeded(lambda: nn.Sequential(*layers()), seed), (1, 2, 2))
    x, y = labelled(model, 24, (1, 2, 2))
    pairs = zip(x.flatten(1).double().numpy(), y.tolist(), strict=True)
    truth = torch.tensor([least_lead(model, image, label, 1 - label, 0.1) > 0 for image, label in pairs])
    by_lines, by_norms = (kind(model, x).certify(x, y, get_norm("linf"), 0.1) for kind in (LinearBounds, Lipschitz))
    assert not (by_lines | by_norms)[~truth].any() and by_lines.sum() >= 0.6 * truth.sum() > 0 and not truth.all()


class InPlace(nn.Module):
    """A view is changed in place, and its base is read afterwards."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 2, 3, padding="same"), nn.Linear(32, 3)

    def forward(self, x):
        hidden = self.conv(1 - x / 0.3)
        hidden.flatten(1).mul_(7).relu_()
        return self.head(F.avg_pool2d(hidden - 2 * x.expand(-1, 2, -1, -1), 2).permute(0, 2, 3, 1).flatten(1))


def with_statistics(*layers):
    network = nn.Sequential(*layers)
    for norm in (each for each in network.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)):
        norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.05, 1), norm.weight.data.normal_()
    return network


NETWORKS = {
    "batchnorm": lambda: with_statistics(
        nn.Conv2d(1, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(48), nn.Linear(48, 3)
    ),
    "residual": lambda: with_statistics(
        nn.Conv2d(1, 2, 4, 2, 1), Block(2, 4, 2, nn.ReLU), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    ),
    "in place": InPlace,
    "lipschitz": lambda: build_network("lipschitz-cnn", {"width": 8}, 3, (1, 8, 8)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_no_attack_breaks_a_certified_image_of_a_random_network(name):
    model = centred(seeded(NETWORKS[name]), (1, 8, 8))
    x, y = labelled(model, 24, (1, 8, 8))
    certifier = (Lipschitz if name == "lipschitz" else LinearBounds)(model, x)
    for norm, usual in RADII.items():
        radii = [round(usual * factor, 5) for factor in (0.03, 0.1, 0.3, 1)]
        record = evaluate(model, x, y, {norm: radii}, attacks=[Race(caution=0.5)]).record
        proved = [to_mask(certifier.certify(x, y, get_norm(norm), radius).tolist()) for radius in radii]
        assert proved[0] and record.outcomes[-1].fooled
        assert not any(mask & entry.fooled for mask, entry in zip(proved, record.outcomes, strict=True))


@pytest.mark.parametrize(
    "build",
    [
        *NETWORKS.values(),
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3, 2, 2, dilation=2), nn.GELU(), nn.MaxPool2d(3, 1, 1), nn.Flatten()),
        lambda: nn.Sequential(
            nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.LeakyReLU(2), nn.Dropout(), nn.Flatten()
        ),
        lambda: build_network("wrn-10-1", {"activation": "softplus"}, 3, (1, 8, 8)),
        lambda: build_network("small-cnn", {"width": 4}, 3, (1, 8, 8)),
        lambda: build_network("small-resnet", {"width": 8}, 3, (1, 8, 8)),
    ],
)
def test_the_lipschitz_bound_is_above_the_jacobians_norm(build):
    model, images = seeded(build).eval(), seeded(lambda: torch.rand(3, 1, 8, 8))
    bound = Lipschitz(model, images).bound
    for x in images.split(1):
        assert (
            torch.linalg.matrix_norm(torch.autograd.functional.jacobian(model, x).reshape(-1, 64), 2) <= bound * 1.00001
        )


@pytest.mark.parametrize("kind", [Lipschitz, LinearBounds])
def test_rounding_that_cancels_on_paper_is_allowed_for(kind):
    """In float32 this is the image on a grid of 1/8, so a tiny change can flip it."""
    model = Wrapped(linear(), lambda x: (x + 2.0**20) - 2.0**20)
    x = (labelled(linear(), 40)[0] * 8).round() / 8
    assert not kind(model, x).certify(x, model(x).argmax(1), get_norm("linf"), 0.07).any()


def test_linear_bounds_decline_a_large_network_before_they_start():
    with pytest.raises(NotAvailable, match="too large"):
        LinearBounds(build_network("wrn-10-2", {}, 10, (3, 32, 32)).eval(), torch.rand(2, 3, 32, 32))


def test_linear_bounds_prove_as_much_as_crown_on_a_published_model(shared):
    model, (x, y) = reference_models.load("cifar10_mmr"), reference_models.images("cifar10_mmr", 200)
    right = model(x).argmax(1) == y
    assert 70 <= LinearBounds(model, x[:4]).certify(x[right], y[right], get_norm("linf"), 2 / 255).sum() <= 73


def test_linear_bounds_pass_the_max_pools_of_a_published_model(shared):
    model = reference_models.load("mnist_trades")
    x, y = reference_models.images("mnist_trades", 1)
    assert LinearBounds(model, x).certify(x, y, get_norm("linf"), 0.003)
