"""What the tests of evaluations share."""

import pytest
import torch
from torch import nn

from muonbench import evaluate
from tests.toys import RADII, labelled, linear, seeded

suites = pytest.mark.parametrize("suite", ["fast", "apgd", "autoattack"])


QUICK = {"fast": {}, "apgd": {"attacks": ["apgd:steps=10,restarts=1"]}, "autoattack": {"suite": "autoattack"}}


def run(model, x, y, suite="fast", threats=RADII, **options):
    return evaluate(model, x, y, threats, **QUICK[suite], **options)


def convnet(channels=3, rows=8, columns=8):
    layers = lambda: [nn.Conv2d(channels, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten()]  # noqa: E731
    return seeded(lambda: nn.Sequential(*layers(), nn.Linear(rows * columns, 5)))


def assert_counterexamples(model, x, y, result, threats=RADII):
    for norm, radius in threats.items():
        points, order = result.adversarial[norm], {"linf": torch.inf, "l2": 2, "l1": 1}[norm]
        assert points.shape == x.shape and points.dtype == x.dtype and points.min() >= 0 and points.max() <= 1
        assert (points.double() - x.double()).flatten(1).norm(order, dim=1).max() <= radius + 1e-6
        assert torch.equal(model(points).argmax(1) == y, result.robust[norm])
        assert torch.equal(points[result.robust[norm]], x[result.robust[norm]])


MODEL = linear()
X, Y = labelled(MODEL, 20)


class Backward(torch.autograd.Function):
    """The identity, with its gradient multiplied by `factor`."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None
