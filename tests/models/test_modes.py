"""Layers that act on train() and eval(), frozen BatchNorm, state between calls, and the proof of a model folder."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from muonbench import MuonbenchError, evaluate, load_model
from muonbench.errors import Interrupted
from muonbench.training.learner import Learner
from tests.toys import Wrapped, labelled, linear, seeded

NETWORKS = """
import torch
from torch import nn

class LowRank(nn.Linear):
    def __init__(self):
        super().__init__(64, 4)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 64) / 8), nn.Parameter(torch.randn(4, 2))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)

def lora():
    return nn.Sequential(nn.Flatten(), LowRank())

def lora_in_eval_mode():
    return lora().eval()

def frozen():
    return nn.Sequential(nn.BatchNorm2d(1).eval(), nn.Flatten(), nn.Linear(64, 4))

class Frozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self

def frozen_by_train():
    return Frozen(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 4))

class Unstored(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) * self.scale

def unstored():
    network = Unstored(64, 4)
    network.scale = torch.tensor(__import__("secrets").randbelow(10**6) ** 3 + 1.0)
    return network

def quantised():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.Linear(64, 4)), {nn.Linear})
"""
OWN = {"arch_opt": {}, "trust_code": True, "optimizer": "sgd", "train_samples": 64, "val_samples": 4}


@pytest.fixture
def networks():
    Path("net.py").write_text(NETWORKS)
    return runpy.run_path("net.py")


@pytest.mark.parametrize("name", ["lora", "lora_in_eval_mode"])
def test_lora_keeps_its_logits_through_import_and_evaluate(name, networks, toy_data, cli):
    network = seeded(networks[name])
    before, (x, y) = {key: each.clone() for key, each in network.state_dict().items()}, labelled(network, 8, (1, 8, 8))
    torch.save(before, "w.pt")
    cli("import", f"net.py:{name}", "--weights", "w.pt", "--trust-code", "--dataset", toy_data, "--out", "m")
    torch.testing.assert_close(load_model("m", True)(x), network(x))
    assert evaluate(network, x, y, {"l2": 0.01}, attacks=["race"]).clean_accuracy == 1
    assert all(torch.equal(each, before[key]) for key, each in network.state_dict().items())
    assert network[1].merged != network.training == (name == "lora")


@pytest.mark.parametrize("options", [{}, {"ema": 0.5}, {"gradient_projection": 0.5}])
def test_a_lora_run_never_moves_its_frozen_weight_even_when_it_resumes(options, networks, train, monkeypatch):
    torch.save(start := seeded(networks["lora"]).state_dict(), "w.pt")
    options, step = OWN | options | {"arch": "net.py:lora", "init": "w.pt"}, Learner.step

    def stopping(self, number, images, labels, norms):
        if number == 3 and norms:
            raise Interrupted("stopped")
        return step(self, number, images, labels, norms)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Learner, "step", stopping)
        train("run", checkpoint_seconds=0, **options)
    layer = load_model(train("run", **options).last, True).train().network[1]
    torch.testing.assert_close(layer.weight, start["1.weight"], atol=1e-4, rtol=0)
    assert not torch.equal(layer.up, start["1.up"])


@pytest.mark.parametrize("name", ["frozen", "frozen_by_train"])
@pytest.mark.parametrize("options", [{}, {"optimizer": "schedule-free"}, {"gradient_projection": 0.5}, {"ema": 0.5}])
def test_frozen_batchnorm_stays_frozen(name, options, networks, train):
    network = seeded(networks[name])
    network[0].running_mean.fill_(0.25)
    torch.save(network.state_dict(), "w.pt")
    run = train("run", arch=f"net.py:{name}", init="w.pt", epochs=1, **OWN | options)
    assert load_model(run, True).network[0].running_mean.item() == 0.25


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "cause"), [("unstored", "would give other logits"), ("quantised", "is quantised")])
def test_a_model_that_a_folder_cannot_hold_is_refused(name, cause, networks, toy_data, refused):
    refused(cause, "import", f"net.py:{name}", "--trust-code", "--dataset", toy_data, "--out", "m")
    assert not Path("m").exists()


def test_random_weights_are_flagged_in_every_record(networks, toy_data, cli):
    cli("import", "net.py:frozen", "--trust-code", "--dataset", toy_data, "--eps", "l2=0.1", "--out", "m")
    cli("attack", "m", "--trust-code", "--samples", 2, "--attack", "race", "--out", "r.json")
    assert "without --weights" in cli("check", "r.json", "--min", "union=0", code=1).stdout


@pytest.mark.parametrize("where", ["attribute", "buffer", "in place"])
@pytest.mark.parametrize("eot", [None, 20])
def test_a_model_that_keeps_state_is_refused_as_such(where, eot):
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = linear()
            self.register_buffer("kept", torch.zeros(5)) if where == "buffer" else setattr(self, "kept", torch.zeros(5))

        def forward(self, x):
            logits = self.model(x) + self.kept
            if where == "in place":
                self.kept.copy_(0.9 * logits.detach().mean(0))
            else:
                self.kept = 0.9 * logits.detach().mean(0)
            return logits

    with pytest.raises(MuonbenchError, match="keeps state"):
        evaluate(Leaky(), *labelled(linear()), {"l2": 0.1}, eot=eot)


def test_eot_1_is_refused_for_a_randomised_model():
    with pytest.raises(MuonbenchError, match="averages nothing"):
        evaluate(Wrapped(linear(), lambda x: x + 0.1 * torch.randn_like(x)), *labelled(linear()), {"l2": 0.1}, eot=1)


def test_a_twin_must_agree_with_its_model():
    model, retrained = linear(), linear()
    retrained[1].weight.data += 0.6 * linear(seed=1)[1].weight.data
    defence = Wrapped(model, lambda x: torch.from_numpy(np.round(x.detach().numpy() * 15) / 15))
    x, y = labelled(defence)
    assert evaluate(defence, x, y, {"l2": 0.2}, attacks=["race"], gradients_from=model).robust_accuracy["l2"] < 1
    for other in (linear(seed=1), retrained, Wrapped(model, lambda images: 1 - images)):
        with pytest.raises(MuonbenchError, match="no twin"):
            evaluate(defence, x, y, {"l2": 0.2}, attacks=["race"], gradients_from=other)
