"""Which models, evaluations and runs count as the same, in the gate, in tables and in resume."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import muonbench
from muonbench import Record, assert_robust, evaluate, load_model, plugins
from muonbench.errors import Interrupted
from muonbench.formats.identity import same_model
from muonbench.formats.manifest import Manifest
from muonbench.reporting.leaderboard import boards
from muonbench.training.loop import Loop
from tests.evaluation.helpers import MODEL, X, Y, convnet
from tests.toys import Wrapped, labelled, verdicts, weights


def attacked(model, x=X, y=Y, **options):
    return evaluate(model, x, y, {"linf": 0.06}, attacks=["pgd:steps=5"], **options).record


class Gated(nn.Module):
    """A defence that decides in Python, and that never acts on the images here."""

    def __init__(self, limit):
        super().__init__()
        self.model, self.limit = MODEL, limit

    def forward(self, x):
        return self.model(x * 0.5 if x.mean().item() > self.limit else x)


def through_numpy(levels):
    return lambda x: MODEL(x + (torch.from_numpy(np.round(x.detach().numpy() * levels) / levels) - x).detach())


def test_each_defence_around_the_same_weights_is_another_model():
    models = [
        MODEL,
        *(Wrapped(MODEL, lambda x, low=low: x.clamp(low, 1)) for low in (-1, -2)),
        *(nn.Sequential(layer, MODEL) for layer in (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2), nn.ReLU())),
        *(Gated(limit) for limit in (2, 3)),
        *(through_numpy(levels) for levels in (2**20, 2**21)),
        Wrapped(MODEL, after=lambda logits: 2 * logits),
    ]
    assert len({attacked(model).model.identity for model in models}) == len(models)


@pytest.mark.parametrize("build", [lambda: convnet(1), lambda: Gated(2), lambda: torch.jit.script(convnet(1).eval())])
def test_a_copy_is_the_same_model_in_any_mode_and_with_any_seed_or_batch(build):
    model = build()
    x, y = (X, Y) if isinstance(model, Gated) else labelled(model.eval(), 8, (1, 8, 8))
    one, other = attacked(model, x, y), attacked(build().train(), x[1:], y[1:], seed=3, batch_size=2)
    assert one.model.identity == other.model.identity


def test_a_function_is_the_model_that_it_calls():
    other = copy.deepcopy(MODEL)
    with torch.no_grad():
        other[1].weight[0, 0] += 1e-6
    plain, function, changed = (attacked(each).model for each in (MODEL, lambda x: MODEL(x), lambda x: other(x)))
    assert same_model(plain, function) and not same_model(function, changed)


def test_a_better_defence_passes_the_gate_and_has_its_own_best_known():
    weak, strong = attacked(Wrapped(MODEL, after=lambda z: z.roll(1, 1))), attacked(Wrapped(MODEL))
    assert weak.model.weights_sha256 == strong.model.weights_sha256
    assert_robust(strong, weak)
    assert [row.best_known for row in boards([weak, strong])[0].rows] == [strong.robust_accuracy["union"], 0]


def test_a_record_without_an_identity_is_compared_by_its_weights():
    weak, strong = attacked(Wrapped(MODEL, after=lambda z: z.roll(1, 1))), attacked(Wrapped(MODEL))
    weak.model.identity = None
    assert [row.best_known for row in boards([weak, strong])[0].rows] == [0]
    with pytest.raises(AssertionError, match="the attack got weaker"):
        assert_robust(strong, weak)


def test_an_attack_is_the_same_as_an_instance_and_by_name():
    named = attacked(MODEL)
    instance = evaluate(MODEL, X, Y, {"linf": 0.06}, attacks=[plugins.ATTACKS.get("pgd")[0](steps=5)]).record
    assert named.question == instance.question


def test_a_folder_is_the_model_that_it_loads_and_its_normalisation_counts(toy_run, toy_data, cli):
    shutil.copytree(toy_run.best, "edited")
    manifest = Manifest.load("edited/manifest.json")
    manifest.preprocessing.std = [0.26]
    manifest.save("edited/manifest.json")
    plain, edited = (
        json.loads(cli("attack", model, "--attack", "pgd:steps=1", "--json").stdout)["model"]["identity"]
        for model in (toy_run.best, "edited")
    )
    assert plain == attacked(load_model(toy_run), torch.rand(2, 1, 8, 8), Y[:2] % 4).model.identity != edited


PLUGIN = """
import muonbench
def share():
    return SHARE
@muonbench.register_attack("mine")
class Mine(muonbench.Attack):
    def run(self, arena):
        return arena.x + share() * arena.radius * (0.5 - arena.x).sign()
"""


@pytest.mark.parametrize("how", ["overwrite", "delete the record"])
def test_a_plug_in_whose_code_changed_meets_no_old_shard(how, toy_run, cli, refused, registries):
    words = ["attack", toy_run.best, "--attack", "mine", "--norms", "linf", "--eps", "linf=0.3", "--out"]
    for _ in range(2):
        exec(PLUGIN.replace("SHARE", "0"), {"__name__": "mine"})
        done = cli(*words, "old/r.json").stderr
    before = verdicts("old/r.json")
    exec(PLUGIN.replace("SHARE", "1"), {"__name__": "mine"})
    refused("whose code has changed", *words, "old/r.json")
    if how == "delete the record":
        Path("old/r.json").unlink()
    cli(*words, "old/r.json", *["--overwrite"] * (how == "overwrite"))
    cli(*words, "new/r.json")
    assert "already done" in done and verdicts("old/r.json") == verdicts("new/r.json") != before


def test_overwrite_attacks_afresh(toy_run, cli, monkeypatch):
    words = ["attack", toy_run.best, "--attack", "pgd:steps=5", "--norms", "linf", "--out", "r.json"]
    with monkeypatch.context() as patch:
        patch.setattr("muonbench.attacks.pgd.PGD.run", lambda self, arena: arena.x)
        cli(*words)
    idle = Record.load("r.json")
    cli(*words, "--overwrite")
    assert Record.load("r.json").robust_accuracy["union"] < idle.robust_accuracy["union"] == idle.clean_accuracy


def test_a_plug_in_architecture_whose_code_changed_is_another_model(train, cli, refused, registries):
    def register(activation):
        layers = lambda classes: [nn.Flatten(), nn.Linear(64, 8), activation(), nn.Linear(8, classes)]  # noqa: E731
        muonbench.register_architecture("mine")(lambda classes, shape: nn.Sequential(*layers(classes)))

    register(nn.ReLU)
    words = [
        "attack",
        train("run", arch="mine", arch_opt={}, optimizer="sgd").last,
        "--attack",
        "pgd:steps=1",
        "--out",
        "r.json",
    ]
    cli(*words)
    register(nn.Tanh)
    refused("computed something else", *words)


@pytest.mark.parametrize(("first", "then"), [("bf16", "auto"), ("fp32", "bf16")])
def test_a_run_goes_on_at_its_own_precision(first, then, train, monkeypatch):
    def stop(_):
        raise Interrupted("stopped")

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Loop, "_log_epoch", stop)
        train("cut", precision=first, train_samples=64)
    cut, whole = train("cut", precision=then, train_samples=64), train("whole", precision=first, train_samples=64)
    assert weights(cut.last) == weights(whole.last) and cut.info.precision == first
