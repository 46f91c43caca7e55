"""A softened rectifier has the same gradient however the model spells it, and whatever form the model has."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from muonbench.arena.operations import scripts_unoptimised
from muonbench.arena.soft_relu import SoftReLU
from tests.toys import SPELLINGS_OF_RELU, seeded

X = torch.randn(5, 12, generator=torch.Generator().manual_seed(0))
WIDTH = 0.5
SOFT_SLOPE = torch.sigmoid(X / (WIDTH * X.abs().mean(1, keepdim=True)))


def softened(function, width=WIDTH):
    """The values and the gradient of their sum."""
    x = X.clone().requires_grad_()
    with SoftReLU(width).as_context():
        values = function(x + 0)
    return values.detach(), torch.autograd.grad(values.sum(), x)[0]


def true_gradient(function):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(function(x + 0).sum(), x)[0]


@pytest.mark.parametrize("spelling", SPELLINGS_OF_RELU)
def test_every_spelling_gets_the_slope_of_a_softplus(spelling):
    values, gradient = softened(SPELLINGS_OF_RELU[spelling])
    assert torch.equal(values, X.relu())
    torch.testing.assert_close(gradient, SOFT_SLOPE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["script", "trace", "export"])
def test_every_form_of_a_network_gets_the_same_gradient(form):
    network = seeded(lambda: nn.Sequential(nn.Linear(12, 9), nn.ReLU(inplace=True), nn.Linear(9, 4), nn.GELU()))
    converted = {
        "script": lambda: torch.jit.script(network),
        "trace": lambda: torch.jit.trace(network, X),
        "export": lambda: torch.export.export(network, (X,)).module(),
    }[form]()
    for _ in range(3):  # TorchScript optimises a graph after it has run.
        true_gradient(converted)
    with scripts_unoptimised(converted):
        for _ in range(3):
            true_gradient(converted)
        torch.testing.assert_close(softened(converted), softened(network))
    assert not torch.allclose(softened(network)[1], true_gradient(network), atol=1e-3)


@pytest.mark.parametrize("rectifier", [F.gelu, F.silu, F.mish, F.hardswish, F.elu, F.softplus, nn.PReLU()])
def test_a_relative_gains_slope_where_it_is_off_and_has_its_own_at_no_width(rectifier):
    gain = softened(rectifier, 2.0)[1] - true_gradient(rectifier)
    assert (gain[X < 0] > 0).all()
    torch.testing.assert_close(softened(rectifier, 0.0)[1], true_gradient(rectifier))


@pytest.mark.parametrize(
    ("written_out", "rectifier"),
    [
        (lambda x: x * x.sigmoid(), F.silu),
        (lambda x: F.hardsigmoid(x) * x, F.hardswish),
        (lambda x: x * (1 + torch.erf(x / 2**0.5)) * 0.5, F.gelu),
    ],
    ids=["silu", "hardswish", "gelu"],
)
def test_a_smooth_rectifier_may_be_written_out_as_onnx_does(written_out, rectifier):
    torch.testing.assert_close(softened(written_out), softened(rectifier))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(0, 1),
        lambda x: F.normalize(x),
        lambda x: x * X.sign(),
        lambda x: x.abs() * torch.ones_like(x),
        lambda x: x.maximum(-X),
        lambda x: x.where(X < 0, 0),
        lambda x: x * x.roll(1, 1).sigmoid(),
        lambda x: x * x,
    ],
    ids=["box", "floor of a length", "signs", "ones", "maximum", "negative part", "gate of another", "square"],
)
def test_what_only_resembles_a_relu_keeps_its_gradient(function):
    torch.testing.assert_close(softened(function)[1], true_gradient(function))


def test_a_result_that_is_changed_in_place_later_is_still_softened():
    torch.testing.assert_close(softened(lambda x: x.clamp_min(0).mul_(2))[1], 2 * SOFT_SLOPE)


def test_an_exported_condition_runs():
    class Branches(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() < 99, lambda each: 2 * each, lambda each: 3 * each, (x.relu(),))

    program = torch.export.export(Branches(), (X,)).module()
    torch.testing.assert_close(softened(program)[1], 2 * SOFT_SLOPE)
