"""The theorems of arXiv:2605.26929 on running code, and `muonbench inspect`."""

import json

import pytest
import torch
from torch import nn

from muonbench import Muon, evaluate
from muonbench.architectures.preact import Block
from muonbench.arena.losses import margin
from muonbench.diagnostics.dynamics import descent_terms
from muonbench.diagnostics.lipschitz import NotAvailable, certified_radii, lipschitz_bound
from muonbench.diagnostics.spectra import layer_spectra
from muonbench.models.classifier import build_network
from tests.toys import labelled, linear, seeded


@pytest.mark.parametrize("opt", [{}, {"polar": "cubic", "weight_decay": 0.5}, {"polar": "svd", "scale": "original"}])
def test_a_muon_run_stays_under_the_ceiling_of_theorem_2_1(opt, train):
    rows = train("run", opt=opt, lr=0.3, epochs=3).metrics
    layers = [layer for row in rows for layer in row["layers"].values() if "ceiling" in layer]
    assert len(layers) == 9 and all(layer["spectral_norm"] <= layer["ceiling"] for layer in layers)
    assert any(layer["spectral_norm"] > 0.5 * layer["ceiling"] for layer in layers)


@pytest.mark.parametrize("polar", ["svd", "cubic", "quintic"])
def test_the_descent_inequality_of_theorem_2_3_on_a_quadratic(polar):
    rate, rank = 0.05, 6
    factor, centre = seeded(lambda: (torch.randn(9, 9).double() / 3, torch.randn(rank, 9).double()))
    smoothness = torch.linalg.matrix_norm(factor, 2) ** 2
    weight = nn.Parameter(torch.zeros(rank, 9).double())
    optimizer, slack = Muon([weight], lr=rate, momentum=0.5, weight_decay=0, polar=polar), []

    def loss():
        return ((weight - centre) @ factor).square().sum() / 2

    for _ in range(60):
        optimizer.zero_grad()
        (before := loss()).backward()
        optimizer.step()
        terms, momentum = descent_terms(optimizer, {"w": weight}), optimizer.state[weight]["momentum_buffer"]
        reach, error = 1.2024 if polar == "quintic" else 1, rank**0.5 * terms["orthogonalisation_error"]
        bound = before - rate * terms["momentum_nuclear_norm"] + rate * reach * terms["momentum_error_nuclear_norm"]
        bound += rate * rank**0.5 * torch.linalg.matrix_norm(momentum, 2) * error
        slack.append((bound + smoothness / 2 * rate**2 * rank * reach**2 - loss()).item())
    assert min(slack) >= 0 and slack[0] < 0.5 * rate * terms["momentum_nuclear_norm"] + 2


def shallow():
    layers = [nn.Conv2d(1, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3)]
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("build", [shallow, lambda: linear(2)], ids=["convnet", "linear"])
def test_no_attack_breaks_a_sample_inside_its_certified_radius(build, norm):
    model = seeded(build)
    x, y = labelled(model, 30)
    radii = certified_radii(margin(model(x), y).detach(), lipschitz_bound(model, x[:1]), norm, 16)
    radius = round(float(radii.median()), 6)
    robust = evaluate(model, x, y, {norm: radius}, "fast", attacks=["pgd:steps=20", "square:queries=50"]).robust[norm]
    assert radius > 1e-3 and robust[radii > radius].all()


def ones_conv():
    conv = nn.Conv2d(1, 1, 3, 1, 1)
    nn.init.ones_(conv.weight)
    return conv


def scaled_batchnorm():
    norm = nn.BatchNorm2d(1)
    norm.running_var.fill_(0.01)
    return norm


@pytest.mark.parametrize(
    "layer",
    [
        ones_conv,
        scaled_batchnorm,
        lambda: nn.Conv2d(1, 2, 3, 2, 2, dilation=2),
        lambda: nn.MaxPool2d(3, 1, 1),
        lambda: nn.AvgPool2d(3, 2, 1),
        lambda: nn.AdaptiveAvgPool2d(3),
        lambda: Block(1, 1, 1, nn.SiLU),
        lambda: build_network("wrn-10-1", {}, 3, (1, 8, 8)),
    ],
)
def test_the_lipschitz_bound_is_above_the_jacobians_norm(layer):
    model = seeded(lambda: nn.Sequential(layer(), nn.Flatten())).eval()
    for x in seeded(lambda: torch.rand(3, 1, 1, 8, 8)):
        jacobian = torch.autograd.functional.jacobian(model, x).reshape(-1, 64)
        assert torch.linalg.matrix_norm(jacobian, 2) <= lipschitz_bound(model, x)


def test_attention_has_no_certificate():
    vit = build_network("timm:vit_tiny_patch16_224", {"depth": 1, "patch_size": 4}, 3, (1, 8, 8)).eval()
    with pytest.raises(NotAvailable):
        lipschitz_bound(vit, torch.rand(1, 1, 8, 8))


def test_spectra_match_the_svd():
    conv = seeded(lambda: torch.randn(6, 4, 3, 3)).to(memory_format=torch.channels_last)
    values, found = torch.linalg.svdvals(conv.reshape(6, -1)).tolist(), layer_spectra({"c": conv})["c"]
    assert [found["spectral_norm"], found["condition"]] == pytest.approx([values[0], values[0] / values[-1]], 1e-5)


def test_inspect(toy_run, cli):
    text, found = cli("inspect", toy_run.path).stdout, json.loads(cli("inspect", toy_run.path, "--json").stdout)
    assert all(words in text for words in ("Ceiling (Theorem 2.1)", "First-order estimate", "Certified radius"))
    assert all(
        0 < found["radii"][norm]["certified"] < found["radii"][norm]["estimate"] for norm in ("linf", "l2", "l1")
    )
