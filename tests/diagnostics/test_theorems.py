"""The theorems of arXiv:2605.26929 on running code, and `muonbench inspect`."""

import json

import pytest
import torch
from torch import nn

from muonbench import Muon
from muonbench.diagnostics.dynamics import descent_terms
from muonbench.diagnostics.spectra import layer_spectra
from tests.toys import seeded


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
