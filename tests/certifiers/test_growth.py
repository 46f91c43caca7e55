"""Work and memory grow with the network, and not with the square of its pixels or its classes."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from muonbench.certifiers import rows
from muonbench.certifiers.linear_bounds import LinearBounds
from muonbench.certifiers.lipschitz import Lipschitz
from muonbench.threats.norm import get_norm
from tests.toys import Wrapped, labelled, seeded

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class NumbersWritten(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.total += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def conv_network(side, classes):
    layers = [nn.Conv2d(3, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(2, 2, 3, 2, 1), nn.LeakyReLU()]
    layers += [
        nn.AvgPool2d(2),
        nn.Conv2d(2, 2, 2, padding="same"),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * (side // 8) ** 2, classes),
    ]
    return Wrapped(nn.Sequential(*layers), lambda x: x.clamp(0, 1).flip(1) - 0.5)


def linear_network(side, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, classes))


def conv_head(side, classes):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, classes, 1), nn.Flatten())


@torch.no_grad()
def work(kind, build, side, classes):
    model = seeded(lambda: build(side, classes))
    [*model.parameters()][-1][0] += 50  # So that no image is given up early.
    x, y = labelled(model, 1, (3, side, side))
    with NumbersWritten() as count:
        assert kind(model, x).certify(x, y, get_norm("l2"), 0.5)
    return count.total


@pytest.mark.parametrize("kind", [Lipschitz, LinearBounds])
@pytest.mark.parametrize("build", [conv_network, linear_network, conv_head])
def test_four_times_the_pixels_or_the_classes_take_about_four_times_the_work(kind, build):
    assert work(kind, build, 96, 3) < 5 * work(kind, build, 48, 3)
    assert work(kind, build, 8, 20_000) < 5 * work(kind, build, 8, 5_000)


@torch.no_grad()
def test_windows_prove_what_full_rows_prove(monkeypatch):
    model = seeded(lambda: conv_network(32, 3))
    x, y = labelled(model, 2, (3, 32, 32))

    def largest_radii():
        certifier = LinearBounds(model, x)
        radii = torch.zeros(2)
        for place in range(2):
            for step in (0.2 / 2**power for power in range(12)):
                image, label = x[place, None], y[place, None]
                radii[place] += step * certifier.prove(image, label, get_norm("linf"), float(radii[place]) + step)[0]
        return radii

    with_windows = largest_radii()
    monkeypatch.setattr(rows, "_LARGEST_WINDOW", 0)
    assert (with_windows > 0.003).all() and torch.equal(with_windows, largest_radii())
