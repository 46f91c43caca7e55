"""Objectives inside a run: plug-ins, SAM, AWP and ranks."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import muonbench
from muonbench import load_model
from muonbench.plugins import OBJECTIVES
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of
from muonbench.training.learner import Learner
from tests.toys import finish, start, weights

CPU = Runtime(torch.device("cpu"))
SHORT = {"train_samples": 64, "epochs": 1, "val_samples": 4}
PLUGIN = """
import muonbench, torch.nn.functional as F
from torch import nn

@muonbench.register_architecture("mlp")
def mlp(classes, shape):
    hidden = nn.Linear(16, 16), nn.Linear(16, 8)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Softplus(), *hidden, nn.Linear(8, classes))

@muonbench.register_objective("both")
def both(model, images, labels, adversary, weight=0.5):
    return weight * F.cross_entropy(model(images), labels) + F.cross_entropy(model(adversary(images, labels)), labels)
"""


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"trades": 3}, {"objective": "trades", "objective_opt": {"beta": 3}}),
        ({"logit_pairing": 2, "norm_choice": "max"}, {"objective": "Logit-Pairing", "objective_opt": ["weight=2"]}),
    ],
)
def test_the_older_flags_are_short_for_an_objective(flags, named, train):
    assert weights(train("a", **SHORT, **flags).last) == weights(train("b", **SHORT, **named).last)


@pytest.mark.parametrize("adversary", ["apgd", "single-step", "few-step"])
@pytest.mark.parametrize("objective", [name for name in OBJECTIVES.names() if name != "certified"])
def test_every_objective_learns_with_every_adversary(objective, adversary, train):
    rows = train("run", objective=objective, adversary=adversary, val_samples=4, diagnostics_every=0).metrics
    assert rows[1]["train_loss"] < rows[0]["train_loss"]


def test_sam_and_awp_see_one_attack_and_one_mix(plan, images, registries):
    seen, attacks = [], []

    def own_loss(logits, labels, extra):
        attacks.append(len(logits))
        return F.cross_entropy(logits, labels, reduction="none")

    @muonbench.register_objective("mixed")
    def mixed(model, images, labels, adversary):
        points = adversary(images, labels, own_loss)
        seen.append(torch.lerp(images, points, torch.rand(())))
        return F.cross_entropy(model(seen[-1]), labels)

    Learner(plan(objective="mixed", optimizer="sam", awp=0.01), CPU).step(0, *images, [0])
    assert len(seen) == 4 and all(torch.equal(each, seen[0]) for each in seen) and not torch.equal(seen[0], images[0])
    assert attacks == [48] * 3


def test_awp_steps_with_the_gradient_at_the_perturbed_weights(plan, images):
    own = plan(norms="none", optimizer="sgd", opt={"momentum": 0, "weight_decay": 0}, lr=1, warmup=0, awp=0.1)
    before, moved = copy_of(own.model), copy_of(own.model).train()

    def gradients():
        return torch.autograd.grad(F.cross_entropy(moved(images[0]), images[1]), list(moved.parameters()))

    for weight, gradient in zip(moved.parameters(), gradients(), strict=True):
        weight.data += 0.1 * weight.data.norm() * gradient / gradient.norm() if weight.ndim > 1 else 0
    expected = [weight - gradient for weight, gradient in zip(before.parameters(), gradients(), strict=True)]
    Learner(own, CPU).step(0, *images, [])
    torch.testing.assert_close(list(own.model.parameters()), expected, atol=1e-4, rtol=0)


def test_two_ranks_with_a_plug_in_objective_match_one_process(toy_data, cli, registries):
    """Without BatchNorm, which normalises each rank's share alone. The ranks also divide Muon's matrices."""
    Path("mine.py").write_text(PLUGIN)
    words = ["train", "--plugin", "mine.py", "--dataset", toy_data, "--arch", "mlp", "--objective", "both"]
    words += ["--optimizer", "sam", "--opt", "base=muon", "--norms", "l2", "--eps", "l2=0.3", "--attack-steps", "1"]
    words += ["--batch-size", "32", "--train-samples", "96", "--val-samples", "5", "--epochs", "1"]
    words += ["--precision", "fp32", "--out"]
    finish(start(*words, "two", ranks=2))
    cli(*words, "one")
    torch.testing.assert_close(*(load_model(name).state_dict() for name in ("one", "two")), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--objective", "trads"], "Did you mean 'trades'"),
        (["--objective", "mart", "--objective-opt", "bta=1"], "Did you mean 'beta'"),
        (["--objective", "mart", "--trades", "6"], "each choose an objective"),
        (["--objective", "for-each-image"], "must return one number"),
        (["--objective", "for-each-image", "--label-smoothing", "0.1"], "no label_smoothing"),
        (["--adversary", "single-step", "--adversary-opt", "shares=1,2,3"], "one share above 0"),
        (["--adversary", "few-step", "--adversary-opt", "l1_steps=0"], "at least 1"),
    ],
)
def test_bad_choices_are_refused(flags, cause, words, refused, registries):
    muonbench.register_objective("for-each-image")(lambda model, images, labels, adversary: model(images))
    refused(cause, *words, *flags)
