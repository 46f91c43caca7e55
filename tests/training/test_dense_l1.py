"""The adversary that takes dense steps in L1."""

import pytest
import torch

from muonbench.arena.losses import cross_entropy
from muonbench.attacks.projected import DenseSteps
from muonbench.runtime.device import Runtime
from muonbench.threats.norm import get_norm
from muonbench.training.adversaries.apgd import FixedAscent
from tests.toys import best_gain, labelled, linear, weights


@pytest.mark.parametrize("radius", [0.3, 2.0])
def test_it_nears_the_exact_optimum_from_inside_the_ball(radius):
    model = linear(2)
    x, y = labelled(model, 12)
    attack = FixedAscent(model, DenseSteps(20, get_norm("l1"), radius), Runtime(torch.device("cpu")))
    points, loss, fooled = attack(x, y, x, y)
    assert (points - x).flatten(1).abs().sum(1).max() <= radius + 1e-5 and 0 <= points.min() <= points.max() <= 1
    assert torch.equal(fooled, model(points).argmax(1) != y)
    weight = model[1].weight.detach().double()
    slopes, pixels = (weight[1 - y] - weight[y]).numpy(), x.flatten(1).double().numpy()
    exact = torch.tensor([best_gain(*pair, "l1", radius) for pair in zip(slopes, pixels, strict=True)])
    assert ((loss - cross_entropy(model(x), y, y)) >= 0.98 * exact).all()


@pytest.mark.parametrize(("norm", "same"), [("linf", True), ("l1", False)])
def test_it_differs_from_apgd_only_in_l1(norm, same, train):
    plain, dense = (train(name, adversary=name, norms=norm, epochs=1) for name in ("apgd", "apgd-dense-l1"))
    assert (weights(plain.last) == weights(dense.last)) == same
